"""Weights, reference outputs and peers' exports on disk. An entry is a folder that appears whole."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from stretto.bench.job import Job

# Raise this when an entry's contents change, which includes the seeded weights and the inputs.
VERSION = 1
_RECORD = "entry.json"


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


class Entry:
    """The files called `name`, as the installed `packages` made them for the job's model and dtype."""

    def __init__(self, job: Job, name: str, packages: Sequence[str] = ()) -> None:
        self._versions = {
            package: installed_version(package)
            for package in ("torch", "diffusers", "transformers", *packages)
        }
        digest = hashlib.sha256(json.dumps(self._versions).encode()).hexdigest()[:8]
        self.folder = Path(job.cache, f"v{VERSION}", job.model, job.dtype, f"{name}-{digest}")

    def exists(self) -> bool:
        return (self.folder / _RECORD).is_file()

    def ensure(self, make: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        """The entry's record. If there is none, `make` fills a folder and gives the record's fields."""
        is_cached = self.exists()
        if not is_cached:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder.parent, prefix=".partial-") as scratch:
                partial = Path(scratch, "entry")
                partial.mkdir()
                record = {"version": VERSION, "packages": self._versions, **make(partial)}
                (partial / _RECORD).write_text(json.dumps(record))
                if not self.exists():
                    shutil.rmtree(self.folder, ignore_errors=True)
                    partial.rename(self.folder)
        return json.loads((self.folder / _RECORD).read_text()) | {"is_cached": is_cached}

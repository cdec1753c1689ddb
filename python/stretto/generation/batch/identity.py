"""Digests of all that decides an image, so that a change is noticed whatever its paths and dates."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from stretto.base.errors import CommandError
from stretto.generation.request import Request
from stretto.loading import adapters

_BLOCK_BYTES = 1 << 20
_SETTINGS = ("steps", "guidance", "size", "frames", "fps", "scheduler", "dtype", "precision", "attention")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _model_files(folder: Path) -> list[Path]:
    """What a loader may read, which leaves out results and notes that are kept beside it."""
    index = folder / "model_index.json"
    if not index.is_file():
        return [path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".bin")]
    parts = json.loads(index.read_bytes())
    return [index, *(file for part in folder.iterdir() if part.name in parts for file in part.rglob("*"))]


def _source_digest(source: str, config: str) -> str:
    if os.path.isfile(source):
        digest, folder = file_digest(Path(source)), Path(source).absolute().parent
        # A model's file takes its configuration from a diffusers folder in which it lies.
        if config == "model_index.json" and (folder / config).is_file():
            return digest_of([digest, _source_digest(str(folder), config)])
        return digest
    if os.path.isdir(source):
        files = [file for file in _model_files(Path(source)) if file.is_file() and file.name[0] != "."]
        return digest_of({file.relative_to(source).as_posix(): file_digest(file) for file in files})
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(source, config)
    return f"{source}@{Path(cached).parent.name}" if isinstance(cached, str) else source


def _lora_digest(source: str) -> str:
    path = Path(source if os.path.isfile(source) else adapters.fetch_lora(source))
    return file_digest(path) if path.is_file() else f"{source}@{path.name}"


def weight_digests(request: Request) -> list[tuple[str, str]]:
    """Each source of weights, with the digest of its contents or its revision on the hub."""
    sources = [
        (request.model, "model_index.json"),
        *((source, "config.json") for source, _, _ in request.controlnet),
    ]
    loras = [(source, _lora_digest(source)) for source, _ in request.lora]
    return [(source, _source_digest(source, config)) for source, config in sources] + loras


def settings_digest(request: Request, weights: list[tuple[str, str]], suffix: str) -> str:
    settings = {name: getattr(request, name) for name in _SETTINGS} | {
        "suffix": suffix,
        "weights": [digest for _, digest in weights],
        "loras": [scale for _, scale in request.lora],
        "controls": [(file_digest(picture), scale) for _, picture, scale in request.controlnet],
        "image": request.image and (file_digest(request.image[0]), request.image[1]),
    }
    # What is not set is left out, so that a new option makes no old image stale.
    return digest_of({name: value for name, value in settings.items() if value not in (None, [])})


def require_same_paths(weights: list[tuple[str, str]]) -> None:
    for source, _ in weights:
        if os.path.isabs(source) and not os.path.exists(source):
            raise CommandError(f"it has no {source!r}; copy that to the same path there, or use a hub id")


def require_same_weights(request: Request, weights: list[tuple[str, str]]) -> None:
    """Call after loading, which brings the hub's cache up to date."""
    for (source, wanted), (_, found) in zip(weights, weight_digests(request), strict=True):
        if found != wanted:
            raise CommandError(f"its copy of {source!r} differs from the one where the command runs")

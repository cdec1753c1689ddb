from pathlib import Path

import pytest


@pytest.fixture
def batch(command, tiny_folder):
    """Runs `stretto generate --prompts` on those lines."""

    def run(lines, *extra, name="prompts.txt"):
        Path(name).write_text("\n".join(lines), encoding="utf-8")
        return command("generate", "--model", tiny_folder, "--prompts", name, "--steps", 2, *extra)

    return run


@pytest.fixture
def results():
    return lambda folder="out": {path.name: path.read_bytes() for path in sorted(Path(folder).glob("0*"))}

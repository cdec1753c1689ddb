"""Fixtures for the tests that run the `stretto` command."""

import pytest

from stretto.cli import main
from stretto.loading import seeded


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    seeded.build_pipeline("tiny").save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def work_offline_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delenv("STRETTO_LOG", raising=False)


@pytest.fixture
def command(capsys):
    """Runs `stretto` in this process, and gives its exit status, standard output and standard error."""

    def run(*argv):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run

import pytest

from stretto.bench import cache
from stretto.bench.job import Job
from stretto.bench.presets import Shape

JOB = Job("tiny", Shape(64, 64), 1, "native", ("unet",), "cache")


def test_an_entry_is_made_once_and_remembers_its_cold_time():
    first = cache.Entry(JOB, "export").ensure(lambda _: {"seconds": 9})
    second = cache.Entry(JOB, "export").ensure(lambda _: {"seconds": 1})
    assert (first["seconds"], first["is_cached"]) == (9, False)
    assert (second["seconds"], second["is_cached"]) == (9, True)


def test_an_interrupted_entry_leaves_nothing():
    def make(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    entry = cache.Entry(JOB, "export")
    with pytest.raises(KeyboardInterrupt):
        entry.ensure(make)
    assert list(entry.folder.parent.iterdir()) == []


@pytest.mark.parametrize(("name", "value"), [("VERSION", 0), ("installed_version", lambda _: "0.0")])
def test_another_version_does_not_reuse_an_entry(monkeypatch, name, value):
    cache.Entry(JOB, "export").ensure(lambda _: {})
    monkeypatch.setattr(cache, name, value)
    assert not cache.Entry(JOB, "export").exists()

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stretto.base.files import replacing, write_new, write_text
from support import room_on_disk


@pytest.fixture(autouse=True)
def work_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_an_interrupted_write_keeps_the_old_file_and_leaves_nothing_else():
    path = Path("out.txt")
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half of the n")
        file.flush()
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert os.listdir() == ["out.txt"]


@pytest.mark.parametrize("size", [200, 200_000], ids=["in the buffer", "beyond it"])
def test_a_full_disk_keeps_the_old_file_and_the_error_names_it(size):
    path = Path("out.txt")
    path.write_text("old")
    with pytest.raises(OSError, match=r": 'out\.txt'$"), room_on_disk(100):
        write_text(path, "x" * size)
    assert (os.listdir(), path.read_text()) == (["out.txt"], "old")


def test_new_files_take_free_names_also_at_once():
    Path("out.png").symlink_to("missing")
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda byte: write_new(Path("out.png"), bytes([byte])), range(20)))
    assert [path.read_bytes()[0] for path in paths] == list(range(20))
    assert set(os.listdir()) == {"out.png", *(f"out-{number}.png" for number in range(2, 22))}
    with pytest.raises(OSError, match=r": 'out\.png'$"), room_on_disk(100):
        write_new(Path("out.png"), bytes(200))
    assert len(os.listdir()) == 21


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_file_keeps_its_permissions_also_while_it_is_written(mode):
    path = Path("out.txt")
    path.write_text("old")
    path.chmod(mode)
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
        file.write(b"new")
    assert (path.stat().st_mode & 0o777, path.read_text()) == (mode, "new")


def test_a_file_keeps_its_owner_and_group():
    path = Path("out.txt")
    path.write_text("old")
    try:
        os.chown(path, 1234, 5678)
    except OSError:
        pytest.skip("this user cannot give a file away")
    write_text(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_new_file_gets_the_usual_permissions():
    Path("usual").touch()
    write_text(Path("new"), "new")
    assert Path("new").stat().st_mode == Path("usual").stat().st_mode


def test_a_link_is_followed():
    Path("link").symlink_to("target")
    write_text(Path("link"), "new")
    assert Path("link").is_symlink()
    assert Path("target").read_text() == "new"


def test_a_pipe_is_written_through():
    pipe = Path("pipe")
    os.mkfifo(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    write_text(pipe, "text")
    reader.join(5)
    assert received == ["text"]
    assert pipe.is_fifo()

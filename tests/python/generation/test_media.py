import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from stretto.generation import media
from support import room_on_disk

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200), (200, 200, 30), (30, 200, 200), (90, 90, 90)]
FRAMES = [Image.new("RGB", (72, 64), colour) for colour in COLOURS]


def decoded(path):
    """The frames, and how many seconds they last."""
    if path.suffix.lower() == ".mp4":
        with path.open("rb") as file, av.open(file) as container:
            return [
                frame.to_image() for frame in container.decode(video=0)
            ], container.duration / av.time_base
    with Image.open(path) as file:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(file)]
    return frames, sum(frame.info["duration"] for frame in frames) / 1000


@pytest.mark.parametrize("name", ["out.mp4", "a:b.MP4", "out.gif", "out.webp"])
def test_a_video_keeps_its_frames_colours_and_length(name):
    media.save(FRAMES, Path(name), 16)
    frames, seconds = decoded(Path(name))
    assert np.abs(np.array(frames, dtype=int) - np.array(FRAMES)).max() <= 4
    assert seconds == pytest.approx(len(FRAMES) / 16, abs=0.006)
    assert os.listdir() == [name]


def test_a_video_that_fails_halfway_leaves_the_old_file():
    Path("out.mp4").write_text("old")
    with pytest.raises(AttributeError):
        media.save([*FRAMES, None], Path("out.mp4"), 16)
    assert Path("out.mp4").read_text() == "old"
    assert os.listdir() == ["out.mp4"]


@pytest.mark.parametrize(
    ("name", "fps"), [("a.png", None), ("a.jpg", None), ("a.webp", None), ("a.mp4", 16), ("a.gif", 16)]
)
def test_a_disk_without_room_for_the_last_byte_leaves_the_old_file(name, fps):
    path = Path(name)
    media.save(FRAMES, path, fps)
    size = path.stat().st_size
    path.write_text("old")
    with pytest.raises(OSError, match=name), room_on_disk(size - 1):
        media.save(FRAMES, path, fps)
    assert (os.listdir(), path.read_text()) == ([name], "old")


def test_pictures_come_upright_opaque_and_in_eight_bits():
    Image.fromarray(np.full((2, 4), 0x8000, dtype=np.uint16)).save("depth.png")
    assert media.read_picture("--image", Path("depth.png")).getpixel((0, 0)) == (128, 128, 128)

    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save("clear.png")
    assert media.read_picture("--image", Path("clear.png")).getpixel((0, 0)) == (255, 255, 255)

    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    Image.new("RGB", (4, 2)).save("photo.jpg", exif=exif)
    assert media.read_picture("--image", Path("photo.jpg")).size == (2, 4)

"""Reading pictures, and writing images and videos."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from stretto.base.errors import UsageError
from stretto.base.files import write_bytes, write_new
from stretto.base.messages import one_line

_QUALITY = 95
# x264's constant rate factor, at which losses are hard to see.
_RATE_FACTOR = "18"
# FFmpeg converts RGB by BT.601. Unless the stream says so, players assume BT.709 for large frames.
_BT601 = 6


def read_picture(flag: str, path: Path) -> Image.Image:
    """The file's first frame, upright, in 8-bit RGB, with white behind what is transparent."""
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            # Depth maps often have 16 bits, which Pillow would clip rather than scale.
            if picture.mode.startswith("I;16"):
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            elif picture.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no set range")
            white = Image.new("RGBA", picture.size, "white")
            return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    except Exception as error:
        raise UsageError(
            f"argument {flag}: must be a picture; got {str(path)!r} ({one_line(error)})"
        ) from error


def fit(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scaled to cover `size`, and cropped about its centre."""
    return ImageOps.fit(picture, size, Image.Resampling.LANCZOS)


def _format(suffix: str) -> str:
    return Image.registered_extensions()[suffix.lower()]


def _write_mp4(frames: Sequence[Image.Image], file: io.BytesIO, fps: int) -> None:
    import av

    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": _RATE_FACTOR})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _BT601
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def _write_animation(frames: Sequence[Image.Image], file: io.BytesIO, kind: str, fps: int) -> None:
    # These formats count whole ticks, so each frame ends at the tick nearest to its time.
    tick = 10 if kind == "GIF" else 1
    ends = [round(1000 * index / fps / tick) * tick for index in range(len(frames) + 1)]
    frames[0].save(
        file,
        format=kind,
        save_all=True,
        append_images=frames[1:],
        duration=np.diff(ends).tolist(),
        loop=0,
        quality=_QUALITY,
    )


def encode(frames: Sequence[Image.Image], suffix: str, fps: int | None) -> bytes:
    """An image if `fps` is None, or else a video."""
    file = io.BytesIO()  # given a real file, Pillow does not notice when a full disk takes part of a JPEG
    if fps is None:
        frames[0].save(file, format=_format(suffix), quality=_QUALITY)
    elif suffix.lower() == ".mp4":
        _write_mp4(frames, file, fps)
    else:
        _write_animation(frames, file, _format(suffix), fps)
    return file.getvalue()


def save(frames: Sequence[Image.Image], path: Path, fps: int | None, replace: bool = True) -> Path:
    """Gives the file, which takes the next free name unless it may `replace` another."""
    data = encode(frames, path.suffix, fps)
    if not replace:
        return write_new(path, data)
    write_bytes(path, data)
    return path

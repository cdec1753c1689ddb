"""Reading pictures and masks as users save them, and writing images and videos."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from stretto.base.errors import UsageError
from stretto.base.files import write_bytes, write_new
from stretto.base.messages import one_line, warn
from stretto.generation.request import MAX_PIXELS

Source = Path | bytes | Image.Image
Size = tuple[int, int]

# Not all of Pillow's formats: for EPS, it would run Ghostscript on the file.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "PSD", "QOI", "TGA")
_LOSSY_FORMATS = ("JPEG", "WEBP", "AVIF")
# How far lossy compression moves black and white beside an edge.
_RINGING = 64
_QUARTER_TURNS = (5, 6, 7, 8)
_QUALITY = 95
# At this rate factor, losses are hard to see. Without the other option, the same frames give x264 different
# files at some sizes, such as 832x480, depending on what its uninitialised memory holds.
_X264 = {"crf": "18", "x264-params": "cpu-independent=1"}
# FFmpeg converts RGB by BT.601. Unless the stream says so, players assume BT.709 for large frames.
_BT601 = 6
_LONGEST_JPEG_EXIF = 65533
# EXIF's UserComment starts with the name of its encoding, in 8 bytes.
_UNICODE = b"UNICODE\0"


def _refusal(flag: str, source: Source, need: str, reason: str) -> UsageError:
    got = repr(str(source)) if isinstance(source, Path) else "one that is not"
    return UsageError(f"argument {flag}: must be {need}; got {got} ({reason})")


def _stream(source: Path | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


@contextmanager
def _opened(flag: str, source: Source, max_pixels: int) -> Iterator[Image.Image]:
    """With only its header read. Whatever goes wrong in the block is put down to the file."""
    if isinstance(source, Image.Image):
        yield source
        return
    formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
    try:
        with _stream(source) as stream, Image.open(stream, formats=formats) as file:
            if file.width * file.height > max_pixels:
                need = f"a picture of at most {max_pixels:,} pixels"
                raise _refusal(flag, source, need, f"it is {file.width}x{file.height}")
            yield file
    except UnidentifiedImageError:
        reason = f"HEIC, SVG and others must be converted to one of {', '.join(formats)}"
        raise _refusal(flag, source, "a picture", reason) from None
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        raise _refusal(flag, source, "a picture", one_line(error)) from error


def _upright(file: Image.Image) -> Image.Image:
    """A copy of the first frame, with 8 bits a channel."""
    picture = ImageOps.exif_transpose(file)
    # Depth maps often have 16 bits, which Pillow would clip rather than scale.
    if picture.mode.startswith("I;16") or (picture.mode, file.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no set range")
    return picture


def _srgb(picture: Image.Image) -> Image.Image:
    """Without its alpha. As in browsers, a profile that is damaged or does not fit is passed over."""
    colours = picture.convert("RGBA") if picture.has_transparency_data else picture
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(picture.mode, "RGB")
    if data := picture.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
            if "sRGB" not in ImageCms.getProfileDescription(profile):  # or rounding would move some pixels
                target = ImageCms.createProfile("sRGB")
                colours = ImageCms.profileToProfile(colours.convert(mode), profile, target, outputMode="RGB")  # type: ignore[assignment]
    return colours.convert("RGB")


def _alpha(picture: Image.Image) -> Image.Image | None:
    """None if the picture is opaque all over."""
    if not picture.has_transparency_data:
        return None
    alpha = picture.convert("RGBA").getchannel("A")
    return alpha if np.asarray(alpha).min() < 255 else None


def picture_size(flag: str, source: Source, *, max_pixels: int = MAX_PIXELS) -> Size:
    """Of the upright picture."""
    with _opened(flag, source, max_pixels) as file:
        # Pillow turns a TIFF's size itself.
        turned = file.format != "TIFF" and file.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (file.height, file.width) if turned else file.size


def read_picture(
    flag: str, source: Source, *, area: int | None = None, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """The first frame, upright, in 8-bit sRGB, with white behind what is transparent.

    If it will be scaled down to `area` pixels, a JPEG is decoded at a fraction of its size that has no fewer.
    """
    with _opened(flag, source, max_pixels) as file:
        if area and file is not source:
            scale = math.sqrt(area / (file.width * file.height))
            file.draft(None, (math.ceil(file.width * scale), math.ceil(file.height * scale)))
        upright = _upright(file)
        picture = _srgb(upright)
        if alpha := _alpha(upright):
            picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
    picture.info = {}  # a photo's profile and its place must not reach a result that is pasted into it
    return picture


def _levels(picture: Image.Image, kind: str | None) -> np.ndarray:
    """Grey, whatever the alpha. `kind` is the format of its file."""
    levels = np.array(picture.convert("RGBA").convert("L"))
    if kind in _LOSSY_FORMATS:
        levels[levels < _RINGING] = 0
        levels[levels > 255 - _RINGING] = 255
    return levels


def read_painted_mask(flag: str, source: Source) -> Image.Image:
    """As AUTOMATIC1111 does: what is opaque, in any colour, or else what is white. It may mark nothing."""
    with _opened(flag, source, MAX_PIXELS) as file:
        picture = _upright(file)
        # It passes over the alpha of a grey file, and a single colour that stands for transparency.
        has_alpha = picture.mode == "RGBA" or isinstance(picture.info.get("transparency"), bytes)
        if has_alpha and (opacity := _alpha(picture)):
            return Image.fromarray(np.asarray(opacity) > 128).convert("L")
        return Image.fromarray(_levels(picture, file.format))


def read_mask(flag: str, source: Source, *, alpha: bool = False, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Grey, with 255 to repaint: where the file is white or, with `alpha`, where it is transparent."""
    with _opened(flag, source, max_pixels) as file:
        picture = _upright(file)
        opacity, levels = _alpha(picture), _levels(picture, file.format)
    if alpha and opacity:
        levels = 255 - np.asarray(opacity)
    elif opacity:
        # A photo with a hole marks what to repaint by transparency, but coloured strokes mark it by paint.
        painted = levels[np.asarray(opacity) > 127]
        if 2 * np.count_nonzero((painted > _RINGING) & (painted < 255 - _RINGING)) > painted.size:
            need = "a mask in black and white"
            raise _refusal(flag, source, need, "its transparent part could be the one to repaint or to keep")
        levels = np.minimum(levels, np.asarray(opacity))
    if (alpha and not opacity) or levels.max() < 128:
        need = f"a mask that is {'transparent' if alpha else 'white'} where it should be repainted"
        raise _refusal(flag, source, need, "no part of it is")
    return Image.fromarray(levels)


def read_parameters(flag: str, source: Source) -> str | None:
    """The text that `encode`, or AUTOMATIC1111, stored in a picture or an MP4."""
    if isinstance(source, Path) and source.suffix.lower() == ".mp4":
        import av

        try:
            with source.open("rb") as stream, av.open(stream, "r", "mp4") as video:
                # PyAV 19 turns bytes that are not UTF-8 into surrogates, which no tokenizer takes.
                return video.metadata.get("comment", "").encode().decode() or None
        except (OSError, UnicodeError, av.FFmpegError) as error:
            raise _refusal(flag, source, "a picture or a video", one_line(error)) from error
    with _opened(flag, source, MAX_PIXELS) as file:
        # First, since it also reads the text that follows a PNG's pixels.
        comment = file.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
        text = file.info.get("parameters") or comment or file.info.get("comment")
    if isinstance(text, bytes) and text.startswith(_UNICODE):
        data = text.removeprefix(_UNICODE)
        # Writers differ in byte order. The text is mostly ASCII, whose high bytes are zero.
        order = "be" if data[::2].count(0) >= data[1::2].count(0) else "le"
        return data.decode(f"utf-16-{order}", "replace")
    if isinstance(text, bytes):
        return text.removeprefix(b"ASCII").strip(b"\0").decode("utf-8", "replace")
    return text if isinstance(text, str) else None


def scaled_size(size: Size, area: int, multiple: int) -> Size:
    """`area` pixels in the shape of `size`. Sides are rounded down to `multiple`, as it may be a limit."""
    scale = math.sqrt(area / (size[0] * size[1]))
    # The small term keeps a side that is whole from falling just short.
    width, height = (max(int(side * scale + 1e-6) // multiple, 1) * multiple for side in size)
    return width, height


def fit(picture: Image.Image, size: Size) -> Image.Image:
    """Scaled to cover `size`, and cropped about its centre."""
    # Lanczos would ring beside a mask's edges, into what is to be kept.
    method = Image.Resampling.BILINEAR if picture.mode == "L" else Image.Resampling.LANCZOS
    return ImageOps.fit(picture, size, method)


def _text_options(kind: str, parameters: str | None) -> dict[str, Any]:
    """Pillow's options that put `parameters` where AUTOMATIC1111 looks for them."""
    if parameters is None:
        return {}
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("parameters", parameters)
        return {"pnginfo": chunks}
    if kind == "GIF":
        return {"comment": parameters}
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: _UNICODE + parameters.encode("utf-16-be")}
    # Pillow gives the tag the type BYTE, and EXIF asks for UNDEFINED.
    data = exif.tobytes().replace(b"\x92\x86\x00\x01", b"\x92\x86\x00\x07", 1)
    if kind == "JPEG" and len(data) > _LONGEST_JPEG_EXIF:
        warn("the prompt is too long for a JPEG's EXIF, so the picture does not carry its settings")
        return {}
    return {"exif": data}


def _write_mp4(frames: Sequence[Image.Image], file: io.BytesIO, fps: int, parameters: str | None) -> None:
    import av

    with av.open(file, "w", format="mp4") as container:
        if parameters is not None:
            container.metadata["comment"] = parameters
        stream = container.add_stream("libx264", rate=fps, options=dict(_X264))
        codec = stream.codec_context
        codec.width, codec.height = frames[0].size
        codec.pix_fmt, codec.colorspace = "yuv420p", _BT601
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def _animation_options(frames: Sequence[Image.Image], kind: str, fps: int) -> dict[str, Any]:
    # These formats count whole ticks, so each frame ends at the tick nearest to its time.
    tick = 10 if kind == "GIF" else 1
    ends = [round(1000 * index / fps / tick) * tick for index in range(len(frames) + 1)]
    return {"save_all": True, "append_images": frames[1:], "duration": np.diff(ends).tolist(), "loop": 0}


def encode(
    frames: Sequence[Image.Image],
    suffix: str,
    fps: int | None,
    *,
    parameters: str | None = None,
    quality: int = _QUALITY,
) -> bytes:
    """An image if `fps` is None, or else a video. `parameters` is the text of `metadata.describe`."""
    file = io.BytesIO()  # given a real file, Pillow does not notice when a full disk takes part of a JPEG
    if fps is not None and suffix.lower() == ".mp4":
        _write_mp4(frames, file, fps, parameters)
    else:
        kind = Image.registered_extensions()[suffix.lower()]
        options = {} if fps is None else _animation_options(frames, kind, fps)
        frames[0].save(file, format=kind, quality=quality, **options, **_text_options(kind, parameters))
    return file.getvalue()


def save(
    frames: Sequence[Image.Image],
    path: Path,
    fps: int | None,
    replace: bool = True,
    *,
    parameters: str | None = None,
) -> Path:
    """Gives the file, which takes the next free name unless it may `replace` another."""
    data = encode(frames, path.suffix, fps, parameters=parameters)
    if not replace:
        return write_new(path, data)
    write_bytes(path, data)
    return path

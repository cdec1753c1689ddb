import dataclasses
import io
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from stretto.base.errors import UsageError
from stretto.generation import media, metadata, samplers
from stretto.generation.metadata import Settings

FRAMES = [Image.new("RGB", (16, 16), colour) for colour in ("red", "blue")]
FULL = Settings(
    "a red fox,\n(snow:1.2) 雪",
    "blur",
    steps=20,
    sampler="DPM++ 2M",
    schedule="Karras",
    flow_shift=3.0,
    guidance=7.5,
    seed=2**64 - 1,
    size=(512, 768),
    strength=0.1 + 0.2,
    frames=9,
    fps=16,
    model="v1-5, pruned",
    loras=(("ink", 0.8), ("age slider", -1e-05)),
    other={"Precision": "int8", "Note": ' "a": b,\n'},
)
PIECES = ["\n", "\r", " ", '"', "\\", ",", ":", "\0", "\ud83d", "\x85", "<lora:a:1>", "<lora:", ">"]
PIECES += ["Negative prompt:", "Negative\0prompt:", "Steps: 1, Seed: 2, Size: 8x8", ', Exact prompt: "x"']
prompts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(prompts, st.none() | prompts, st.sampled_from([Settings(), FULL]), st.sampled_from([".png", ".jpg"]))
@example("", "", Settings(), ".png")
def test_any_prompt_comes_back_exactly(prompt, negative_prompt, rest, suffix):
    made = dataclasses.replace(rest, prompt=prompt, negative_prompt=negative_prompt)
    data = media.encode(FRAMES, suffix, None, parameters=metadata.describe(made))
    assert metadata.read("--like", data) == made


@pytest.mark.parametrize(
    ("name", "fps"),
    [("a.png", None), ("a.jpg", None), ("a.webp", None), ("a.webp", 8), ("a.gif", 8), ("a.mp4", 8)],
)
def test_every_format_carries_the_settings_unless_they_are_left_out(name, fps):
    long = dataclasses.replace(FULL, prompt="雪 " * 2000)
    assert (
        metadata.read("--like", media.save(FRAMES, Path(name), fps, parameters=metadata.describe(long)))
        == long
    )
    with pytest.raises(
        UsageError, match=f"--like: must be a picture that carries its settings; got '{name}'"
    ):
        metadata.read("--like", media.save(FRAMES, Path(name), fps))


def test_a_video_whose_text_is_not_utf8_is_refused():
    data = media.encode(FRAMES, ".mp4", 8, parameters=metadata.describe(FULL))
    Path("a.mp4").write_bytes(data.replace(b"blur", b"bl\xe9r"))
    with pytest.raises(UsageError, match=r"--like: .*'utf-8' codec"):
        metadata.read("--like", Path("a.mp4"))


def test_the_text_has_automatic1111s_form():
    made = Settings("a fox", "blur", 20, "euler-a", "karras", None, 7.0, 1, (512, 768), loras=[("ink.pt", 1)])
    assert metadata.describe(made) == (
        "a fox <lora:ink:1>\nNegative prompt: blur\nSteps: 20, Sampler: Euler a, Schedule type: Karras, "
        "CFG scale: 7, Seed: 1, Size: 512x768, RNG: CPU, Emphasis: None, Software: Stretto"
    )


def test_a_prompt_too_long_for_a_jpeg_costs_the_settings_and_not_the_picture(capsys):
    data = media.encode(FRAMES, ".jpg", None, parameters=metadata.describe(Settings("fox " * 10_000)))
    assert media.read_picture("--image", data).size == (16, 16)
    assert "too long" in capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        "/home/someone/models/ink.safetensors",
        "/home/someone/ink/",
        "C:\\Users\\someone\\ink.GGUF",
        "someone/ink",
        "../../someone/ink",
        "/home/someone/hub/models--someone--ink/snapshots/0123abc",
    ],
)
def test_only_names_are_written_and_only_names_are_read(source):
    assert "someone" not in metadata.describe(Settings(model=source, loras=[(source, 1)]))
    read = metadata.parse(f"<lora:{source.replace(':', '')}:1>\nSteps: 1, Seed: 1, Model: {source}")
    assert (read.model, read.loras) == ("ink", (("ink", 1),))


THEIRS = (
    "a fox, <lora:ink:0.6:0.3> snow <lora:plain>\r\nNegative prompt: blur,\r\ntext\r\nSteps: 30, "
    "Sampler: DPM++ 2M Karras, CFG scale: 6.5, Seed: 42, Size: 512x768, Model hash: 45dee52b, Model: v1-5, "
    'Lora hashes: "ink: 12ab, Steps: 5", Version: v1.6.0\r\n'
)


@pytest.mark.parametrize(
    "comment",
    [
        b"UNICODE\0" + THEIRS.encode("utf-16-be"),
        b"UNICODE\0" + THEIRS.encode("utf-16-le"),
        b"ASCII\0\0\0" + THEIRS.encode(),
        None,
    ],
    ids=["big-endian", "little-endian", "ascii", "png"],
)
def test_other_programs_pictures_are_read(comment):
    file, exif, chunks = io.BytesIO(), Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x8769] = {0x9286: comment}
    chunks.add_itxt("parameters", THEIRS, zip=True)
    FRAMES[0].save(
        file, **{"format": "JPEG", "exif": exif} if comment else {"format": "PNG", "pnginfo": chunks}
    )
    read = metadata.read("--like", file.getvalue())
    assert (read.prompt, read.negative_prompt) == ("a fox, snow", "blur,\ntext")
    assert (read.steps, read.guidance, read.seed, read.size) == (30, 6.5, 42, (512, 768))
    assert (read.model, read.loras) == ("v1-5", (("ink", 0.6), ("plain", 1)))
    assert samplers.choose(read.sampler, read.schedule) == samplers.Sampling("dpm++", "karras")


def test_forges_distilled_guidance_is_the_guidance():
    assert metadata.parse("a fox\nSteps: 20, CFG scale: 1, Distilled CFG Scale: 3.5").guidance == 3.5


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("Steps: 1000000", "Steps must be a whole number from 1 to 1000"),
        ("Steps: 2.5", "Steps"),
        ("CFG scale: nan", "CFG scale"),
        ("Seed: " + "9" * 5000, "Seed"),
        ("Size: 512", "Size"),
        ("Size: 99999999x8", "Size"),
        ("Note: " + "a" * metadata.MAX_CHARACTERS, "at most 1,000,000 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_values_out_of_range_are_refused_by_name(pair, message):
    data = media.encode(FRAMES, ".png", None, parameters=f"a fox\nRNG: CPU, Version: 1, {pair}")
    with pytest.raises(UsageError, match=message) as error:
        metadata.read("--like", data)
    assert len(str(error.value)) < 300


@settings(max_examples=100, derandomize=True, deadline=None)
@given(prompts, prompts)
def test_any_text_is_read_or_refused(head, tail):
    try:
        read = metadata.parse(f"{head}\nSteps: 1, Seed: 2, Model: {tail}")
    except ValueError as error:
        assert str(error).startswith("its ")
    else:
        assert isinstance(read.prompt, str) and not {"/", "\\"} & set(read.model or "")

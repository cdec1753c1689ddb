"""Containers and dialects are read in place, and bad files get a quick, clear error."""

import json
import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import gguf
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from model_files import plain, write_gguf, write_safetensors
from stretto.base.errors import CommandError
from stretto.loading import files
from stretto.quantized import QuantizedTensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FOUR_BITS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
fuzz = settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def codes(rows, columns, low=0, high=256, dtype=torch.uint8):
    return torch.randint(low, high, (rows, columns), dtype=dtype, generator=torch.Generator().manual_seed(1))


def described(**description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def read_weight(companions, **metadata):
    tensors = {name if name == "scaled_fp8" else f"a.{name}": each for name, each in companions.items()}
    found = files.read(write_safetensors("w.safetensors", tensors, **metadata))
    assert list(found.tensors) == ["a.weight"]
    assert found.mappings[0].holds(found.tensors["a.weight"].stored)
    return plain(found.tensors["a.weight"])


def swizzled(scale):
    """By the index formula of cuBLAS's documentation."""
    rows, columns = scale.shape
    across = -(-columns // 4)
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    place = (row // 128 * across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    flat = torch.zeros(-(-rows // 128) * across * 512, dtype=torch.uint8)
    flat[place] = scale.view(torch.uint8)
    return flat.view(-1, across * 4)


def test_a_gguf_file_of_mixed_types_gives_the_values_of_the_gguf_package():
    kinds = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]

    def fill(writer):
        writer.add_custom_alignment(64)
        writer.add_token_list([str(each) for each in range(1000)])
        writer.add_token_scores([0.5] * 1000)

    held = write_gguf("w.gguf", {kind: noise(3, 64) for kind in kinds}, lambda name: name, "qwen3", fill)
    found = files.read("w.gguf")
    assert found.metadata["general.architecture"] == "qwen3"
    assert [found.tensors[kind].dtype for kind in kinds[:3]] == [torch.float32, torch.float16, torch.bfloat16]
    for kind, tensor in found.tensors.items():
        assert isinstance(tensor, QuantizedTensor) == kind.startswith("Q")
        assert found.mappings[0].holds(getattr(tensor, "stored", tensor))
        assert torch.equal(plain(tensor), held[kind])


def test_a_safetensors_file_gives_the_librarys_tensors_even_if_they_are_misaligned():
    tensors = {"a": noise(3, 5), "b": noise(7).bfloat16(), "c": torch.tensor(3), "d": noise(0, 2)}
    data = safetensors.torch.save(tensors)
    length = int.from_bytes(data[:8], "little")
    for pad in (0, 1):
        header = (length + pad).to_bytes(8, "little") + data[8 : 8 + length] + b" " * pad
        Path(f"{pad}.safetensors").write_bytes(header + data[8 + length :])
        found = files.read(f"{pad}.safetensors").tensors
        torch.testing.assert_close(found, tensors, atol=0, rtol=0)
        assert found["a"].data_ptr() % 4 == 0


def test_one_shard_brings_the_others():
    write_gguf("w-00001-of-00002.gguf", {"a": noise(2, 32)})
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        files.read("w-00001-of-00002.gguf")
    write_gguf("w-00002-of-00002.gguf", {"b": noise(2, 32)})
    assert list(files.read("w-00002-of-00002.gguf").tensors) == ["a", "b"]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_fp8_is_read_in_every_dialect(dtype):
    weight, scale, name = noise(6, 32).to(dtype), torch.tensor(0.25), str(dtype).removeprefix("torch.")
    rows, expected = 2.0 ** torch.arange(6), weight.float() / 4
    assert torch.equal(read_weight({"weight": weight}), weight.float())
    old = {
        "weight": weight,
        "scale_weight": scale,
        "scale_input": scale,
        "scaled_fp8": torch.zeros(2).to(dtype),
    }
    assert torch.equal(read_weight(old), expected)
    new = {"weight": weight, "weight_scale": scale, "input_scale": scale}
    assert torch.equal(read_weight(new | {"comfy_quant": described(format=name)}), expected)
    as_bytes = new | {"weight": weight.view(torch.uint8)}
    assert torch.equal(
        read_weight(as_bytes, _quantization_metadata={"layers": {"a": {"format": name}}}), expected
    )
    assert torch.equal(read_weight({"weight": weight, "weight_scale": rows}), weight.float() * rows[:, None])


@pytest.mark.parametrize(
    "settings", [{}, {"convrot": True}, {"params": {"convrot": True, "convrot_groupsize": 16}}]
)
def test_int8_is_rotated_back_if_its_description_says_so(settings):
    weight, scale = codes(5, 512, -127, 128, torch.int8), noise(5, 1).abs()
    rotation = torch.ones(1, 1)
    while settings and len(rotation) < (16 if "params" in settings else 256):
        rotation = torch.kron(rotation, (1 - 2 * torch.eye(4).flip(0)) / 2)
    expected = ((weight * scale).view(5, -1, len(rotation)) @ rotation).view(5, 512)
    description = described(format="int8_tensorwise", **settings)
    got = read_weight({"weight": weight, "weight_scale": scale, "comfy_quant": description})
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-5)


def test_mxfp8_has_its_scales_taken_out_of_their_tiles():
    weight, exponents = noise(160, 192).to(E4M3), codes(160, 6, 120, 130)
    got = read_weight(
        {"weight": weight, "weight_scale": swizzled(exponents), "comfy_quant": described(format="mxfp8")}
    )
    assert torch.equal(got, weight.float() * (2.0 ** (exponents.float() - 127)).repeat_interleave(32, 1))


def test_nvfp4_is_read_in_comfyuis_layout_and_in_black_forest_labs():
    nibbles, scale, second = codes(144, 96, 0, 16), noise(144, 6).abs().to(E4M3), torch.tensor(0.5)
    expected = FOUR_BITS[nibbles.long()] * scale.float().repeat_interleave(16, 1) * second
    even, odd = nibbles[:, ::2], nibbles[:, 1::2]
    assert torch.equal(
        read_weight({"weight": even | odd << 4, "weight_scale": scale, "weight_scale_2": second}), expected
    )
    comfy = {"weight": even << 4 | odd, "weight_scale": swizzled(scale).view(E4M3), "weight_scale_2": second}
    assert torch.equal(read_weight(comfy | {"comfy_quant": described(format="nvfp4")}), expected)


ONE = torch.tensor(1.0)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": noise(2, 32).to(E4M3), "scaled_fp8": ONE}, "scale a.weight_scale is missing"),
        ({"weight": noise(2, 32).to(E4M3), "comfy_quant": described(format="float8_e4m3fn")}, "is missing"),
        ({"weight": noise(2, 32).to(E4M3), "input_scale": ONE}, "is missing"),
        ({"weight": codes(2, 32, 0, 9, torch.int8)}, "scale a.weight_scale is missing"),
        ({"weight": codes(2, 32), "weight_scale": noise(2, 4).to(E4M3)}, "weight_scale_2 is missing"),
        ({"weight": noise(6, 32).to(E4M3), "weight_scale": noise(5)}, "does not agree with its scales"),
        (
            {"weight": codes(2, 32), "weight_scale": ONE, "comfy_quant": described(format="int3")},
            "got 'int3'",
        ),
        ({"weight": codes(2, 32), "comfy_quant": codes(1, 9)}, "must be a JSON object"),
        ({"weight": codes(2, 32), "weight.absmax": ONE}, "not one that can be read here"),
    ],
)
def test_a_weight_without_its_scale_or_in_an_unknown_format_is_refused(tensors, message):
    with pytest.raises(CommandError, match=message):
        read_weight(tensors)


def gguf_bytes(tensors=1, keys=0, body=None, sizes=(32, 2), kind=8, offset=0):
    record = struct.pack(f"<Q1sI{len(sizes)}QIQ", 1, b"w", len(sizes), *sizes, kind, offset)
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + (record if body is None else body) + bytes(128)


def array_of(kind, count):
    return gguf_bytes(0, 1, struct.pack("<Q1sIIQ", 1, b"k", 9, kind, count))


def safetensors_bytes(header=None, **changes):
    text = (
        header or json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}).encode()
    )
    return struct.pack("<Q", len(text)) + text + bytes(8)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


BAD = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "pickle": pickle.dumps(Payload()),
    "starts with b'Entry not found'": b"Entry not found",
    "header reaches byte": gguf_bytes()[:30],
    "'w' ends at byte 164, and the file has 150": gguf_bytes()[:150],
    "'w' ends at byte 1,099": gguf_bytes(offset=1 << 40),
    "ends at byte 1,412,": gguf_bytes(sizes=(1 << 60, 1 << 60)),
    "number of tensors must be at most": gguf_bytes(tensors=1 << 62),
    "number of keys must be at most": gguf_bytes(keys=1 << 62),
    "number of strings must be at most": array_of(8, 1 << 62),
    "header reaches byte 18,446": array_of(4, 1 << 62),
    "unknown type 9": array_of(9, 1),
    "rank of 'w' must be at most 5": gguf_bytes(sizes=(1,) * 9),
    "must be one of .*Q8_0.*; got number 200": gguf_bytes(kind=200),
    "must be one of .*; got IQ1_S": gguf_bytes(kind=gguf.GGMLQuantizationType.IQ1_S),
    "cannot have the shape": gguf_bytes(sizes=(31, 2)),
    "got version 50331648": b"GGUF\0\0\0\3" + bytes(32),
    "header must take at most": struct.pack("<Q", 1 << 40) + b"{}",
    "'the header' ends at byte": safetensors_bytes()[:20],
    "must be a JSON object": safetensors_bytes(b'{"a":' + b"[" * 12_000),
    "'w' ends at byte 4,000,": safetensors_bytes(shape=[10**9], data_offsets=[0, 4 * 10**9]),
    "do not agree": safetensors_bytes(shape=[3]),
    "got 'F3'": safetensors_bytes(dtype="F3"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_the_cause_in_little_memory(message):
    Path("bad").write_bytes(BAD[message])
    tracemalloc.start()
    try:
        with pytest.raises(CommandError, match=message):
            files.read("bad")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert not os.path.exists("ran")


def test_a_pipe_is_refused_without_waiting_for_it():
    os.mkfifo("pipe")
    with pytest.raises(CommandError, match="regular file"):
        files.read("pipe")


def read_or_refuse(data):
    Path("new").write_bytes(data)
    os.replace("new", "fuzzed")
    try:
        found = files.read("fuzzed")
    except CommandError:
        return
    for tensor in found.tensors.values():
        assert tensor.numel() <= 8 * len(data)
        assert not isinstance(tensor, QuantizedTensor) or plain(tensor).shape == tensor.shape


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    def fill(writer):
        writer.add_token_list(["a", "bc"])
        writer.add_custom_alignment(32)
        writer.add_array("comfy.gguf.orig_shape.a", [4, 4, 2, 2])

    path = tmp_path_factory.mktemp("valid") / "w.gguf"
    write_gguf(path, {"a": noise(2, 32), "b": noise(3)}, fill=fill)
    tensors = {"a.weight": codes(2, 16, 0, 9, torch.int8), "a.weight_scale": noise(2, 1)}
    tensors["a.comfy_quant"] = described(format="int8_tensorwise", convrot=True, convrot_groupsize=16)
    return path.read_bytes(), safetensors.torch.save(tensors)


EDGES = [struct.pack("<Q", each) for each in (0, 1, 9, 255, 1 << 31, 1 << 32, 1 << 63, (1 << 64) - 1)]
pieces = st.binary(min_size=1, max_size=2) | st.sampled_from([*EDGES, *(str(n).encode() for n in range(10))])


@fuzz
@given(
    st.integers(0, 1),
    st.lists(st.tuples(st.integers(0, 400), pieces), max_size=3),
    st.none() | st.integers(0, 400),
)
def test_a_damaged_file_is_read_within_its_bounds_or_refused(valid_files, which, edits, length):
    data = bytearray(valid_files[which])
    for at, piece in edits:
        data[at : at + len(piece)] = piece
    read_or_refuse(bytes(data[:length]))


shapes = st.sampled_from(
    [(), (0,), (1,), (4,), (4, 1), (4, 2), (4, 16), (4, 32), (128, 4), (4, 4, 2, 2), (4, 0)]
)
any_tensor = st.builds(
    lambda shape, dtype: torch.ones(shape).to(dtype),
    shapes,
    st.sampled_from([torch.float32, E4M3, torch.int8, torch.uint8]),
)
values = st.none() | st.booleans() | st.sampled_from([-4, 0, 3, 4, 16, 1 << 70, 0.5, "4", [], {}])
descriptions = st.fixed_dictionaries(
    {"format": st.sampled_from(["float8_e4m3fn", "int8_tensorwise", "mxfp8", "nvfp4"]) | values},
    optional={"convrot": values, "convrot_groupsize": values, "params": values},
)


@fuzz
@given(any_tensor, any_tensor, st.none() | any_tensor, st.none() | descriptions)
def test_any_companions_of_a_weight_are_understood_or_refused(weight, scale, second, description):
    tensors = {"a.weight": weight, "a.weight_scale": scale, "a.weight_scale_2": second}
    tensors["a.comfy_quant"] = description and described(**description)
    read_or_refuse(safetensors.torch.save({name: each for name, each in tensors.items() if each is not None}))

"""The adapters of flash-attn and SageAttention, on stand-ins with those packages' conventions and limits."""

import itertools
import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch

import attention_reference as reference
from stretto.attention import registry
from stretto.attention.dense import vendors
from stretto.platforms import builtin

HALF = torch.float16
calls = []


def _check(q, k, v, largest):
    assert q.dtype == k.dtype == v.dtype in (HALF, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[-1] == k.shape[-1] == v.shape[-1] <= largest and q.numel() and k.numel()


def _flash(q, k, v, longest_keys, softmax_scale, causal, window_size, softcap):
    """[batch, tokens, heads, size], bottom-right. A window's sides stop at the keys' length."""
    assert softmax_scale > 0
    left, right = (-1 if each >= longest_keys else each for each in window_size)
    right = 0 if causal else longest_keys if right < 0 <= left else right
    visible = reference.band(q.shape[1], k.shape[1], False, (left, right), "bottom_right")
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    output, lse = reference.attend(*heads_first, visible, scale=softmax_scale, softcap=softcap)
    return output.transpose(1, 2).to(q.dtype), lse.float().detach().nan_to_num(neginf=math.inf)


def flash_attn_func(q, k, v, *, return_attn_probs, **options):
    _check(q, k, v, 256)
    calls.append("flash")
    output, lse = _flash(q, k, v, k.shape[1], **options)
    return (output, lse, None) if return_attn_probs else output


def flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k, *, return_attn_probs, **options):
    _check(q, k, v, 256)
    assert cu_q.dtype is cu_k.dtype is torch.int32 and (max_q, max_k) == (
        cu_q.diff().max(),
        cu_k.diff().max(),
    )
    calls.append("varlen")
    spans = zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True)
    parts = [_flash(q[None, a:b], k[None, c:d], v[None, c:d], max_k, **options) for (a, b), (c, d) in spans]
    output, lse = torch.cat([each[0][0] for each in parts]), torch.cat([each[1][0] for each in parts], 1)
    return (output, lse, None) if return_attn_probs else output


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
    _check(q, k, v, 128)
    assert tensor_layout == "HND" and (not is_causal or q.shape[2] == k.shape[2])
    calls.append("sage")
    visible = reference.band(q.shape[2], k.shape[2], is_causal)
    output = reference.attend(q, k, v, visible, scale=sm_scale)[0].to(q.dtype).detach()
    k -= k.mean(2, keepdim=True)
    return output


@pytest.fixture(autouse=True)
def install(machine, monkeypatch):
    def run(name, module):
        monkeypatch.setitem(sys.modules, name, module)
        vendors.load.cache_clear()
        registry.forget()

    functions = {each.__name__: each for each in (flash_attn_func, flash_attn_varlen_func)}
    run("flash_attn", SimpleNamespace(__version__="2.8.3.post1", **functions))
    run("sageattention", SimpleNamespace(sageattn=sageattn))
    calls.clear()
    yield run
    vendors.load.cache_clear()
    registry.forget()


def on_the_cpu(name, monkeypatch):
    kind = builtin.Cuda().get_attention_backend_cls(name, 64, HALF)
    monkeypatch.setattr(kind, "device_types", ("cpu",))
    return kind()


def test_gpu_platforms_offer_the_installed_packages_under_the_same_names():
    for platform in (builtin.Cuda(), builtin.Rocm(), builtin.Dcu()):
        choose = platform.get_attention_backend_cls
        assert choose(None, 128, HALF) is choose("flash", 128, HALF) is vendors.GpuFlashAttention
        assert choose(None, 512, HALF).name == choose(None, 64, torch.float32).name == "native"
    assert builtin.Cuda().get_attention_backend_cls("sage", 128, HALF) is vendors.GpuSageAttention
    with pytest.raises(ValueError, match=r"heads of up to 128, not 160\. .* would work: flash, native"):
        builtin.Cuda().get_attention_backend_cls("sage", 160, HALF)


def test_a_package_that_is_missing_old_or_broken_is_passed_over_and_explained(install, tmp_path, monkeypatch):
    def check(said):
        assert builtin.Cuda().get_attention_backend_cls(None, 64, HALF).name == "native"
        with pytest.raises(ValueError, match=f"{said}.* would work: native"):
            builtin.Cuda().get_attention_backend_cls("flash", 64, HALF)

    install("flash_attn", SimpleNamespace(__version__="2.5.9"))
    check(r"needs flash-attn 2\.7 or later, not 2\.5\.9")
    install("flash_attn", None)
    check("the package flash-attn is not installed")
    install("flash_attn", None)
    del sys.modules["flash_attn"]
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    check(r"fails to import \(ImportError: undefined symbol\)")


@pytest.mark.parametrize(("name", "functions"), [("flash", {"flash", "varlen"}), ("sage", {"sage"})])
def test_results_follow_our_conventions_whatever_the_packages_own(name, functions, monkeypatch):
    backend = on_the_cpu(name, monkeypatch)
    for seed in range(200):
        draw = random.Random(seed)
        queries, keys = draw.choice([(9, 9), (9, 9), (4, 11), (14, 3), (1, 6), (0, 4), (4, 0)])
        query, key, value = reference.operands(draw, HALF, 1, queries, keys, sizes=(8, 20))
        sometimes = {
            "is_causal": True,
            "window": (draw.choice([-1, 2, 5]), draw.choice([-1, 1, 4])),
            "scale": draw.choice([0.1, -0.1]),
            "softcap": 2.0,
            "sinks": torch.randn(query.shape[1]),
            "attn_mask": torch.rand(queries, keys) < 0.5,
            "return_lse": True,
        }
        options = {n: v for n, v in sometimes.items() if draw.random() < (0.4 if n == "window" else 0.2)}
        is_packed = "attn_mask" not in options and seed % 2
        align = "bottom_right" if is_packed else draw.choice(["top_left", "bottom_right"])
        visible = reference.band(queries, keys, "is_causal" in options, options.get("window"), align)
        numeric = {each: options.get(each) for each in ("scale", "softcap", "sinks")}
        output, lse = reference.attend(query, key, value, visible & options.get("attn_mask", True), **numeric)
        before = key.clone()
        if is_packed:
            twice = (each[0].transpose(0, 1).repeat(2, 1, 1) for each in (query, key, value))
            result = backend.packed(*twice, [0, queries, 2 * queries], [0, keys, 2 * keys], **options)
            output, lse = output[0].transpose(0, 1).repeat(2, 1, 1), lse[0].repeat(1, 2)
        else:
            result = backend(query, key, value, enable_gqa=True, align=align, **options)
        if "return_lse" in options:
            result, result_lse = result
            reference.assert_near(result_lse, lse, torch.float32)
        reference.assert_near(result, output, HALF)
        assert torch.equal(key, before)
    assert set(calls) == functions and len(calls) > 15


def test_gradients_that_a_package_lacks_come_from_pytorch(monkeypatch):
    x = torch.randn(1, 2, 9, 8).half().requires_grad_()
    flash, sage = on_the_cpu("flash", monkeypatch), on_the_cpu("sage", monkeypatch)
    assert sage(x, x, x).requires_grad and flash(x, x, x, return_lse=True)[1].requires_grad
    torch.vmap(lambda each: flash(each, each, each, softcap=2.0))(x)
    assert not calls
    assert flash(x, x, x).requires_grad and calls == ["flash"]

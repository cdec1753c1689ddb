"""ONNX Runtime with static shapes, fused attention and all graph optimisations: at fp32 and static int8."""

import time
from pathlib import Path
from typing import Any
from unittest import mock

import onnxruntime as ort

from stretto.bench.cache import Entry
from stretto.bench.engines import Call, Engine
from stretto.bench.engines.saturation import needs_seven_bit_weights, weight_type
from stretto.bench.inputs import make_inputs
from stretto.bench.job import Job
from stretto.bench.rows import PACKAGES

ort.disable_telemetry_events()

_CALIBRATION_SEED = 1


def _entry(job: Job, part: str, quantised: bool) -> Entry:
    return Entry(
        job, f"onnxruntime-{part}-{job.shape.label}-{weight_type(job, quantised)}", PACKAGES["onnxruntime"]
    )


def _fused_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Attention as `MultiHeadAttention`, which has a flash kernel; the default export is unfused."""
    import torch

    heads = query.shape[1]
    inputs = [x.transpose(1, 2).flatten(2) for x in (query, key, value)]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, torch.finfo(query.dtype).min)
        bias = attn_mask[(None,) * (4 - attn_mask.ndim)].expand(-1, -1, query.shape[2], -1)
        inputs += [None, None, bias]
    merged = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        inputs,
        {"num_heads": heads, "unidirectional": int(is_causal)} | ({"scale": float(scale)} if scale else {}),
        dtype=query.dtype,
        shape=inputs[0].shape,
        version=1,
    )
    return merged.unflatten(2, (heads, -1)).transpose(1, 2)


def _squeeze(tensor: Any, dim: Any = None) -> Any:
    """PyTorch ignores a dimension that is not 1, and the exported model would refuse to load."""
    import torch

    if dim is None:
        return torch.squeeze(tensor)
    return tensor if isinstance(dim, int) and tensor.shape[dim] != 1 else torch.squeeze(tensor, dim)


def _masked_fill(tensor: Any, mask: Any, value: Any) -> Any:
    """ONNX Runtime has no `Where` for booleans."""
    import torch

    if tensor.dtype != torch.bool:
        return torch.masked_fill(tensor, mask, value)
    return tensor | mask if value else tensor & ~mask


def _convert(job: Job, part: str, folder: Path) -> dict[str, Any]:
    import torch

    from stretto.bench import workload
    from stretto.bench.engines import rewrites

    module = workload.load_part(job, part).float()  # its CPU provider has no half products
    rewrites.apply(module.model)
    started = time.perf_counter()
    with (
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention),
        mock.patch("torch.Tensor.squeeze", _squeeze),
        mock.patch("torch.Tensor.masked_fill", _masked_fill),
    ):
        torch.onnx.export(
            module,
            workload.tensors(job.model, part, job.shape),
            folder / "model.onnx",
            input_names=list(make_inputs(job.model, part, job.shape)),
            external_data=True,
            dynamo=True,
        )
    return {"seconds": time.perf_counter() - started}


def _quantise(job: Job, part: str, folder: Path) -> dict[str, Any]:
    from onnxruntime import quantization

    samples = iter([make_inputs(job.model, part, job.shape, _CALIBRATION_SEED)])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(samples, None)

    started = time.perf_counter()
    quantization.quantize_static(
        _entry(job, part, False).folder / "model.onnx",
        folder / "model.onnx",
        Samples(),
        op_types_to_quantize=["Conv", "MatMul", "Gemm"],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=needs_seven_bit_weights(job),
        use_external_data_format=True,
    )
    return {"seconds": time.perf_counter() - started}


class OnnxRuntime(Engine):
    @classmethod
    def export(cls, job: Job, part: str) -> list[dict[str, Any]]:
        if job.isa != "native":
            raise RuntimeError(f"ONNX Runtime has no setting that limits it to {job.isa}")
        records = [_entry(job, part, False).ensure(lambda folder: _convert(job, part, folder))]
        if job.row.precision == "int8":
            records.append(_entry(job, part, True).ensure(lambda folder: _quantise(job, part, folder)))
        return records

    def start(self) -> Call:
        job, options = self.job, ort.SessionOptions()
        options.intra_op_num_threads = job.threads
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        path = _entry(job, self.part, job.row.precision == "int8").folder / "model.onnx"
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        inputs = make_inputs(job.model, self.part, job.shape, dtype=job.dtype)
        return lambda: session.run(None, inputs)[0]

    def arithmetic(self) -> dict[str, float]:
        return {"int8" if self.job.row.precision == "int8" else "float32": 1.0}


ENGINE = OnnxRuntime

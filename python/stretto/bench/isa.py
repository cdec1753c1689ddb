"""The limits of `--isa`, under which one CPU stands in for an older one in every library."""

from typing import NamedTuple

NATIVE = "native"


class Limit(NamedTuple):
    needs: str  # features go by the names of STRETTO_DISABLE_CPU_FEATURES
    hides: str
    vectors: str
    onednn: str  # read both by PyTorch and by OpenVINO
    mkl: str


_AVX512 = "avx512,avx512_vnni,avx512_bf16,amx"
LIMITS = {
    "avx2": Limit("avx2", f"avx_vnni,{_AVX512}", "avx2", "AVX2", "AVX2"),
    "avx2-vnni": Limit("avx_vnni", _AVX512, "avx2", "AVX2_VNNI", "AVX2_E1"),
    "avx512-vnni": Limit("avx512_vnni", "avx512_bf16,amx", "avx512", "AVX512_CORE_VNNI", "AVX512_E1"),
}


def variables(isa: str) -> dict[str, str]:
    """Each library's documented setting."""
    if isa == NATIVE:
        return {}
    limit = LIMITS[isa]
    return {
        "STRETTO_ISA": limit.vectors,
        "STRETTO_DISABLE_CPU_FEATURES": limit.hides,
        "ATEN_CPU_CAPABILITY": limit.vectors,
        "ONEDNN_MAX_CPU_ISA": limit.onednn,
        "MKL_ENABLE_INSTRUCTIONS": limit.mkl,
    }

// Compiled once for each instruction set, with STRETTO_TARGET as its name.

#include "cpu/rows/fp8_simd.h"
#include "cpu/rows/logfmt_simd.h"
#include "cpu/rows/sum_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

extern const RowKernels kRowKernels;
constinit const RowKernels kRowKernels = {
    .stream = stream,
    .fence = fence,
    .sum = sum_rows,
    .convert_sums = convert_sums,
    .to_fp8 = to_fp8,
    .to_logfmt = to_logfmt,
    .from_logfmt = from_logfmt,
};

}  // namespace stretto::cpu::STRETTO_TARGET

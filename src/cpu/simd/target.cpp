// Compiled once for each instruction set, with STRETTO_TARGET as its name.

#include "cpu/attention/decode_simd.h"
#include "cpu/conv/depthwise_simd.h"
#include "cpu/conv/winograd_simd.h"
#include "cpu/matmul/kernels/make_simd.h"
#include "cpu/matmul/kernels/thin_simd.h"
#include "cpu/norm/norm_simd.h"
#include "cpu/pointwise/convert_simd.h"
#include "cpu/pointwise/map_simd.h"
#include "cpu/pointwise/rotary_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

constexpr MatmulKernel kFloat32 = register_kernel<FloatMath>("float32");

extern const Microkernels kMicrokernels;
constinit const Microkernels kMicrokernels = {
    .isa = STRETTO_TARGET_NAME,
    .lanes = kLanes,
    .panel_width = int64_t{kPanelVectors} * kLanes,
    .float32 = &kFloat32,
    .convert = convert,
    .store = store_rows,
    .map = map,
    .multiply_thin = multiply_thin,
    .depthwise = depthwise,
    .column_moments = column_moments,
    .add_relative_squares = add_relative_squares,
    .apply_affine = apply_affine,
    .layer_norm = layer_norm,
    .rms_norm = rms_norm,
    .rotary = rotary,
    .softmax = softmax,
    .sum = sum,
    .decode = decoding::step,
    .add_scaled = decoding::add_scaled,
    .quantise_row = decoding::quantise_row,
    .winograd = {winograd_scheme<2, false>(), winograd_scheme<4, false>(), winograd_scheme<6, false>(),
                 winograd_scheme<2, true>(), winograd_scheme<4, true>(), winograd_scheme<6, true>(),
                 column_scheme<2>(), column_scheme<4>(), column_scheme<6>()},
    .read_through = decoding::read_through,
};

}  // namespace stretto::cpu::STRETTO_TARGET

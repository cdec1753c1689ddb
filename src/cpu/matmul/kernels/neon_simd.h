// Arm's dot product. NEON's widening int16 multiply-add only matches float32's rate, so it has no kernel.
#pragma once

#include "cpu/matmul/kernels/registers_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

struct SignedInt8Math : IntegerMath<Element::kInt8> {
  static STRETTO_INLINE Ints madd(Ints sum, Vec left, Vec right) {
    return vdotq_s32(sum, vreinterpretq_s8_f32(left), vreinterpretq_s8_f32(right));
  }
};

}  // namespace stretto::cpu::STRETTO_TARGET

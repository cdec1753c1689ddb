#pragma once

#include "cpu/dot/narrow_simd.h"
#include "cpu/gemm/multiply_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

template <class Math, int64_t kWordMultiple = 1>
constexpr Dot make_dot(const char* instruction, void (*product)(const Product&), int64_t rows_at_once,
                       double speedup) {
  constexpr DotType kIntegerType = Math::kGroup == 2 ? DotType::kInt16 : DotType::kInt8;
  Dot dot{instruction,
          Math::kInteger ? kIntegerType : DotType::kBfloat16,
          Math::kGroup,
          kWordMultiple,
          rows_at_once,
          speedup,
          narrow_rows<Math, kWordMultiple>,
          narrow_panel<Math>,
          product,
          nullptr,
          nullptr};
  if constexpr (!Math::kInteger) dot.softmax_step = paired_softmax_step<Math>;
  return dot;
}

template <class Math>
constexpr Dot make_register_dot(const char* instruction, double speedup = Math::kGroup) {
  Dot dot = make_dot<Math>(instruction, multiply<Math>, int64_t{4} * kStripRows, speedup);
  if constexpr (Math::kInteger) {
    dot.weigh_directly = weigh_directly<Math, RoughWeights>;
  } else {
    dot.weigh_directly = weigh_directly<Math, PairedWeights<Math, RoughWeights>>;
  }
  return dot;
}

}  // namespace stretto::cpu::STRETTO_TARGET

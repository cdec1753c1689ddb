// A few values far above the rest, as after a GELU, waste most of int8's range. An orthogonal transform of
// both sides along the depth leaves their product unchanged, and spreads each such value over 16 vectors.
#pragma once

#include "cpu/simd/vec.h"

namespace stretto::cpu::STRETTO_TARGET {

constexpr int kRotatedVectors = 16;

/// Each lane's neighbour at the distance kDistance.
template <int kDistance, class V, int... kLane>
STRETTO_INLINE V partners(V x, std::integer_sequence<int, kLane...> /*all*/) {
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
}

/// The Hadamard transform across a vector's lanes, unscaled.
template <int kDistance = 1, class V, int... kLane>
STRETTO_INLINE V mix_lanes(V x, std::integer_sequence<int, kLane...> all) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const V signs = {((kLane & kDistance) == 0 ? 1.0F : -1.0F)...};
    return mix_lanes<2 * kDistance>(fma(x, signs, partners<kDistance>(x, all)), all);
  }
}

/// The orthonormal Hadamard transform of each run of kSize vectors, in place; then of shorter runs in what is
/// left, down to single vectors.
template <int kSize = kRotatedVectors>
void rotate(float* row, int64_t depth) {
  for (; depth >= kSize * kLanes; depth -= kSize * kLanes, row += kSize * kLanes) {
    Vec x[kSize];
    STRETTO_UNROLL for (int i = 0; i < kSize; ++i) x[i] =
        mix_lanes(load(row + i * kLanes), std::make_integer_sequence<int, kLanes>());
    STRETTO_UNROLL for (int half = 1; half < kSize; half *= 2) {
      STRETTO_UNROLL for (int i = 0; i < kSize; ++i) {
        if ((i & half) != 0) continue;
        const Vec sum = x[i] + x[i + half];
        x[i + half] = x[i] - x[i + half];
        x[i] = sum;
      }
    }
    STRETTO_UNROLL for (int i = 0; i < kSize; ++i)
        store(row + i * kLanes, x[i] * (1 / __builtin_sqrtf(kSize * kLanes)));
  }
  if constexpr (kSize > 1) rotate<kSize / 2>(row, depth);
}

}  // namespace stretto::cpu::STRETTO_TARGET

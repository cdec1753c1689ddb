#pragma once

#include "cpu/simd/vec.h"

namespace stretto::cpu::STRETTO_TARGET {

/// (-second, first) for each pair of `x`, which was loaded from column `c` of `row`.
template <class V, int... kLane>
STRETTO_INLINE V quarter_turn(V x, const float* row, int64_t c,
                              std::integer_sequence<int, kLane...> /*all*/) {
  if constexpr (kLanes == 1) {
    return c % 2 == 0 ? -row[c + 1] : row[c - 1];
  } else {
    return __builtin_shufflevector(x, x, (kLane ^ 1)...) * V{(kLane % 2 == 0 ? -1.0F : 1.0F)...};
  }
}

inline void rotary(const Tile* args, bool halves, const Block& to) {
  const int64_t half = to.cols / 2;
  for (int64_t r = 0; r < to.rows; ++r) {
    const float* from = args[0].data + r * args[0].pitch;
    const float* cosines = args[1].data + r * args[1].pitch;
    const float* sines = args[2].data + r * args[2].pitch;
    float* row = to.data + r * to.pitch;
    for_each_vector(halves ? half : 0, [&](int64_t c, int64_t lanes) {
      const Vec low = load(from + c, lanes);
      const Vec high = load(from + half + c, lanes);
      store(row + c, fma(-high, load(sines + c, lanes), low * load(cosines + c, lanes)), lanes);
      store(row + half + c, fma(low, load(sines + half + c, lanes), high * load(cosines + half + c, lanes)),
            lanes);
    });
    for_each_vector(halves ? 0 : to.cols, [&](int64_t c, int64_t lanes) {
      const Vec x = load(from + c, lanes);
      const Vec turned = quarter_turn(x, from, c, std::make_integer_sequence<int, kLanes>());
      store(row + c, fma(turned, load(sines + c, lanes), x * load(cosines + c, lanes)), lanes);
    });
  }
}

}  // namespace stretto::cpu::STRETTO_TARGET

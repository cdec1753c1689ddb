// Turning floats into scaled integers.
#pragma once

#include "cpu/simd/functions.h"

namespace stretto::cpu::STRETTO_TARGET {

// Only two full-scale int16 products fit an int32. So both sides are held to this L2 norm, and by
// Cauchy-Schwarz no sum can overflow; the 340 that are left to sqrt(2^31) cover the rounding.
constexpr float kInt16Norm = 46000;
// Two such int16 can be added.
constexpr float kHalfInt16Peak = 16383;

/// The largest magnitude, and the sum of squares, of what was added.
struct Spread {
  Vec peak = splat(0);
  Vec squares = splat(0);

  STRETTO_INLINE void add(Vec x) {
    peak = max(abs(x), peak);
    squares = fma(x, x, squares);
  }
  STRETTO_INLINE void add(const Spread& other) {
    peak = max(other.peak, peak);
    squares += other.squares;
  }
  /// The L2 norm of `count` numbers, or a bound on it if their squares are out of range.
  [[nodiscard]] STRETTO_INLINE Vec norm(int64_t count) const {
    const Vec bound = peak * __builtin_sqrtf(static_cast<float>(count));
    return squares > 1e-30F ? min(sqrt(squares), bound) : bound;
  }
  /// A step that can be divided by; NaN if any number was NaN.
  [[nodiscard]] STRETTO_INLINE Vec usable(Vec step) const {
    return squares <= kInfinity ? max(splat(1e-37F), step) : squares;
  }
};

/// The step of the integers, kGroup to a word and at most `peak`, that stand for numbers of this spread.
/// A step that is a power of two costs half a bit, but then all bfloat16 of 128 steps or more stay exact.
template <int kGroup>
STRETTO_INLINE Vec step_for(const Spread& spread, int64_t depth, float peak, bool power_of_two = false) {
  Vec step = spread.peak * (1 / peak);
  if constexpr (kGroup == 2) step = max(spread.norm(depth) * (1 / kInt16Norm), step);
  if (power_of_two) step = from_bits((bits_of(min(step, splat(kInfinity))) + 0x7fffff) & 0x7f800000);
  return spread.usable(step);
}

/// The nearest integer to x * factor, in the low 22 bits.
STRETTO_INLINE Ints quantise(Vec x, Vec factor) { return bits_of(fma(x, factor, splat(kRounder))); }

/// The low bits of each of `parts`, side by side from the low end of a word.
template <int kGroup>
STRETTO_INLINE Ints pack_word(const Ints* parts) {
  constexpr int kBits = 32 / kGroup;
  Ints word = parts[kGroup - 1];
  STRETTO_UNROLL for (int i = kGroup - 2; i >= 0; --i) word = word << kBits | (parts[i] & ((1 << kBits) - 1));
  return word;
}

/// Every second `Part` of `low`, and then of `high`.
template <class Part, class V, int... kIndex>
STRETTO_INLINE V even_parts(V low, V high, std::integer_sequence<int, kIndex...> /*all*/) {
  typedef Part Parts __attribute__((vector_size(sizeof(V))));  // NOLINT(modernize-use-using): GCC needs it
  return __builtin_bit_cast(V, __builtin_shufflevector(__builtin_bit_cast(Parts, low),
                                                       __builtin_bit_cast(Parts, high), (2 * kIndex)...));
}

/// The low bits of all lanes of kGroup vectors, in their order.
template <int kGroup, class V>
STRETTO_INLINE V pack_run(const V* parts) {
  if constexpr (kGroup == 2) {
    return even_parts<int16_t>(parts[0], parts[1], std::make_integer_sequence<int, 2 * kLanes>());
  } else {
    return even_parts<int8_t>(pack_run<2>(parts), pack_run<2>(parts + 2),
                              std::make_integer_sequence<int, 4 * kLanes>());
  }
}

}  // namespace stretto::cpu::STRETTO_TARGET

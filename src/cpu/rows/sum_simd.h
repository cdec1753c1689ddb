#pragma once

#include "cpu/rows/bytes_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

/// 2 * kLanes elements, in an order that suits their type.
struct Pair {
  Vec first;
  Vec second;
};

template <class Type>
STRETTO_INLINE Pair read_pair(Type /*type*/, const typename Type::Element* from) {
  return {Type::read(from), Type::read(from + kLanes)};
}

/// The even elements and the odd ones, which needs no shuffle.
STRETTO_INLINE Pair read_pair(Bfloat16 /*type*/, const uint16_t* from) {
  const Ints bits = load_bits(from);
  return {from_bits(bits << 16), from_bits(bits & ~0xffff)};
}

template <bool kStreaming>
STRETTO_INLINE void write_pair(Float32 /*type*/, float* to, Pair pair) {
  store_bits<kStreaming>(to, bits_of(pair.first));
  store_bits<kStreaming>(to + kLanes, bits_of(pair.second));
}

template <bool kStreaming>
STRETTO_INLINE void write_pair(Float16 /*type*/, uint16_t* to, Pair pair) {
  uint16_t halves[2 * kLanes];
  store_float16(halves, pair.first);
  store_float16(halves + kLanes, pair.second);
  store_bits<kStreaming>(to, load_bits(halves));
}

template <bool kStreaming>
STRETTO_INLINE void write_pair(Bfloat16 /*type*/, uint16_t* to, Pair pair) {
  const auto rounded = [](Vec x) {
    const Ints bits = bits_of(x == x ? x : splat(__builtin_nanf("")));  // NOLINT(misc-redundant-expression)
    return bits + 0x7fff + ((bits >> 16) & 1);
  };
  store_bits<kStreaming>(to, ((rounded(pair.first) >> 16) & 0xffff) | (rounded(pair.second) & ~0xffff));
}

template <class Type, bool kWeighted, bool kStreaming>
void sum_as(const RowSum sum) {
  using Element = typename Type::Element;
  constexpr int kPairs = 4;  // eight sums hide the additions' latency
  constexpr int64_t kStep = kPairs * 2 * kLanes;
  const auto add = [&](Pair* totals, const Element* from, int64_t row) {
    STRETTO_UNROLL for (int i = 0; i < kPairs; ++i) {
      Pair term = read_pair(Type{}, from + i * 2 * kLanes);
      if constexpr (kWeighted) term = {term.first * sum.weights[row], term.second * sum.weights[row]};
      totals[i] = {totals[i].first + term.first, totals[i].second + term.second};
    }
  };
  auto* to = static_cast<Element*>(sum.to);
  int64_t c = 0;
  for (; c + kStep <= sum.cols; c += kStep) {
    Pair totals[kPairs];
    STRETTO_UNROLL for (Pair& total : totals) total = {splat(0), splat(0)};
    for (int64_t row = 0; row < sum.count; ++row) {
      const Element* from = static_cast<const Element*>(sum.rows[row]) + c;
      STRETTO_UNROLL for (int64_t line = 0; line + kLineBytes <= kStep * int64_t{sizeof(Element)};
                          line += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const char*>(from) + line + kPrefetchBytes);
      }
      add(totals, from, row);
    }
    STRETTO_UNROLL for (int i = 0; i < kPairs; ++i)
        write_pair<kStreaming>(Type{}, to + c + i * 2 * kLanes, totals[i]);
  }
  if (c == sum.cols) return;
  const int64_t bytes = (sum.cols - c) * sizeof(Element);
  Pair totals[kPairs] = {};
  Element padded[kStep] = {};
  for (int64_t row = 0; row < sum.count; ++row) {
    __builtin_memcpy(padded, static_cast<const Element*>(sum.rows[row]) + c, bytes);
    add(totals, padded, row);
  }
  for (int i = 0; i < kPairs; ++i) write_pair<false>(Type{}, padded + i * 2 * kLanes, totals[i]);
  __builtin_memcpy(to + c, padded, bytes);
}

inline void sum_rows(const RowSum& sum) {
  with_type(sum.dtype, [&]<class Type>(Type) {
    if (sum.weights != nullptr) return sum_as<Type, true, false>(sum);
    const bool streaming = sum.streaming && reinterpret_cast<uintptr_t>(sum.to) % sizeof(Vec) == 0;
    return streaming ? sum_as<Type, false, true>(sum) : sum_as<Type, false, false>(sum);
  });
}

inline void convert_sums(const float* from, int64_t cols, DType dtype, void* to) {
  if (dtype == DType::kFloat32) {
    __builtin_memcpy(to, from, cols * sizeof(float));
  } else {
    store_rows({const_cast<float*>(from), 0, 1, cols}, dtype, to, 0);
  }
}

}  // namespace stretto::cpu::STRETTO_TARGET

#pragma once

#include "cpu/pointwise/convert_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

/// kVectors vectors of one pixel's channels, of which the last has `last` lanes.
template <class Type, int kVectors>
STRETTO_INLINE void depthwise_vectors(const DepthwiseLine& in, const int64_t* columns, int64_t c,
                                      int64_t last, float* to) {
  const auto lanes = [&](int v) { return v + 1 == kVectors ? last : kLanes; };
  Vec sums[kVectors];
  STRETTO_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
      in.bias != nullptr ? load(in.bias + c + v * kLanes, lanes(v)) : splat(0);
  const float* filters = in.filters.data + c;
  for (int64_t i = 0; i < in.line_count; ++i) {
    const auto* line = static_cast<const typename Type::Element*>(in.lines[i]);
    for (int64_t j = 0; j < in.taps; ++j, filters += in.filters.pitch) {
      const int64_t column = columns[j * in.dilation];
      if (line == nullptr || column < 0) continue;
      STRETTO_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
          fma(read<Type>(line + column + c + v * kLanes, lanes(v)), load(filters + v * kLanes), sums[v]);
    }
  }
  STRETTO_UNROLL for (int v = 0; v < kVectors; ++v) store(to + c + v * kLanes, sums[v], lanes(v));
}

inline void depthwise(const DepthwiseLine& shared) {
  constexpr int kVectors = 8;  // enough sums to hide their latency
  const DepthwiseLine in = shared;
  with_float_type(in.dtype, [&]<class Type>(Type /*type*/) {
    for (int64_t x = 0; x < in.to.rows; ++x) {
      const int64_t* columns = in.columns + x * in.stride;
      float* to = in.to.data + x * in.to.pitch;
      int64_t c = 0;
      for (; c + kVectors * kLanes <= in.to.cols; c += kVectors * kLanes)
        depthwise_vectors<Type, kVectors>(in, columns, c, kLanes, to);
      for (; c < in.to.cols; c += kLanes) depthwise_vectors<Type, 1>(in, columns, c, in.to.cols - c, to);
    }
  });
}

}  // namespace stretto::cpu::STRETTO_TARGET

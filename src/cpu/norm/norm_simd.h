#pragma once

#include "cpu/pointwise/convert_simd.h"
#include "cpu/simd/functions.h"

namespace stretto::cpu::STRETTO_TARGET {

/// The sum of term(x[i]). Partial sums over blocks keep the error small on long rows.
template <class Term>
STRETTO_INLINE float sum_of(const float* x, int64_t count, Term term) {
  constexpr int64_t kBlock = 128 * kLanes;
  const int64_t whole = count / kLanes * kLanes;
  double total = 0;
  for (int64_t start = 0; start < whole; start += kBlock) {
    const int64_t end = least(whole, start + kBlock);
    Vec even = splat(0);
    Vec odd = splat(0);
    int64_t i = start;
    for (; i + kLanes < end; i += 2 * kLanes) {
      even += term(load(x + i));
      odd += term(load(x + i + kLanes));
    }
    if (i < end) even += term(load(x + i));
    total += sum_lanes(even + odd);
  }
  if (whole < count) {
    float tail[kLanes];
    store(tail, term(load_part(x + whole, count - whole)));
    total += sum_lanes(load_part(tail, count - whole));
  }
  return static_cast<float>(total);
}

inline float sum(const float* x, int64_t count) {
  return sum_of(x, count, [](Vec v) { return v; });
}

template <class Type>
void column_moments_of(const Source& source, int64_t rows, int64_t cols, float* sums, float* squares) {
  const auto* x = static_cast<const typename Type::Element*>(source.data);
  const int64_t pitch = source.row_stride;
  constexpr int64_t kRowsAtOnce = 4;  // few enough streams for the hardware's prefetcher
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int64_t end = least(rows, first + kRowsAtOnce);
    for_each_vector(cols, [&](int64_t c, int64_t lanes) {
      const Vec pivot = read<Type>(x + c, lanes);
      Vec total = first == 0 ? splat(0) : load(sums + c, lanes);
      Vec square = first == 0 ? splat(0) : load(squares + c, lanes);
      for (int64_t r = first; r < end; ++r) {
        const Vec offset = read<Type>(x + r * pitch + c, lanes) - pivot;
        total += offset;
        square = fma(offset, offset, square);
      }
      store(sums + c, total, lanes);
      store(squares + c, square, lanes);
    });
  }
}

inline void column_moments(const Source& x, int64_t rows, int64_t cols, float* sums, float* squares) {
  with_float_type(x.dtype,
                  [&]<class Type>(Type /*type*/) { column_moments_of<Type>(x, rows, cols, sums, squares); });
}

inline int64_t add_relative_squares(const float* x, int64_t count, float* sums) {
  const float mean = sum_of(x, count, [](Vec v) { return v * v; }) / static_cast<float>(count);
  const bool is_usable = mean > 1e-35F && mean < kInfinity;  // nor NaN
  if (!is_usable) return count;
  const float scale = 1 / mean;
  for_each_vector(count, [&](int64_t c, int64_t lanes) {
    const Vec v = load(x + c, lanes);
    store(sums + c, fma(v * v, splat(scale), load(sums + c, lanes)), lanes);
  });
  const float limit = mean * 0x1p-16F;
  return static_cast<int64_t>(sum_of(x, count, [&](Vec v) { return v * v < limit ? splat(1) : splat(0); }));
}

inline void apply_affine(const Source& x, const Affine& affine, const Block& to) {
  with_float_type(x.dtype, [&]<class Type>(Type /*type*/) {
    for (int64_t r = 0; r < to.rows; ++r) {
      const auto* from = static_cast<const typename Type::Element*>(x.data) + r * x.row_stride;
      float* row = to.data + r * to.pitch;
      for_each_vector(to.cols, [&](int64_t c, int64_t lanes) {
        const Vec v =
            fma(read<Type>(from + c, lanes), load(affine.scale + c, lanes), load(affine.shift + c, lanes));
        store(row + c, affine.silu ? silu(v) : v, lanes);
      });
    }
  });
}

inline void layer_norm(const Tile& x, const float* weight, const float* bias, float eps, const Block& to) {
  const auto count = static_cast<float>(to.cols);
  for (int64_t r = 0; r < to.rows; ++r) {
    const float* from = x.data + r * x.pitch;
    float* row = to.data + r * to.pitch;
    const float mean = sum(from, to.cols) / count;
    const float variance = sum_of(from, to.cols, [&](Vec v) { return (v - mean) * (v - mean); }) / count;
    const float scale = 1 / __builtin_sqrtf(variance + eps);
    for_each_vector(to.cols, [&](int64_t c, int64_t lanes) {
      Vec v = (load(from + c, lanes) - mean) * scale;
      if (weight != nullptr) v *= load(weight + c, lanes);
      if (bias != nullptr) v += load(bias + c, lanes);
      store(row + c, v, lanes);
    });
  }
}

inline void rms_norm(const Tile& x, float eps, float floor, const Block& to) {
  const float share = 1 / static_cast<float>(to.cols);
  for (int64_t r = 0; r < to.rows; ++r) {
    const float* from = x.data + r * x.pitch;
    float* row = to.data + r * to.pitch;
    const float root = __builtin_sqrtf(sum_of(from, to.cols, [](Vec v) { return v * v; }) * share + eps);
    const float scale = 1 / (root < floor ? floor : root);
    for_each_vector(to.cols,
                    [&](int64_t c, int64_t lanes) { store(row + c, load(from + c, lanes) * scale, lanes); });
  }
}

inline void softmax(const Tile& x, const Block& to) {
  for (int64_t r = 0; r < to.rows; ++r) {
    const float* from = x.data + r * x.pitch;
    float* row = to.data + r * to.pitch;
    Vec maxima = splat(-kInfinity);
    int64_t i = 0;
    for (; i + kLanes <= to.cols; i += kLanes) maxima = max(load(from + i), maxima);
    for (; i < to.cols; ++i) maxima = max(splat(from[i]), maxima);
    const float maximum = max_lanes(maxima);
    for_each_vector(to.cols, [&](int64_t c, int64_t lanes) {
      store(row + c, exp2((load(from + c, lanes) - maximum) * kLog2E), lanes);
    });
    const float scale = 1 / sum(row, to.cols);
    for_each_vector(to.cols,
                    [&](int64_t c, int64_t lanes) { store(row + c, load(row + c, lanes) * scale, lanes); });
  }
}

}  // namespace stretto::cpu::STRETTO_TARGET

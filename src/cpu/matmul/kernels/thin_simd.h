// Products of a few rows with weights that stream from memory. Vectors run along the depth, so the weights
// need no packing and the rows no padding.
#pragma once

#include "cpu/matmul/operands.h"
#include "cpu/pointwise/convert_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

// As many sums as the packed product's tile has. AVX2 has registers left for only three weights.
constexpr int kDotCols = kPanelVectors == 2 ? 3 : 4;
constexpr int kDotRows = kStripRows * kPanelVectors / kDotCols;

// Far enough to cover the wait for memory, and near enough to stay in the level 1 cache.
constexpr int64_t kLeastLead = 512;

/// A tile's columns lie `spacing` apart, and the next tile takes their neighbours. Each column thus reads one
/// long run of memory, which a core fetches half as fast again as a single run or many short ones.
struct Stripes {
  int64_t first;
  int64_t spacing;
  int64_t lead;  ///< bytes from a row's start to what is fetched now
  int64_t pace;  ///< bytes for each vector of depth
};

/// `rows` rows from `row` times kCols weights. Past the last weights, it repeats them.
template <class Type, int kRows, int kCols>
void dot_tile(const ThinProduct& product, int64_t row, int64_t rows, Stripes& stripes) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return dot_tile<Type, kRows - 1, kCols>(product, row, rows, stripes);
  }
  using Element = typename Type::Element;
  const Element* weights[kCols];
  STRETTO_UNROLL for (int c = 0; c < kCols; ++c) {
    weights[c] = static_cast<const Element*>(product.weights.data) +
                 least(stripes.first + c * stripes.spacing, product.c.cols - 1) * product.weights.row_stride;
  }
  const int64_t pitch = product.a.pitch;
  const int64_t depth = product.depth;
  const float* a = product.a.data + row * pitch;
  int64_t lead = stripes.lead;
  const int64_t pace = stripes.pace;
  Vec sums[kRows][kCols] = {};
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes, lead += pace) {
    STRETTO_UNROLL for (int c = 0; c < kCols; ++c)
        __builtin_prefetch(reinterpret_cast<const char*>(weights[c]) + lead);
    Vec columns[kCols];
    STRETTO_UNROLL for (int c = 0; c < kCols; ++c) columns[c] = Type::read(weights[c] + k);
    STRETTO_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec x = load(a + r * pitch + k);
      STRETTO_UNROLL for (int c = 0; c < kCols; ++c) sums[r][c] = fma(x, columns[c], sums[r][c]);
    }
  }
  stripes.lead = lead;

  constexpr int kReduced = (kRows * kCols + kLanes - 1) / kLanes * kLanes;
  Vec all[kReduced] = {};
  STRETTO_UNROLL for (int r = 0; r < kRows; ++r) {
    STRETTO_UNROLL for (int c = 0; c < kCols; ++c) all[r * kCols + c] = sums[r][c];
  }
  for (int c = 0; k < depth && c < kCols; ++c) {
    const Vec column = read_some<Type>(weights[c] + k, 1, depth - k);
    for (int r = 0; r < kRows; ++r)
      all[r * kCols + c] = fma(load(a + r * pitch + k, depth - k), column, all[r * kCols + c]);
  }
  float totals[kReduced];
  for (int i = 0; i < kReduced; i += kLanes)
    store(totals + i, reduce_each(all + i, [](Vec x, Vec y) { return x + y; }));
  STRETTO_UNROLL for (int c = 0; c < kCols; ++c) {
    const int64_t col = stripes.first + c * stripes.spacing;
    if (col >= product.c.cols) break;
    STRETTO_UNROLL for (int r = 0; r < kRows; ++r) product.c.data[(row + r) * product.c.pitch + col] =
        totals[r * kCols + c];
  }
}

template <class Type, int kRows, int kCols>
void dot_tiles(const ThinProduct& product) {
  constexpr int64_t kBytes = sizeof(typename Type::Element);
  const int64_t strips = (product.c.rows + kRows - 1) / kRows;
  const int64_t tiles = (product.c.cols + kCols - 1) / kCols;
  // While several strips pass one row of weights, they share the fetching of the next.
  const int64_t lead = strips > 1 ? product.weights.row_stride * kBytes : kLeastLead;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    Stripes stripes{tile, tiles, lead, (kBytes * kLanes + strips - 1) / strips};
    for (int64_t strip = 0, row = 0; strip < strips; ++strip) {
      const int64_t rows = (product.c.rows - row) / (strips - strip);
      dot_tile<Type, kRows, kCols>(product, row, rows, stripes);
      row += rows;
    }
  }
}

inline void multiply_thin(const ThinProduct& product) {
  with_float_type(product.weights.dtype, [&]<class Type>(Type /*type*/) {
    // One row needs more columns to hide the latency of its sums.
    product.c.rows == 1 ? dot_tiles<Type, 1, 2 * kDotCols>(product)
                        : dot_tiles<Type, kDotRows, kDotCols>(product);
  });
}

}  // namespace stretto::cpu::STRETTO_TARGET

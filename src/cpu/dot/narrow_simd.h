// Packing for the dot-product instructions. A `Math` gives the instruction and how to store narrow numbers.
#pragma once

#include "cpu/attention/softmax_simd.h"
#include "cpu/dot/dot.h"
#include "cpu/dot/quantise_simd.h"
#include "cpu/dot/rotate_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

template <class Math, int64_t kWordMultiple>
void narrow_rows(const Narrowing& shared) {
  constexpr int64_t kWordsPerVector = kLanes / Math::kGroup;
  constexpr bool kRotates = Math::kGroup == 4;
  constexpr int64_t kRowsAtOnce = kRotates ? 4 : kLanes;  // their reductions share one transposition
  alignas(64) float rotated[kRowsAtOnce][kRotates ? kMaxInt8Depth : 1];
  const Narrowing in = shared;
  for (int64_t first = 0; first < in.rows; first += kRowsAtOnce) {
    const int64_t rows = least(kRowsAtOnce, in.rows - first);
    for (int64_t r = 0; r < rows && kRotates; ++r)
      rotate_row(in.from + (first + r) * in.pitch, in.factors, in.cols, rotated[r]);
    const auto read = [&](int64_t r, int64_t c, int64_t lanes) __attribute__((always_inline)) {
      if constexpr (kRotates) return load(rotated[r] + c);
      const Vec x = load(in.from + (first + r) * in.pitch + c, lanes);
      return Math::kInteger ? x * load(in.factors + c, lanes) : x;
    };
    float steps[kLanes] = {};
    float inverses[kLanes] = {};
    if constexpr (Math::kInteger) {
      Vec peaks[kLanes];
      Vec squares[kLanes];
      for (int64_t r = 0; r < kLanes; ++r) {
        Spread row;
        for_each_vector(r < rows ? in.cols : 0,
                        [&](int64_t c, int64_t lanes) { row.add(read(r, c, lanes)); });
        peaks[r] = row.peak;
        squares[r] = row.squares;
      }
      const Spread all{reduce_each(peaks, [](Vec a, Vec b) { return max(a, b); }),
                       reduce_each(squares, [](Vec a, Vec b) { return a + b; })};
      const Vec step = step_for<Math::kGroup>(all, in.cols);
      store(steps, step);
      store(inverses, 1.0F / step);
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* to = in.to + (first + r) * (in.words + kWordMultiple);
      const auto write = [&](float* words, Vec x) __attribute__((always_inline)) {
        if constexpr (Math::kInteger) {
          Math::store_row(words, quantise(x, splat(inverses[r])));
        } else {
          Math::store_row(words, x);
        }
      };
      int64_t word = 0;
      int64_t c = 0;
      for (; c + kLanes <= in.cols; c += kLanes, word += kWordsPerVector)
        write(to + word, read(r, c, kLanes));
      for (; word < in.words; c += kLanes, word += kWordsPerVector) {
        float tail[kLanes] = {};
        write(tail, c < in.cols ? read(r, c, in.cols - c) : splat(0));
        store_part(to + word, load(tail), least(kWordsPerVector, in.words - word));
      }
      to[in.words] = steps[r];
    }
  }
}

/// Narrows kVectors columns of vectors, which gives the sums enough independent chains.
template <class Math, int kVectors = kPanelVectors>
void narrow_panel(const Narrowing& shared) {
  if constexpr (kVectors > 1) {
    if (shared.cols <= (kVectors - 1) * kLanes) return narrow_panel<Math, kVectors - 1>(shared);
  }
  constexpr int kWidth = kVectors * kLanes;
  const Narrowing in = shared;
  if constexpr (Math::kGroup == 4)
    rotate_panel({const_cast<float*>(in.from), in.pitch, in.rows, in.cols}, in.factors);
  const auto read = [&](int64_t k, int v) __attribute__((always_inline)) {
    const Vec x = load(in.from + k * in.pitch + v * kLanes);
    return Math::kInteger && Math::kGroup == 2 ? x * in.factors[k] : x;
  };
  Vec inverses[kVectors] = {};
  typename Math::Sum offsets[kVectors] = {};
  if constexpr (Math::kInteger) {
    Spread spreads[kVectors];
    for (int64_t k = 0; k < in.rows; ++k) {
      STRETTO_UNROLL for (int v = 0; v < kVectors; ++v) spreads[v].add(read(k, v));
    }
    STRETTO_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec step = step_for<Math::kGroup>(spreads[v], in.rows);
      store(in.to + in.words * kWidth + v * kLanes, step);
      inverses[v] = 1.0F / step;
    }
  }
  const auto write_words = [&](int64_t word, bool whole) __attribute__((always_inline)) {
    STRETTO_UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec x[Math::kGroup];
      STRETTO_UNROLL for (int i = 0; i < Math::kGroup; ++i) {
        const int64_t k = word * Math::kGroup + i;
        x[i] = whole || k < in.rows ? read(k, v) : splat(0);
      }
      Ints packed = {};
      if constexpr (Math::kInteger) {
        Ints parts[Math::kGroup];
        STRETTO_UNROLL for (int i = 0; i < Math::kGroup; ++i) parts[i] = quantise(x[i], inverses[v]);
        packed = pack_word<Math::kGroup>(parts);
        if constexpr (Math::kUnsignedRows)
          offsets[v] = Math::madd(offsets[v], from_bits(Ints{} + INT32_MIN + 0x808080), from_bits(packed));
      } else {
        packed = Math::pair(x[0], x[1]);
      }
      store(in.to + word * kWidth + v * kLanes, from_bits(packed));
    }
  };
  int64_t word = 0;
  for (; word < in.rows / Math::kGroup; ++word) write_words(word, true);
  for (; word < in.words; ++word) write_words(word, false);
  if constexpr (Math::kUnsignedRows) {
    STRETTO_UNROLL for (int v = 0; v < kVectors; ++v)
        store(in.to + (in.words + 1) * kWidth + v * kLanes, from_bits(offsets[v]));
  }
}

/// Attention weights that will be narrowed, for which a shorter polynomial is accurate enough.
struct RoughWeights : FloatWeights {
  static STRETTO_INLINE Vec exp2(Vec x) { return rough_exp2(x); }
};

/// Writes them as pairs of bfloat16.
template <class Math, class Weights>
struct PairedWeights : Weights {
  static constexpr int kKeys = 2;
  static STRETTO_INLINE Vec pack(const Vec* weights) { return from_bits(Math::pair(weights[0], weights[1])); }
};

/// Not rough: bfloat16 queries always come this way, and their log-sum-exp is good to float32.
template <class Math>
void paired_softmax_step(const SoftmaxStep& step, int64_t words) {
  softmax_step<PairedWeights<Math, FloatWeights>>(step);
  const Block& scores = step.scores;
  for (int64_t i = (scores.rows + 1) / 2 * scores.pitch; i < words * scores.pitch; i += kLanes)
    store(scores.data + i, splat(0));
}

}  // namespace stretto::cpu::STRETTO_TARGET

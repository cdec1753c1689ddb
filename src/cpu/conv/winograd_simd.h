// Winograd's two-dimensional transforms, with vectors across channels.
#pragma once

#include "cpu/conv/toom_cook_simd.h"
#include "cpu/matmul/kernels/quantise_simd.h"
#include "cpu/matmul/operands.h"
#include "cpu/pointwise/convert_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

/// Reads one column of a window, applies the group norm, and transforms it.
template <class Scheme>
STRETTO_INLINE void transform_column(const WinogradInput& in, int64_t column, int64_t channel, int64_t lanes,
                                     Vec* points) {
  Vec values[Scheme::kWindow];
  const bool normalise = in.affine.scale != nullptr;
  const Vec scale = normalise ? load(in.affine.scale + channel, lanes) : splat(1);
  const Vec shift = normalise ? load(in.affine.shift + channel, lanes) : splat(0);
  STRETTO_UNROLL for (int i = 0; i < Scheme::kWindow; ++i) {
    values[i] = splat(0);
    if (column < 0 || in.rows[i] == nullptr) continue;
    const Vec x = in.dtype == DType::kFloat32
                      ? load(static_cast<const float*>(in.rows[i]) + column + channel, lanes)
                      : read<Bfloat16>(static_cast<const uint16_t*>(in.rows[i]) + column + channel, lanes);
    const Vec v = fma(x, scale, shift);
    values[i] = in.affine.silu ? silu(v) : v;
  }
  Scheme::input(values, points);
}

template <class Down, class Across>
void winograd_input(const WinogradInput& shared) {
  constexpr int kShared = Across::kTaps - 1;
  constexpr int64_t kGroup =
      64 / kLanes < 8 ? 64 / kLanes : 8;  // vectors whose windows stay in the level 1 cache
  const WinogradInput in = shared;
  for (int64_t first = 0; first < in.channels; first += kGroup * kLanes) {
    // The columns that neighbouring tiles share are read and transformed once.
    Vec windows[kGroup][Across::kWindow][Down::kWindow];
    const int64_t channels = least(kGroup * kLanes, in.channels - first);
    for (int64_t tile = 0; tile < in.tiles; ++tile) {
      for (int j = tile == 0 ? 0 : kShared; j < Across::kWindow; ++j) {
        const int64_t column = in.columns[tile * Across::kTile + j];
        for_each_vector(
            channels, [&](int64_t c, int64_t lanes) __attribute__((always_inline)) {
              transform_column<Down>(in, column, first + c, lanes, windows[c / kLanes][j]);
            });
      }
      for (int i = 0; i < Down::kPoints; ++i) {
        float* out = in.out + tile * in.tile_stride + i * Across::kPoints * in.position_stride + first;
        for (int64_t v = 0; v * kLanes < channels; ++v, out += kLanes) {
          Vec row[Across::kWindow];
          Vec points[Across::kWindow];
          STRETTO_UNROLL for (int j = 0; j < Across::kWindow; ++j) row[j] = windows[v][j][i];
          STRETTO_UNROLL for (int j = 0; j < kShared; ++j) windows[v][j][i] = row[Across::kTile + j];
          Across::input(row, points);
          STRETTO_UNROLL for (int j = 0; j < Across::kPoints; ++j)
              store(out + j * in.position_stride, points[j]);
        }
      }
    }
  }
}

/// Transforms one filter down its columns, each tap first passing through `scaled`.
template <class Down, int kCols, class Scaled>
STRETTO_INLINE void filter_columns(const float* from, int64_t tap_stride, Scaled scaled, Vec (*rows)[kCols]) {
  STRETTO_UNROLL for (int j = 0; j < kCols; ++j) {
    Vec taps[3];
    Vec points[Down::kWindow];
    STRETTO_UNROLL for (int i = 0; i < 3; ++i) taps[i] = scaled(load(from + (kCols * i + j) * tap_stride));
    Down::filter(taps, points);
    STRETTO_UNROLL for (int i = 0; i < Down::kPoints; ++i) rows[i][j] = points[i];
  }
}

template <class Down, class Across>
void winograd_filter(const WinogradFilter& shared) {
  const WinogradFilter in = shared;
  for (int64_t channel = 0; channel < in.channels; ++channel) {
    for (int64_t c = 0; c < in.width; c += kLanes) {
      Vec rows[Down::kPoints][Across::kTaps];
      filter_columns<Down>(
          in.filters + channel * in.channel_stride + c, in.tap_stride, [](Vec tap) { return tap; }, rows);
      float* out = in.out + channel * in.width + c;
      STRETTO_UNROLL for (int i = 0; i < Down::kPoints; ++i) {
        Vec points[Across::kWindow];
        Across::filter(rows[i], points);
        STRETTO_UNROLL for (int j = 0; j < Across::kPoints; ++j, out = opaque(out + in.position_stride))
            store(out, points[j]);
      }
    }
  }
}

/// The scales come from the taps, so that the transformed filters are never stored as floats. By
/// Cauchy-Schwarz the norm at a position is at most that of all taps times the position's gain. That costs
/// about two bits.
template <class Down, class Across>
void winograd_filter_int16(const WinogradFilter& shared, const float* factors, int64_t words) {
  constexpr int kTaps = 3 * Across::kTaps;
  const WinogradFilter in = shared;
  Vec inverses[kPanelVectors];
  for (int64_t c = 0; c < in.width; c += kLanes) {
    Spread columns[3];
    for (int64_t channel = 0; channel < in.channels; ++channel) {
      const float* from = in.filters + channel * in.channel_stride + c;
      STRETTO_UNROLL for (int tap = 0; tap < kTaps; ++tap) columns[tap % 3].add(
          load(from + tap * in.tap_stride) * factors[channel]);
    }
    const Spread all{max(columns[0].peak, max(columns[1].peak, columns[2].peak)),
                     columns[0].squares + columns[1].squares + columns[2].squares};
    // No element exceeds its position's gain times the norm of its own filter's taps.
    const Vec norm = all.norm(kTaps * in.channels);
    const Vec peak = min(all.peak * __builtin_sqrtf(kTaps), norm);
    const Vec step = all.usable(max(norm * (1 / kInt16Norm), peak * (1.001F / kHalfInt16Peak)));
    inverses[c / kLanes] = 1.0F / step;
    STRETTO_UNROLL for (int i = 0; i < Down::kPoints; ++i) {
      STRETTO_UNROLL for (int j = 0; j < Across::kPoints; ++j) {
        store(in.out + (i * Across::kPoints + j) * in.position_stride + (words + kStepWord) * in.width + c,
              step * (Down::gain(i) * Across::gain(j)));
      }
    }
  }
  for (int64_t word = 0; word < words; ++word) {
    for (int64_t c = 0; c < in.width; c += kLanes) {
      Vec rows[2][Down::kPoints][Across::kTaps];
      STRETTO_UNROLL for (int half = 0; half < 2; ++half) {
        // The last channel is repeated; the rows hold a zero there.
        const int64_t channel = least(2 * word + half, in.channels - 1);
        const Vec factor = inverses[c / kLanes] * factors[channel];
        filter_columns<Down>(
            in.filters + channel * in.channel_stride + c, in.tap_stride,
            [&](Vec tap) { return tap * factor; }, rows[half]);
      }
      float* out = in.out + word * in.width + c;
      STRETTO_UNROLL for (int i = 0; i < Down::kPoints; ++i) {
        Vec points[2][Across::kWindow];
        STRETTO_UNROLL for (int half = 0; half < 2; ++half) Across::filter(rows[half][i], points[half]);
        STRETTO_UNROLL for (int j = 0; j < Across::kPoints; ++j, out = opaque(out + in.position_stride)) {
          const Vec factor = splat(1 / (Down::gain(i) * Across::gain(j)));
          const Ints pair[] = {quantise(points[0][j], factor), quantise(points[1][j], factor)};
          store(out, from_bits(pack_word<2>(pair)));
        }
      }
    }
  }
}

/// The pixels of a tile at which some lane is above `quiet` times its own peak. Sizes are [column][row].
template <int kRows, int kCols>
STRETTO_INLINE PixelMarks find_loud(const Vec (&sizes)[kCols][kRows], int64_t rows, int64_t cols,
                                    float quiet) {
  constexpr int kHalf = 4 * kRows;  // columns are split between two words
  Vec peak = splat(0);
  for (int64_t j = 0; j < cols; ++j) {
    for (int64_t i = 0; i < rows; ++i) peak = max(sizes[j][i], peak);
  }
  const Vec least_loud = peak * quiet;
  Ints bits[2] = {};
  PixelMarks inside = 0;
  for (int64_t j = 0; j < cols; ++j) {
    for (int64_t i = 0; i < rows; ++i) {
      bits[j / 4] |= sizes[j][i] > least_loud ? Ints{} + (1 << (j % 4 * kRows + i)) : Ints{};
      inside |= PixelMarks{1} << (j * kRows + i);
    }
  }
  int32_t lanes[2][kLanes];
  __builtin_memcpy(lanes, bits, sizeof(lanes));
  int32_t low = 0;
  int32_t high = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    low |= lanes[0][lane];
    high |= lanes[1][lane];
  }
  return ~inside | static_cast<PixelMarks>(low) | static_cast<PixelMarks>(high) << kHalf;
}

template <class Down, class Across>
void winograd_output(const WinogradOutput& shared) {
  const WinogradOutput in = shared;
  for (int64_t x = 0; x < in.cols; x += Across::kTile) {
    const int64_t cols = least(Across::kTile, in.cols - x);
    PixelMarks loud = 0;
    for_each_vector(
        in.channels, [&](int64_t c, int64_t lanes) __attribute__((always_inline)) {
          const float* from = in.sums + x / Across::kTile * in.tile_stride + c;
          Vec rows[Down::kPoints][Across::kTile];
          Vec points[Down::kWindow] = {};
          for (int i = 0; i < Down::kPoints; ++i) {
            STRETTO_UNROLL for (int j = 0; j < Across::kPoints; ++j, from += in.position_stride) points[j] =
                load(from);
            Across::output(points, rows[i]);
          }
          const Vec bias = in.bias != nullptr ? load(in.bias + c, lanes) : splat(0);
          Vec sizes[Across::kTile][Down::kTile];
          for (int64_t j = 0; j < cols; ++j) {
            Vec column[Down::kTile];
            STRETTO_UNROLL for (int i = 0; i < Down::kPoints; ++i) points[i] = rows[i][j];
            Down::output(points, column);
            float* out = in.out + (x + j) * in.pixel_pitch + c;
            STRETTO_UNROLL for (int i = 0; i < Down::kTile; ++i) {
              if (i < in.rows) store(out + i * in.row_pitch, column[i] + bias, lanes);
            }
            if (c >= in.checked) continue;
            // Lanes beyond the channels hold the sums of zero filters.
            STRETTO_UNROLL for (int i = 0; i < Down::kTile; ++i) sizes[j][i] = abs(column[i]);
          }
          if (c < in.checked) loud |= find_loud(sizes, in.rows, cols, in.quiet);
        });
    in.loud[x / Across::kTile] = loud;
  }
}

template <class Down, class Across>
constexpr WinogradScheme scheme_of(bool doubled) {
  return {Down::kTile,
          Across::kTile,
          Across::kTaps,
          Down::kPoints * Across::kPoints,
          doubled,
          winograd_input<Down, Across>,
          winograd_filter<Down, Across>,
          winograd_filter_int16<Down, Across>,
          winograd_output<Down, Across>};
}

template <int kTile, bool kDoubled>
constexpr WinogradScheme winograd_scheme() {
  return scheme_of<ToomCook<kTile, kDoubled>, ToomCook<kTile, kDoubled>>(kDoubled);
}

template <int kTile>
constexpr WinogradScheme column_scheme() {
  return scheme_of<ToomCook<kTile, false>, Untransformed>(false);
}

}  // namespace stretto::cpu::STRETTO_TARGET

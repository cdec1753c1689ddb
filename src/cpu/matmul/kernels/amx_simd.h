// Products on AMX tiles. A tile holds 16 rows of 16 words, in the layouts that the vector instructions use
// too. `Tiles` supplies the instructions, so that tests can put an emulation in their place.
#pragma once

#include "cpu/matmul/kernels/make_simd.h"

namespace stretto::cpu::STRETTO_TARGET {

constexpr int64_t kTileSide = 16;
constexpr int64_t kWordBytes = sizeof(Word);

/// The operand of ldtilecfg.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t start_row = 0;
  uint8_t reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

/// Tiles 0 to 3 are the sums of a 2x2 block, 4 and 5 its rows, and 6 and 7 its columns: one load for each
/// product. The sums stay there over the whole depth and all taps.
template <class Math, class Tiles, bool kTall, bool kWide>
struct TileBlock {
  const Product& product;
  int64_t row;
  int64_t col;

  /// Calls body(tile, row, column) for each tile of sums, with its number as a type.
  template <class Body>
  static STRETTO_INLINE void for_each_sum(Body body) {
    body(std::integral_constant<int, 0>(), 0, 0);
    if constexpr (kWide) body(std::integral_constant<int, 1>(), 0, kTileSide);
    if constexpr (kTall) body(std::integral_constant<int, 2>(), kTileSide, 0);
    if constexpr (kTall && kWide) body(std::integral_constant<int, 3>(), kTileSide, kTileSide);
  }

  /// Each product takes 16 cycles, in which two lines may be asked for.
  template <int kSum, int kRow, int kCol>
  static STRETTO_INLINE void dot(Fetcher& fetcher) {
    if constexpr (Math::kInteger) {
      Tiles::template dpbsud<kSum, kRow, kCol>();
    } else {
      Tiles::template dpbf16ps<kSum, kRow, kCol>();
    }
    fetcher.advance();
    fetcher.advance();
  }

  STRETTO_INLINE void add(Fetcher& fetcher) const {
    const int64_t a_pitch = product.a.pitch;
    const int64_t b_pitch = product.b.pitch;
    const Word* b = product.b.data + col;
    for (int64_t tap = 0; tap < product.taps; ++tap) {
      const Word* a = product.a.data + row * a_pitch + (product.shifts == nullptr ? 0 : product.shifts[tap]);
      for (const Word* const end = a + product.words; a < end; a += kTileSide, b += kTileSide * b_pitch) {
        Tiles::template load<4>(a, a_pitch * kWordBytes);
        Tiles::template stream<6>(b, b_pitch * kWordBytes);
        dot<0, 4, 6>(fetcher);
        if constexpr (kWide) {
          Tiles::template stream<7>(b + kTileSide, b_pitch * kWordBytes);
          dot<1, 4, 7>(fetcher);
        }
        if constexpr (kTall) {
          Tiles::template load<5>(a + kTileSide * a_pitch, a_pitch * kWordBytes);
          dot<2, 5, 6>(fetcher);
          if constexpr (kWide) dot<3, 5, 7>(fetcher);
        }
      }
    }
  }

  /// Scales the sums if they are integers, and writes those that lie inside the result.
  void write(const float* sums) const {
    const Word* steps = product.b.data + (product.words + kStepWord) * product.b.pitch + col;
    for (int64_t r = row; r < least(row + 2 * kTileSide, product.c.rows); ++r, sums += 2 * kTileSide) {
      float* c = product.c.data + r * product.c.pitch + col;
      const float* other = product.accumulate ? c : product.bias != nullptr ? product.bias + col : nullptr;
      const Word* trailer = product.a.data + r * product.a.pitch + product.words;
      for_each_vector(least(2 * kTileSide, product.c.cols - col), [&](int64_t i, int64_t lanes) {
        auto sum = __builtin_bit_cast(typename Math::Sum, load(sums + i));
        if constexpr (Math::kInteger) sum = wrapping_sum(sum, bits_of(repeat(trailer + kCorrectionWord)));
        const Vec before = other != nullptr ? load(other + i, lanes) : splat(0);
        store(c + i,
              RegisterTile<Math, 1, 1>::template total<true>(sum, trailer + kStepWord, steps + i, before),
              lanes);
      });
    }
  }

  void multiply(Fetcher& shared) const {
    const Block& c = product.c;
    // Whole tiles of floats go straight to and from the result.
    const bool direct = !Math::kInteger && row + (kTall ? 2 : 1) * kTileSide <= c.rows &&
                        col + (kWide ? 2 : 1) * kTileSide <= c.cols;
    float* const corner = c.data + row * c.pitch + col;
    for_each_sum([&]<int kSum>(std::integral_constant<int, kSum> /*tile*/, int64_t r, int64_t i) {
      if (direct && product.accumulate) {
        Tiles::template load<kSum>(corner + r * c.pitch + i, c.pitch * kWordBytes);
      } else if (direct && product.bias != nullptr) {
        Tiles::template load<kSum>(product.bias + col + i, 0);
      } else {
        Tiles::template zero<kSum>();
      }
    });
    Fetcher fetcher = shared;
    add(fetcher);
    shared.at = fetcher.at;
    shared.end = fetcher.end;
    shared.step = fetcher.step;
    alignas(64) float sums[4 * kTileSide * kTileSide];
    const int64_t pitch = direct ? c.pitch : 2 * kTileSide;
    for_each_sum([&]<int kSum>(std::integral_constant<int, kSum> /*tile*/, int64_t r, int64_t i) {
      Tiles::template store<kSum>((direct ? corner : sums) + r * pitch + i, pitch * kWordBytes);
    });
    if (!direct) write(sums);
  }
};

template <class Math, class Tiles>
void multiply_tiles(const Product& product) {
  with_prefetch(product, [&](Prefetch& ahead) {
    Fetcher fetcher{ahead};
    fetcher.enter_row();
    for (int64_t row = 0; row < product.c.rows; row += 2 * kTileSide) {
      for (int64_t col = 0; col < product.c.cols; col += 2 * kTileSide) {
        const bool wide = col + kTileSide < product.c.cols;
        if (row + kTileSide < product.c.rows) {
          wide ? TileBlock<Math, Tiles, true, true>{product, row, col}.multiply(fetcher)
               : TileBlock<Math, Tiles, true, false>{product, row, col}.multiply(fetcher);
        } else {
          wide ? TileBlock<Math, Tiles, false, true>{product, row, col}.multiply(fetcher)
               : TileBlock<Math, Tiles, false, false>{product, row, col}.multiply(fetcher);
        }
      }
    }
    fetcher.save();
  });
}

/// The operands are not zero, since zeros draw less power and so allow a higher clock.
template <class Math, class Tiles>
float spin_tiles(int64_t operations) {
  alignas(64) float words[kTileSide * kTileSide];
  for (int i = 0; i < kTileSide * kTileSide; ++i) words[i] = 0.001F * static_cast<float>(i - 100);
  Tiles::template load<4>(words, 64);
  Tiles::template load<5>(words, 64);
  for (; operations > 0; operations -= 8 * kTileSide * kTileSide * kTileSide * Math::kGroup) {
    TileBlock<Math, Tiles, true, true>::for_each_sum(
        []<int kSum>(std::integral_constant<int, kSum> /*tile*/, int64_t /*row*/, int64_t /*col*/) {
          Math::kInteger ? Tiles::template dpbsud<kSum, 4, 5>() : Tiles::template dpbf16ps<kSum, 4, 5>();
        });
  }
  Tiles::template store<0>(words, 64);
  return words[0];
}

template <class Math, class Tiles>
constexpr MatmulKernel tile_kernel(const char* name) {
  // The tiles' peak is 8 times the vector instructions', of which feeding them may cost half.
  MatmulKernel kernel = kernel_for<Math>(name, 4.0 * Math::kGroup);
  kernel.word_multiple = kTileSide;
  kernel.tile_rows = kernel.group_rows = 2 * kTileSide;
  kernel.on_tiles = true;
  // Both sides then come from the level 2 cache, at 70% of the peak. Rows that fit the level 1 cache would
  // be so short that the sums' trips to the level 3 cache cost more.
  kernel.block_words = 1024;
  kernel.multiply = multiply_tiles<Math, Tiles>;
  kernel.spin = spin_tiles<Math, Tiles>;
  kernel.hold_tiles = [](bool held) { held ? Tiles::configure(TileConfig{}) : Tiles::release(); };
  return kernel;
}

#ifdef __AMX_TILE__
// In assembly, because the intrinsics are macros that take no template argument, and in GCC 12 they do not
// tell the compiler which memory they touch.
struct HardwareTiles {
  static void configure(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
  static void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static STRETTO_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  static STRETTO_INLINE void load(const void* from, int64_t pitch_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch_bytes), "i"(kTile) : "memory");
  }

  /// The same, sparing the level 1 cache.
  template <int kTile>
  static STRETTO_INLINE void stream(const void* from, int64_t pitch_bytes) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch_bytes), "i"(kTile) : "memory");
  }

  template <int kTile>
  static STRETTO_INLINE void store(float* to, int64_t pitch_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(pitch_bytes), "i"(kTile) : "memory");
  }

  template <int kSum, int kRow, int kCol>
  static STRETTO_INLINE void dpbf16ps() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kRow), "i"(kCol));
  }

  /// Signed rows, unsigned columns.
  template <int kSum, int kRow, int kCol>
  static STRETTO_INLINE void dpbsud() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kRow), "i"(kCol));
  }
};
#endif

}  // namespace stretto::cpu::STRETTO_TARGET

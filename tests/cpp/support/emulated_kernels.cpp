// The x86 dot-product kernels on an emulation of their instructions, after the pseudocode in Intel's manual.
// Compiled like the real ones: once for each vector width.

#include "base/element.h"
#include "cpu/matmul/kernels/amx_simd.h"
#include "cpu/matmul/kernels/x86_simd.h"

namespace stretto::cpu::STRETTO_TARGET {
namespace {

uint32_t word(float bits) { return __builtin_bit_cast(uint32_t, bits); }

float add_bfloat16_products(float sum, float a, float b) {
  const auto upper = [](uint32_t bits) { return __builtin_bit_cast(float, bits & 0xffff0000); };
  return sum + upper(word(a)) * upper(word(b)) + upper(word(a) << 16) * upper(word(b) << 16);
}

float add_int16_products(float sum, float a, float b) {
  uint32_t total = word(sum);
  for (const int shift : {0, 16})
    total += static_cast<int16_t>(word(a) >> shift) * static_cast<int16_t>(word(b) >> shift);
  return __builtin_bit_cast(float, total);
}

/// Signed times unsigned.
float add_int8_products(float sum, float a, float b) {
  uint32_t total = word(sum);
  for (const int shift : {0, 8, 16, 24})
    total += static_cast<int8_t>(word(a) >> shift) * static_cast<uint8_t>(word(b) >> shift);
  return __builtin_bit_cast(float, total);
}

using AddProducts = float (*)(float, float, float);

struct Emulated {
  __attribute__((noinline)) static Vec each_lane(AddProducts add, Vec sum, Vec a, Vec b) {
    for (int i = 0; i < kLanes; ++i) sum[i] = add(sum[i], a[i], b[i]);
    return sum;
  }

  static Vec dpbf16ps(Vec sum, Vec a, Vec b) { return each_lane(add_bfloat16_products, sum, a, b); }
  static Ints dpwssd(Ints sum, Vec a, Vec b) {
    return bits_of(each_lane(add_int16_products, from_bits(sum), a, b));
  }
  static Ints dpbusd(Ints sum, Vec a, Vec b) {
    return bits_of(each_lane(add_int8_products, from_bits(sum), b, a));
  }

  static Ints dpwssd_of_sums(Ints sum, Vec a, Vec b, Vec c, Vec d) {
    const auto add = [](Vec x, Vec y) {
      return __builtin_bit_cast(Vec, __builtin_bit_cast(Shorts, x) + __builtin_bit_cast(Shorts, y));
    };
    return dpwssd(sum, add(a, b), add(c, d));
  }

  __attribute__((noinline)) static Ints cvtne2ps2bf16(Vec high, Vec low) {
    Shorts halves = {};
    for (int i = 0; i < kLanes; ++i) {
      halves[i] = to_bfloat16(low[i]);
      halves[kLanes + i] = to_bfloat16(high[i]);
    }
    return __builtin_bit_cast(Ints, halves);
  }
};

/// Traps where the processor would: on a tile that is not configured, or on shapes that do not fit.
struct EmulatedTiles {
  static inline thread_local TileConfig config{.palette = 0};
  static inline thread_local float tiles[8][kTileSide][kTileSide];

  static void expect(bool condition) {
    if (!condition) __builtin_trap();
  }

  static int rows(int tile) {
    expect(config.palette == 1 && config.rows[tile] >= 1 && config.rows[tile] <= kTileSide &&
           config.row_bytes[tile] == sizeof(tiles[0][0]));
    return config.rows[tile];
  }

  static void configure(const TileConfig& fresh) {
    config = fresh;
    __builtin_memset(tiles, 0, sizeof(tiles));
  }

  static void release() { config.palette = 0; }

  template <int kTile>
  static void zero() {
    __builtin_memset(tiles[kTile], 0, rows(kTile) * sizeof(tiles[0][0]));
  }

  template <int kTile>
  static void load(const void* from, int64_t pitch_bytes) {
    for (int r = 0; r < rows(kTile); ++r)
      __builtin_memcpy(tiles[kTile][r], static_cast<const char*>(from) + r * pitch_bytes,
                       sizeof(tiles[0][0]));
  }

  template <int kTile>
  static void stream(const void* from, int64_t pitch_bytes) {
    load<kTile>(from, pitch_bytes);
  }

  template <int kTile>
  static void store(float* to, int64_t pitch_bytes) {
    for (int r = 0; r < rows(kTile); ++r)
      __builtin_memcpy(to + r * pitch_bytes / 4, tiles[kTile][r], sizeof(tiles[0][0]));
  }

  static void product(AddProducts add, int sum, int left, int right) {
    expect(rows(sum) == rows(left) && rows(right) == kTileSide);
    for (int m = 0; m < rows(sum); ++m) {
      for (int k = 0; k < kTileSide; ++k) {
        for (int n = 0; n < kTileSide; ++n)
          tiles[sum][m][n] = add(tiles[sum][m][n], tiles[left][m][k], tiles[right][k][n]);
      }
    }
  }

  template <int kSum, int kRow, int kCol>
  static void dpbf16ps() {
    product(add_bfloat16_products, kSum, kRow, kCol);
  }

  template <int kSum, int kRow, int kCol>
  static void dpbsud() {
    product(add_int8_products, kSum, kRow, kCol);
  }
};

}  // namespace

extern const Extension kVnni;
constinit const Extension kVnni = {
    {register_kernel<Int16Math<Emulated>>("int16"), register_kernel<Int8Math<Emulated>>("int8")}};

extern const Extension kBfloat16;
constinit const Extension kBfloat16 = {{register_kernel<Bfloat16Math<Emulated>>("bf16"),
                                        register_kernel<PairedInt16Math<Emulated>>("int16", 2.7)}};

#ifdef __AVX512F__
extern const Extension kAmx;
constinit const Extension kAmx = {{tile_kernel<Bfloat16Math<Emulated>, EmulatedTiles>("amx bf16"),
                                   tile_kernel<Int8Math<Emulated>, EmulatedTiles>("amx int8")}};
#endif

}  // namespace stretto::cpu::STRETTO_TARGET

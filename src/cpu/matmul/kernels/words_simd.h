// What all microkernels use to read words, and to fetch ahead.
#pragma once

#include "cpu/matmul/microkernel.h"
#include "cpu/simd/vec.h"

namespace stretto::cpu::STRETTO_TARGET {

STRETTO_INLINE Vec load(const Word* from) { return load(reinterpret_cast<const float*>(from)); }
STRETTO_INLINE void store(Word* to, Ints words, int64_t count = kLanes) {
  store(reinterpret_cast<float*>(to), from_bits(words), count);
}
STRETTO_INLINE Vec repeat(const Word* from) {
  float bits = 0;
  __builtin_memcpy(&bits, from, sizeof(bits));
  return splat(bits);
}

/// Keeps a Prefetch in three registers during a product. When it is finished, it stays on one line.
struct Fetcher {
  Prefetch& ahead;
  const char* at = ahead.regions[ahead.current].start + ahead.done;
  const char* end = nullptr;
  int64_t step = 0;

  STRETTO_INLINE void enter_row() {
    const Region& region = ahead.regions[ahead.current];
    step = region.rows > 0 ? ahead.step : 0;
    end = region.rows > 0 ? region.start + region.row_bytes : at + 1;
  }

  STRETTO_INLINE void advance() {
    prefetch(at);
    at += step;
    if (__builtin_expect(at < end, 1)) return;
    Region* region = &ahead.regions[ahead.current];
    if (--region->rows > 0) {
      region->start += region->pitch_bytes;
    } else if (ahead.current + 1 < ahead.count) {
      ++ahead.current;
      ++region;
    }
    at = region->start;
    enter_row();
  }

  STRETTO_INLINE void save() { ahead.done = at - ahead.regions[ahead.current].start; }
};

/// Calls body(prefetch) with the product's own, or else with one that fetches nothing new.
template <class Body>
STRETTO_INLINE void with_prefetch(const Product& product, Body body) {
  if (product.prefetch != nullptr && product.prefetch->count > 0) return body(*product.prefetch);
  Prefetch nothing{.regions = {{.start = reinterpret_cast<const char*>(product.b.data)}}};
  body(nothing);
}

}  // namespace stretto::cpu::STRETTO_TARGET

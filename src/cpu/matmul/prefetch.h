#pragma once

#include <algorithm>
#include <initializer_list>

#include "base/math.h"
#include "cpu/matmul/operands.h"

namespace stretto::cpu {

/// `pitch` and `cols` count elements of `size` bytes.
inline Region region_of(const void* data, int64_t pitch, int64_t rows, int64_t cols,
                        int64_t size = sizeof(Word)) {
  const auto* start = static_cast<const char*>(data);
  return pitch == cols ? Region{start, rows * cols * size, 0, std::min<int64_t>(rows, 1)}
                       : Region{start, cols * size, pitch * size, rows};
}

/// Part `index` of `parts`.
inline Region share_of(const Region& region, int64_t index, int64_t parts) {
  if (index < 0 || index >= parts || region.rows <= 0) return {};
  if (region.rows == 1) {
    const Range bytes = Range{0, region.row_bytes}.block(index, ceil_div(region.row_bytes, parts));
    return bytes.count > 0 ? Region{region.start + bytes.begin, bytes.count, 0, 1} : Region{};
  }
  const Range rows = Range{0, region.rows}.block(index, ceil_div(region.rows, parts));
  if (rows.count <= 0) return {};
  return {region.start + rows.begin * region.pitch_bytes, region.row_bytes, region.pitch_bytes, rows.count};
}

/// Fetches up to kMaxRegions regions in turn, at a pace that lasts for `fetches` moves.
inline Prefetch prefetch_over(int64_t fetches, std::initializer_list<Region> regions) {
  Prefetch prefetch;
  int64_t bytes = 0;
  for (const Region& region : regions) {
    if (region.rows <= 0) continue;
    prefetch.regions[prefetch.count++] = region;
    bytes += region.rows * round_up(region.row_bytes, kCacheLine);
  }
  // A power of two divides every row, and finishes early rather than late.
  for (prefetch.step = 1; prefetch.step < kCacheLine && prefetch.step * fetches < bytes;) prefetch.step *= 2;
  return prefetch;
}

}  // namespace stretto::cpu

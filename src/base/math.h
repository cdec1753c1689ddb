#pragma once

#include <cstdint>

namespace stretto {

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// A pitch of at least `words` 32-bit words. It is an odd number of cache lines, so that rows which are read
/// together fall into different sets of the cache.
constexpr int64_t odd_lines(int64_t words) { return (ceil_div(words, 16) | 1) * 16; }

/// The size of equal blocks that cover `total`: a multiple of `multiple`, and at most about `limit`.
constexpr int64_t even_block(int64_t total, int64_t limit, int64_t multiple) {
  const int64_t units = ceil_div(total, multiple);
  const int64_t most = limit < multiple ? 1 : limit / multiple;
  return ceil_div(units, ceil_div(units, most)) * multiple;
}

/// `count` items from `begin`.
struct Range {
  int64_t begin = 0;
  int64_t count = 0;

  [[nodiscard]] constexpr int64_t end() const { return begin + count; }
  [[nodiscard]] constexpr int64_t blocks(int64_t size) const { return ceil_div(count, size); }
  /// Block `index` of `size` items; the last one may be short.
  [[nodiscard]] constexpr Range block(int64_t index, int64_t size) const {
    const int64_t left = count - index * size;
    return {begin + index * size, left < size ? left : size};
  }
};

}  // namespace stretto

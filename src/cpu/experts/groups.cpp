#include "cpu/experts/groups.h"

#include <algorithm>
#include <numeric>

#include "stretto/error.h"

namespace stretto::cpu {
namespace {

template <class T>
T element(const TensorView& matrix, int64_t row, int64_t col) {
  return static_cast<const T*>(matrix.data)[row * matrix.layout.strides[0] + col * matrix.layout.strides[1]];
}

/// A counting sort. Returns where each expert's pairs end.
std::vector<int64_t> sort_pairs(const Choices& choices, int64_t experts, std::vector<Pair>& pairs) {
  const Dims& shape = choices.experts.layout.shape;
  // Each index is read once, so that another thread's write cannot get past the check.
  std::vector<std::pair<int64_t, Pair>> chosen;
  std::vector<int64_t> places(experts);
  for (int64_t token = 0; token < shape[0]; ++token) {
    for (int64_t k = 0; k < shape[1]; ++k) {
      const auto expert = element<int64_t>(choices.experts, token, k);
      if (expert < -1 || expert >= experts) {
        throw IndexOutOfRange(
            message("topk_idx must lie in -1..", experts - 1, ", got ", expert, " for token ", token));
      }
      if (expert < 0) continue;
      chosen.push_back({expert, {token, element<float>(choices.weights, token, k)}});
      ++places[expert];
    }
  }
  std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
  pairs.resize(chosen.size());
  for (const auto& [expert, pair] : chosen) pairs[places[expert]++] = pair;
  return places;
}

}  // namespace

Groups::Groups(const Choices& choices, int64_t experts, const GroupLimits& limits) {
  const std::vector<int64_t> ends = sort_pairs(choices, experts, pairs);
  int64_t used = 0;
  for (int64_t expert = 0, begin = 0; expert < experts; begin = ends[expert++]) {
    const Range all{begin, ends[expert] - begin};
    if (all.count == 0) continue;
    const int64_t size = even_block(all.count, limits.group_rows, 1);
    for (int64_t block = 0; block < all.blocks(size); ++block) {
      const int64_t rows = all.block(block, size).count;
      if (rounds.empty() || used + rows > limits.round_rows) {
        rounds.emplace_back();
        used = 0;
      }
      rounds.back().push_back({{used, rows}, expert});
      used += rows;
    }
  }
}

}  // namespace stretto::cpu

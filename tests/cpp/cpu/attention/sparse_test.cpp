#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/math.h"
#include "cpu/attention/sparse/keep_best.h"
#include "stretto/error.h"
#include "stretto/sparse_attention.h"
#include "support/attention_case.h"
#include "support/machines.h"

namespace stretto::testing {
namespace {

using attention::Extent;
using attention::Mixture;
using attention::Operands;

/// A video with its tensors, and plain definitions.
struct Clip {
  /// Whether video query i sees video key j.
  using Sees = std::function<bool(int64_t batch, int64_t head, int64_t i, int64_t j)>;

  static Clip random(Model& m, int64_t key_size = 0) {
    const int64_t batch = m.pick(1, 2);
    const int64_t text = m.flip() ? 0 : m.pick(1, 20);
    attention::Video video{{m.pick(1, 5), m.pick(2, 7), m.pick(3, 9)},
                           {m.pick(1, 4), m.pick(1, 4), m.pick(2, 5)}};
    for (int64_t item = m.flip() ? batch : 0; item < batch; ++item)
      video.text_lengths.push_back(m.pick(0, text));
    return {m,
            video,
            {.batch = batch,
             .key_heads = m.pick(1, 2),
             .group = m.pick(1, 2),
             .queries = text,
             .key_size = key_size > 0 ? key_size : m.pick(1, 20),
             .value_size = m.pick(1, 20),
             .deviation = key_size > 0 ? 2.0 : 3.0}};
  }

  /// The shape's queries are the text tokens.
  Clip(Model& m, const attention::Video& layout, AttentionShape shape)
      : video(layout), tokens(layout.grid[0] * layout.grid[1] * layout.grid[2]), c(m, with_video(shape)) {
    for (size_t axis = 0; axis < 3; ++axis)
      tiles *= counts[axis] = ceil_div(video.grid[axis], video.tile[axis]);
  }

  [[nodiscard]] AttentionShape with_video(AttentionShape shape) const {
    shape.keys = shape.queries += tokens;
    return shape;
  }

  [[nodiscard]] int64_t heads() const { return c.query.shape()[1]; }
  [[nodiscard]] Extent place(int64_t i) const {
    return {i / (video.grid[1] * video.grid[2]) / video.tile[0],
            i / video.grid[2] % video.grid[1] / video.tile[1], i % video.grid[2] / video.tile[2]};
  }
  [[nodiscard]] int64_t tile(int64_t i) const {
    return (place(i)[0] * counts[1] + place(i)[1]) * counts[2] + place(i)[2];
  }

  /// A row for each head of each item, and each tile.
  [[nodiscard]] std::vector<Numbers> means(const Array& tensor) const {
    const Dims& shape = tensor.shape();
    const Numbers numbers = tensor.numbers();
    Numbers sizes(tiles);
    for (int64_t i = 0; i < tokens; ++i) ++sizes[tile(i)];
    std::vector<Numbers> rows(shape[0] * shape[1] * tiles, Numbers(shape[3]));
    for (int64_t n = 0; n < std::ssize(numbers); ++n) {
      const int64_t i = n / shape[3] % shape[2];
      if (i < tokens)
        rows[n / shape[3] / shape[2] * tiles + tile(i)][n % shape[3]] += numbers[n] / sizes[tile(i)];
    }
    return rows;
  }

  [[nodiscard]] std::vector<Numbers> expected(const Sees& sees) const {
    return c.expected([&](int64_t batch, int64_t head, int64_t i, int64_t j, double score) {
      if (j >= tokens)
        return video.text_lengths.empty() || j - tokens < video.text_lengths[batch] ? score : kHide;
      return i >= tokens || sees(batch, head, i, j) ? score : kHide;
    });
  }

  attention::Video video;
  int64_t tokens;
  AttentionCase c;
  Extent counts{};
  int64_t tiles = 1;
};

double dot(const double* a, const Numbers& b) { return std::inner_product(b.begin(), b.end(), a, 0.0); }

/// VMoBA's rule, by sorting. `kept` starts as the own entries.
void keep_plainly(const Numbers& scores, std::vector<uint8_t>& kept, std::optional<int64_t> count,
                  double share) {
  const auto [least, most] = std::ranges::minmax(scores);
  Numbers weights;
  for (const double score : scores)
    weights.push_back(count ? 1 : (score - least) / (most - least > 1e-6 ? most - least : 1));
  double need = count ? static_cast<double>(*count)
                      : share * (std::accumulate(weights.begin(), weights.end(), 0.0) + 1e-6);
  Dims others;
  for (int64_t i = 0; i < std::ssize(scores); ++i)
    kept[i] != 0 ? void(need -= weights[i]) : others.push_back(i);
  std::stable_sort(others.begin(), others.end(), [&](int64_t a, int64_t b) { return scores[a] > scores[b]; });
  for (size_t n = 0; n < others.size() && (need > 0 || (n == 0 && !count)); ++n) {
    kept[others[n]] = 1;
    need -= weights[others[n]];
  }
}

void check_sliding_tile(Model& m, Clip& clip, Precision precision, double tolerance, const std::string& isa) {
  std::vector<Extent> windows(m.flip() ? 1 : clip.heads());
  for (Extent& window : windows) window = {m.pick(1, 3), m.pick(1, 4), m.pick(1, 3)};
  const auto sees = [&](int64_t /*batch*/, int64_t head, int64_t i, int64_t j) {
    for (size_t axis = 0; axis < 3; ++axis) {
      const int64_t radius = windows[head % windows.size()][axis] / 2;
      const int64_t centre = std::min(std::max(clip.place(i)[axis], radius), clip.counts[axis] - 1 - radius);
      if (2 * radius < clip.counts[axis] && std::abs(clip.place(j)[axis] - centre) > radius) return false;
    }
    return true;
  };
  clip.c.check(
      [&](Operands operands, const Execution& execution) {
        operands.precision = precision;
        attention::sliding_tile(operands, clip.video, windows, execution);
      },
      clip.expected(sees), tolerance, isa);
}

TEST(SparseAttention, SlidingTilesOnAnyGridWithText) {
  for_seeds(16, [](Model& m) {
    Clip clip = Clip::random(m);
    check_sliding_tile(m, clip, Precision::kExact, 4e-6, "");
  });
}

TEST(SparseAttention, TilesLargerThanABlockOfKeysAndPaddingFullOfNan) {
  Model m;
  Clip clip(m, {{6, 8, 11}, {6, 8, 8}, {290}}, {.queries = 300, .key_size = 5});
  for (Array* tensor : {&clip.c.key, &clip.c.value}) {
    const Numbers numbers = tensor->numbers();
    *tensor = Array(tensor->shape(), DType::kFloat32, {},
                    [&](int64_t i) { return i / 5 >= 528 + 290 ? NAN : numbers[i]; });
  }
  check_sliding_tile(m, clip, Precision::kExact, 4e-6, "");
}

TEST(SparseAttention, VideoSparseKeepsTheBestTilesAndAddsTheGatedMeans) {
  for_seeds(16, [](Model& m) {
    Clip clip = Clip::random(m);
    const AttentionShape& sizes = clip.c.sizes;
    const int64_t top_k = m.pick(1, m.flip() ? 3 : clip.tiles + 1);
    const Array gate = random_array(m, clip.c.out.shape(), 1, m.random_float());
    const bool gated = m.flip();
    const std::vector<Numbers> q = clip.means(clip.c.query);
    const std::vector<Numbers> k = clip.means(clip.c.key);
    const std::vector<Numbers> v = clip.means(clip.c.value);
    std::vector<std::vector<uint8_t>> kept(q.size(), std::vector<uint8_t>(clip.tiles));
    std::vector<Numbers> coarse(q.size(), Numbers(sizes.value_size));
    for (int64_t row = 0; row < std::ssize(q); ++row) {
      const int64_t first = row / clip.tiles / sizes.group * clip.tiles;
      Numbers weights;
      for (int64_t n = 0; n < clip.tiles; ++n)
        weights.push_back(std::exp(dot(q[row].data(), k[first + n]) / std::sqrt(sizes.key_size)));
      keep_plainly(weights, kept[row], top_k, 0);
      const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
      for (int64_t n = 0; n < clip.tiles * sizes.value_size; ++n)
        coarse[row][n / clip.tiles] +=
            weights[n % clip.tiles] / sum * v[first + n % clip.tiles][n / clip.tiles];
    }
    std::vector<Numbers> expected = clip.expected([&](int64_t batch, int64_t head, int64_t i, int64_t j) {
      return kept[(batch * clip.heads() + head) * clip.tiles + clip.tile(i)][clip.tile(j)] != 0;
    });
    const Numbers gates = gate.numbers();
    for (int64_t n = 0; n < std::ssize(gates) && gated; ++n) {
      const int64_t row = n / sizes.value_size;
      const int64_t i = row % sizes.queries;
      if (i < clip.tokens)
        expected[0][n] +=
            gates[n] * coarse[row / sizes.queries * clip.tiles + clip.tile(i)][n % sizes.value_size];
    }
    clip.c.check(
        [&](const Operands& operands, const Execution& execution) {
          attention::video_sparse(operands, clip.video, top_k,
                                  gated ? std::optional(gate.view()) : std::nullopt, execution);
        },
        expected);
  });
}

TEST(SparseAttention, AnyMaskOfTilesOrOfRuns) {
  for_seeds(8, [](Model& m) {
    Clip clip = Clip::random(m);
    const Array tiles = random_array(m, {clip.heads(), clip.tiles, clip.tiles}, 1, DType::kBool);
    Numbers flags = tiles.numbers();
    clip.c.check(
        [&](const Operands& operands, const Execution& execution) {
          attention::tile_masked(operands, clip.video, tiles.view(), execution);
        },
        clip.expected([&](int64_t /*batch*/, int64_t head, int64_t i, int64_t j) {
          return flags[(head * clip.tiles + clip.tile(i)) * clip.tiles + clip.tile(j)] != 0;
        }));

    AttentionCase c(m, {.batch = 2, .key_heads = 2, .queries = m.pick(0, 90), .keys = m.pick(0, 200)});
    const attention::BlockSize size{m.pick(1, 70), m.pick(1, 70)};
    const Array runs =
        random_array(m, {2, 1, ceil_div(c.sizes.queries, size.queries), ceil_div(c.sizes.keys, size.keys)}, 1,
                     DType::kBool);
    flags = runs.numbers();
    c.check(
        [&](const Operands& operands, const Execution& execution) {
          attention::block_masked(operands, size, runs.view(), execution);
        },
        c.expected([&](int64_t batch, int64_t /*head*/, int64_t i, int64_t j, double score) {
          return flags[(batch * runs.shape()[2] + i / size.queries) * runs.shape()[3] + j / size.keys] != 0
                     ? score
                     : kHide;
        }));
  });
}

void check_mixture(Clip& clip, const Mixture& mixture) {
  const AttentionShape& sizes = clip.c.sizes;
  const Numbers q = clip.c.query.numbers();
  const std::vector<Numbers> k = clip.means(clip.c.key);
  std::map<int64_t, Dims> groups;  // of pairs, numbered [batch][head][token][tile]
  for (int64_t pair = 0; pair < sizes.batch * clip.heads() * clip.tokens * clip.tiles; ++pair) {
    const int64_t head = pair / clip.tiles / clip.tokens;
    const int64_t keys[] = {pair / clip.tiles, head % clip.heads(), 0,
                            head / clip.heads() * clip.tiles + pair % clip.tiles};
    groups[keys[static_cast<int>(mixture.group)]].push_back(pair);
  }
  std::vector<uint8_t> seen(sizes.batch * clip.heads() * clip.tokens * clip.tiles);
  for (const auto& [group, pairs] : groups) {
    Numbers scores;
    std::vector<uint8_t> kept;
    for (const int64_t pair : pairs) {
      const int64_t head = pair / clip.tiles / clip.tokens;
      const int64_t i = pair / clip.tiles % clip.tokens;
      scores.push_back(dot(&q[(head * sizes.queries + i) * sizes.key_size],
                           k[head / sizes.group * clip.tiles + pair % clip.tiles]));
      kept.push_back(clip.tile(i) == pair % clip.tiles ? 1 : 0);
    }
    std::optional<int64_t> count = mixture.top_k;
    if (count) *count *= std::ssize(pairs) / clip.tiles;
    keep_plainly(scores, kept, count, mixture.threshold);
    for (size_t n = 0; n < pairs.size(); ++n) seen[pairs[n]] = kept[n];
  }
  double visible = 0;
  const std::vector<Numbers> expected = clip.expected([&](int64_t batch, int64_t head, int64_t i, int64_t j) {
    const uint8_t flag = seen[((batch * clip.heads() + head) * clip.tokens + i) * clip.tiles + clip.tile(j)];
    visible += flag;
    return flag != 0;
  });
  clip.c.check(
      [&](const Operands& operands, const Execution& execution) {
        EXPECT_DOUBLE_EQ(
            attention::mixture_of_blocks(operands, clip.video, mixture, execution),
            visible / static_cast<double>(sizes.batch * clip.heads() * clip.tokens * clip.tokens));
      },
      expected);
}

TEST(SparseAttention, MixtureOfBlocksInEveryModeAndGroup) {
  int round = 0;
  for_seeds(14, [&](Model& m) {
    Clip clip = Clip::random(m);
    Mixture mixture{.group = static_cast<Mixture::Group>(round % 7 / 2),
                    .threshold = 0.1 * static_cast<double>(m.pick(0, 6))};
    if (round++ % 7 % 2 == 1) mixture.top_k = m.pick(1, 4);
    check_mixture(clip, mixture);
  });
}

TEST(SparseAttention, MixtureOfBlocksOverSeveralTasks) {
  Model m;
  Clip clip(m, {{3, 25, 24}, {1, 25, 13}}, {.queries = 9, .key_size = 2});
  check_mixture(clip, {.top_k = 2});
}

TEST(SparseAttention, KeepingTheBestAgreesWithSortingAlsoOnTies) {
  for_seeds(200, [](Model& m) {
    std::vector<float> scores(m.pick(1, 300));
    std::vector<uint8_t> own(scores.size());
    const int64_t values = m.flip() ? m.pick(0, 5) : 1 << 20;
    for (float& score : scores) score = static_cast<float>(m.pick(0, values) - 3);
    for (uint8_t& flag : own) flag = m.pick(0, 20) == 0 ? 1 : 0;
    const std::optional<int64_t> count = m.flip() ? std::optional(m.pick(1, 310)) : std::nullopt;
    const double share = static_cast<double>(m.pick(0, 101)) / 101;
    std::vector<uint8_t> kept = own;
    count ? cpu::keep_top(scores, kept, *count) : cpu::keep_share(scores, kept, share);
    keep_plainly({scores.begin(), scores.end()}, own, count, share);
    EXPECT_EQ(kept, own);
  });
  std::vector<uint8_t> kept(5);
  cpu::keep_top(std::vector<float>{1, -INFINITY, NAN, 3, 2}, kept, 2);
  EXPECT_EQ(kept, (std::vector<uint8_t>{0, 0, 1, 1, 0}));
}

TEST(SparseAttention, WhatDoesNotFitIsRefusedByName) {
  Model m;
  const Clip clip(m, {{2, 3, 4}, {2, 2, 2}}, {.key_heads = 3, .queries = 2});
  const Operands operands = clip.c.operands();
  const auto slide = [&](const attention::Video& video, const std::vector<Extent>& windows = {{1, 1, 1}}) {
    return message_of<InvalidArgument>([&] { attention::sliding_tile(operands, video, windows); });
  };
  EXPECT_CONTAINS(slide({{3, 3, 4}, {2, 2, 2}}), "at most query's 26 tokens; got [3,3,4]");
  EXPECT_CONTAINS(slide({{INT64_MAX, 2, 2}, {2, 2, 2}}), "grid must");
  EXPECT_CONTAINS(slide({{2, 3, 4}, {2, 0, 2}}), "tile must");
  EXPECT_CONTAINS(slide({{2, 3, 4}, {2, 2, 2}, {3}}), "text_lengths[0] must be from 0 to the 2");
  EXPECT_CONTAINS(slide({{2, 3, 4}, {2, 2, 2}, {1, 1}}), "text_lengths must have one entry");
  EXPECT_CONTAINS(slide(clip.video, {{1, 1, 1}, {1, 1, 1}}), "each of the 3 heads; got 2");
  EXPECT_CONTAINS(slide(clip.video, {{1, 0, 1}}), "window must have sides");
  const Array mask = random_array(m, {4, 3}, 1, DType::kBool);
  EXPECT_CONTAINS(
      message_of<InvalidArgument>([&] { attention::tile_masked(operands, clip.video, mask.view()); }),
      "block_mask must broadcast to [1,3,4,4]");
  EXPECT_CONTAINS(
      message_of<InvalidArgument>([&] { attention::video_sparse(operands, clip.video, 1, mask.view()); }),
      "gate must have shape");
}

class LowPrecisionSparseAttention : public OnEachMachine {};
INSTANTIATE_TEST_SUITE_P(On, LowPrecisionSparseAttention, ::testing::ValuesIn(machines()), machine_name);

TEST_P(LowPrecisionSparseAttention, SixteenBitProducts) {
  for_seeds(3, [&](Model& m) {
    Clip clip = Clip::random(m, 50);
    check_sliding_tile(m, clip, Precision::kFast, 8e-3, GetParam().isa);
  });
}

}  // namespace
}  // namespace stretto::testing

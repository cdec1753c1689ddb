#include <cmath>

#include "support/model.h"

namespace stretto::testing {
namespace {

TEST(Conv, AnyFilterStridePaddingAndDilation) {
  for_seeds(40, [](Model& m) {
    const ValueId x =
        m.input({m.pick(1, 2), m.pick(1, 21), m.pick(7, 12), m.pick(7, 12)}, {.order = m.random_order(4)});
    m.output(m.conv(m.flip() ? m.group_norm(x, 1) : x,
                    {.outputs = m.pick(1, 70),
                     .filter = {m.pick(1, 4), m.pick(1, 4)},
                     .stride = {m.pick(1, 3), m.pick(1, 2)},
                     .padding = {m.pick(0, 2), m.pick(0, 2)},
                     .dilation = {m.pick(1, 2), m.pick(1, 2)},
                     .bias = m.flip(),
                     .weights = {.dtype = m.random_float(), .order = m.random_order(4)}}));
    m.check();
  });
}

TEST(Conv, DeepStridedAndPointwiseFilters) {
  Model m;
  const ValueId x = m.input({1, 701, 4, 5});
  m.output(m.conv(x, {.outputs = 19, .stride = {2, 2}}));
  m.output(m.conv(x, {.outputs = 19, .filter = {1, 1}, .padding = {0, 0}}));
  EXPECT_CONTAINS(m.check(), "direct");
}

TEST(Conv, GroupedAndDepthwise) {
  std::string steps;
  for_seeds(30, [&](Model& m) {
    const bool depthwise = m.flip();
    const int64_t groups = depthwise ? m.pick(2, 300) : m.pick(2, 4);
    ValueId x = m.input({m.pick(1, 2), groups * (depthwise ? 1 : m.pick(1, 9)), m.pick(9, 11), m.pick(9, 11)},
                        {.order = m.random_order(4)});
    if (m.pick(0, 4) == 0 && groups < 60) x = m.group_norm(x, groups);
    x = m.conv(x, {.outputs = groups * (depthwise ? 1 : m.pick(5, 20)),
                   .filter = {m.pick(1, 5), m.pick(1, 5)},
                   .stride = {m.pick(1, 2), m.pick(1, 2)},
                   .padding = {m.pick(0, 2), m.pick(0, 2)},
                   .dilation = {m.pick(1, 2), m.pick(1, 2)},
                   .bias = m.flip(),
                   .weights = {.dtype = m.random_float(), .order = m.random_order(4)},
                   .groups = groups});
    m.output(m.flip() ? m.map(Scalar::kAdd, {x, m.input(m.shape(x))}) : x);
    steps += m.check();
  });
  EXPECT_CONTAINS(steps, "depthwise +add");
  EXPECT_CONTAINS(steps, "direct +add");
}

TEST(Conv, CountsTheNeighboursInAMaskExactly) {
  Model m;
  const ValueId mask = m.input({1, 1, 64, 64}, {.number = [&](int64_t /*i*/) { return m.pick(0, 9) / 9; }});
  m.output(m.conv(mask, {.bias = false, .weights = {.deviation = 0, .mean = 1}}));
  m.check(0);
}

TEST(Conv, WinogradLeavesCountingToTheDirectProduct) {
  Model m;
  const ValueId mask = m.input({1, 33, 25, 31}, {.number = [&](int64_t /*i*/) { return m.pick(0, 1); }});
  m.output(m.conv(mask, {.outputs = 35, .bias = false, .weights = {.deviation = 0, .mean = 1}}));
  EXPECT_CONTAINS(m.check(0), "winograd");
}

TEST(Conv, WinogradKeepsAHoleZeroAndANanToItsNeighbours) {
  constexpr int64_t kWidth = 31;
  constexpr int64_t kArea = 25 * kWidth;
  Model m;
  const auto number = [&](int64_t i) {
    if (i == 3 * kArea + 20 * kWidth + 8) return std::nan("");
    return i % kArea < 9 * kWidth && i % kWidth > 13 ? 0.0 : static_cast<double>(m.pick(-999, 999)) / 512;
  };
  m.output(m.conv(m.input({1, 33, 25, kWidth}, {.number = number}), {.outputs = 35, .bias = false}));
  EXPECT_CONTAINS(m.check(2e-5), "winograd");
  const Numbers expected = m.expected()[0];
  for (const auto& [isa, outputs] : m.run_everywhere()) {
    for (size_t i = 0; i < expected.size(); ++i) ASSERT_TRUE(expected[i] != 0 || outputs[0][i] == 0) << isa;
  }
}

TEST(Conv, AComputedFilterMayAlsoGoIntoAConcatenation) {
  Model m;
  const ValueId filter = m.map(Scalar::kNeg, {m.input({4, 5, 3, 3})});
  m.output(m.conv(m.input({1, 5, 6, 6}), {.outputs = 4}));
  m.graph.nodes.back().inputs[1] = filter;
  m.output(m.concat({filter, m.input({4, 5, 3, 2})}, 3));
  m.check();
}

TEST(Conv, WinogradWithEverythingFusedOnRaggedImages) {
  std::string steps;
  for_seeds(40, [&](Model& m) {
    const int64_t side = m.flip() ? 5 : 14;
    ValueId x = m.input({m.pick(1, 2), 3 * m.pick(6, 13), m.pick(2, side), m.pick(2, side)}, {.mean = 0.5});
    if (m.flip()) x = m.group_norm(x, 3);
    if (m.flip()) x = m.map(Scalar::kSilu, {x});
    if (m.flip()) x = m.upsample(x, 2 * m.shape(x)[2] - m.pick(0, 3) / 3, 2 * m.shape(x)[3]);
    const Fill weights{.dtype = m.random_float(), .order = m.flip() ? kChannelsLast : Dims{}};
    x = m.conv(x, {.outputs = m.pick(1, 40),
                   .padding = {m.pick(1, 5) / 5 + 1, 1},
                   .bias = m.flip(),
                   .weights = weights});
    if (m.flip()) x = m.map(Scalar::kAdd, {x, m.input({m.shape(x)[0], m.shape(x)[1], 1, 1})});
    if (m.flip()) x = m.map(Scalar::kRelu, {m.map(Scalar::kAdd, {x, m.input(m.shape(x))})});
    m.output(x, m.random_order(4));
    steps += m.check(1e-5);
  });
  EXPECT_CONTAINS(steps, "+group_norm +silu +resample");
}

TEST(Conv, EveryWinogradSchemeIsChosenSomewhereAndIsRight) {
  for (const auto& [side, scheme] : {std::pair(6, "F(2)"), std::pair(16, "F(4)"), std::pair(34, "F(6)")}) {
    Model m;
    m.output(m.conv(m.input({1, 35, side, side}), {.outputs = 19}));
    m.output(m.conv(m.upsample(m.input({1, 35, side / 2, side / 2}), side, side), {.outputs = 19}));
    const std::string steps = m.check(1e-5);
    EXPECT_CONTAINS(steps, scheme + std::string("\n"));
    EXPECT_CONTAINS(steps, scheme + std::string(" doubled"));
  }
}

TEST(Conv, WinogradOverSeveralChunksPanelsAndBlocksOfTiles) {
  for (const auto& [shape, outputs] : {std::pair<Dims, int64_t>{{1, 150, 8, 7}, 133},
                                       {{1, 530, 12, 24}, 5},
                                       {{1, 17, 77, 75}, 67},
                                       {{1, 16, 74, 72}, 180}}) {
    Model m;
    m.output(m.conv(m.input(shape), {.outputs = outputs}));
    EXPECT_CONTAINS(m.check(1e-5), "winograd");
  }
}

}  // namespace
}  // namespace stretto::testing


#include "support/model.h"

namespace stretto::testing {
namespace {

using Names = std::vector<std::string>;

/// Checks the kernels, and that the rewritten graph with its fused bodies means what the original does.
Names checked_steps(const Model& m) {
  m.check(4e-6);
  const Plan plan(m.graph, {});
  EXPECT_LT(relative_error(m.expected(&plan.graph()), m.expected()), 1e-12);
  return step_names(plan);
}

TEST(Fusion, AResidualBlockIsTwoConvolutions) {
  Model m;
  const ValueId x = m.input({2, 16, 9, 7}, {.order = kChannelsLast});
  const auto half = [&](ValueId h) {
    return m.conv(m.map(Scalar::kSilu, {m.group_norm(h, 4)}), {.outputs = 16});
  };
  const ValueId timed = m.map(Scalar::kAdd, {half(x), m.input({2, 16, 1, 1})});
  m.output(m.map(Scalar::kAdd, {x, half(timed)}), kChannelsLast);
  EXPECT_EQ(checked_steps(m), (Names{"conv", "conv"}));
}

TEST(Fusion, ATransformerBlockNeedsNoCopyAndNoPointwiseStep) {
  Model m;
  const ValueId image = m.input({2, 24, 3, 5}, {.order = kChannelsLast});
  const ValueId x = m.layer_norm(m.reshape(m.permute(image, kChannelsLast), {2, 15, 24}));
  const auto heads = [&] { return m.permute(m.reshape(m.linear(x, 24), {2, 15, 3, 8}), {0, 2, 1, 3}); };
  const ValueId attended =
      m.reshape(m.permute(m.attention({heads(), heads(), heads()}), {0, 2, 1, 3}), {2, 15, 24});
  const ValueId tokens = m.linear(m.geglu(attended, 40), 24);
  m.output(m.map(Scalar::kAdd, {m.permute(m.reshape(tokens, {2, 3, 5, 24}), {0, 3, 1, 2}), image}),
           kChannelsLast);
  EXPECT_EQ(checked_steps(m), (Names{"layer_norm", "linear", "attention", "linear", "linear"}));
  EXPECT_CONTAINS(describe(Plan(m.graph, {})), "24|24|24");
  EXPECT_CONTAINS(describe(Plan(m.graph, {})), "40|40 +gelu +mul");
}

TEST(Fusion, ProducersWriteStraightIntoAConcatenation) {
  Model m;
  const ValueId skip = m.conv(m.input({2, 5, 6, 6}, {.order = kChannelsLast}), {.outputs = 7});
  const ValueId low =
      m.conv(m.pad(skip, {0, 0, 0, 0}, {0, 0, 1, 1}), {.outputs = 9, .stride = {2, 2}, .padding = {0, 0}});
  const ValueId high = m.conv(m.upsample(low, 6, 6), {.outputs = 11});
  m.output(m.conv(m.concat({high, skip}, 1), {.outputs = 3}), kChannelsLast);
  EXPECT_EQ(checked_steps(m), (Names{"conv", "conv", "conv", "conv"}));
}

TEST(Fusion, AChainOfPointwiseNodesIsOneStepAndRepeatsAreComputedOnce) {
  Model m;
  const ValueId x = m.input({5, 33});
  m.output(
      m.map(Scalar::kTanh, {m.map(Scalar::kMul, {m.map(Scalar::kSilu, {x}), m.map(Scalar::kSilu, {x})})}));
  m.map(Scalar::kExp, {x});
  EXPECT_EQ(checked_steps(m), Names{"pointwise"});
  EXPECT_CONTAINS(describe(Plan(m.graph, {})), "[5,33] +silu +mul +tanh\n");
}

TEST(Fusion, AnEpilogueChoosesForEachRowByAMask) {
  Model m;
  const ValueId mask = m.input(
      {2, 19, 1}, {.dtype = DType::kBool, .number = [](int64_t i) { return i % 3 == 0 ? 1.0 : 0.0; }});
  const auto modulated = [&](ValueId x) {
    const ValueId scale = m.add({.op = Op::kPointwise,
                                 .inputs = {mask, m.input({2, 1, 24}), m.input({2, 1, 24})},
                                 .program = {{.op = Scalar::kInput, .args = {0}},
                                             {.op = Scalar::kInput, .args = {1}},
                                             {.op = Scalar::kInput, .args = {2}},
                                             {.op = Scalar::kWhere, .args = {0, 1, 2}}}},
                                m.shape(x), DType::kFloat32);
    return m.map(Scalar::kMul, {x, scale});
  };
  m.output(modulated(m.linear(modulated(m.layer_norm(m.input({2, 19, 24}))), 24)));
  EXPECT_EQ(checked_steps(m), (Names{"copy", "layer_norm", "linear"}));
}

TEST(Fusion, KeepsAResultThatIsAlsoReturned) {
  Model m;
  const ValueId y = m.linear(m.input({7, 9}), 9);
  m.output(y);
  m.output(m.map(Scalar::kRelu, {y}));
  EXPECT_EQ(checked_steps(m), (Names{"linear", "pointwise"}));
}

TEST(Fusion, GivesEachRoleOfOneValueItsOwnLayout) {
  Model m;
  const ValueId x = m.input({9, 9}, {.order = {1, 0}});
  m.output(m.map(Scalar::kAdd, {m.add({.op = Op::kLinear, .inputs = {x, x}}, {9, 9}), x}));
  EXPECT_EQ(checked_steps(m).back(), "linear");
}

TEST(Fusion, DoesNotMergeAwayATruncation) {
  Model m;
  const ValueId x = m.input({40}, {.deviation = 9});
  m.output(m.map(Scalar::kSub, {x, m.map(Scalar::kInput, {x}, DType::kInt32)}));
  EXPECT_EQ(checked_steps(m), (Names{"pointwise", "pointwise"}));
}

TEST(Fusion, AModulatedBlockIsANormAndAGatedProduct) {
  Model m;
  const ValueId x = m.input({2, 19, 24});
  const auto modulation = [&] { return m.input({2, 1, 24}); };
  const ValueId h = m.map(Scalar::kAdd, {m.map(Scalar::kMul, {m.layer_norm(x), modulation()}), modulation()});
  m.output(m.map(Scalar::kAdd, {x, m.map(Scalar::kMul, {m.linear(h, 24), modulation()})}));
  EXPECT_EQ(checked_steps(m), (Names{"layer_norm", "linear"}));
}

TEST(Fusion, CuttingAndRejoiningCopiesNothing) {
  Model m;
  const ValueId x = m.input({2, 19, 24});
  const ValueId joined = m.concat({m.slice(x, 1, 0, 7), m.slice(x, 1, 7, 12)}, 1);
  m.output(m.map(Scalar::kTanh, {m.slice(m.concat({m.input({2, 19, 5}), joined}, 2), 2, 6, 11, 2)}));
  EXPECT_EQ(checked_steps(m), Names{"pointwise"});
}

}  // namespace
}  // namespace stretto::testing


#include "cpu/matmul/policy.h"
#include "support/model.h"

namespace stretto::testing {
namespace {

TEST(Linear, RaggedShapesInAnyWeightLayoutAndFloatType) {
  for_seeds(40, [](Model& m) {
    const ValueId x = m.input({m.pick(1, 3), m.pick(1, 20), m.pick(1, 90)});
    m.output(m.linear(x, m.pick(1, 150), {.dtype = m.random_float(), .order = m.random_order(2)}));
    m.check();
  });
}

TEST(Linear, DeepProductsAccumulateOverBlocksBeforeTheirEpilogue) {
  Model m;
  const ValueId x = m.input({2, 13, 1411});
  m.output(m.map(Scalar::kAdd, {m.linear(x, 71), m.input({2, 13, 71})}));
  m.output(m.geglu(x, 83));
  m.check();
}

TEST(Linear, AdaptersJoinDeepAndGatedLayers) {
  for_seeds(12, [](Model& m) {
    const int64_t outputs = m.pick(1, 90);
    const int64_t rank = m.pick(1, 40);
    const ValueId x = m.input({2, m.pick(1, 15), m.flip() ? 1411 : m.pick(1, 50)});
    const ValueId y = m.geglu(x, outputs);
    const ValueId narrow = m.input({2, m.shape(x)[1], rank}, {.order = m.random_order(3)});
    const ValueId up = m.input({2 * outputs, rank},
                               {.deviation = 0.2, .dtype = m.random_float(), .order = m.random_order(2)});
    m.graph.nodes[0].inputs.insert(m.graph.nodes[0].inputs.end(), {narrow, up});
    m.output(y);
    EXPECT_CONTAINS(m.check(4e-6), " adapted +gelu +mul");
  });
}

TEST(Linear, ManyRowsSplitIntoTasks) {
  Model m;
  m.output(m.map(Scalar::kAdd, {m.linear(m.input({2111, 19}), 70), m.input({2111, 70})}));
  m.check();
}

TEST(Linear, EpiloguesBroadcastOverSamplesChannelsOrBoth) {
  for (const Dims& shape : {Dims{3, 1, 70}, Dims{70}, Dims{3, 1, 1}, Dims{}, Dims{1, 7, 70}, Dims{3, 7, 1}}) {
    Model m;
    m.output(m.map(Scalar::kSub, {m.input(shape), m.linear(m.input({3, 7, 18}), 70)}));
    m.check();
  }
}

TEST(Linear, BatchedProductsTakeTransposedAndBroadcastOperands) {
  for_seeds(20, [](Model& m) {
    const int64_t rows = m.pick(1, 30);
    const int64_t depth = m.pick(1, 40);
    const int64_t cols = m.pick(1, 80);
    const ValueId a = m.input({2, 3, rows, depth}, {.order = m.random_order(4)});
    const ValueId b =
        m.expand(m.input({m.pick(1, 2), 3, depth, cols}, {.order = m.random_order(4)}), {2, 3, depth, cols});
    m.output(m.add({.op = Op::kMatmul, .inputs = {a, b}}, {2, 3, rows, cols}));
    m.check();
  });
}

TEST(Linear, BillionsOfRowsAreNotScheduled) {
  for (const int shift : {27, 31}) {
    Model m;
    m.linear(m.expand(m.input({1, 4}), {int64_t{1} << shift, 4}), 3);
    EXPECT_EQ(cpu::is_too_large_to_schedule(m.graph, m.graph.nodes.back()), shift == 31);
  }
}

}  // namespace
}  // namespace stretto::testing

// How products are cut up, and what they store.

#include <algorithm>
#include <cmath>

#include "cpu/matmul/calls.h"
#include "support/machines.h"
#include "support/model.h"

namespace stretto::testing {
namespace {

const Fill kBfloat16{.dtype = DType::kBFloat16};

class Driver : public OnEachMachine {
 protected:
  static Plan plan(const Model& m, int threads = 1) {
    return {m.graph, {.threads = threads, .isa = GetParam().isa}};
  }

  /// Each stored bfloat16 costs 1.7e-3.
  static std::string check(const Model& m, double bound) {
    const Plan single = plan(m);
    const std::vector<Numbers> results = m.run(single);
    EXPECT_LT(relative_error(results, m.expected()), bound) << describe(single);
    EXPECT_EQ(relative_error(m.run(plan(m, 3)), results), 0) << describe(single);
    return describe(single);
  }

  [[nodiscard]] bool has_16_bits() const { return kernels_.bfloat16 != nullptr || kernels_.int16 != nullptr; }
};

INSTANTIATE_TEST_SUITE_P(On, Driver, ::testing::ValuesIn(machines()), machine_name);

TEST_P(Driver, TapsAreShiftsAtAnyStrideDilationAndGrouping) {
  for_seeds(6, [&](Model& m) {
    const int64_t groups = m.pick(1, 2);
    const ValueId x = m.input({m.pick(1, 2), groups * m.pick(32, 47), m.pick(9, 12), m.pick(9, 12)},
                              {.dtype = DType::kBFloat16, .order = m.random_order(4)});
    const ValueId y = m.conv(m.flip() ? m.group_norm(x, 1) : x,
                             {.outputs = groups * m.pick(32, 50),
                              .filter = {m.pick(1, 3), 2},
                              .stride = {m.pick(1, 2), m.pick(1, 2)},
                              .padding = {m.pick(0, 2), m.pick(0, 2)},
                              .dilation = {m.pick(1, 2), m.pick(1, 2)},
                              .weights = {.dtype = DType::kBFloat16, .order = m.random_order(4)},
                              .groups = groups});
    m.output(m.map(Scalar::kAdd, {y, m.input(m.shape(y))}, DType::kFloat32));
    const cpu::MatmulKernel& used = kernels_.bfloat16 != nullptr ? *kernels_.bfloat16 : *kernels_.float32;
    EXPECT_CONTAINS(check(m, 3e-3), "direct" + cpu::suffix_of(used) + " +");
  });
}

TEST_P(Driver, ValuesThatOnlyProductsReadTakeHalfTheBytes) {
  const auto copies = [&](bool also_added) {
    Model m;
    const ValueId hidden = m.map(Scalar::kRelu, {m.linear(m.input({130, 33}, kBfloat16), 257, kBfloat16)});
    m.output(m.linear(hidden, 40, kBfloat16));
    if (also_added) m.output(m.map(Scalar::kAdd, {hidden, hidden}));
    check(m, 3e-3);
    m.output(hidden);
    const std::vector<std::string> steps = step_names(plan(m));
    return std::ranges::count(steps, "copy");
  };
  // Returning it takes a copy only if it is held wide.
  EXPECT_EQ(copies(true) - copies(false), has_16_bits() ? 1 : 0);
}

TEST_P(Driver, AdaptersJoinNarrowProducts) {
  for (const int64_t rows : {3, 37, 131}) {
    Model m;
    const ValueId y = m.geglu(m.input({rows, 200}, kBfloat16), 131);
    m.graph.nodes[0].inputs.push_back(m.input({rows, 9}, kBfloat16));
    m.graph.nodes[0].inputs.push_back(m.input({262, 9}, {.deviation = 0.3, .dtype = DType::kBFloat16}));
    m.output(y);
    EXPECT_CONTAINS(check(m, 4e-3), " adapted");
  }
}

TEST_P(Driver, ASelectionAmongSmallAndHugeChannelsIsExact) {
  Model m;
  const auto mixed = [](int64_t i) {
    return std::sin(static_cast<double>(i * i)) * (i % 2 == 0 ? 1e-3 : 1e4);
  };
  const auto selection = [](int64_t i) { return i % 256 == i / 256 * 2 ? 1.0 : 0.0; };
  const ValueId x = m.input({130, 256}, {.dtype = DType::kBFloat16, .number = mixed});
  const ValueId weights = m.input({128, 256}, {.dtype = DType::kBFloat16, .number = selection});
  m.output(m.add({.op = Op::kLinear, .inputs = {x, weights}}, {130, 128}));
  EXPECT_EQ(m.run(plan(m)), m.expected());
}

TEST_P(Driver, ATokensResultDependsOnNoOtherToken) {
  for (const Precision precision : {Precision::kExact, Precision::kFast, Precision::kInt8}) {
    const auto first_token = [&](double others) {
      Model m;
      const auto number = [&](int64_t i) {
        return std::sin(static_cast<double>(i * i)) * (i >= 160 && i % 160 == 7 ? others : 1);
      };
      const ValueId y =
          m.linear(m.input({129, 160}, {.dtype = DType::kBFloat16, .number = number}), 128, kBfloat16);
      m.output(m.slice(y, 0, 0, 1));
      return m.run(Plan(m.graph, {.precision = precision, .isa = GetParam().isa}));
    };
    EXPECT_EQ(first_token(1), first_token(1e6));
  }
}

TEST_P(Driver, AHiddenValueRoundsNoVisibleOne) {
  Model m;
  const auto garbage = [](int64_t i) { return i / 48 < 100 ? std::sin(static_cast<double>(i * i)) : 1e30; };
  const ValueId mask = m.input(
      {1, 1, 1, 130}, {.dtype = DType::kBool, .number = [](int64_t i) { return i < 100 ? 1.0 : 0.0; }});
  m.output(m.attention({m.input({1, 1, 512, 48}, kBfloat16), m.input({1, 1, 130, 48}, kBfloat16),
                        m.input({1, 1, 130, 48}, {.dtype = DType::kBFloat16, .number = garbage}),
                        m.expand(mask, {1, 1, 512, 130})}));
  check(m, 3e-3);
}

// Too large for emulated instructions.

TEST(Waves, ManyRowsArePackedAFewThousandAtATime) {
  Model m;
  const ValueId x = m.input({1, 80, 210, 130});
  m.output(m.conv(x, {.outputs = 2, .filter = {2, 2}, .padding = {1, 0}}));
  m.check();
  EXPECT_LT(Plan(m.graph, {}).arena_bytes(), 3 * element_count(m.shape(x)) * 4 / 2);
}

TEST(Waves, WorkSplitsForManyThreadsWithTheSameBits) {
  Model m;
  m.output(m.linear(m.input({1100, 130}, kBfloat16), 520, kBfloat16));
  const Plan many(m.graph, {.threads = 16});
  EXPECT_EQ(m.run(many), m.run(Plan(m.graph, {})));
}

TEST(Onednn, TakesLargeBfloat16ProductsOnAmxIfTheHostHasIt) {
  for (const Machine& machine : machines()) {
    std::optional<cpu::ExtensionOverride> emulation;
    if (!machine.emulated.empty()) emulation.emplace(machine.emulated);
    const cpu::MatmulKernel* bfloat16 =
        cpu::find_matmul_kernels(cpu::find_microkernels(machine.isa)).bfloat16;
    const auto is_handed = [&](int64_t rows, DType dtype, bool has_onednn) {
      Graph graph;
      const ValueId x = graph.add_input({dtype, {rows, 2048}, {2048, 1}}, "x");
      const ValueId w = graph.add_input({dtype, {8192, 2048}, {2048, 1}}, "w");
      graph.add_output(
          graph.add_node({.op = Op::kLinear, .inputs = {x, w}, .call = 0}, {{dtype, {rows, 8192}}})[0],
          {8192, 1});
      const Plan plan(graph, {.isa = machine.isa, .host_has_onednn = has_onednn});
      return plan.steps()[0].refusal == kHandedToOnednn;
    };
    EXPECT_EQ(is_handed(512, DType::kBFloat16, true), bfloat16 != nullptr && bfloat16->on_tiles)
        << machine.name;
    EXPECT_FALSE(is_handed(512, DType::kBFloat16, false));
    EXPECT_FALSE(is_handed(512, DType::kFloat32, true));
    EXPECT_FALSE(is_handed(8, DType::kBFloat16, true));
  }
}

}  // namespace
}  // namespace stretto::testing

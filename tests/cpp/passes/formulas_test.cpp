// Each formula is also built with one thing wrong, which must be left alone and still give the right result.

#include <algorithm>

#include <algorithm>
#include "base/strides.h"

#include "support/model.h"

namespace stretto::testing {
namespace {

bool is_found(const Model& m, const std::string& step) {
  return m.check(1e-5).find(step) != std::string::npos;
}

/// Keeps the dimension.
ValueId reduce(Model& m, ValueId x, const char* kind, int64_t dim) {
  Dims kept = m.shape(x);
  Dims order = natural_order(kept.size());
  std::rotate(order.begin() + dim, order.begin() + dim + 1, order.end());
  Dims outer = permuted(kept, order);
  outer.pop_back();
  kept[dim] = 1;
  return m.reshape(
      m.add({.op = Op::kReduce, .inputs = {m.permute(x, order)}, .attributes = {{"kind", kind}}}, outer),
      kept);
}

TEST(Formulas, RmsNormsAlongAnyDimension) {
  enum class Flaw : uint8_t { kNone, kOtherInput, kOtherDimension, kNoRoot };
  for (const Flaw flaw : {Flaw::kNone, Flaw::kOtherInput, Flaw::kOtherDimension, Flaw::kNoRoot}) {
    for_seeds(12, [&](Model& m) {
      const ValueId x = m.input({6, 6, 6}, {.dtype = m.random_float()});
      const ValueId wide = m.map(Scalar::kInput, {x}, DType::kFloat32);
      const int64_t dim = m.pick(0, 2);
      const ValueId square =
          m.map(Scalar::kMul, {wide, flaw == Flaw::kOtherInput ? m.map(Scalar::kTanh, {wide}) : wide});
      ValueId y = reduce(m, square, m.flip() ? "mean" : "sum", dim);
      if (flaw == Flaw::kOtherDimension) y = m.reshape(y, permuted(m.shape(y), {1, 2, 0}));
      if (m.flip()) y = m.with_constant(Scalar::kAdd, y, 0.3);
      if (m.flip()) {
        y = m.map(Scalar::kMul, {m.map(flaw == Flaw::kNoRoot ? Scalar::kSqrt : Scalar::kRsqrt, {y}), x});
      } else {
        y = m.with_constant(Scalar::kMaximum,
                            m.map(flaw == Flaw::kNoRoot ? Scalar::kAbs : Scalar::kSqrt, {y}),
                            m.flip() ? 1 : 2.4);
        y = m.map(Scalar::kDiv, {wide, m.expand(y, {6, 6, 6})});
      }
      m.output(m.map(Scalar::kSilu, {m.map(Scalar::kMul, {y, m.input({6, 1})})}));
      EXPECT_EQ(is_found(m, "rms_norm"), flaw == Flaw::kNone);
    });
  }
}

TEST(Formulas, AChannelNormWithItsWeightAndActivationIsOneStep) {
  Model m;
  const ValueId x = m.input({1, 24, 5, 7}, {.order = kChannelsLast});
  const ValueId norm = m.map(Scalar::kSqrt, {reduce(m, m.map(Scalar::kMul, {x, x}), "sum", 1)});
  const ValueId unit = m.map(Scalar::kDiv, {x, m.with_constant(Scalar::kMaximum, norm, 1e-12)});
  m.output(m.map(Scalar::kSilu, {m.map(Scalar::kMul, {unit, m.input({24, 1, 1})})}), kChannelsLast);
  m.check();
  EXPECT_EQ(step_names(Plan(m.graph, {})), std::vector<std::string>{"rms_norm"});
}

TEST(Formulas, BothSpellingsOfRotaryEmbeddings) {
  enum class Flaw : uint8_t { kNone, kSwapped, kNoSign, kOtherInput };
  for (const Flaw flaw : {Flaw::kNone, Flaw::kSwapped, Flaw::kNoSign, Flaw::kOtherInput}) {
    for_seeds(8, [&](Model& m) {
      const ValueId x = m.input({2, 5, 3, 12});
      const auto half = [&](ValueId of, int64_t parity) {
        parity ^= flaw == Flaw::kSwapped ? 1 : 0;
        return m.flip() ? m.slice(of, 3, parity, 6, 2)
                        : m.reshape(m.slice(m.reshape(of, {2, 5, 3, 6, 2}), 4, parity, 1), {2, 5, 3, 6});
      };
      const auto interleave = [&](ValueId a, ValueId b) {
        return m.reshape(m.concat({m.reshape(a, {2, 5, 3, 6, 1}), m.reshape(b, {2, 5, 3, 6, 1})}, 4),
                         {2, 5, 3, 12});
      };
      const auto times_table = [&](ValueId a) {
        const ValueId table = m.input({5, 1, m.shape(a).back()});
        return m.map(Scalar::kMul, m.flip() ? std::vector{a, table} : std::vector{table, a});
      };
      const ValueId even = half(x, 0);
      const ValueId odd = half(flaw == Flaw::kOtherInput ? m.input(m.shape(x)) : x, 1);
      if (m.flip()) {
        const ValueId turned =
            interleave(m.map(flaw == Flaw::kNoSign ? Scalar::kAbs : Scalar::kNeg, {odd}), even);
        m.output(m.map(Scalar::kAdd, {times_table(x), times_table(turned)}));
      } else {
        m.output(interleave(
            m.map(flaw == Flaw::kNoSign ? Scalar::kAdd : Scalar::kSub, {times_table(even), times_table(odd)}),
            m.map(Scalar::kAdd, {times_table(even), times_table(odd)})));
      }
      EXPECT_EQ(is_found(m, "rotary"), flaw == Flaw::kNone);
    });
  }
}

TEST(Formulas, RotaryEmbeddingsOfHalves) {
  for (const bool swapped : {false, true}) {
    Model m;
    const ValueId x = m.input({2, 3, 5, 38}, {.order = {0, 2, 1, 3}});
    const ValueId negated = m.map(Scalar::kNeg, {m.slice(x, 3, swapped ? 0 : 19, 19)});
    const ValueId turned = m.concat({negated, m.slice(x, 3, swapped ? 19 : 0, 19)}, 3);
    m.output(m.map(Scalar::kAdd, {m.map(Scalar::kMul, {x, m.input({2, 1, 5, 38})}),
                                  m.map(Scalar::kMul, {turned, m.input({5, 38})})}));
    EXPECT_EQ(is_found(m, "rotary"), !swapped);
  }
}

TEST(Formulas, ARotaryEmbeddingJoinsTheNormsBeforeIt) {
  for_seeds(24, [](Model& m) {
    const int64_t size = 2 * m.pick(1, 20);
    const bool across_heads = m.flip();
    const auto normalised = [&](int64_t tokens) {
      const Dims shape = across_heads ? Dims{2, tokens, 3 * size} : Dims{2, tokens, 3, size};
      ValueId y = m.add(
          {.op = Op::kRmsNorm, .inputs = {m.input(shape)}, .attributes = {{"eps", 1e-6}, {"floor", 0.0}}},
          shape);
      if (m.flip()) y = m.map(Scalar::kMul, {y, m.input({shape.back()})});
      return m.reshape(y, {2, tokens, 3, size});
    };
    const bool joined = m.flip();
    ValueId x = joined ? m.concat({normalised(4), normalised(17)}, 1) : normalised(21);
    const bool moved = m.flip();
    if (moved) x = m.permute(x, {0, 2, 1, 3});
    const auto table = [&] { return m.input(moved ? Dims{m.pick(1, 2), 1, 21, size} : Dims{21, 1, size}); };
    const ValueId cos = table();
    m.output(
        m.add({.op = m.flip() ? Op::kRotary : Op::kRotaryHalves, .inputs = {x, cos, table()}}, m.shape(x)));
    EXPECT_CONTAINS(m.check(), " +rotary");
    EXPECT_EQ(std::ranges::count(step_names(Plan(m.graph, {})), "rotary"), 0);
  });
}

TEST(Formulas, RepeatedKeyHeadsAreNotCopied) {
  for (const bool interleaved : {true, false}) {
    Model m;
    const auto repeated = [&] {
      const ValueId heads =
          m.reshape(m.input({2, 2, 9, 8}), interleaved ? Dims{2, 2, 1, 9, 8} : Dims{2, 1, 2, 9, 8});
      return m.reshape(m.expand(heads, interleaved ? Dims{2, 2, 3, 9, 8} : Dims{2, 3, 2, 9, 8}),
                       {2, 6, 9, 8});
    };
    const ValueId queries = m.input({2, 6, 20, 8});
    const ValueId keys = repeated();
    m.output(m.attention({queries, keys, repeated()}), {0, 2, 1, 3});
    m.check();
    EXPECT_EQ(std::ranges::count(step_names(Plan(m.graph, {})), "copy"), interleaved ? 0 : 2);
  }
}

TEST(Formulas, AResidualJoinsANormThatAlreadyHasAnEpilogueAcrossAPermutation) {
  Model m;
  const ValueId x = m.input({1, 5, 7, 24});
  const ValueId norm =
      m.add({.op = Op::kRmsNorm, .inputs = {x}, .attributes = {{"eps", 1e-6}, {"floor", 0.0}}}, m.shape(x));
  const ValueId image = m.permute(m.map(Scalar::kMul, {norm, m.input({24})}), {0, 3, 1, 2});
  m.output(m.map(Scalar::kAdd, {image, m.input(m.shape(image), {.order = kChannelsLast})}), kChannelsLast);
  m.check();
  EXPECT_EQ(step_names(Plan(m.graph, {})), std::vector<std::string>{"rms_norm"});
}

TEST(Formulas, AttentionWrittenOut) {
  enum class Flaw : uint8_t { kNone, kWeightsReturned, kRegroupedRows, kScaledMask, kRounded };
  for (const Flaw flaw :
       {Flaw::kNone, Flaw::kWeightsReturned, Flaw::kRegroupedRows, Flaw::kScaledMask, Flaw::kRounded}) {
    for_seeds(8, [&](Model& m) {
      ValueId y = m.add({.op = Op::kMatmul,
                         .inputs = {m.input({6, 10, 7}), m.input({6, 7, 20}, {.order = m.random_order(3)})}},
                        {6, 10, 20});
      if (m.flip()) y = m.with_constant(m.flip() ? Scalar::kMul : Scalar::kDiv, y, 1.7);
      y = m.reshape(y, {2, 3, 10, 20});
      if (m.flip() || flaw == Flaw::kScaledMask)
        y = m.map(Scalar::kAdd,
                  {y, m.input({m.pick(1, 2), 3, m.flip() ? 10 : 1, 20}, {.order = kChannelsLast})});
      if (flaw == Flaw::kScaledMask) y = m.with_constant(Scalar::kMul, y, 2);
      if (flaw == Flaw::kRounded) y = m.map(Scalar::kRoundBfloat16, {y});
      if (flaw == Flaw::kRegroupedRows) y = m.reshape(y, {6, 20, 10});
      y = m.add({.op = Op::kSoftmax, .inputs = {y}}, m.shape(y));
      if (flaw == Flaw::kWeightsReturned) m.output(y);
      m.output(m.add({.op = Op::kMatmul, .inputs = {m.reshape(y, {3, 2, 10, 20}), m.input({3, 2, 20, 5})}},
                     {3, 2, 10, 5}));
      // A score may round the other way than the reference's.
      const std::string steps = m.check(flaw == Flaw::kRounded ? 1e-2 : 1e-5);
      EXPECT_EQ(steps.find("attention") != std::string::npos, flaw == Flaw::kNone);
    });
  }
}

ValueId without_bias(Model& m, ValueId layer) {
  m.graph.nodes.back().inputs.resize(2);
  return layer;
}

TEST(Formulas, StackedAdaptersMergeIntoTheirLayerWhereThatIsLessWork) {
  enum class Flaw : uint8_t { kNone, kFewRows, kOtherInput, kBias, kVectorStrength };
  for (const Flaw flaw :
       {Flaw::kNone, Flaw::kFewRows, Flaw::kOtherInput, Flaw::kBias, Flaw::kVectorStrength}) {
    for_seeds(8, [&](Model& m) {
      const bool linear = m.flip();
      const Fill weights{.dtype = m.random_float()};
      const int64_t side = flaw == Flaw::kFewRows ? 1 : 20;
      const ValueId x = m.input(linear ? Dims{side, side, 21} : Dims{1, 21, side, side});
      const auto layer = [&](ValueId of, int64_t outputs, int64_t taps) {
        return linear ? m.linear(of, outputs, weights)
                      : m.conv(of, {.outputs = outputs,
                                    .filter = {taps, taps},
                                    .padding = {taps / 2, taps / 2},
                                    .weights = weights});
      };
      ValueId y = layer(x, 30, 3);
      for (int64_t count = m.pick(1, 3); count > 0; --count) {
        const ValueId down =
            without_bias(m, layer(flaw == Flaw::kOtherInput ? m.input(m.shape(x)) : x, 7, 3));
        ValueId up = layer(down, 30, 1);
        if (flaw != Flaw::kBias) without_bias(m, up);
        if (flaw == Flaw::kVectorStrength) {
          up = m.map(Scalar::kMul, {up, m.input({m.shape(up).back()})});
        } else if (m.flip()) {
          up = m.flip() ? m.with_constant(Scalar::kMul, up, 0.7) : m.map(Scalar::kMul, {up, m.input({})});
        }
        y = m.map(Scalar::kAdd, {y, up});
      }
      m.output(y);
      EXPECT_EQ(is_found(m, "adapted"), linear && flaw == Flaw::kFewRows);
      if (linear && flaw == Flaw::kFewRows) return;
      EXPECT_EQ(is_found(m, linear ? "-> 7" : "-> [1,7,") || is_found(m, "|7"), flaw != Flaw::kNone);
    });
  }
}

}  // namespace
}  // namespace stretto::testing

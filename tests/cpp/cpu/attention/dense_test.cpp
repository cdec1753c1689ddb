#include <algorithm>
#include <cmath>

#include "stretto/error.h"
#include "support/attention_case.h"
#include "support/machines.h"

namespace stretto::testing {
namespace {

using attention::Operands;
using attention::Options;

AttentionShape random_shape(Model& m, int64_t key_size) {
  return {.batch = m.pick(1, 2),
          .key_heads = m.pick(1, 2),
          .group = m.pick(1, 2),
          .queries = m.pick(0, m.flip() ? 40 : 230),
          .keys = m.pick(0, m.flip() ? 40 : 650),
          .key_size = key_size,
          .value_size = m.pick(1, 20),
          .dtype = m.random_float()};
}

Options random_options(Model& m) {
  const auto side = [&] { return m.flip() ? -1 : m.pick(0, m.flip() ? 20 : 400); };
  return {.causal = m.flip(),
          .window = {side(), side()},
          .bottom_right = m.flip(),
          .softcap = m.pick(0, 2) == 0 ? 4.0 : 0};
}

/// `distance` is the key's position less the query's.
double edited(const Options& options, int64_t distance, double score) {
  const auto [left, right] = options.window;
  if ((options.causal ? distance > 0 : right >= 0 && distance > right) || (left >= 0 && -distance > left))
    return kHide;
  return options.softcap > 0 ? options.softcap * std::tanh(score / options.softcap) : score;
}

/// Checks random options, with a mask and sinks at times.
void check_any(Model& m, AttentionCase& c, bool int8, Precision precision, double tolerance,
               const std::string& isa) {
  Options options = random_options(m);
  options.int8_scores = int8;
  const int64_t heads = c.query.shape()[1];
  const Array sinks = random_array(m, {heads}, 3, m.random_float());
  if (m.flip()) options.sinks = sinks.view();
  const bool adds = m.flip();
  const Array mask = random_array(m, {m.flip() ? heads : 1, m.flip() ? c.sizes.queries : 1, c.sizes.keys}, 2,
                                  adds ? m.random_float() : DType::kBool);
  if (m.pick(0, 2) == 0) options.mask = mask.view();
  const Numbers entries = mask.numbers();
  const auto edit = [&](int64_t /*batch*/, int64_t head, int64_t i, int64_t j, double score) {
    score = edited(options, j - i - (options.bottom_right ? c.sizes.keys - c.sizes.queries : 0), score);
    if (!options.mask) return score;
    const Dims& shape = mask.shape();
    const double entry = entries[(head % shape[0] * shape[1] + i % shape[1]) * shape[2] + j];
    return adds ? score + entry : entry != 0 ? score : kHide;
  };
  c.check(
      [&](Operands operands, const Execution& execution) {
        operands.precision = precision;
        attention::dense(operands, options, execution);
      },
      c.expected(edit, options.sinks ? sinks.numbers() : Numbers{}), tolerance, isa);
}

TEST(DenseAttention, AnyWindowCapMaskAndSinks) {
  for_seeds(40, [](Model& m) {
    AttentionShape shape = random_shape(m, m.pick(1, 20));
    if (shape.dtype == DType::kBFloat16) shape.dtype = DType::kFloat32;  // its products are narrow; see below
    AttentionCase c(m, shape);
    check_any(m, c, false, Precision::kExact, 4e-6, "");
  });
}

TEST(DenseAttention, ManyHeadsGoInSeveralWaves) {
  Model m;
  AttentionCase c(m, {.batch = 70, .key_heads = 5, .queries = 17, .keys = 60, .key_size = 24});
  c.check(
      [](const Operands& operands, const Execution& execution) { attention::dense(operands, {}, execution); },
      c.expected([](int64_t, int64_t, int64_t, int64_t, double score) { return score; }));
}

TEST(DenseAttention, PackedSequencesSeeThemselvesAlone) {
  for_seeds(12, [](Model& m) {
    Dims queries = {0};
    Dims keys = {0};
    const auto length = [&](int64_t most) { return m.pick(0, 3) == 0 ? 0 : m.pick(1, m.flip() ? 9 : most); };
    for (int64_t count = m.pick(0, 5); count > 0; --count) {
      queries.push_back(queries.back() + length(120));
      keys.push_back(keys.back() + length(400));
    }
    AttentionCase c(m, {.key_heads = 2,
                        .group = m.pick(1, 2),
                        .queries = queries.back(),
                        .keys = keys.back(),
                        .key_size = 7});
    const Options options = random_options(m);
    const auto edit = [&](int64_t /*batch*/, int64_t /*head*/, int64_t i, int64_t j, double score) {
      const int64_t s = std::upper_bound(queries.begin(), queries.end(), i) - queries.begin();
      if (j < keys[s - 1] || j >= keys[s]) return kHide;
      return edited(
          options, options.bottom_right ? j - keys[s] - i + queries[s] : j - keys[s - 1] - i + queries[s - 1],
          score);
    };
    const auto run = [&](Operands operands, const Execution& execution) {
      for (TensorView* view :
           {&operands.query, &operands.key, &operands.value, &operands.out, &operands.lse.value()}) {
        for (Dims* dims : {&view->layout.shape, &view->layout.strides}) {
          dims->erase(dims->begin());
          if (dims->size() == 3) std::swap((*dims)[0], (*dims)[1]);
        }
      }
      attention::packed(operands, {queries, keys}, options, execution);
    };
    c.check(run, c.expected(edit));
  });
}

TEST(DenseAttention, MergedPartsGiveTheWholeAlsoWhereSomeOrAllAreEmpty) {
  Model m;
  AttentionCase c(m, {.key_heads = 2, .queries = 40, .keys = 30, .key_size = 11});
  const auto run = [&](const Operands& whole, const Execution& execution) {
    const Array rows(c.out.shape(), DType::kFloat32, {}, [](int64_t /*position*/) { return NAN; });
    const Array lse = random_array(m, c.lse.shape());
    // The first 10 queries see nothing, and the next 12 nothing of the later keys.
    Operands part = whole;
    Array mask({40, 30}, DType::kBool, {}, [](int64_t i) { return i % 30 < 12 ? 1 : 0; });
    attention::dense(part, {.causal = true, .bottom_right = true, .mask = mask.view()}, execution);
    part.out = rows.view();
    part.lse = lse.view();
    mask = Array({40, 30}, DType::kBool, {}, [](int64_t i) { return i % 30 < 12 ? 0 : 1; });
    attention::dense(part, {.causal = true, .bottom_right = true, .mask = mask.view()}, execution);
    const attention::Partial parts[] = {{whole.out, whole.lse.value()}, {rows.view(), lse.view()}};
    attention::merge(parts, parts[0], execution);
  };
  c.check(run, c.expected([](int64_t, int64_t, int64_t i, int64_t j, double score) {
    return j <= i - 10 ? score : kHide;
  }));
}

TEST(DenseAttention, WhatDoesNotFitIsRefusedByName) {
  Model m;
  const AttentionCase c(m, {.batch = 2, .key_heads = 2, .group = 2, .queries = 5, .keys = 7});
  const auto refusal = [&](const std::function<void(Operands&, Options&)>& change) {
    Operands operands = c.operands();
    Options options;
    change(operands, options);
    return message_of<InvalidArgument>([&] { attention::dense(operands, options); });
  };
  EXPECT_CONTAINS(refusal([](Operands& x, Options&) { x.key.layout.shape[1] = 3; }),
                  "divide query's 4; got 3");
  EXPECT_CONTAINS(refusal([](Operands& x, Options&) { x.value.layout.shape[2] = 8; }),
                  "value must have shape [2,2,7,8]");
  EXPECT_CONTAINS(refusal([](Operands& x, Options&) { x.query.layout.strides.pop_back(); }),
                  "query must have a stride");
  EXPECT_CONTAINS(refusal([](Operands& x, Options&) { x.key.layout.shape[2] = INT64_MAX; }),
                  "key must have from 0");
  EXPECT_CONTAINS(refusal([](Operands& x, Options&) { x.out.layout.strides[3] = 2; }),
                  "out must have contiguous rows");
  EXPECT_CONTAINS(refusal([](Operands& x, Options&) { x.key.data = nullptr; }), "key must have data");
  EXPECT_CONTAINS(refusal([](Operands& x, Options&) { x.scale = NAN; }), "scale must be finite");
  EXPECT_CONTAINS(refusal([](Operands& x, Options& o) { o.mask = x.query; }),
                  "mask must broadcast to [2,4,5,7]");
  EXPECT_CONTAINS(refusal([](Operands& x, Options& o) { o.sinks = x.query; }), "sinks must have shape [4]");
  EXPECT_CONTAINS(refusal([](Operands&, Options& o) { o.window.left = -2; }), "window must");
  EXPECT_CONTAINS(refusal([](Operands&, Options& o) { o.softcap = -1; }), "softcap must");
  EXPECT_TRUE(std::isnan(c.out.numbers()[0]));

  const Array rows({6, 1, 4}, DType::kFloat32, {}, [](int64_t /*position*/) { return 0; });
  const auto packed = [&](const Dims& queries, const Dims& keys) {
    const Operands operands{
        .query = rows.view(), .key = rows.view(), .value = rows.view(), .out = rows.view()};
    return message_of<InvalidArgument>([&] { attention::packed(operands, {queries, keys}); });
  };
  EXPECT_CONTAINS(packed({0, 6}, {0, 7}), "key_starts must go from 0 to the 6 tokens");
  EXPECT_CONTAINS(packed({0, 9, 6}, {0, 3, 6}), "query_starts must not fall");
  EXPECT_CONTAINS(packed({0, 3, 6}, {0, 6}), "key_starts must have the 3 entries");
  EXPECT_CONTAINS(packed({}, {}), "query_starts must have one entry more");
}

class LowPrecisionAttention : public OnEachMachine {};
INSTANTIATE_TEST_SUITE_P(On, LowPrecisionAttention, ::testing::ValuesIn(machines()), machine_name);

TEST_P(LowPrecisionAttention, SixteenAndEightBitProductsTakeEveryOption) {
  for_seeds(12, [&](Model& m) {
    AttentionShape shape = random_shape(m, m.pick(48, 70));
    shape.batch = shape.key_heads = 1;
    shape.deviation = 2;
    AttentionCase c(m, shape);
    const bool int8 = m.flip();
    check_any(m, c, int8, Precision::kFast, int8 && kernels_.int8 != nullptr ? 3e-2 : 8e-3, GetParam().isa);
  });
}

TEST_P(LowPrecisionAttention, LogSumExpOfBfloat16InputsIsGoodToFloat32) {
  Model m;
  AttentionCase c(m, {.queries = 50, .keys = 333, .key_size = 64, .dtype = DType::kBFloat16});
  const std::vector<Numbers> expected =
      c.expected([](int64_t, int64_t, int64_t, int64_t, double score) { return score; });
  attention::dense(c.operands(), {}, {.isa = GetParam().isa});
  EXPECT_LT(relative_error({c.lse.numbers()}, {expected[1]}), 3e-7);
}

TEST_P(LowPrecisionAttention, SmoothingCancelsLargeOffsetsOfTheKeysWhateverThePaddingHolds) {
  Model m;
  AttentionCase c(m, {.queries = 40, .keys = 400, .key_size = 64, .deviation = 1});
  const Numbers keys = c.key.numbers();
  c.key = Array(c.key.shape(), DType::kFloat32, {},
                [&](int64_t i) { return i / 64 >= 350 ? 1e6 : keys[i] + 20 * std::sin(i % 64); });
  const Array mask({400}, DType::kBool, {}, [](int64_t key) { return key < 350 ? 1 : 0; });
  // A relative error of 0.03 is a cosine of 0.9995.
  c.check(
      [&](const Operands& operands, const Execution& execution) {
        attention::dense(operands, {.mask = mask.view(), .int8_scores = true}, execution);
      },
      c.expected([](int64_t, int64_t, int64_t, int64_t j, double score) { return j < 350 ? score : kHide; }),
      3e-2, GetParam().isa);
  const std::string used = attention::int8_scores_instruction({.isa = GetParam().isa});
  EXPECT_EQ(used.find("int8") != std::string::npos, kernels_.int8 != nullptr) << used;
}

}  // namespace
}  // namespace stretto::testing

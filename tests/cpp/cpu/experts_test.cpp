#include "stretto/experts.h"

#include <cmath>

#include "base/element.h"
#include "stretto/error.h"
#include "support/model.h"

namespace stretto::testing {
namespace {

/// Normal numbers in rows that have NaN between them.
struct Floats {
  Floats(const Dims& shape, DType dtype, int64_t gap, double deviation, std::mt19937& random) {
    Dims padded = shape;
    padded.back() += gap;
    memory.resize(element_count(padded));
    view = {memory.data(), {dtype, shape, contiguous_strides(padded)}};
    std::normal_distribution<float> normal(0, static_cast<float>(deviation));
    for (int64_t i = 0; i < element_count(padded); ++i) {
      const bool inside = i % padded.back() < shape.back();
      store_float(view.data, dtype, i, inside ? normal(random) : NAN);
      if (inside) values.push_back(load_float(view.data, dtype, i));
    }
  }

  std::vector<float> memory;
  std::vector<double> values;
  TensorView view;
};

struct Sizes {
  int64_t tokens = 5;
  int64_t choices = 2;
  int64_t experts = 3;
  int64_t hidden = 8;
  int64_t inner = 4;
  DType dtype = DType::kFloat32;
  DType x_dtype = DType::kFloat32;
  int64_t gap = 0;
};

struct Layer {
  explicit Layer(const Sizes& s, unsigned seed = 0)
      : size(s),
        random(seed),
        x({s.tokens, s.hidden}, s.x_dtype, s.gap, 1, random),
        gate_up({s.experts, 2 * s.inner, s.hidden}, s.dtype, s.gap, 1 / std::sqrt(s.hidden), random),
        down({s.experts, s.hidden, s.inner}, s.dtype, s.gap, 1 / std::sqrt(s.inner), random),
        weights({s.tokens, s.choices}, DType::kFloat32, s.gap, 1, random),
        indices(s.tokens * s.choices) {
    // Skewed, so that one layer has busy experts, nearly idle ones and empty choices.
    std::geometric_distribution<int64_t> skewed(0.5);
    for (int64_t& index : indices) index = (skewed(random) + 1) % (s.experts + 1) - 1;
  }

  std::vector<float> run(const Execution& execution = {}) {
    std::vector<float> out(size.tokens * size.hidden, NAN);
    const TensorView chosen{indices.data(), {DType::kInt64, {size.tokens, size.choices}, {size.choices, 1}}};
    run_experts({gate_up.view, down.view, activation}, x.view, {chosen, weights.view},
                {out.data(), {DType::kFloat32, {size.tokens, size.hidden}, {size.hidden, 1}}}, execution);
    return out;
  }

  [[nodiscard]] std::vector<double> expected() const {
    const auto dot = [](const double* a, const double* b, int64_t count) {
      double sum = 0;
      for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
      return sum;
    };
    std::vector<double> out(size.tokens * size.hidden);
    std::vector<double> inner(size.inner);
    for (int64_t pair = 0; pair < std::ssize(indices); ++pair) {
      const int64_t expert = indices[pair];
      const int64_t row = pair / size.choices * size.hidden;
      if (expert < 0) continue;
      for (int64_t i = 0; i < size.inner; ++i) {
        const double* first = &gate_up.values[(expert * 2 * size.inner + i) * size.hidden];
        const double gate = dot(first, &x.values[row], size.hidden);
        const double up = dot(first + size.inner * size.hidden, &x.values[row], size.hidden);
        inner[i] = up * (activation == Scalar::kRelu ? std::max(gate, 0.0) : gate / (1 + std::exp(-gate)));
      }
      for (int64_t h = 0; h < size.hidden; ++h) {
        out[row + h] += weights.values[pair] *
                        dot(&down.values[(expert * size.hidden + h) * size.inner], inner.data(), size.inner);
      }
    }
    return out;
  }

  void check() {
    const std::vector<double> wanted = expected();
    for (const std::string& isa : cpu::supported_isas()) {
      const std::vector<float> out = run({.isa = isa});
      double error = 0;
      double norm = 0;
      for (size_t i = 0; i < out.size(); ++i) {
        error += (out[i] - wanted[i]) * (out[i] - wanted[i]);
        norm += wanted[i] * wanted[i];
      }
      // A layer in one half type may round the operands of its products as that type does.
      const DType own = size.dtype == size.x_dtype ? size.dtype : DType::kFloat32;
      const double bound = own == DType::kFloat32 ? 2e-6 : own == DType::kFloat16 ? 4e-4 : 3e-3;
      EXPECT_LE(std::sqrt(error), bound * std::sqrt(norm)) << isa;
      EXPECT_TRUE(out == run({.threads = 3, .isa = isa})) << isa;
    }
  }

  Sizes size;
  Scalar activation = Scalar::kSilu;
  std::mt19937 random;
  Floats x;
  Floats gate_up;
  Floats down;
  Floats weights;
  std::vector<int64_t> indices;
};

TEST(Experts, RaggedShapesAndCountsInEveryFloatType) {
  for_seeds(30, [](Model& m) {
    Layer layer({m.pick(0, 50), m.pick(1, 3), m.pick(1, 7), m.pick(1, 130), m.pick(1, 110), m.random_float(),
                 m.random_float(), m.pick(0, 3)},
                m.pick(0, 1000));
    if (m.flip()) layer.activation = Scalar::kRelu;
    layer.check();
  });
}

TEST(Experts, EveryCountOfTokensForOneExpert) {
  for (int64_t tokens = 1; tokens <= 70; ++tokens) {
    Layer layer({tokens, 1, 2, 19, 13, DType::kBFloat16});
    std::ranges::fill(layer.indices, 1);
    layer.check();
  }
}

TEST(Experts, BusyAndIdleExpertsOfAHalfTypeInOneCall) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16})
    Layer({170, 2, 6, 131, 129, dtype, dtype}).check();
}

TEST(Experts, DeepLayersAccumulateOverBlocks) {
  Layer({40, 2, 3, 1100, 9, DType::kFloat16}).check();
  Layer({40, 2, 3, 9, 1100, DType::kFloat32}).check();
}

TEST(Experts, LargeBatchesRunInRounds) { Layer({1100, 2, 4, 1030, 1}).check(); }

TEST(Experts, ATokensNanStaysInItsRow) {
  Layer layer({40, 1, 1, 8, 4});
  std::ranges::fill(layer.indices, 0);
  layer.x.memory[3 * 8] = NAN;
  const std::vector<float> out = layer.run();
  for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(std::isnan(out[i]), i / 8 == 3) << i;
}

TEST(Experts, NoExpertsGiveZeros) {
  EXPECT_EQ(Layer({.tokens = 2, .experts = 0}).run(), std::vector<float>(16));
}

TEST(Experts, BadArgumentsAreNamed) {
  const auto refusal = [](const std::function<void(Layer&)>& spoil) {
    Layer layer({});
    spoil(layer);
    return message_of<std::logic_error>([&] { layer.run(); });
  };
  EXPECT_CONTAINS(refusal([](Layer& l) { l.indices[3] = 3; }), "-1..2, got 3 for token 1");
  EXPECT_CONTAINS(refusal([](Layer& l) { l.indices[0] = -2; }), "got -2");
  EXPECT_CONTAINS(refusal([](Layer& l) { l.x.view.layout.shape[1] = 7; }), "x must have the shape");
  EXPECT_CONTAINS(refusal([](Layer& l) { l.gate_up.view.layout.shape[0] = 2; }), "gate_up must have");
  EXPECT_CONTAINS(refusal([](Layer& l) { l.down.view.layout.strides[2] = 2; }), "contiguous rows");
  EXPECT_CONTAINS(refusal([](Layer& l) { l.down.view.layout.dtype = DType::kInt8; }), "got int8");
  EXPECT_CONTAINS(refusal([](Layer& l) { l.activation = Scalar::kAdd; }), "one operand");
}

}  // namespace
}  // namespace stretto::testing

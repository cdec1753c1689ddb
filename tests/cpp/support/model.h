#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "stretto/cpu.h"
#include "stretto/plan.h"
#include "support/reference.h"

namespace stretto::testing {

/// How an input is made. Its numbers are normal, unless `number` is set.
struct Fill {
  double deviation = 1;
  double mean = 0;
  DType dtype = DType::kFloat32;
  Dims order{};                             ///< in memory; empty for the natural one
  std::function<double(int64_t)> number{};  ///< by row-major position
};

struct ConvOptions {
  int64_t outputs = 1;
  Dims filter = {3, 3};
  Dims stride = {1, 1};
  Dims padding = {1, 1};
  Dims dilation = {1, 1};
  bool bias = true;
  Fill weights{};  ///< the deviation is divided by the root of the depth
  int64_t groups = 1;
};

inline const Dims kChannelsLast = {0, 2, 3, 1};

/// Builds a graph with seeded inputs, runs it, and compares it with the reference.
class Model {
 public:
  explicit Model(unsigned seed = 0) : random_(seed) {}

  /// From `low` to `high`, both included.
  int64_t pick(int64_t low, int64_t high) { return low + static_cast<int64_t>(random_() % (high - low + 1)); }
  bool flip() { return pick(0, 1) == 1; }
  Dims random_order(size_t rank);
  DType random_float() { return static_cast<DType>(pick(0, 2)); }
  [[nodiscard]] Dims shape(ValueId id) const { return graph.shape(id); }

  ValueId input(const Dims& shape, const Fill& fill = {});
  /// The dtype is that of the first input, or float32.
  ValueId add(Node node, const Dims& shape, std::optional<DType> dtype = {});
  ValueId map(Scalar op, const std::vector<ValueId>& inputs, std::optional<DType> dtype = {});
  ValueId with_constant(Scalar op, ValueId x, double constant);
  ValueId reshape(ValueId x, const Dims& shape) { return add({.op = Op::kReshape, .inputs = {x}}, shape); }
  ValueId expand(ValueId x, const Dims& shape) { return add({.op = Op::kExpand, .inputs = {x}}, shape); }
  ValueId permute(ValueId x, const Dims& order);
  ValueId slice(ValueId x, int64_t dim, int64_t start, int64_t length, int64_t step = 1);
  ValueId concat(const std::vector<ValueId>& parts, int64_t dim);
  ValueId pad(ValueId x, const Dims& before, const Dims& after, double value = 0);
  /// Takes a position, and the sizes before and after.
  using Source = std::function<int64_t(int64_t, int64_t, int64_t)>;
  ValueId resample(ValueId x, const Dims& extents, const Source& source);
  ValueId upsample(ValueId x, int64_t height, int64_t width);
  ValueId group_norm(ValueId x, int64_t groups);
  ValueId layer_norm(ValueId x);
  ValueId linear(ValueId x, int64_t outputs, Fill weights = {});
  ValueId geglu(ValueId x, int64_t outputs);
  ValueId conv(ValueId x, ConvOptions options);
  ValueId attention(const std::vector<ValueId>& inputs, bool causal = false);
  void output(ValueId id, const Dims& order = {});

  /// The outputs in row-major order. The arena is full of NaN beforehand.
  [[nodiscard]] std::vector<Numbers> run(const Plan& plan, const RunOptions& options = {}) const;
  /// The reference's outputs for this graph, or for a rewritten one.
  [[nodiscard]] std::vector<Numbers> expected(const Graph* rewritten = nullptr) const;
  /// The worst output's relative L2 error.
  [[nodiscard]] double error(const Plan& plan) const;
  /// Expects a smaller error on every instruction set, and the same bits from 1 and 3 threads. Returns every
  /// step's name and detail.
  std::string check(double tolerance = 2e-6) const;
  /// The outputs on every instruction set, by its name.
  [[nodiscard]] std::map<std::string, std::vector<Numbers>> run_everywhere() const;

  struct Gpu {
    void (*check)(const Model&, double tolerance);
    std::vector<Numbers> (*run)(const Model&);
  };
  /// If a program sets it, those two also use it.
  static inline std::optional<Gpu> gpu;

  Graph graph;

 private:
  std::mt19937 random_;
  std::map<ValueId, Numbers> inputs_;
};

/// In row-major order.
Numbers read_numbers(const TensorView& tensor);
void write_numbers(const Numbers& numbers, const TensorView& tensor);

/// Infinite if a NaN or an infinity is in one but not in the other.
double relative_error(const std::vector<Numbers>& actual, const std::vector<Numbers>& expected);
/// A line for each step.
std::string describe(const Plan& plan);
std::vector<std::string> step_names(const Plan& plan);

/// Runs `body` on a fresh model for each seed.
void for_seeds(unsigned count, const std::function<void(Model&)>& body);

template <class Error>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)

}  // namespace stretto::testing

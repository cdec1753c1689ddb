// Operations over the last dimension: softmax and reductions.

#include <cmath>
#include <functional>
#include <utility>

#include "base/element.h"
#include "base/strides.h"
#include "cpu/operations.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

class Rowwise final : public Kernel {
 public:
  /// `x` starts at the first of `rows`.
  using Body = std::function<void(const Launch& launch, const void* x, int64_t pitch, Range rows)>;

  Rowwise(const Site& site, Body body)
      : op_(site.node.op),
        x_(site.inputs[0]),
        pitch_(pitch_of(x_, natural_order(x_.shape.size()))),
        rows_{0, element_count(x_.shape) / x_.shape.back()},
        task_rows_(rows_per_task(x_.shape.back())),
        body_(std::move(body)) {}

  [[nodiscard]] Facts facts() const override {
    return {
        .name = std::string(name_of(op_)), .detail = message(x_.shape), .tasks = rows_.blocks(task_rows_)};
  }

  void run(const Launch& launch) const override {
    launch.workers.for_each(rows_.blocks(task_rows_), [&](int64_t task, int /*thread*/) {
      const Range rows = rows_.block(task, task_rows_);
      body_(launch, advance(launch.inputs[0], x_.dtype, rows.begin * pitch_), pitch_, rows);
    });
  }

 private:
  Op op_;
  Layout x_;
  int64_t pitch_;
  Range rows_;
  int64_t task_rows_;
  Body body_;
};

std::unique_ptr<Kernel> prepare_softmax(const Site& site, const Target& target) {
  const Layout& out = site.outputs[0];
  const int64_t out_pitch = pitch_of(out, natural_order(out.shape.size()));
  return std::make_unique<Rowwise>(site, [=, cols = out.shape.back(), softmax = target.micro.softmax](
                                             const Launch& launch, const void* x, int64_t pitch, Range rows) {
    softmax({static_cast<const float*>(x), pitch, false},
            {static_cast<float*>(launch.outputs[0]) + rows.begin * out_pitch, out_pitch, rows.count, cols});
  });
}

/// The first of the largest; NaN is larger than all numbers.
int64_t argmax(const void* row, DType dtype, int64_t count) {
  const auto* floats = static_cast<const float*>(row);
  int64_t best = 0;
  for (int64_t i = 1; i < count; ++i) {
    const bool larger = is_integral(dtype) ? load_integer(row, dtype, i) > load_integer(row, dtype, best)
                                           : !std::isnan(floats[best]) && !(floats[i] <= floats[best]);
    if (larger) best = i;
  }
  return best;
}

/// Wraps around, as PyTorch does.
int64_t integer_sum(const void* row, DType dtype, int64_t count) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += load_integer(row, dtype, i);
  return static_cast<int64_t>(sum);
}

std::unique_ptr<Kernel> prepare_reduce(const Site& site, const Target& target) {
  const int64_t cols = site.inputs[0].shape.back();
  const DType dtype = site.inputs[0].dtype;
  const bool picks = site.node.text("kind") == "argmax";
  const float divisor = site.node.text("kind") == "mean" ? static_cast<float>(cols) : 1;
  return std::make_unique<Rowwise>(
      site, [=, sum = target.micro.sum](const Launch& launch, const void* x, int64_t pitch, Range rows) {
        for (int64_t r = rows.begin; r < rows.end(); ++r, x = advance(x, dtype, pitch)) {
          if (picks) {
            static_cast<int64_t*>(launch.outputs[0])[r] = argmax(x, dtype, cols);
          } else if (is_integral(dtype)) {
            store_integer(launch.outputs[0], dtype, r, integer_sum(x, dtype, cols));
          } else {
            static_cast<float*>(launch.outputs[0])[r] = sum(static_cast<const float*>(x), cols) / divisor;
          }
        }
      });
}

std::optional<std::string> reduce_refusal(const Graph& graph, const Node& node) {
  if (auto slow = refuse_if_few_lanes(graph, node, graph.shape(node.inputs[0]).back())) return slow;
  const DType dtype = graph.dtype(node.inputs[0]);
  if (node.text("kind") == "sum" && is_integral(dtype) && dtype != DType::kBool &&
      dtype == graph.dtype(node.output()))
    return std::nullopt;
  if (node.text("kind") != "argmax") return refuse_unless_floats(graph, node, 1);
  if ((fits_float32(dtype) || is_integral(dtype)) && graph.dtype(node.output()) == DType::kInt64)
    return std::nullopt;
  return message("there is no argmax kernel for ", name_of(dtype));
}

Requirements requirements(const Site& site) {
  Requirements needs = float_requirements(site);
  needs.inputs[0].form = Requirement::Form::kRows;
  needs.inputs[0].dtype = stored_as(site.inputs[0].dtype);
  needs.outputs[0].dtype = stored_as(site.graph.dtype(site.node.output()));
  if (site.node.op == Op::kReduce) needs.outputs[0].form = Requirement::Form::kDense;
  return needs;
}

}  // namespace

const Operation kSoftmax = {nullptr, requirements, prepare_softmax};
const Operation kReduce = {reduce_refusal, requirements, prepare_reduce};

}  // namespace stretto::cpu

#include "support/model.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/element.h"
#include "base/strides.h"
#include "runtime/arena.h"
#include "stretto/error.h"

namespace stretto::testing {
namespace {

constexpr double kWrong = std::numeric_limits<double>::infinity();

/// A tensor in exactly as much memory as it needs, so that a sanitiser sees every stray access.
struct Stored {
  Stored(const Graph& graph, const Port& port)
      : layout{graph.dtype(port.value), graph.shape(port.value), port.strides},
        bytes(element_count(layout.shape) * size_of(layout.dtype), 0xff) {}

  TensorView view() { return {bytes.data(), layout}; }

  Layout layout;
  std::vector<uint8_t> bytes;
};

void store(void* data, DType dtype, int64_t index, double value) {
  if (is_integral(dtype)) return store_integer(data, dtype, index, static_cast<int64_t>(value));
  if (dtype == DType::kFloat64) return void(static_cast<double*>(data)[index] = value);
  store_float(data, dtype, index, static_cast<float>(value));
}

double load(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat64) return static_cast<const double*>(data)[index];
  return is_integral(dtype) ? static_cast<double>(load_integer(data, dtype, index))
                            : load_float(data, dtype, index);
}

Dims strides_in(const Dims& shape, const Dims& order) {
  return order.empty() ? contiguous_strides(shape) : dense_strides(shape, order);
}

}  // namespace

Dims Model::random_order(size_t rank) {
  Dims order = natural_order(rank);
  std::shuffle(order.begin(), order.end(), random_);
  return order;
}

ValueId Model::input(const Dims& shape, const Fill& fill) {
  const ValueId id = graph.add_input({fill.dtype, shape, strides_in(shape, fill.order)},
                                     message("input ", graph.inputs.size()));
  std::normal_distribution<double> normal;
  Numbers& numbers = inputs_[id];
  for (int64_t i = 0; i < element_count(shape); ++i) {
    int64_t rounded = 0;
    store(&rounded, fill.dtype, 0,
          fill.number ? fill.number(i) : fill.mean + fill.deviation * normal(random_));
    numbers.push_back(load(&rounded, fill.dtype, 0));
  }
  return id;
}

ValueId Model::add(Node node, const Dims& shape, std::optional<DType> dtype) {
  const DType inherited = node.inputs.empty() ? DType::kFloat32 : graph.dtype(node.inputs[0]);
  return graph.add_node(std::move(node), {{dtype.value_or(inherited), shape}})[0];
}

ValueId Model::map(Scalar op, const std::vector<ValueId>& inputs, std::optional<DType> dtype) {
  Node node{.op = Op::kPointwise, .inputs = inputs};
  Dims result;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    node.program.push_back({.op = Scalar::kInput, .args = {i}});
    if (broadcasts_to(result, shape(inputs[i]))) result = shape(inputs[i]);
  }
  if (op != Scalar::kInput)
    node.program.push_back({.op = op, .args = {0, inputs.size() > 1 ? 1 : 0, inputs.size() > 2 ? 2 : 0}});
  return add(node, result, dtype);
}

ValueId Model::with_constant(Scalar op, ValueId x, double constant) {
  return add({.op = Op::kPointwise,
              .inputs = {x},
              .program = {{.op = Scalar::kInput}, {.constant = constant}, {.op = op, .args = {0, 1}}}},
             shape(x));
}

ValueId Model::permute(ValueId x, const Dims& order) {
  return add({.op = Op::kPermute, .inputs = {x}, .attributes = {{"order", order}}},
             permuted(shape(x), order));
}

ValueId Model::slice(ValueId x, int64_t dim, int64_t start, int64_t length, int64_t step) {
  Dims result = shape(x);
  result[dim] = length;
  return add(
      {.op = Op::kSlice, .inputs = {x}, .attributes = {{"dim", dim}, {"start", start}, {"step", step}}},
      result);
}

ValueId Model::concat(const std::vector<ValueId>& parts, int64_t dim) {
  Dims result = shape(parts[0]);
  result[dim] = 0;
  for (const ValueId part : parts) result[dim] += shape(part)[dim];
  return add({.op = Op::kConcat, .inputs = parts, .attributes = {{"dim", dim}}}, result);
}

ValueId Model::pad(ValueId x, const Dims& before, const Dims& after, double value) {
  Dims result = shape(x);
  for (size_t d = 0; d < result.size(); ++d) result[d] += before[d] + after[d];
  return add({.op = Op::kPad, .inputs = {x}, .attributes = {{"before", before}, {"value", value}}}, result);
}

ValueId Model::resample(ValueId x, const Dims& extents, const Source& source) {
  Dims result = shape(x);
  Dims sources;
  for (size_t d = 0; d < extents.size(); ++d) {
    for (int64_t i = 0; i < extents[d]; ++i) sources.push_back(source(i, result[d + 2], extents[d]));
    result[d + 2] = extents[d];
  }
  return add({.op = Op::kResample, .inputs = {x}, .attributes = {{"sources", sources}}}, result);
}

ValueId Model::upsample(ValueId x, int64_t height, int64_t width) {
  return resample(x, {height, width}, [](int64_t i, int64_t from, int64_t to) { return i * from / to; });
}

ValueId Model::group_norm(ValueId x, int64_t groups) {
  const Dims channels = {shape(x)[1]};
  return add({.op = Op::kGroupNorm,
              .inputs = {x, input(channels, {.deviation = 0.3, .mean = 1}), input(channels)},
              .attributes = {{"groups", groups}, {"eps", 1e-5}}},
             shape(x));
}

ValueId Model::layer_norm(ValueId x) {
  const Dims channels = {shape(x).back()};
  return add({.op = Op::kLayerNorm,
              .inputs = {x, input(channels, {.deviation = 0.3, .mean = 1}), input(channels)},
              .attributes = {{"eps", 1e-5}}},
             shape(x));
}

ValueId Model::linear(ValueId x, int64_t outputs, Fill weights) {
  Dims result = shape(x);
  weights.deviation /= std::sqrt(static_cast<double>(result.back()));
  const ValueId weight = input({outputs, result.back()}, weights);
  result.back() = outputs;
  return add({.op = Op::kLinear, .inputs = {x, weight, input({outputs}, {.dtype = weights.dtype})}}, result);
}

ValueId Model::geglu(ValueId x, int64_t outputs) {
  const ValueId both = linear(x, 2 * outputs);
  const int64_t last = std::ssize(shape(x)) - 1;
  return map(Scalar::kMul,
             {slice(both, last, 0, outputs), map(Scalar::kGelu, {slice(both, last, outputs, outputs)})});
}

ValueId Model::conv(ValueId x, ConvOptions options) {
  const auto& [outputs, filter, stride, padding, dilation, bias, weights, groups] = options;
  Dims result = shape(x);
  const int64_t depth = result[1] / groups * element_count(filter);
  options.weights.deviation /= std::sqrt(static_cast<double>(depth));
  Dims filters = {outputs, result[1] / groups};
  filters.insert(filters.end(), filter.begin(), filter.end());
  Node node{
      .op = Op::kConv,
      .inputs = {x, input(filters, weights)},
      .attributes = {{"stride", stride}, {"padding", padding}, {"dilation", dilation}, {"groups", groups}}};
  if (bias) node.inputs.push_back(input({outputs}));
  result[1] = outputs;
  for (size_t d = 0; d < filter.size(); ++d)
    result[d + 2] = (result[d + 2] + 2 * padding[d] - dilation[d] * (filter[d] - 1) - 1) / stride[d] + 1;
  return add(node, result);
}

ValueId Model::attention(const std::vector<ValueId>& inputs, bool causal) {
  Dims result = shape(inputs[0]);
  const double scale = 1 / std::sqrt(static_cast<double>(result[3]));
  result[3] = shape(inputs[2])[3];
  return add({.op = Op::kAttention,
              .inputs = inputs,
              .attributes = {{"scale", scale}, {"causal", int64_t{causal ? 1 : 0}}}},
             result);
}

void Model::output(ValueId id, const Dims& order) { graph.add_output(id, strides_in(shape(id), order)); }

std::vector<Numbers> Model::run(const Plan& plan, const RunOptions& options) const {
  std::vector<Stored> stored;
  stored.reserve(graph.inputs.size() + graph.outputs.size());
  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;
  for (const Port& port : graph.inputs) {
    inputs.push_back(stored.emplace_back(graph, port).view());
    write_numbers(inputs_.at(port.value), inputs.back());
  }
  outputs.reserve(graph.outputs.size());
  for (const Port& port : graph.outputs) outputs.push_back(stored.emplace_back(graph, port).view());
  std::memset(ArenaPool::Lease(*ArenaPool::shared(), plan.arena_bytes()).data(), 0xff, plan.arena_bytes());
  plan.run(inputs, outputs, options);

  std::vector<Numbers> results(outputs.size());
  std::transform(outputs.begin(), outputs.end(), results.begin(), read_numbers);
  return results;
}

std::vector<Numbers> Model::expected(const Graph* rewritten) const {
  const Graph& source = rewritten != nullptr ? *rewritten : graph;
  std::map<ValueId, Numbers> values = inputs_;
  evaluate(source, values);
  std::vector<Numbers> results;
  results.reserve(source.outputs.size());
  for (const Port& port : source.outputs) results.push_back(values.at(port.value));
  return results;
}

double Model::error(const Plan& plan) const { return relative_error(run(plan), expected()); }

std::string Model::check(double tolerance) const {
  const std::vector<Numbers> reference = expected();
  std::string steps;
  for (const std::string& isa : cpu::supported_isas()) {
    const Plan plan(graph, {.threads = 1, .isa = isa});
    const std::vector<Numbers> results = run(plan);
    EXPECT_LE(relative_error(results, reference), tolerance) << isa << '\n' << describe(plan) << graph;
    EXPECT_EQ(relative_error(run(Plan(graph, {.threads = 3, .isa = isa})), results), 0) << isa << '\n'
                                                                                        << describe(plan);
    steps += describe(plan);
  }
  if (gpu) gpu->check(*this, tolerance);
  return steps;
}

std::map<std::string, std::vector<Numbers>> Model::run_everywhere() const {
  std::map<std::string, std::vector<Numbers>> results;
  for (const std::string& isa : cpu::supported_isas()) results[isa] = run(Plan(graph, {.isa = isa}));
  if (gpu) results["the GPU"] = gpu->run(*this);
  return results;
}

Numbers read_numbers(const TensorView& tensor) {
  const auto& [data, layout] = tensor;
  Numbers numbers(element_count(layout.shape));
  for (int64_t i = 0; i < std::ssize(numbers); ++i)
    numbers[i] = load(data, layout.dtype, offset_of(layout, layout.shape.size(), i));
  return numbers;
}

void write_numbers(const Numbers& numbers, const TensorView& tensor) {
  const auto& [data, layout] = tensor;
  for (int64_t i = 0; i < std::ssize(numbers); ++i)
    store(data, layout.dtype, offset_of(layout, layout.shape.size(), i), numbers[i]);
}

double relative_error(const std::vector<Numbers>& actual, const std::vector<Numbers>& expected) {
  double worst = 0;
  for (size_t t = 0; t < expected.size(); ++t) {
    double difference = 0;
    double size = 0;
    for (size_t i = 0; i < expected[t].size(); ++i) {
      const double a = actual.at(t).at(i);
      const double e = expected[t][i];
      if (std::isfinite(a) && std::isfinite(e)) {
        difference += (a - e) * (a - e);
        size += e * e;
      } else if (a != e && !(std::isnan(a) && std::isnan(e))) {
        return kWrong;
      }
    }
    if (difference > 0) worst = std::max(worst, std::sqrt(difference / size));
  }
  return worst;
}

std::string describe(const Plan& plan) {
  std::string text;
  for (const Step& step : plan.steps()) text += step.name + " " + step.detail + "\n";
  return text;
}

std::vector<std::string> step_names(const Plan& plan) {
  std::vector<std::string> names;
  for (const Step& step : plan.steps()) names.push_back(step.name);
  return names;
}

void for_seeds(unsigned count, const std::function<void(Model&)>& body) {
  for (unsigned seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(message("seed ", seed));
    Model model(seed);
    body(model);
  }
}

}  // namespace stretto::testing

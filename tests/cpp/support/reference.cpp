#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "base/element.h"

namespace stretto::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Tensor {
  const Dims& shape;
  const Numbers& data;

  /// Broadcasts.
  [[nodiscard]] double at(const Dims& index) const {
    int64_t flat = 0;
    for (size_t d = 0; d < shape.size(); ++d)
      flat = flat * shape[d] + (shape[d] == 1 ? 0 : index[index.size() - shape.size() + d]);
    return data[flat];
  }
};

double apply(Scalar op, double a, double b, double c) {
  const auto truth = [](bool condition) { return condition ? 1.0 : 0.0; };
  switch (op) {
    case Scalar::kNeg: return -a;
    case Scalar::kAbs: return std::fabs(a);
    case Scalar::kExp: return std::exp(a);
    case Scalar::kLog: return std::log(a);
    case Scalar::kSqrt: return std::sqrt(a);
    case Scalar::kRsqrt: return 1 / std::sqrt(a);
    case Scalar::kSin: return std::sin(a);
    case Scalar::kCos: return std::cos(a);
    case Scalar::kTanh: return std::tanh(a);
    case Scalar::kErf: return std::erf(a);
    case Scalar::kSigmoid: return 1 / (1 + std::exp(-a));
    case Scalar::kSilu: return a / (1 + std::exp(-a));
    case Scalar::kGelu: return a * std::erfc(-a / std::numbers::sqrt2) / 2;
    case Scalar::kGeluTanh:
      return a * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a))) / 2;
    case Scalar::kRelu: return a < 0 ? 0 : a;
    case Scalar::kRoundFloat16: return from_float16(to_float16(static_cast<float>(a)));
    case Scalar::kRoundBfloat16: return from_bfloat16(to_bfloat16(static_cast<float>(a)));
    case Scalar::kAdd: return a + b;
    case Scalar::kSub: return a - b;
    case Scalar::kMul: return a * b;
    case Scalar::kDiv: return a / b;
    case Scalar::kPow: return std::pow(a, b);
    case Scalar::kMinimum: return std::isnan(a + b) ? a + b : std::min(a, b);
    case Scalar::kMaximum: return std::isnan(a + b) ? a + b : std::max(a, b);
    case Scalar::kEq: return truth(a == b);
    case Scalar::kNe: return truth(a != b);
    case Scalar::kLt: return truth(a < b);
    case Scalar::kLe: return truth(a <= b);
    default: return a != 0 ? b : c;
  }
}

void softmax(double* row, int64_t count) {
  const double largest = *std::max_element(row, row + count);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += row[i] = std::exp(row[i] - largest);
  for (int64_t i = 0; i < count; ++i) row[i] /= sum;
}

class Evaluator {
 public:
  Evaluator(const Graph& graph, const Node& node, const std::map<ValueId, Numbers>& values)
      : graph_(graph), node_(node), shape_(graph.shape(node.output())), out_(element_count(shape_)) {
    for (const ValueId id : node.inputs) in_.push_back({graph.shape(id), values.at(id)});
  }

  Numbers run() {
    switch (node_.op) {
      case Op::kReshape:
      case Op::kCopy: return in_[0].data;
      case Op::kGroupNorm:
        return norm(std::ssize(out_) / shape_[0] / node_.integer("groups"),
                    std::ssize(out_) / shape_[0] / shape_[1], shape_[1]);
      case Op::kLayerNorm: return norm(shape_.back(), 1, shape_.back());
      case Op::kRmsNorm: return rms_norm();
      case Op::kAttention: return attention();
      case Op::kSoftmax:
        out_ = in_[0].data;
        for (int64_t i = 0; i < std::ssize(out_); i += shape_.back()) softmax(&out_[i], shape_.back());
        return out_;
      default: break;
    }
    Dims index(shape_.size());
    for (int64_t flat = 0; flat < std::ssize(out_); ++flat) {
      out_[flat] = element(flat, index);
      if (is_integral(graph_.dtype(node_.output()))) out_[flat] = std::trunc(out_[flat]);
      for (size_t d = index.size(); d-- > 0;) {
        if (++index[d] < shape_[d]) break;
        index[d] = 0;
      }
    }
    return out_;
  }

 private:
  [[nodiscard]] double element(int64_t flat, const Dims& index) const {
    switch (node_.op) {
      case Op::kArange: return node_.real("start") + node_.real("step") * static_cast<double>(flat);
      case Op::kPointwise: return pointwise(index);
      case Op::kReduce: return reduce(flat);
      case Op::kLinear:
      case Op::kMatmul: return product(flat);
      case Op::kConv: return conv(index);
      case Op::kGather: return gather(index);
      case Op::kRotary:
        return in_[0].data[flat] * in_[1].at(index) +
               (flat % 2 == 0 ? -1 : 1) * in_[0].data[flat ^ 1] * in_[2].at(index);
      case Op::kRotaryHalves: {
        const int64_t half = shape_.back() / 2;
        return in_[0].data[flat] * in_[1].at(index) +
               (index.back() < half ? -in_[0].data[flat + half] : in_[0].data[flat - half]) *
                   in_[2].at(index);
      }
      default: return moved(index);
    }
  }

  [[nodiscard]] double moved(const Dims& index) const {
    Dims from = index;
    size_t input = 0;
    for (size_t d = 0; d < index.size(); ++d) {
      const bool chosen = (node_.op == Op::kSlice || node_.op == Op::kConcat) &&
                          node_.integer("dim") == static_cast<int64_t>(d);
      if (node_.op == Op::kPermute) from[node_.dims("order")[d]] = index[d];
      if (node_.op == Op::kSlice && chosen)
        from[d] = node_.integer("start") + index[d] * node_.integer("step");
      while (node_.op == Op::kConcat && chosen && from[d] >= in_[input].shape[d])
        from[d] -= in_[input++].shape[d];
      if (node_.op == Op::kResample && d >= 2)
        from[d] = node_.dims("sources")[std::accumulate(&shape_[2], &shape_[d], index[d])];
      if (node_.op == Op::kPad) {
        from[d] -= node_.dims("before")[d];
        if (from[d] < 0 || from[d] >= in_[0].shape[d]) return node_.real("value");
      }
    }
    return in_[input].at(from);
  }

  [[nodiscard]] double gather(const Dims& index) const {
    const auto split = index.begin() + std::ssize(in_[1].shape);
    Dims from;
    for (size_t d = 0; d + 1 < in_.size(); ++d) {
      const auto pick = static_cast<int64_t>(in_[d + 1].at({index.begin(), split}));
      from.push_back(pick < 0 ? pick + in_[0].shape[d] : pick);
    }
    from.insert(from.end(), split, index.end());
    return in_[0].at(from);
  }

  [[nodiscard]] double pointwise(const Dims& index) const {
    Numbers results(node_.program.size());
    for (size_t i = 0; i < results.size(); ++i) {
      const auto& [op, args, constant] = node_.program[i];
      if (op == Scalar::kInput) {
        results[i] = in_[args[0]].at(index);
      } else {
        results[i] =
            op == Scalar::kConst ? constant : apply(op, results[args[0]], results[args[1]], results[args[2]]);
      }
    }
    return results.back();
  }

  [[nodiscard]] double reduce(int64_t flat) const {
    const int64_t count = in_[0].shape.back();
    const double* row = &in_[0].data[flat * count];
    if (node_.text("kind") == "argmax") return static_cast<double>(std::max_element(row, row + count) - row);
    return std::accumulate(row, row + count, 0.0) /
           static_cast<double>(node_.text("kind") == "mean" ? count : 1);
  }

  [[nodiscard]] double product(int64_t flat) const {
    const int64_t depth = in_[0].shape.back();
    const int64_t cols = shape_.back();
    const int64_t row = flat / cols;
    const bool linear = node_.op == Op::kLinear;
    const double* right = &in_[1].data[linear ? flat % cols * depth
                                              : row / shape_[shape_.size() - 2] * depth * cols + flat % cols];
    double sum = in_.size() > 2 ? in_[2].data[flat % cols] : 0;
    for (int64_t k = 0; k < depth; ++k) sum += in_[0].data[row * depth + k] * right[linear ? k : k * cols];
    const int64_t rank = in_.size() > 3 ? in_[3].shape.back() : 0;
    for (int64_t k = 0; k < rank; ++k)
      sum += in_[3].data[row * rank + k] * in_[4].data[flat % cols * rank + k];
    return sum;
  }

  [[nodiscard]] double conv(const Dims& index) const {
    const Dims& x = in_[0].shape;
    const Dims& w = in_[1].shape;
    const Dims& stride = node_.dims("stride");
    const Dims& padding = node_.dims("padding");
    const Dims& dilation = node_.dims("dilation");
    double sum = in_.size() > 2 ? in_[2].data[index[1]] : 0;
    const int64_t first = index[1] / (w[0] / node_.integer("groups")) * w[1];
    const int64_t taps = element_count(w) / (w[0] * w[1]);
    const int64_t pixels = element_count(x) / (x[0] * x[1]);
    for (int64_t tap = 0; tap < taps; ++tap) {
      int64_t pixel = 0;
      int64_t inner = taps;
      bool inside = true;
      for (size_t d = 2; d < x.size(); ++d) {
        inner /= w[d];
        const int64_t at = index[d] * stride[d - 2] - padding[d - 2] + tap / inner % w[d] * dilation[d - 2];
        inside = inside && at >= 0 && at < x[d];
        pixel = pixel * x[d] + at;
      }
      for (int64_t c = 0; inside && c < w[1]; ++c)
        sum += in_[0].data[(index[0] * x[1] + first + c) * pixels + pixel] *
               in_[1].data[(index[1] * w[1] + c) * taps + tap];
    }
    return sum;
  }

  /// Normalises runs of `length`; the channel changes every `plane` elements.
  Numbers norm(int64_t length, int64_t plane, int64_t channels) {
    for (int64_t first = 0; first < std::ssize(out_); first += length) {
      const double* x = &in_[0].data[first];
      const double mean = std::accumulate(x, x + length, 0.0) / static_cast<double>(length);
      double variance = 0;
      for (int64_t i = 0; i < length; ++i)
        variance += (x[i] - mean) * (x[i] - mean) / static_cast<double>(length);
      const double deviation = std::sqrt(variance + node_.real("eps"));
      for (int64_t i = 0; i < length; ++i) {
        const int64_t c = (first + i) / plane % channels;
        out_[first + i] = (x[i] - mean) / deviation * (in_.size() > 1 ? in_[1].data[c] : 1) +
                          (in_.size() > 2 ? in_[2].data[c] : 0);
      }
    }
    return out_;
  }

  Numbers rms_norm() {
    const int64_t length = shape_.back();
    for (int64_t first = 0; first < std::ssize(out_); first += length) {
      const double* x = &in_[0].data[first];
      const double root = std::sqrt(std::inner_product(x, x + length, x, 0.0) / static_cast<double>(length) +
                                    node_.real("eps"));
      for (int64_t i = 0; i < length; ++i) out_[first + i] = x[i] / std::max(root, node_.real("floor"));
    }
    return out_;
  }

  Numbers attention() {
    const int64_t keys = in_[1].shape[2];
    const int64_t depth = in_[1].shape[3];
    const double scale = node_.real("scale");
    const bool causal = node_.integer("causal") != 0;
    const bool boolean = graph_.dtype(node_.inputs.back()) == DType::kBool;
    for (int64_t row = 0; row < std::ssize(out_) / shape_[3]; ++row) {
      const int64_t first_key = row / shape_[2] / (shape_[1] / in_[1].shape[1]) * keys;
      Numbers weights(keys);
      for (int64_t j = 0; j < keys; ++j) {
        const double* q = &in_[0].data[row * depth];
        weights[j] = std::inner_product(q, q + depth, &in_[1].data[(first_key + j) * depth], 0.0) * scale;
        if (in_.size() > 3)
          weights[j] += boolean ? std::log(in_[3].data[row * keys + j]) : in_[3].data[row * keys + j];
        if (causal && j > row % shape_[2]) weights[j] = -kInfinity;
      }
      if (std::count(weights.begin(), weights.end(), -kInfinity) == keys) continue;
      softmax(weights.data(), keys);
      for (int64_t j = 0; j < keys; ++j) {
        for (int64_t c = 0; c < shape_[3]; ++c)
          out_[row * shape_[3] + c] += weights[j] * in_[2].data[(first_key + j) * shape_[3] + c];
      }
    }
    return out_;
  }

  const Graph& graph_;
  const Node& node_;
  const Dims& shape_;
  std::vector<Tensor> in_;
  Numbers out_;
};

}  // namespace

void evaluate(const Graph& graph, std::map<ValueId, Numbers>& values) {
  for (const Node& node : graph.nodes) {
    for (const Node& part : node.body) values[part.output()] = Evaluator(graph, part, values).run();
    if (node.op != Op::kFused) values[node.output()] = Evaluator(graph, node, values).run();
  }
}

}  // namespace stretto::testing

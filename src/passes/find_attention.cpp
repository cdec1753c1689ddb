#include <algorithm>
#include <limits>

#include "passes/match.h"
#include "passes/passes.h"

namespace stretto {
namespace {

/// product * scale + mask
struct Scores {
  const Node* product = nullptr;
  double scale = 1;
  Term mask{};
  Dims shape{};  ///< against which the mask broadcasts
};

Scores scaled_product(const Matcher& matcher, ValueId id) {
  Scores scores;
  id = matcher.unwrapped(id);
  const auto peel = [&](const Matcher::Pair& operands, double factor) {
    if (operands.first.is_constant() || !operands.second.is_constant()) return;
    scores.scale = factor;
    id = matcher.unwrapped(operands.first.value);
  };
  if (const auto quotient = matcher.operands(id, Scalar::kDiv)) {
    peel(*quotient, 1 / quotient->second.constant);
  } else {
    for (const Matcher::Pair& factors : matcher.either_way(id, Scalar::kMul))
      peel(factors, factors.second.constant);
  }
  scores.product = matcher.made_by(id, Op::kMatmul);
  return scores;
}

Scores scores_of(const Graph& graph, const Matcher& matcher, ValueId id) {
  id = matcher.unwrapped(id);
  for (const auto& [product, mask] : matcher.either_way(id, Scalar::kAdd)) {
    Scores scores = scaled_product(matcher, product.value);
    if (scores.product == nullptr || mask.is_constant()) continue;
    scores.mask = mask;
    scores.shape = graph.shape(id);
    return graph.shape(product.value) == scores.shape ? scores : Scores{};
  }
  Scores scores = scaled_product(matcher, id);
  if (scores.product != nullptr) scores.shape = graph.shape(scores.product->output());
  return scores;
}

/// Attention gives zeros for a query that sees no key, where a softmax gives NaN.
ValueId undefined_if_blind(const Graph& graph, Writer& writer, ValueId attended, ValueId mask) {
  Dims shape = graph.shape(mask);
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  const Term hidden{.constant = -std::numeric_limits<double>::infinity()};
  const ValueId seen = writer.apply(Scalar::kNe, writer.reshape(mask, shape), hidden, DType::kFloat32);
  const ValueId counts = writer.add({.op = Op::kReduce, .inputs = {seen}, .attributes = {{"kind", "sum"}}},
                                    {DType::kFloat32, {shape[0], shape[1], shape[2]}});
  shape.back() = 1;
  return writer.add({.op = Op::kPointwise,
                     .inputs = {attended, writer.reshape(counts, shape)},
                     .program = {{.op = Scalar::kInput},
                                 {.op = Scalar::kInput, .args = {1}},
                                 {.constant = std::numeric_limits<double>::quiet_NaN()},
                                 {.op = Scalar::kWhere, .args = {1, 0, 2}}}},
                    graph.values[attended]);
}

std::optional<ValueId> find(const Graph& graph, const Matcher& matcher, Writer& writer, ValueId result) {
  const Node* second = matcher.made_by(result, Op::kMatmul);
  const Node* softmax =
      second != nullptr ? matcher.made_by(matcher.unwrapped(second->inputs[0]), Op::kSoftmax) : nullptr;
  if (softmax == nullptr) return std::nullopt;
  const Scores scores = scores_of(graph, matcher, softmax->inputs[0]);
  if (scores.product == nullptr || scores.shape.size() < 2 || scores.shape.size() > 4) return std::nullopt;
  // Reshapes on the way may regroup samples and heads, but nothing else.
  for (const ValueId id : {scores.product->output(), softmax->output(), second->inputs[0]}) {
    const Dims& shape = graph.shape(id);
    if (shape.size() < 2 || element_count(shape) != element_count(scores.shape) ||
        !std::equal(shape.end() - 2, shape.end(), scores.shape.end() - 2) ||
        matcher.uses().private_producer(id) == Uses::kNone)
      return std::nullopt;
  }
  Dims shape = scores.shape;
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  const auto by_head = [&](ValueId id) {
    const Dims& from = graph.shape(id);
    return writer.reshape(id, {shape[0], shape[1], from[from.size() - 2], from.back()});
  };
  Node node{.op = Op::kAttention,
            .inputs = {by_head(scores.product->inputs[0]),
                       writer.permute(by_head(scores.product->inputs[1]), {0, 1, 3, 2}),
                       by_head(second->inputs[1])},
            .attributes = {{"scale", scores.scale}, {"causal", int64_t{0}}}};
  if (!scores.mask.is_constant())
    node.inputs.push_back(writer.add({.op = Op::kExpand, .inputs = {scores.mask.value}},
                                     {graph.dtype(scores.mask.value), shape}));
  shape.back() = graph.shape(result).back();
  const ValueId attended = writer.add(node, {graph.dtype(result), shape});
  return scores.mask.is_constant() ? attended
                                   : undefined_if_blind(graph, writer, attended, scores.mask.value);
}

}  // namespace

void find_attention(Graph& graph, int backend) { replace_matches(graph, backend, find); }

}  // namespace stretto

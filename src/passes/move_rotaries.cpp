// Brings rotary embeddings next to the norms before them and the attention after them.

#include <algorithm>

#include "base/strides.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace stretto {
namespace {

const Node* rotary_that_makes(const Matcher& matcher, ValueId id) {
  const Node* node = matcher.made_by(id, Op::kRotary);
  return node != nullptr ? node : matcher.made_by(id, Op::kRotaryHalves);
}

bool only_attention_reads(const Graph& graph, const Uses& uses, ValueId id) {
  const auto attends = [&](int at) {
    const Node& node = graph.nodes[at];
    const bool moves = is_view(node.op) || node.op == Op::kConcat;
    return moves ? only_attention_reads(graph, uses, node.output()) : node.op == Op::kAttention;
  };
  return !uses.is_output(id) && std::ranges::all_of(uses.readers(id), attends);
}

/// Attention rounds its operands itself, if its products need that.
std::optional<ValueId> drop_rounding(const Graph& graph, const Matcher& matcher, Writer& writer,
                                     ValueId result) {
  if (graph.dtype(result) == DType::kFloat32 || matcher.made_by(result, Op::kPointwise) == nullptr)
    return std::nullopt;
  const Node* rotary = rotary_that_makes(matcher, matcher.unwrapped(result));
  if (rotary == nullptr || !only_attention_reads(graph, matcher.uses(), result)) return std::nullopt;
  return writer.add({.op = rotary->op, .inputs = rotary->inputs},
                    {graph.dtype(result), graph.shape(rotary->output())});
}

bool is_normalised(const Graph& graph, const Uses& uses, ValueId id) {
  const int at = uses.private_producer(id);
  if (at == Uses::kNone) return false;
  const Node& node = graph.nodes[at];
  if (node.op == Op::kRmsNorm || node.op == Op::kLayerNorm) return true;
  return (node.op == Op::kPointwise || node.op == Op::kConcat || is_invertible_view(node)) &&
         std::ranges::any_of(node.inputs, [&](ValueId input) { return is_normalised(graph, uses, input); });
}

class Hoister {
 public:
  Hoister(const Graph& graph, const Matcher& matcher, Writer& writer, const Node& rotary)
      : graph_(graph),
        matcher_(matcher),
        writer_(writer),
        op_(rotary.op),
        dtype_(graph.dtype(rotary.output())) {}

  /// The rotary embedding of `x`, above as many permutations and concatenations as keep its rows whole.
  /// The tables have the rank of `x`.
  ValueId turn(ValueId x, ValueId cos, ValueId sin) {
    const Node* before = mover_of(x);
    if (before == nullptr)
      return writer_.add({.op = op_, .inputs = {x, cos, sin}}, {dtype_, graph_.shape(x)});
    if (before->op == Op::kPermute) {
      const Dims back = inverse_order(before->dims("order"));
      return writer_.permute(turn(before->inputs[0], writer_.permute(cos, back), writer_.permute(sin, back)),
                             before->dims("order"));
    }
    const int64_t dim = before->integer("dim");
    std::vector<ValueId> parts;
    int64_t start = 0;
    for (const ValueId part : before->inputs) {
      const int64_t length = graph_.shape(part)[dim];
      const auto cut = [&](ValueId table) {
        Value some = graph_.values[table];
        if (some.shape[dim] == 1) return table;
        some.shape[dim] = length;
        return writer_.add({.op = Op::kSlice,
                            .inputs = {table},
                            .attributes = {{"dim", dim}, {"start", start}, {"step", int64_t{1}}}},
                           some);
      };
      const ValueId own_cos = cut(cos);
      parts.push_back(turn(part, own_cos, cut(sin)));
      start += length;
    }
    return writer_.concat(parts, dim);
  }

  [[nodiscard]] const Node* mover_of(ValueId x) const {
    if (!is_normalised(graph_, matcher_.uses(), x)) return nullptr;
    const int64_t last = std::ssize(graph_.shape(x)) - 1;
    if (const Node* node = matcher_.made_by(x, Op::kPermute))
      return node->dims("order").back() == last ? node : nullptr;
    const Node* node = matcher_.made_by(x, Op::kConcat);
    const auto is_empty = [&](ValueId part) { return element_count(graph_.shape(part)) == 0; };
    return node != nullptr && node->integer("dim") != last && std::ranges::none_of(node->inputs, is_empty)
               ? node
               : nullptr;
  }

 private:
  const Graph& graph_;
  const Matcher& matcher_;
  Writer& writer_;
  Op op_;
  DType dtype_;
};

std::optional<ValueId> hoist(const Graph& graph, const Matcher& matcher, Writer& writer, ValueId result) {
  const Node* rotary = rotary_that_makes(matcher, result);
  if (rotary == nullptr) return std::nullopt;
  Hoister hoister(graph, matcher, writer, *rotary);
  if (hoister.mover_of(rotary->inputs[0]) == nullptr) return std::nullopt;
  const auto table = [&](size_t i) {
    Dims shape = graph.shape(rotary->inputs[i]);
    shape.insert(shape.begin(), graph.shape(result).size() - shape.size(), 1);
    return writer.reshape(rotary->inputs[i], shape);
  };
  const ValueId cos = table(1);
  return hoister.turn(rotary->inputs[0], cos, table(2));
}

}  // namespace

void move_rotaries(Graph& graph, int backend) {
  replace_matches(graph, backend, drop_rounding);
  replace_matches(graph, backend, hoist);
}

}  // namespace stretto

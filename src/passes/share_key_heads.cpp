#include "passes/match.h"
#include "passes/passes.h"

namespace stretto {
namespace {

/// The expansion of [batch, heads, 1, keys, size] by which `id` repeats each head, or null.
const Node* repetition(const Graph& graph, const Matcher& matcher, ValueId id) {
  const Node* reshape = matcher.made_by(id, Op::kReshape);
  const Node* expand = reshape != nullptr ? matcher.made_by(reshape->inputs[0], Op::kExpand) : nullptr;
  if (expand == nullptr || graph.shape(expand->output()).size() != 5) return nullptr;
  const Dims& to = graph.shape(id);
  const int64_t heads = graph.shape(expand->output())[1];
  const bool repeats = graph.shape(expand->inputs[0]) == Dims{to[0], heads, 1, to[2], to[3]} &&
                       graph.shape(expand->output()) == Dims{to[0], heads, to[1] / heads, to[2], to[3]};
  return repeats ? expand : nullptr;
}

std::optional<ValueId> find(const Graph& graph, const Matcher& matcher, Writer& writer, ValueId result) {
  const Node* attention = matcher.made_by(result, Op::kAttention);
  if (attention == nullptr) return std::nullopt;
  const Node* parts[] = {repetition(graph, matcher, attention->inputs[1]),
                         repetition(graph, matcher, attention->inputs[2])};
  if (parts[0] == nullptr || parts[1] == nullptr ||
      graph.shape(parts[0]->output())[1] != graph.shape(parts[1]->output())[1])
    return std::nullopt;
  Node shared{.op = Op::kAttention, .inputs = attention->inputs, .attributes = attention->attributes};
  for (size_t i = 0; i < 2; ++i) {
    Dims shape = graph.shape(parts[i]->inputs[0]);
    shape.erase(shape.begin() + 2);
    shared.inputs[i + 1] = writer.reshape(parts[i]->inputs[0], shape);
  }
  return writer.add(shared, graph.values[result]);
}

}  // namespace

void share_key_heads(Graph& graph, int backend) { replace_matches(graph, backend, find); }

}  // namespace stretto

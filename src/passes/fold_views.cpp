#include "passes/fold_views.h"

#include "base/strides.h"

namespace stretto {
namespace {

void slice_one_part(const Graph& graph, const Node& concat, Node& slice) {
  const int64_t dim = slice.integer("dim");
  int64_t start = slice.integer("start");
  const int64_t span = (graph.shape(slice.output())[dim] - 1) * slice.integer("step") + 1;
  for (const ValueId part : concat.inputs) {
    if (start >= 0 && span > 0 && start + span <= graph.shape(part)[dim]) {
      slice.inputs = {part};
      slice.attributes["start"] = start;
      return;
    }
    start -= graph.shape(part)[dim];
  }
}

/// The pieces of one value, all of them and in order, are that value.
void rejoin(const Graph& graph, std::span<const Node* const> producers, Node& concat) {
  const int64_t dim = concat.integer("dim");
  const ValueId whole = producers[concat.inputs[0]]->inputs[0];
  int64_t start = 0;
  for (const ValueId part : concat.inputs) {
    const Node* slice = producers[part];
    if (slice == nullptr || slice->op != Op::kSlice || slice->inputs[0] != whole ||
        slice->integer("dim") != dim || slice->integer("start") != start || slice->integer("step") != 1)
      return;
    start += graph.shape(part)[dim];
  }
  if (start == graph.shape(whole)[dim])
    concat = {.op = Op::kReshape, .inputs = {whole}, .outputs = concat.outputs};
}

}  // namespace

void fold_view(const Graph& graph, std::span<const Node* const> producers, Node& node) {
  const Node* before = node.inputs.empty() ? nullptr : producers[node.inputs[0]];
  if (before == nullptr) return;
  if (node.op == Op::kReshape && before->op == Op::kReshape) {
    node.inputs = before->inputs;
  } else if (node.op == Op::kPermute && before->op == Op::kPermute) {
    node.inputs = before->inputs;
    node.attributes["order"] = permuted(before->dims("order"), node.dims("order"));
  } else if ((node.op == Op::kAsReal && before->op == Op::kAsComplex) ||
             (node.op == Op::kAsComplex && before->op == Op::kAsReal)) {
    node = {.op = Op::kReshape, .inputs = before->inputs, .outputs = node.outputs};
  } else if (node.op == Op::kSlice && before->op == Op::kConcat &&
             node.integer("dim") == before->integer("dim")) {
    slice_one_part(graph, *before, node);
  } else if (node.op == Op::kConcat && before->op == Op::kSlice) {
    rejoin(graph, producers, node);
  }
}

}  // namespace stretto

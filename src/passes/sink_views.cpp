#include <algorithm>

#include "base/strides.h"
#include "graph/edit.h"
#include "passes/passes.h"

namespace stretto {
namespace {

/// Whether the node is a product or a norm, or a pointwise node that may become the epilogue of one.
bool ends_in_epilogue(const Graph& graph, const Uses& uses, const Node& node, int backend) {
  const auto is_product = [&](ValueId id) {
    const int at = uses.private_producer(id);
    return at != Uses::kNone && takes_epilogue(graph.nodes[at].op) && graph.nodes[at].backend == backend &&
           graph.shape(id) == graph.shape(node.output());
  };
  return node.backend == backend &&
         (takes_epilogue(node.op) ||
          (node.op == Op::kPointwise && std::ranges::any_of(node.inputs, is_product)));
}

/// The views between a product and `id`, the last one first; empty if there is no such private chain.
std::vector<Node> views_of_product(const Graph& graph, const Uses& uses, ValueId id, int backend) {
  std::vector<Node> views;
  for (int at = uses.private_producer(id); at != Uses::kNone; at = uses.private_producer(id)) {
    const Node& node = graph.nodes[at];
    if (!is_invertible_view(node)) {
      if (ends_in_epilogue(graph, uses, node, backend)) return views;
      break;
    }
    views.push_back(node);
    id = node.inputs[0];
  }
  return {};
}

/// The shape that an operand has before the view, if it can be had without a copy at full size.
std::optional<Dims> shape_before(const Graph& graph, const Node& view, const Dims& operand) {
  const Layout spread =
      broadcast({.shape = operand, .strides = contiguous_strides(operand)}, graph.shape(view.output()));
  Dims shape = graph.shape(view.inputs[0]);
  const std::optional<Dims> strides = view.op == Op::kPermute
                                          ? permuted(spread.strides, inverse_order(view.dims("order")))
                                          : reshaped_strides(spread, shape);
  if (!strides) return std::nullopt;
  for (size_t d = 0; d < shape.size(); ++d) shape[d] = (*strides)[d] == 0 ? 1 : shape[d];
  return shape;
}

bool can_hoist(const Graph& graph, const Node& node, const std::vector<Node>& views) {
  return !views.empty() && std::all_of(node.inputs.begin(), node.inputs.end(), [&](ValueId id) {
    std::optional<Dims> shape = graph.shape(id);
    for (const Node& view : views) shape = shape ? shape_before(graph, view, *shape) : std::nullopt;
    return shape.has_value();
  });
}

/// Moves the node at `at` above `views`, and returns the view that takes its place.
Node hoist(Graph& graph, Editor& editor, int at, const std::vector<Node>& views) {
  Node moved = graph.nodes[at];
  const ValueId result = moved.output();
  const auto like = [&](ValueId dtype_of, ValueId shape_of) {
    return Value{graph.dtype(dtype_of), graph.shape(shape_of)};
  };
  for (ValueId& id : moved.inputs) {
    for (const Node& view : views) {
      if (id == view.output()) {
        id = view.inputs[0];
        continue;
      }
      Value value = graph.values[id];
      value.shape.insert(value.shape.begin(), graph.shape(view.output()).size() - value.shape.size(), 1);
      id = editor.insert(at, {.op = Op::kReshape, .inputs = {id}}, value);
      value.shape = shape_before(graph, view, value.shape).value();
      id = editor.insert(at, inverse_view(view, id), value);
    }
  }
  ValueId id = editor.insert(at, moved, like(result, views.back().inputs[0]));
  for (size_t v = views.size();;) {
    Node view = views[--v];
    view.inputs = {id};
    if (v == 0) {
      view.outputs = {result};
      return view;
    }
    id = editor.insert(at, view, like(result, view.output()));
  }
}

}  // namespace

void sink_views(Graph& graph, int backend) {
  const Uses uses(graph);
  Editor editor(graph);
  std::vector<std::pair<int, Node>> replacements;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    const Node& node = graph.nodes[i];
    if (node.op != Op::kPointwise || node.backend != backend) continue;
    for (const ValueId id : node.inputs) {
      if (graph.shape(id) != graph.shape(node.output())) continue;
      const std::vector<Node> views = views_of_product(graph, uses, id, backend);
      if (!can_hoist(graph, node, views)) continue;
      replacements.emplace_back(i, hoist(graph, editor, i, views));
      break;
    }
  }
  for (auto& [at, view] : replacements) graph.nodes[at] = std::move(view);
  editor.apply();
  simplify(graph);
}

}  // namespace stretto

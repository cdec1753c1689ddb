#include "graph/edit.h"
#include "passes/passes.h"

namespace stretto {
namespace {

bool only_cut_into_blocks(const Graph& graph, const Uses& uses, ValueId id, size_t most) {
  const Dims& shape = graph.shape(id);
  int64_t columns = 0;
  for (const int reader : uses.readers(id)) {
    const Node& node = graph.nodes[reader];
    if (node.op != Op::kSlice || node.integer("dim") != std::ssize(shape) - 1) return false;
    if (graph.shape(node.output()).back() == 0) return false;
    columns += graph.shape(node.output()).back();
  }
  return !uses.is_output(id) && columns <= shape.back() && uses.readers(id).size() <= most;
}

/// Returns whether it found any.
bool split(Graph& graph, int backend, size_t most) {
  const Uses uses(graph);
  Editor editor(graph);
  std::vector<int> linears;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    const Node& node = graph.nodes[i];
    if (node.op == Op::kLinear && node.backend == backend &&
        only_cut_into_blocks(graph, uses, node.output(), most)) {
      linears.push_back(i);
    }
  }
  for (const int i : linears) {
    editor.remove(i);
    for (const int reader : uses.readers(graph.nodes[i].output())) {
      Node& slice = graph.nodes[reader];
      Node part = graph.nodes[i];
      part.outputs = slice.outputs;
      part.call = -1;
      for (size_t operand = 1; operand < part.inputs.size(); ++operand) {
        if (operand == 3) continue;  // an adapter's activations
        Value rows = graph.values[part.inputs[operand]];
        rows.shape[0] = graph.shape(slice.output()).back();
        Node cut{.op = Op::kSlice, .inputs = {part.inputs[operand]}, .attributes = slice.attributes};
        cut.attributes["dim"] = int64_t{0};
        part.inputs[operand] = editor.insert(i, cut, rows);
      }
      slice = part;
    }
  }
  editor.apply();
  return !linears.empty();
}

}  // namespace

// Each block reads the input again. Adaptive norms cut six or nine.
void split_linears(Graph& graph, int backend) {
  for (int depth = 0; depth < 2 && split(graph, backend, 9);) ++depth;
}
void halve_linears(Graph& graph, int backend) { split(graph, backend, 2); }

}  // namespace stretto

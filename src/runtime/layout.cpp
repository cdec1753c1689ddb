#include "runtime/layout.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/strides.h"
#include "graph/edit.h"

namespace stretto {
namespace {

/// For each value, whether it is of a half type to which all its readers would round it. They all see the
/// same numbers either way, so it may as well be stored in half the bytes.
std::vector<bool> find_halves(const Graph& graph, const Backends& backends) {
  std::vector<bool> halves;
  halves.reserve(graph.values.size());
  for (const Value& value : graph.values)
    halves.push_back(value.dtype == DType::kFloat16 || value.dtype == DType::kBFloat16);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool moves = is_view(node->op) || node->op == Op::kConcat;
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      if (!halves[node->inputs[i]]) continue;
      halves[node->inputs[i]] =
          moves ? halves[node->output()] : backends[node->backend]->rounds_input(graph, *node, i);
    }
  }
  return halves;
}

class LayoutChooser {
 public:
  LayoutChooser(Graph& graph, const Backends& backends)
      : graph_(graph),
        backends_(backends),
        uses_(graph),
        halves_(find_halves(graph, backends)),
        nodes_(std::exchange(graph.nodes, {})) {}

  Layouts run() && {
    graph_.nodes.reserve(2 * nodes_.size());
    result_.values.resize(graph_.values.size());
    result_.buffer_bytes.resize(graph_.inputs.size() + graph_.outputs.size());
    int buffer = 0;
    for (const Port& port : graph_.inputs) result_.values[port.value] = at_port(buffer++, port);
    for (Node& node : nodes_) {
      scope_ = node.scope;
      if (is_view(node.op)) {
        add_view(std::move(node));
      } else if (node.op == Op::kConcat) {
        add_concat(std::move(node));
      } else {
        add_kernel(std::move(node));
      }
    }
    for (Port& port : graph_.outputs) port.value = copy(port.value, at_port(buffer++, port));
    return std::move(result_);
  }

 private:
  [[nodiscard]] Placement at_port(int buffer, const Port& port) const {
    return {buffer, 0, {graph_.dtype(port.value), graph_.shape(port.value), port.strides}};
  }

  [[nodiscard]] const Layout& layout(ValueId id) const { return result_.values[id].layout; }

  Placement allocate(DType dtype, const Dims& shape, const Dims& order) {
    result_.buffer_bytes.push_back(element_count(shape) * size_of(dtype));
    return {
        static_cast<int>(result_.buffer_bytes.size() - 1), 0, {dtype, shape, dense_strides(shape, order)}};
  }

  void emit(Node node, Requirements requirements = {}) {
    graph_.nodes.push_back(std::move(node));
    result_.requirements.push_back(std::move(requirements));
  }

  ValueId copy(ValueId id, const Placement& destination) {
    Node node{
        .op = Op::kCopy, .inputs = {id}, .outputs = {graph_.add_value(graph_.values[id])}, .scope = scope_};
    assign_backend(backends_, graph_, node);
    const auto any = [](const Layout& of) { return Requirement{of.dtype, Requirement::Form::kAny, {}}; };
    emit(node, {{any(layout(id))}, {any(destination.layout)}});
    result_.values.push_back(destination);
    return node.output();
  }

  /// One dense copy serves all who need the same.
  ValueId dense_copy(ValueId id, DType dtype, const Dims& order) {
    const auto [entry, added] = copies_.try_emplace({id, dtype, order});
    if (added) entry->second = copy(id, allocate(dtype, graph_.shape(id), order));
    return entry->second;
  }

  void add_view(Node node) {
    ValueId& input = node.inputs[0];
    if (!place_view(graph_, node, result_.values[input])) {
      input = dense_copy(input, layout(input).dtype, natural_order(graph_.shape(input).size()));
    }
    result_.values[node.output()] = place_view(graph_, node, result_.values[input]).value();
    emit(std::move(node));
  }

  /// What the first reader that cares wants, which spares a second copy; or else that of the largest part.
  [[nodiscard]] Dims concat_order(const Node& concat) const {
    for (const int at : uses_.readers(concat.output())) {
      const Node& reader = nodes_[at];
      if (is_view(reader.op) || reader.op == Op::kConcat || reader.inputs[0] != concat.output()) continue;
      Site site{graph_, reader};
      for (const ValueId id : reader.inputs)
        site.inputs.push_back({graph_.dtype(id), graph_.shape(id), contiguous_strides(graph_.shape(id))});
      const Requirement need = backends_[reader.backend]->requirements(site).inputs[0];
      if (need.form != Requirement::Form::kAny) return need.order;
    }
    return order_of(
        layout(*std::max_element(concat.inputs.begin(), concat.inputs.end(), [&](ValueId a, ValueId b) {
          return element_count(graph_.shape(a)) < element_count(graph_.shape(b));
        })));
  }

  void add_concat(Node node) {
    // Storage in 16 bits would round the parts that are held wide.
    DType dtype = graph_.dtype(node.output());
    for (const ValueId id : node.inputs) {
      if (layout(id).dtype == DType::kFloat32 && !halves_[node.output()]) dtype = DType::kFloat32;
    }
    Placement part = allocate(dtype, graph_.shape(node.output()), concat_order(node));
    result_.values[node.output()] = part;
    const int64_t dim = node.integer("dim");
    for (ValueId& id : node.inputs) {
      part.layout.shape = graph_.shape(id);
      id = copy(id, part);
      part.offset += part.layout.shape[dim] * part.layout.strides[dim];
    }
    emit(std::move(node));
  }

  void add_kernel(Node node) {
    Site site{graph_, node};
    for (const ValueId id : node.inputs) site.inputs.push_back(layout(id));
    Requirements needs = backends_[node.backend]->requirements(site);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (needs.inputs[i].met_by(site.inputs[i], result_.values[node.inputs[i]].offset)) continue;
      const ValueId copied = dense_copy(node.inputs[i], needs.inputs[i].dtype, needs.inputs[i].order);
      if (node.op == Op::kFused) replace_input(node, node.inputs[i], copied);
      node.inputs[i] = copied;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId id = node.outputs[i];
      if (needs.outputs[i].may_be_half && halves_[id]) needs.outputs[i].dtype = graph_.dtype(id);
      result_.values[id] = allocate(needs.outputs[i].dtype, graph_.shape(id), needs.outputs[i].order);
    }
    emit(std::move(node), std::move(needs));
  }

  Graph& graph_;
  const Backends& backends_;
  Uses uses_;
  std::vector<bool> halves_;
  std::vector<Node> nodes_;  ///< as they were; those before the current one have been moved out
  Layouts result_;
  std::string scope_;
  std::map<std::tuple<ValueId, DType, Dims>, ValueId> copies_;
};

}  // namespace

Layouts choose_layouts(Graph& graph, const Backends& backends) {
  return LayoutChooser(graph, backends).run();
}

}  // namespace stretto

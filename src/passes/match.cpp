#include "passes/match.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/strides.h"
#include "passes/passes.h"

namespace stretto {

const Node* Matcher::made_by(ValueId id, Op op) const {
  if (id == Term::kConstant || uses_.producer(id) == Uses::kNone) return nullptr;
  const Node& node = graph_.nodes[uses_.producer(id)];
  return node.op == op && (node.backend == backend_ || is_view(op) || op == Op::kConcat ||
                           (doubles_ && op == Op::kPointwise))
             ? &node
             : nullptr;
}

const Node* Matcher::formula(ValueId id) const {
  const Node* node = made_by(id, Op::kPointwise);
  const auto is_float = [&](ValueId each) {
    return fits_float32(graph_.dtype(each)) || (doubles_ && graph_.dtype(each) == DType::kFloat64);
  };
  return node != nullptr && is_float(id) && std::all_of(node->inputs.begin(), node->inputs.end(), is_float)
             ? node
             : nullptr;
}

std::optional<Matcher::Pair> Matcher::operands(ValueId id, Scalar op) const {
  const Node* node = formula(id);
  if (node == nullptr || node->program.back().op != op) return std::nullopt;
  Term terms[2];
  for (int i = 0; i < 2; ++i) {
    const Instruction& operand = node->program[node->program.back().args[std::min(i, operand_count(op) - 1)]];
    if (operand_count(operand.op) > 0) return std::nullopt;
    terms[i] = operand.op == Scalar::kInput ? Term{node->inputs[operand.args[0]]}
                                            : Term{.constant = operand.constant};
  }
  // A node may also broadcast, to the shape of an input that its program does not read.
  for (const ValueId input : node->inputs) {
    if (input != terms[0].value && input != terms[1].value) return std::nullopt;
  }
  return Pair(terms[0], terms[1]);
}

std::vector<Matcher::Pair> Matcher::either_way(ValueId id, Scalar op) const {
  const std::optional<Pair> pair = operands(id, op);
  if (!pair) return {};
  return {*pair, {pair->second, pair->first}};
}

ValueId Matcher::unwidened(ValueId id) const {
  for (const Node* node = formula(id); node != nullptr; node = formula(id)) {
    const bool widens = graph_.dtype(id) == DType::kFloat64 ||
                        (graph_.dtype(id) == DType::kFloat32 && !node->inputs.empty() &&
                         fits_float32(graph_.dtype(node->inputs[0])));
    if (node->program != Program{{.op = Scalar::kInput}} || !widens ||
        graph_.shape(node->inputs[0]) != graph_.shape(id))
      break;
    id = node->inputs[0];
  }
  return id;
}

ValueId Matcher::unwrapped(ValueId id) const {
  id = unwidened(id);
  if (const Node* reshape = made_by(id, Op::kReshape)) return unwrapped(reshape->inputs[0]);
  if (dtype_ == DType::kFloat32) return id;
  const std::optional<Pair> from =
      operands(id, dtype_ == DType::kFloat16 ? Scalar::kRoundFloat16 : Scalar::kRoundBfloat16);
  return from && !from->first.is_constant() && graph_.shape(from->first.value) == graph_.shape(id)
             ? unwrapped(from->first.value)
             : id;
}

ValueId Writer::add(Node node, Value result) {
  if (node.scope.empty()) node.scope = graph_.nodes[at_].scope;
  if (!is_view(node.op) && node.op != Op::kConcat) node.backend = backend_;
  return editor_.insert(at_, std::move(node), std::move(result));
}

ValueId Writer::reshape(ValueId x, Dims shape) {
  return add({.op = Op::kReshape, .inputs = {x}}, {graph_.dtype(x), std::move(shape)});
}

ValueId Writer::permute(ValueId x, const Dims& order) {
  return add({.op = Op::kPermute, .inputs = {x}, .attributes = {{"order", order}}},
             {graph_.dtype(x), permuted(graph_.shape(x), order)});
}

ValueId Writer::concat(const std::vector<ValueId>& parts, int64_t dim) {
  Value result = graph_.values[parts[0]];
  for (const ValueId id : std::span(parts).subspan(1)) result.shape[dim] += graph_.shape(id)[dim];
  return add({.op = Op::kConcat, .inputs = parts, .attributes = {{"dim", dim}}}, result);
}

ValueId Writer::apply(Scalar op, ValueId a, Term b, DType dtype) {
  Node node{.op = Op::kPointwise,
            .inputs = {a},
            .program = {{.op = Scalar::kInput}, {.constant = b.constant}, {.op = op, .args = {0, 1}}}};
  if (!b.is_constant()) {
    node.inputs.push_back(b.value);
    node.program[1] = {.op = Scalar::kInput, .args = {1}};
  }
  return add(node, {dtype, graph_.shape(a)});
}

void replace_matches(Graph& graph, int backend, Finder find) {
  const Uses uses(graph);
  Editor editor(graph);
  std::vector<std::pair<int, ValueId>> found;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    if (graph.nodes[i].outputs.size() != 1) continue;
    const Matcher matcher(graph, uses, backend, graph.dtype(graph.nodes[i].output()));
    Writer writer(graph, editor, i, backend);
    if (const auto other = find(graph, matcher, writer, graph.nodes[i].output()))
      found.emplace_back(i, *other);
  }
  if (found.empty()) return;
  for (const auto& [at, other] : found)
    graph.nodes[at] = {.op = Op::kReshape, .inputs = {other}, .outputs = graph.nodes[at].outputs};
  editor.apply();
  simplify(graph);
}

}  // namespace stretto

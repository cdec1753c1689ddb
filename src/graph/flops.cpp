#include <algorithm>

#include "stretto/graph.h"

namespace stretto {

double count_flops(const Graph& graph, const Node& node) {
  const auto elements = [&](ValueId id) { return static_cast<double>(element_count(graph.shape(id))); };
  const auto last = [&](ValueId id) { return static_cast<double>(graph.shape(id).back()); };
  double total = 0;
  switch (node.op) {
    case Op::kLinear:
    case Op::kMatmul:
      return 2 * elements(node.output()) *
             (last(node.inputs[0]) + (node.inputs.size() > 3 ? last(node.inputs[3]) : 0));
    case Op::kConv:
      return 2 * elements(node.output()) * elements(node.inputs[1]) /
             std::max(1.0, static_cast<double>(graph.shape(node.inputs[1])[0]));
    case Op::kAttention:
      return 2 * (elements(node.inputs[0]) + elements(node.output())) *
             static_cast<double>(graph.shape(node.inputs[1])[2]);
    case Op::kGroupNorm:
    case Op::kLayerNorm:
    case Op::kSoftmax: return 5 * elements(node.output());
    case Op::kRmsNorm:
    case Op::kRotary:
    case Op::kRotaryHalves: return 3 * elements(node.output());
    case Op::kReduce: return elements(node.inputs[0]);
    case Op::kPointwise:
      for (const Instruction& instruction : node.program) total += operand_count(instruction.op) > 0 ? 1 : 0;
      return total * elements(node.output());
    case Op::kFused:
      for (const Node& part : node.body) total += count_flops(graph, part);
      return total;
    case Op::kOpaque:
      if (node.attributes.contains("flops")) return node.real("flops");
      for (const ValueId id : node.outputs) total += elements(id);
      return total;
    default: return 0;
  }
}

}  // namespace stretto

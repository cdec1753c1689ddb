#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/edit.h"
#include "passes/passes.h"

namespace stretto {
namespace {

// This many nodes span the adapted projections of one attention layer.
constexpr int kWindow = 48;

/// Adds the nodes from `first` on that the value comes from. False unless they can all run before `first`.
bool collect(const Graph& graph, const Uses& uses, ValueId id, int first, std::vector<int>& found) {
  const int at = uses.producer(id);
  if (at < first || std::ranges::count(found, at) > 0) return true;
  if (at == first || graph.nodes[at].op == Op::kOpaque) return false;
  found.push_back(at);
  return std::ranges::all_of(graph.nodes[at].inputs,
                             [&](ValueId input) { return collect(graph, uses, input, first, found); });
}

}  // namespace

void hoist_adapters(Graph& graph, int backend) {
  const Uses uses(graph);
  const auto is_adapted = [&](int at) {
    const Node& node = graph.nodes[at];
    return node.op == Op::kLinear && node.backend == backend && node.inputs.size() > 3;
  };
  // Node i has the key 2 i + 1, which leaves the even keys to those that move before it.
  std::vector<int> keys(graph.nodes.size());
  for (int at = 0; at < std::ssize(keys); ++at) {
    keys[at] = 2 * at + 1;
    if (!is_adapted(at)) continue;
    const std::vector<ValueId>& inputs = graph.nodes[at].inputs;
    const int first = *std::ranges::find_if(uses.readers(inputs[0]), [&](int reader) {
      return is_adapted(reader) && reader + kWindow >= at && graph.nodes[reader].inputs[0] == inputs[0];
    });
    std::vector<int> found;
    if (!std::ranges::all_of(inputs, [&](ValueId id) { return collect(graph, uses, id, first, found); }))
      continue;
    for (const int node : found) keys[node] = std::min(keys[node], 2 * first);
  }
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int at) { return keys[at]; });
  std::vector<Node> nodes;
  nodes.reserve(order.size());
  for (const int at : order) nodes.push_back(std::move(graph.nodes[at]));
  graph.nodes = std::move(nodes);
}

}  // namespace stretto

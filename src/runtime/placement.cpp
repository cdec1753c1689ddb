#include "runtime/placement.h"

#include <algorithm>

#include "base/strides.h"

namespace stretto {

std::optional<Placement> place_view(const Graph& graph, const Node& view, const Placement& input) {
  Placement result = input;
  Layout& layout = result.layout;
  layout.shape = graph.shape(view.output());
  if (view.op == Op::kReshape) {
    const std::optional<Dims> strides = reshaped_strides(input.layout, layout.shape);
    if (!strides) return std::nullopt;
    layout.strides = *strides;
  } else if (view.op == Op::kPermute) {
    layout.strides = permuted(layout.strides, view.dims("order"));
  } else if (view.op == Op::kExpand) {
    layout = broadcast(input.layout, layout.shape);
  } else if (view.op == Op::kAsReal) {
    layout.dtype = graph.dtype(view.output());
    result.offset *= 2;
    for (int64_t& stride : layout.strides) stride *= 2;
    layout.strides.push_back(1);
  } else if (view.op == Op::kAsComplex) {
    layout.dtype = graph.dtype(view.output());
    layout.strides.pop_back();
    const auto is_odd = [](int64_t count) { return count % 2 != 0; };
    if (element_count(layout.shape) > 0 &&
        (input.layout.strides.back() != 1 || is_odd(result.offset) ||
         std::any_of(layout.strides.begin(), layout.strides.end(), is_odd)))
      return std::nullopt;
    result.offset /= 2;
    for (int64_t& stride : layout.strides) stride /= 2;
  } else if (element_count(layout.shape) > 0) {
    const int64_t dim = view.integer("dim");
    result.offset += view.integer("start") * layout.strides[dim];
    if (layout.shape[dim] > 1) layout.strides[dim] *= view.integer("step");
  }
  return result;
}

}  // namespace stretto

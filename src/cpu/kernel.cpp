#include "cpu/kernel.h"

#include <utility>

#include "base/strides.h"
#include "stretto/error.h"

namespace stretto::cpu {

Scratch Workspace::reserve(int64_t floats, int copies) {
  const Scratch scratch{bytes_, round_up(floats * int64_t{sizeof(float)}, kCacheLine)};
  bytes_ += scratch.stride * copies;
  return scratch;
}

std::optional<std::string> refuse_if_few_lanes(const Graph& graph, const Node& node, int64_t lanes) {
  constexpr double kLarge = 1 << 20;  // below this, a call to PyTorch costs more than it saves
  if (lanes > 4 || count_flops(graph, node) < kLarge) return std::nullopt;
  return message("PyTorch is faster for a ", name_of(node.op), " this thin");
}

Requirement rows_in(Dims order) { return {DType::kFloat32, Requirement::Form::kRows, std::move(order)}; }

Requirements float_requirements(const Site& site) {
  Requirements needs;
  for (const Layout& input : site.inputs) {
    needs.inputs.push_back({DType::kFloat32, Requirement::Form::kDense, natural_order(input.shape.size())});
  }
  for (const ValueId id : site.node.outputs)
    needs.outputs.push_back(rows_in(natural_order(site.graph.shape(id).size())));
  return needs;
}

DType stored_as(DType dtype) { return fits_float32(dtype) ? DType::kFloat32 : dtype; }

int64_t pixel_pitch(const Layout& layout) {
  return pitch_of(layout, channels_last_order(layout.shape.size()));
}

int64_t rows_per_task(int64_t cols) {
  constexpr int64_t kElements = 1 << 14;  // some microseconds: far more than handing out a task costs
  return ceil_div(kElements, cols);
}

}  // namespace stretto::cpu

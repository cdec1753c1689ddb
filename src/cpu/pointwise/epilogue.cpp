#include "cpu/pointwise/epilogue.h"

#include <algorithm>

#include "base/element.h"
#include "base/strides.h"

namespace stretto::cpu {
namespace {

/// The pointwise part at the end of the node, or before its rotary embedding and the views of that; or null.
const Node* pointwise_part(const Node& node) {
  std::span<const Node> parts = parts_of(node);
  while (is_rotary(parts.back().op) || is_view(parts.back().op)) parts = parts.first(parts.size() - 1);
  return parts.back().op == Op::kPointwise ? &parts.back() : nullptr;
}

}  // namespace

Epilogue::Epilogue(const Site& site, const Dims& order, const Target& target, Workspace& workspace)
    : micro_(target.micro) {
  for (const Layout& out : site.outputs) outputs_.push_back({out.dtype, pitch_of(out, order)});
  const Node* part = pointwise_part(site.node);
  if (part == nullptr) return;
  const Node& node = *part;
  const ValueId product = part[-1].output();
  scratch_ = workspace.reserve(program_.emplace(micro_, node.program).scratch_floats(), target.threads);
  const Dims shape = permuted(site.outputs[0].shape, order);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    Operand operand{.input = Input(site, node, i)};
    if (operand.input.index < 0) {
      operand.kind = node.inputs[i] == product ? Operand::Kind::kProduct : Operand::Kind::kTwin;
    } else {
      const Layout& layout = operand.input.layout(site);
      operand.layout = {layout.dtype, shape,
                        permuted(broadcast(layout, site.outputs[0].shape).strides, order)};
      operand.whole = layout.shape == site.outputs[0].shape;
      if (operand.whole) operand.row_stride = pitch_of(layout, order);
    }
    operands_.push_back(operand);
  }
  run_rows_ = element_count(shape) / shape.back();
  const auto find_row_stride = [&](Operand& operand) {
    if (operand.kind != Operand::Kind::kTensor) return true;
    Dims runs(shape.begin(), shape.begin() + static_cast<int>(outer_));
    runs.insert(runs.end(), {run_rows_, shape.back()});
    const std::optional<Dims> strides = reshaped_strides(operand.layout, runs);
    if (strides && !operand.whole) operand.row_stride = (*strides)[outer_];
    return strides.has_value();
  };
  while (!std::all_of(operands_.begin(), operands_.end(), find_row_stride)) run_rows_ /= shape[outer_++];
}

void Epilogue::require(const Site& site, const Dims& order, Requirements& needs) {
  for (Requirement& output : needs.outputs) output.may_be_half = true;
  const Node* part = pointwise_part(site.node);
  if (part == nullptr) return;
  const Node& node = *part;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Input input(site, node, i);
    if (input.index < 0) continue;
    const Dims& shape = input.layout(site).shape;
    const int64_t added = std::ssize(order) - std::ssize(shape);
    Requirement need = rows_in({});
    for (const int64_t d : order) {
      if (d >= added) need.order.push_back(d - added);
    }
    if (shape != site.graph.shape(node.output()))
      need.form = order.back() >= added ? Requirement::Form::kUnitStride : Requirement::Form::kAny;
    needs.inputs[input.index] = need;
  }
}

Tile Epilogue::tile_of(const Launch& launch, const Operand& operand, Corner corner) const {
  const bool scalar = operand.layout.strides.back() == 0;
  const int64_t row = operand.whole ? corner.row * operand.row_stride
                                    : offset_of(operand.layout, outer_, corner.row / run_rows_) +
                                          corner.row % run_rows_ * operand.row_stride;
  return {operand.input.floats(launch, row + (scalar ? 0 : corner.col)), operand.row_stride, scalar};
}

void* Epilogue::address(const Launch& launch, Corner corner) const {
  const auto [dtype, pitch] = outputs_[corner.output];
  return advance(launch.outputs[corner.output], dtype, corner.row * pitch + corner.col);
}

Block Epilogue::place(const Launch& launch, const Block& spare, Corner corner) const {
  const auto [dtype, pitch] = outputs_[corner.output];
  if (dtype != DType::kFloat32) return spare;
  return {static_cast<float*>(address(launch, corner)), pitch, spare.rows, spare.cols};
}

void Epilogue::finish(const Launch& launch, int thread, const Block& block, Corner corner, Tile twin) const {
  const Block to = program_ ? place(launch, block, corner) : block;
  apply(launch, thread, block, corner, twin, to);
  store(launch, to, corner);
}

void Epilogue::store(const Launch& launch, const Block& block, Corner corner) const {
  void* to = address(launch, corner);
  if (to != block.data) micro_.store(block, outputs_[corner.output].dtype, to, outputs_[corner.output].pitch);
}

void Epilogue::apply(const Launch& launch, int thread, const Block& block, Corner corner, Tile twin,
                     const Block& to) const {
  if (!program_) return;
  Tile tiles[kMaxInstructions];
  for (int64_t col = 0; col < block.cols; col += kTileFloats) {
    const int64_t cols = std::min(block.cols - col, kTileFloats);
    for (int64_t row = 0; row < block.rows;) {
      const int64_t rows =
          std::min({block.rows - row, run_rows_ - (corner.row + row) % run_rows_, kTileFloats / cols});
      float* data = block.data + row * block.pitch + col;
      for (size_t i = 0; i < operands_.size(); ++i) {
        switch (operands_[i].kind) {
          case Operand::Kind::kProduct: tiles[i] = {data, block.pitch, false}; break;
          case Operand::Kind::kTwin:
            tiles[i] = {twin.data + row * twin.pitch + col, twin.pitch, false};
            break;
          case Operand::Kind::kTensor:
            tiles[i] = tile_of(launch, operands_[i], {corner.row + row, corner.col + col});
        }
      }
      program_->run(tiles, {to.data + row * to.pitch + col, to.pitch, rows, cols},
                    scratch_.in(launch, thread));
      row += rows;
    }
  }
}

std::array<Region, 2> Epilogue::footprints(const Launch& launch, Corner corner, int64_t rows,
                                           int64_t cols) const {
  const auto [dtype, pitch] = outputs_[corner.output];
  std::array<Region, 2> regions{region_of(address(launch, corner), pitch, rows, cols, size_of(dtype))};
  for (const Operand& operand : operands_) {
    if (!operand.whole) continue;
    regions[1] = region_of(tile_of(launch, operand, corner).data, operand.row_stride, rows, cols);
    break;
  }
  return regions;
}

}  // namespace stretto::cpu

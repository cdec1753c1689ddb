#include "base/element.h"
#include "base/strides.h"
#include "cpu/operations.h"
#include "cpu/pointwise/tile_program.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

/// Takes whole rows, in the order in which the result's lie, and in runs that are evenly spaced in every
/// operand.
class Rotary final : public Kernel {
 public:
  Rotary(const Site& site, const Target& target)
      : micro_(target.micro),
        halves_(site.node.op == Op::kRotaryHalves),
        cols_(site.outputs[0].shape.back()),
        rows_{0, element_count(site.outputs[0].shape) / cols_},
        at_once_(ceil_div(kTileFloats, cols_)),
        floats_(workspace_.reserve(2 * at_once_ * cols_, target.threads)),
        detail_(message(site.outputs[0].shape)) {
    const Layout& out = site.outputs[0];
    const Dims order = row_order(out);
    for (const Layout& operand : {site.inputs[0], site.inputs[1], site.inputs[2], out}) {
      Layout& ordered = operands_.emplace_back(Layout{
          operand.dtype, permuted(out.shape, order), permuted(broadcast(operand, out.shape).strides, order)});
      ordered.shape.insert(ordered.shape.begin(), 1);
      ordered.strides.insert(ordered.strides.begin(), 0);
    }
    rank_ = out.shape.size();
    while (rank_ > 1 && operands_[0].shape[rank_ - 1] == 1) --rank_;
  }

  [[nodiscard]] Facts facts() const override {
    return {.name = "rotary",
            .detail = detail_,
            .workspace_bytes = workspace_.bytes(),
            .tasks = rows_.blocks(rows_per_task(cols_))};
  }

  void run(const Launch& launch) const override {
    const int64_t run = operands_[0].shape[rank_ - 1];
    launch.workers.for_each(rows_.blocks(rows_per_task(cols_)), [&](int64_t task, int thread) {
      const Range rows = rows_.block(task, rows_per_task(cols_));
      for (int64_t row = rows.begin, count = 0; row < rows.end(); row += count) {
        count = std::min({rows.end() - row, run - row % run, at_once_});
        turn(launch, thread, {row, count});
      }
    });
  }

 private:
  void turn(const Launch& launch, int thread, Range rows) const {
    const auto source = [&](size_t i, void* data) {
      const Layout& layout = operands_[i];
      return Source{advance(data, layout.dtype, offset_of(layout, rank_, rows.begin)), layout.dtype,
                    layout.strides[rank_ - 1], 1};
    };
    const Block spare{floats_.in(launch, thread), cols_, rows.count, cols_};
    const Block turned{spare.data + at_once_ * cols_, cols_, rows.count, cols_};
    Tile args[3];
    for (size_t i = 0; i < 3; ++i) args[i] = as_tile(micro_, source(i, launch.inputs[i]), spare);
    micro_.rotary(args, halves_, turned);
    const Source to = source(3, launch.outputs[0]);
    micro_.store(turned, to.dtype, const_cast<void*>(to.data), to.row_stride);
  }

  const Microkernels& micro_;
  bool halves_;
  int64_t cols_;
  Range rows_;
  int64_t at_once_;
  std::vector<Layout> operands_;  ///< the inputs and the output, broadcast, after a dimension of size 1
  size_t rank_;                   ///< of the rows' positions
  Workspace workspace_;
  Scratch floats_;
  std::string detail_;
};

Requirements requirements(const Site& site) {
  const auto rows = [](const Layout& like) {
    return Requirement{DType::kFloat32, Requirement::Form::kUnitStride, row_order(like)};
  };
  Requirements needs{{rows(site.inputs[0]), rows(site.inputs[1]), rows(site.inputs[2])},
                     {rows(site.inputs[0])}};
  needs.inputs[0].dtype = site.inputs[0].dtype;
  needs.outputs[0].may_be_half = true;
  return needs;
}

}  // namespace

const Operation kRotary = {nullptr, requirements, prepare_as<Rotary>};

}  // namespace stretto::cpu

// Layer norm and RMS norm, with the weights, modulation or activation that follow them as an epilogue, and
// then possibly a rotary embedding.

#include "base/element.h"
#include "base/strides.h"
#include "cpu/operations.h"
#include "cpu/pointwise/epilogue.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

const Node* rotary_part(const Node& node) {
  const Node* part = find_part(node, Op::kRotary);
  return part != nullptr ? part : find_part(node, Op::kRotaryHalves);
}

/// The rotary embedding in a norm's node. It may split each of the norm's rows into heads.
class Rotation {
 public:
  Rotation(const Site& site, const Node& part, const Dims& order, const Microkernels& micro)
      : micro_(micro), halves_(part.op == Op::kRotaryHalves), size_(site.graph.shape(part.output()).back()) {
    const Dims& shape = site.graph.shape(part.output());
    Dims rows = order;
    if (shape.size() > order.size()) rows.push_back(std::ssize(order));
    for (size_t i = 0; i < 2; ++i) {
      tables_[i] = Input(site, part, i + 1);
      const Layout table = broadcast(tables_[i].layout(site), shape);
      layouts_[i] = {table.dtype, permuted(shape, rows), permuted(table.strides, rows)};
    }
    rank_ = shape.size() - 1;
  }

  /// Both blocks are dense, and start at the norm's row `row`.
  void apply(const Launch& launch, int64_t row, const Block& from, const Block& to) const {
    const int64_t heads = from.cols / size_;
    const Range all{row * heads, from.rows * heads};
    const int64_t run = rank_ > 0 ? layouts_[0].shape[rank_ - 1] : 1;
    for (int64_t at = all.begin, count = 0; at < all.end(); at += count) {
      count = std::min(all.end() - at, run - at % run);
      const auto table = [&](size_t i) {
        return Tile{tables_[i].floats(launch, offset_of(layouts_[i], rank_, at)),
                    rank_ > 0 ? layouts_[i].strides[rank_ - 1] : 0, false};
      };
      const int64_t first = (at - all.begin) * size_;
      const Tile args[] = {{from.data + first, size_, false}, table(0), table(1)};
      micro_.rotary(args, halves_, {to.data + first, size_, count, size_});
    }
  }

 private:
  const Microkernels& micro_;
  bool halves_;
  int64_t size_;
  size_t rank_;  ///< of the heads' positions
  Input tables_[2];
  Layout layouts_[2];  ///< broadcast, in the order of the rows
};

class RowNorm final : public Kernel {
 public:
  RowNorm(const Site& site, const Target& target) : RowNorm(site, target, parts_of(site.node)[0]) {}

  [[nodiscard]] Facts facts() const override {
    return {.name = std::string(name_of(op_)),
            .detail = detail_,
            .workspace_bytes = workspace_.bytes(),
            .tasks = rows_.blocks(rows_per_task(cols_))};
  }

  void run(const Launch& launch) const override {
    launch.workers.for_each(rows_.blocks(rows_per_task(cols_)), [&](int64_t task, int thread) {
      const Range rows = rows_.block(task, rows_per_task(cols_));
      for (int64_t i = 0; i < rows.blocks(at_once_); ++i) normalise(launch, thread, rows.block(i, at_once_));
    });
  }

 private:
  RowNorm(const Site& site, const Target& target, const Node& norm)
      : micro_(target.micro),
        op_(norm.op),
        weight_(site, norm, 1),
        bias_(site, norm, 2),
        eps_(static_cast<float>(norm.real("eps"))),
        floor_(op_ == Op::kRmsNorm ? static_cast<float>(norm.real("floor")) : 0),
        cols_(site.outputs[0].shape.back()),
        rows_{0, element_count(site.outputs[0].shape) / cols_},
        at_once_(ceil_div(kTileFloats, cols_)),
        order_(row_order(site.outputs[0])),
        dtype_(site.inputs[0].dtype),
        pitch_(pitch_of(site.inputs[0], order_)),
        detail_(message(site.outputs[0].shape, fused_names(site.node, op_))),
        epilogue_(site, order_, target, workspace_),
        floats_(workspace_.reserve(2 * at_once_ * cols_, target.threads)) {
    if (const Node* part = rotary_part(site.node)) rotation_.emplace(site, *part, order_, micro_);
  }

  void normalise(const Launch& launch, int thread, Range rows) const {
    const Block spare{floats_.in(launch, thread), cols_, rows.count, cols_};
    const Block other{spare.data + at_once_ * cols_, cols_, rows.count, cols_};
    const Tile x =
        as_tile(micro_, {advance(launch.inputs[0], dtype_, rows.begin * pitch_), dtype_, pitch_, 1}, other);
    const Epilogue::Corner corner{rows.begin, 0};
    const Block to = rotation_ ? spare : epilogue_.place(launch, spare, corner);
    if (op_ == Op::kRmsNorm) {
      micro_.rms_norm(x, eps_, floor_, to);
    } else {
      micro_.layer_norm(x, weight_.floats(launch), bias_.floats(launch), eps_, to);
    }
    if (!rotation_) return epilogue_.finish(launch, thread, to, corner);
    epilogue_.apply(launch, thread, to, corner, {}, to);
    rotation_->apply(launch, rows.begin, to, other);
    epilogue_.store(launch, other, corner);
  }

  const Microkernels& micro_;
  Op op_;
  Input weight_;
  Input bias_;
  float eps_;
  float floor_;
  int64_t cols_;
  Range rows_;
  int64_t at_once_;
  Dims order_;
  DType dtype_;
  int64_t pitch_;
  std::string detail_;
  Workspace workspace_;
  Epilogue epilogue_;
  Scratch floats_;
  std::optional<Rotation> rotation_;
};

Requirements requirements(const Site& site) {
  Requirements needs = float_requirements(site);
  const Dims order = row_order(site.inputs[0]);
  needs.inputs[0] = needs.outputs[0] = rows_in(order);
  needs.inputs[0].dtype = site.inputs[0].dtype;
  Epilogue::require(site, order, needs);
  for (size_t i = 1; i < 3 && rotary_part(site.node) != nullptr; ++i)
    needs.inputs[Input(site, *rotary_part(site.node), i).index].form = Requirement::Form::kUnitStride;
  return needs;
}

}  // namespace

const Operation kLayerNorm = {nullptr, requirements, prepare_as<RowNorm>};
const Operation kRmsNorm = kLayerNorm;

}  // namespace stretto::cpu

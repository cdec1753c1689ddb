#include "base/element.h"
#include "base/strides.h"
#include "cpu/norm/group_stats.h"
#include "cpu/operations.h"
#include "cpu/pointwise/tile_program.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

class GroupNorm final : public Kernel {
 public:
  GroupNorm(const Site& site, const Target& target)
      : micro_(target.micro),
        stats_(site, target, workspace_),
        dtype_(site.outputs[0].dtype),
        channels_(site.outputs[0].shape[1]),
        at_once_(ceil_div(kTileFloats, channels_)),
        floats_(workspace_.reserve(at_once_ * channels_, target.threads)),
        pitch_(pixel_pitch(site.outputs[0])),
        detail_(message(site.outputs[0].shape, fused_names(site.node, Op::kGroupNorm))) {}

  [[nodiscard]] Facts facts() const override {
    return {.name = "group_norm",
            .detail = detail_,
            .workspace_bytes = workspace_.bytes(),
            .tasks = stats_.tasks()};
  }

  void run(const Launch& launch) const override {
    stats_.compute(launch);
    launch.workers.for_each(stats_.tasks(), [&](int64_t task, int thread) {
      const Range all = stats_.rows_of(task);
      for (int64_t index = 0; index < all.blocks(at_once_); ++index) {
        const Range rows = all.block(index, at_once_);
        const Block floats{floats_.in(launch, thread), channels_, rows.count, channels_};
        stats_.normalise(launch, rows.begin, floats);
        micro_.store(floats, dtype_, advance(launch.outputs[0], dtype_, rows.begin * pitch_), pitch_);
      }
    });
  }

 private:
  const Microkernels& micro_;
  Workspace workspace_;
  GroupStats stats_;
  DType dtype_;
  int64_t channels_;
  int64_t at_once_;
  Scratch floats_;
  int64_t pitch_;
  std::string detail_;
};

Requirements requirements(const Site& site) {
  Requirements needs = float_requirements(site);
  needs.inputs[0] = needs.outputs[0] = rows_in(channels_last_order(site.inputs[0].shape.size()));
  needs.inputs[0].dtype = site.inputs[0].dtype;
  needs.outputs[0].may_be_half = true;
  return needs;
}

}  // namespace

const Operation kGroupNorm = {nullptr, requirements, prepare_as<GroupNorm>};

}  // namespace stretto::cpu

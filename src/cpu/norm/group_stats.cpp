#include "cpu/norm/group_stats.h"

#include <algorithm>
#include <cmath>

#include "base/element.h"

namespace stretto::cpu {

GroupStats::GroupStats(const Site& site, const Target& target, Workspace& workspace) : micro_(target.micro) {
  const std::span<const Node> parts = parts_of(site.node);
  const Node& norm = parts[0];
  x_ = Input(site, norm, 0);
  weight_ = Input(site, norm, 1);
  bias_ = Input(site, norm, 2);
  silu_ = parts.size() > 1 && parts[1].op == Op::kPointwise;
  eps_ = norm.real("eps");
  groups_ = norm.integer("groups");
  const Layout& x = x_.layout(site);
  dtype_ = x.dtype;
  samples_ = x.shape[0];
  channels_ = x.shape[1];
  pixels_ = element_count(x.shape) / (samples_ * channels_);
  pitch_ = pixel_pitch(x);
  // Blocks are summed in float32, so they are short; and their size depends on the shape alone, so that the
  // result does not depend on the threads.
  block_rows_ = std::clamp<int64_t>(pixels_ / 64, 16, 256);
  blocks_ = ceil_div(pixels_, block_rows_);
  moments_ = workspace.reserve(tasks() * 3 * channels_);
  affine_ = workspace.reserve(samples_ * 2 * channels_);
}

Range GroupStats::rows_of(int64_t task) const {
  return Range{task / blocks_ * pixels_, pixels_}.block(task % blocks_, block_rows_);
}

Source GroupStats::pixels_from(const Launch& launch, int64_t pixel) const {
  return {advance(x_.data(launch), dtype_, pixel * pitch_), dtype_, pitch_, 1};
}

void GroupStats::compute(const Launch& launch) const {
  launch.workers.for_each(tasks(), [&](int64_t task, int /*thread*/) {
    const Range rows = rows_of(task);
    const Source x = pixels_from(launch, rows.begin);
    float* moments = moments_.in(launch) + task * 3 * channels_;
    micro_.convert(x, {moments, 0, 1, channels_}, channels_);
    micro_.column_moments(x, rows.count, channels_, moments + channels_, moments + 2 * channels_);
  });
  launch.workers.for_each(samples_ * groups_, [&](int64_t task, int /*thread*/) {
    finish_group(launch, task / groups_, task % groups_);
  });
}

void GroupStats::finish_group(const Launch& launch, int64_t sample, int64_t group) const {
  const Range channels = Range{0, channels_}.block(group, channels_ / groups_);
  const float* moments = moments_.in(launch) + sample * blocks_ * 3 * channels_;
  // Moments about one of the values, so that a large mean does not cancel the variance.
  const double origin = moments[channels.begin];
  double sum = 0;
  double squares = 0;
  for (int64_t block = 0; block < blocks_; ++block, moments += 3 * channels_) {
    const auto rows = static_cast<double>(rows_of(block).count);
    for (int64_t c = channels.begin; c < channels.end(); ++c) {
      const double pivot = moments[c] - origin;
      const double partial = moments[channels_ + c];
      sum += partial + rows * pivot;
      squares += moments[2 * channels_ + c] + pivot * (2 * partial + rows * pivot);
    }
  }
  const auto count = static_cast<double>(pixels_ * channels.count);
  const double offset = sum / count;
  const double inverse_deviation = 1 / std::sqrt(std::max(squares / count - offset * offset, 0.0) + eps_);
  const float* weight = weight_.floats(launch);
  const float* bias = bias_.floats(launch);
  float* scale = affine_.in(launch) + sample * 2 * channels_;
  for (int64_t c = channels.begin; c < channels.end(); ++c) {
    scale[c] = static_cast<float>(inverse_deviation * (weight != nullptr ? weight[c] : 1));
    scale[channels_ + c] = static_cast<float>((bias != nullptr ? bias[c] : 0) - (origin + offset) * scale[c]);
  }
}

Affine GroupStats::affine(const Launch& launch, int64_t sample, int64_t first_channel) const {
  const float* scale = affine_.in(launch) + sample * 2 * channels_ + first_channel;
  return {scale, scale + channels_, silu_};
}

void GroupStats::normalise(const Launch& launch, int64_t pixel, const Block& to) const {
  micro_.apply_affine(pixels_from(launch, pixel), affine(launch, pixel / pixels_, 0), to);
}

}  // namespace stretto::cpu

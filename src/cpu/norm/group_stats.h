#pragma once

#include "cpu/kernel.h"

namespace stretto::cpu {

/// Reduces a group norm, with the SiLU that may follow it, to a scale and a shift for each sample and
/// channel. Whoever reads the input next applies them, so the normalised tensor need not be stored.
class GroupStats {
 public:
  /// For the group norm in the site's node. Its input is channels-last rows.
  GroupStats(const Site& site, const Target& target, Workspace& workspace);

  void compute(const Launch& launch) const;
  /// Valid after compute().
  [[nodiscard]] Affine affine(const Launch& launch, int64_t sample, int64_t first_channel) const;
  /// Likewise. Normalises as many pixels as `to` has rows, all of one sample.
  void normalise(const Launch& launch, int64_t pixel, const Block& to) const;

  [[nodiscard]] int64_t tasks() const { return samples_ * blocks_; }
  /// A task's pixels lie in one sample.
  [[nodiscard]] Range rows_of(int64_t task) const;

 private:
  [[nodiscard]] Source pixels_from(const Launch& launch, int64_t pixel) const;
  void finish_group(const Launch& launch, int64_t sample, int64_t group) const;

  const Microkernels& micro_;
  Input x_;
  DType dtype_;
  Input weight_;
  Input bias_;
  bool silu_;
  double eps_;
  int64_t groups_;
  int64_t samples_;
  int64_t channels_;
  int64_t pixels_;
  int64_t pitch_;
  int64_t block_rows_;
  int64_t blocks_;
  Scratch moments_;  ///< [sample][block][first row, sums, squares][channel]
  Scratch affine_;   ///< [sample][scale, shift][channel]
};

}  // namespace stretto::cpu

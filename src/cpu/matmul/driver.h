#pragma once

#include "cpu/matmul/adapter.h"
#include "cpu/matmul/policy.h"
#include "cpu/matmul/schedule.h"

namespace stretto::cpu {

/// Runs a product of many rows on one microkernel.
///
/// Rows are packed once for all columns, unless they are an operand as they lie. A task then packs a block of
/// weights that fits the level 2 cache, and streams its rows past it, while fetching what comes next. The
/// sums of a group go to their epilogue from the level 1 cache.
class Driver {
 public:
  Driver(Problem problem, const Arithmetic& arithmetic, const Target& target, Workspace& workspace);

  [[nodiscard]] int64_t tasks() const { return schedule_.waves[0].tasks.count; }
  [[nodiscard]] const MatmulKernel& kernel() const { return kernel_; }
  /// With `refuses_sparse`, it does nothing and returns false if integers do not suit the weights.
  bool run(const Launch& launch, const Ends& ends, bool refuses_sparse) const;

 private:
  /// What all the tasks of one wave share.
  struct Run {
    const Launch& launch;
    const Ends& ends;
    ChannelScales::Factors factors;
    std::vector<const Word*> kept{};  ///< the panels of each of the weights, or null
    const Schedule::Wave* wave = nullptr;
  };

  /// One block of channels of one task.
  struct Work {
    const Schedule::Task* task;  ///< null after the last
    int64_t block;
  };

  [[nodiscard]] Range channels_of(int64_t block) const { return channels_.block(block, block_channels_); }
  [[nodiscard]] Piece piece_of(const Work& work) const;
  /// The distance between the planes of a block of packed rows.
  [[nodiscard]] int64_t plane_words(int64_t block) const;
  [[nodiscard]] Word* packed_rows(const Run& run, int64_t block, int64_t row) const;
  void pack_group(const Run& run, int thread, int64_t group) const;
  [[nodiscard]] Rows rows_of(const Run& run, int64_t group, int64_t block) const;
  /// An output's weights are its twin's, if there is one, and then its own: its sides.
  const Word* panels_of(const Run& run, int thread, const Work& work, size_t side) const;
  [[nodiscard]] Region footprint(const Run& run, const Work& work, size_t side) const;
  /// `next` is what this thread will most likely do after `work`.
  void multiply(const Run& run, int thread, const Work& work, const Work& next) const;

  const MatmulKernel& kernel_;
  const MatmulKernel& floats_kernel_;
  Problem problem_;
  int threads_;
  Range channels_;
  int64_t block_channels_;
  int64_t planes_;
  bool in_place_;
  Packer packer_;
  Schedule schedule_;
  ChannelScales scales_;
  std::vector<std::optional<Adapter>> adapters_;
  std::vector<Dims> shifts_;  ///< of the taps, for each block
  Scratch rows_;              ///< [block][plane][row of the wave]
  Scratch floats_;            ///< rows from the source
  Scratch panels_;
  Scratch sums_;  ///< [group][side][row]; one group if there is one block
};

}  // namespace stretto::cpu

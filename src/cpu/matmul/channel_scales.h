#pragma once

#include <span>

#include "cpu/matmul/microkernel.h"
#include "cpu/matmul/weights.h"

namespace stretto::cpu {

/// Trained layers have input channels that are hundreds of times larger than the rest, often with small
/// weights. They would take an integer's whole range. So the weights of each channel are divided by their
/// typical size, and its activations multiplied by it. The product is unchanged, and an activation is then
/// large only if its effect is: rounding errors follow the size of each token's own result.
///
/// The factors are powers of two, and come from a sample of the weights alone.
class ChannelScales {
 public:
  /// For one run.
  class Factors {
   public:
    /// Both are null unless the microkernel takes integers.
    [[nodiscard]] const float* for_rows(int64_t matrix, Range channels) const {
      return at(matrix, 0, channels);
    }
    [[nodiscard]] const float* for_weights(int64_t matrix, Range channels) const {
      return at(matrix, 1, channels);
    }
    /// Whether many weights are zero or next to it, as in a matrix that selects, permutes or sums. An output
    /// may then read only the small activations of a row, which integers round coarsely.
    bool are_sparse = false;

   private:
    friend ChannelScales;
    [[nodiscard]] const float* at(int64_t matrix, int side, Range channels) const;

    const ChannelScales* scales_ = nullptr;
    const float* data_ = nullptr;
  };

  /// Integers have one step for each block of `block_channels`, so only sizes within a block count.
  ChannelScales(const MatmulKernel& kernel, std::span<const Weights> weights, Dims matrices,
                int64_t block_channels, const Target& target, Workspace& workspace);

  /// `weights` are the constructor's.
  [[nodiscard]] Factors compute(const Launch& launch, std::span<const Weights> weights) const;
  /// What tells these factors from all others, or nothing if their weights are not frozen.
  [[nodiscard]] const std::string& identity() const { return identity_; }

 private:
  /// For each matrix: the factors of the rows, those of the weights, and a mark for each sparse block.
  [[nodiscard]] int64_t matrix_floats() const { return 2 * channels_.count + channels_.blocks(block_); }
  void fill(const Launch& launch, std::span<const Weights> weights, float* to) const;

  const Microkernels& micro_;
  std::shared_ptr<KeptWeights> kept_;
  Dims matrices_;  ///< those in use, ascending; none without integers
  Range channels_;
  int64_t block_;
  std::string identity_;
  Scratch factors_;
  Scratch row_;
};

}  // namespace stretto::cpu

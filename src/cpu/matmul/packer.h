#pragma once

#include "cpu/matmul/channel_scales.h"

namespace stretto::cpu {

/// Turns blocks of weights into a microkernel's panels, with the taps outermost.
class Packer {
 public:
  /// Blocks have `block_channels` channels of `taps` taps, except the last.
  Packer(const MatmulKernel& kernel, int64_t block_channels, int64_t taps, const Target& target,
         Workspace& workspace);

  /// The distance between neighbouring panels.
  [[nodiscard]] int64_t stride() const { return stride_; }
  /// Panel `index` of those at `panels`, which has `columns` columns.
  [[nodiscard]] Panel panel(const Word* panels, int64_t index, int64_t columns) const {
    return {panels + index * stride_, kernel_.panel_pitch(columns)};
  }

  /// `factors` are for these channels, or null.
  void pack(const Launch& launch, int thread, const Weights& weights, const Piece& piece,
            const float* factors, Word* to) const;

  /// All the panels of frozen weights, made on first use; null where they are not worth keeping. Float32
  /// panels would save only a transposition.
  [[nodiscard]] const Word* kept(const Launch& launch, const Weights& weights, const ChannelScales& scales,
                                 const ChannelScales::Factors& factors) const;
  /// Where a piece starts among those.
  [[nodiscard]] int64_t kept_offset(const Weights& weights, const Piece& piece) const;

 private:
  void pack_panel(const Launch& launch, int thread, const Weights& weights, const Piece& piece,
                  const float* factors, Word* to) const;

  const Microkernels& micro_;
  const MatmulKernel& kernel_;
  std::shared_ptr<KeptWeights> kept_;
  int64_t block_channels_;
  int64_t stride_;
  Scratch floats_;  ///< weights that cannot be packed from where they lie
  Scratch stage_;   ///< packed rows before their transposition
};

}  // namespace stretto::cpu

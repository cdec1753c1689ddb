#pragma once

#include <optional>
#include <vector>

#include "cpu/conv/algorithms.h"
#include "cpu/matmul/channel_scales.h"
#include "cpu/norm/group_stats.h"
#include "cpu/pointwise/epilogue.h"

namespace stretto::cpu {

// Output channels that share one reading of the transformed inputs: a panel, or several narrow ones.
inline constexpr int64_t kOutputsPerPass = 64;

/// Transformed data: [position][row][column], in floats or in a microkernel's words.
struct Positions {
  float* data;
  int64_t pitch;
  int64_t stride;

  [[nodiscard]] float* at(int64_t position) const { return data + position * stride; }
  [[nodiscard]] Word* words_at(int64_t position) const { return reinterpret_cast<Word*>(at(position)); }
  [[nodiscard]] Positions from_row(int64_t row) const { return {data + row * pitch, pitch, stride}; }
};

/// A part of the sum that makes each output: some input channels, at one of the planes' slabs.
struct Chunk {
  Range channels;
  int64_t slab;
  const ChannelScales::Factors& factors;
};

/// The three transforms of one Winograd convolution, on any part of it. Tiles are numbered through all
/// planes and samples.
class WinogradStages {
 public:
  /// No call takes more than `depth` input channels.
  WinogradStages(const Site& site, const Target& target, const WinogradChoice& choice, int64_t depth,
                 Scratch marks, Workspace& workspace);

  [[nodiscard]] const Weights& weights() const { return weights_; }

  /// Must come before the others.
  [[nodiscard]] ChannelScales::Factors begin(const Launch& launch) const;
  /// Normalises, upsamples, pads and transforms: a row for each tile, quantised if the products take
  /// integers.
  void input(const Launch& launch, int thread, Range tiles, const Chunk& chunk, const Positions& to) const;
  /// A panel for each position, likewise.
  void filters(const Launch& launch, int thread, Range outputs, const Chunk& chunk,
               const Positions& to) const;
  /// Transforms the sums back into the result, with the bias and the epilogue, and clears their marks.
  void output(const Launch& launch, int thread, Range tiles, Range outputs, const Positions& sums) const;

 private:
  /// Tiles that lie side by side, and the output pixel at their corner.
  struct Run {
    Range tiles;
    int64_t sample;
    int64_t plane;
    int64_t y;
    int64_t x;
  };

  /// The run that starts at tile `first`, up to tile `end`.
  [[nodiscard]] Run run_at(int64_t first, int64_t end) const;

  void input_run(const Launch& launch, const Run& run, const Chunk& chunk, const Positions& to) const;

  const Microkernels& micro_;
  const WinogradScheme& scheme_;
  const MatmulKernel& kernel_;
  Image image_;
  Weights weights_;
  Window window_;
  Planes planes_;
  int64_t height_;  ///< of a plane of the result
  int64_t width_;
  int64_t down_;  ///< in tiles
  int64_t across_;
  std::vector<int64_t> column_offsets_;
  std::optional<GroupStats> stats_;
  Epilogue epilogue_;
  ChannelScales scales_;
  int64_t panel_channels_;
  Scratch marks_;
  Scratch panel_;
  Scratch floats_;  ///< transformed inputs before they are quantised
  Scratch pixels_;  ///< results before they are rounded
};

}  // namespace stretto::cpu

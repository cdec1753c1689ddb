#pragma once

#include <array>

#include "cpu/kernel.h"

namespace stretto::cpu {

/// Something for each of frames, rows and columns. An image is a video of one frame.
using Triple = std::array<int64_t, 3>;

/// The spatial sizes of a video, an image or a filter.
Triple extents_of(const Dims& shape);

/// How a convolution's filter moves.
struct Window {
  Window(const Graph& graph, const Node& conv);

  Triple taps;
  Triple stride;
  Triple dilation;
  Triple outputs;
};

/// A channels-last image or video as a convolution sees it, after the resampling and padding in the site's
/// node. Neither is stored: tables map each coordinate back to the source.
struct Image {
  explicit Image(const Site& site);

  /// How many pixels a coordinate lies into its sample, or -1 in zero padding and beyond it.
  [[nodiscard]] int64_t offset(size_t axis, int64_t coordinate) const {
    return coordinate < std::ssize(offsets[axis]) ? offsets[axis][coordinate] : -1;
  }
  /// The source's pixels from one on, which is counted through all samples.
  [[nodiscard]] Source pixels_from(const Launch& launch, int64_t pixel, int64_t channel) const;
  /// Whether it is the source with every row and column doubled, and one pixel of padding before.
  [[nodiscard]] bool is_doubled() const;

  Input source;
  DType dtype;
  int64_t samples;
  int64_t channels;
  int64_t pixels;  ///< in one sample of the source
  int64_t pitch;
  bool is_source = true;
  std::array<Dims, 3> offsets;
};

}  // namespace stretto::cpu

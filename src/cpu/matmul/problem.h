// What linear layers, convolutions and experts ask of the driver.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/matmul/weights.h"

namespace stretto::cpu {

/// Rows of the left side that meet one matrix of the weights.
struct Segment {
  Range rows;
  int64_t matrix = 0;
};

/// A convolution's tap reads the row `shift` after an output's own, in one plane of the left side.
struct Tap {
  int64_t plane = 0;
  int64_t shift = 0;
};

/// A linear layer's second product, such as a LoRA's: its left side is float32 rows.
struct SecondProduct {
  Input rows;
  int64_t pitch;
  Weights weights;
};

/// One left side times several weights of one depth.
struct Problem {
  /// Each has an output of its own, as Q, K and V do; or, if `twins`, two meet in one, as in SwiGLU.
  std::vector<Weights> weights;
  bool twins = false;
  /// Ascending. Each is followed by unused rows up to the largest shift.
  std::vector<Segment> segments{};
  std::vector<Tap> taps{{}};
  /// The left side's type and pitch, if Ends::read() gives every run of a segment as it lies.
  std::optional<std::pair<DType, int64_t>> in_place{};
  std::vector<std::optional<SecondProduct>> seconds{};  ///< for each of the weights, or empty
  DType dtype = DType::kFloat32;                        ///< the model's own precision
  bool has_weights = true;                              ///< false if both sides are activations
  bool is_conv = false;

  [[nodiscard]] size_t sides() const { return twins ? 2 : 1; }
  [[nodiscard]] size_t outputs() const { return weights.size() / sides(); }
};

/// Some rows of a segment, and some columns of one output.
struct Patch {
  Segment part;
  size_t output;
  Range cols;
};

/// Where the left side comes from, and where the sums go, in one run. Any thread may call these.
class Ends {
 public:
  virtual ~Ends() = default;

  /// Gives contiguous rows: where they lie, or in `scratch`, which has their shape.
  [[nodiscard]] virtual Source read(const Segment& part, int64_t plane, Range channels,
                                    const Block& scratch) const = 0;
  /// Takes finished sums. `twin` has those of the first weights, if there are twins. It may overwrite both.
  virtual void write(int thread, const Patch& patch, const Block& sums, const Tile& twin) const = 0;
  /// False for rows whose sums may be left out.
  [[nodiscard]] virtual bool wants(const Segment& /*part*/) const { return true; }
  /// The memory that write() will touch.
  [[nodiscard]] virtual std::array<Region, 2> footprints(const Patch& /*patch*/) const { return {}; }
};

}  // namespace stretto::cpu

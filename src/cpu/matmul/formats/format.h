#pragma once

#include "base/math.h"
#include "cpu/microkernels.h"

namespace stretto::cpu {

/// How weights are stored. Packing is the only code that looks at them, a few rows at a time and through
/// `decode`, so a new format needs no microkernel of its own.
struct WeightFormat {
  DType storage;
  /// Some channels of the rows at `stored`, as floats of any width: where they lie, or else in `scratch`,
  /// which has their shape.
  Source (*decode)(const Microkernels&, const Source& stored, Range channels, const Block& scratch);
};

/// The format of a tensor whose elements are the weights.
const WeightFormat& plain_format(DType dtype);

}  // namespace stretto::cpu

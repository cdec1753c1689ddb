#pragma once

#include "base/math.h"
#include "cpu/microkernels.h"

namespace stretto::cpu {

/// How weights are stored. Packing reads a few rows at a time through `decode`, so a new format needs no
/// microkernel of its own. `Weights::columns` alone reads the storage directly, and takes only float types.
struct WeightFormat {
  DType storage;
  /// Some channels of the rows at `stored`, as floats of any width: where they lie, or else in `scratch`,
  /// which has their shape.
  Source (*decode)(const Microkernels&, const Source& stored, Range channels, const Block& scratch);
};

/// The format of a tensor whose elements are the weights.
const WeightFormat& plain_format(DType dtype);

}  // namespace stretto::cpu

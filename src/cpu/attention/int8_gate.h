#pragma once

#include "cpu/attention/flash.h"

namespace stretto::cpu {

/// Finds the heads whose scores int8 can hold. It rounds a score by about 1.3% of a typical one, and the
/// softmax turns that difference into a relative error, so large scores need 16 bits.
class Int8Gate {
 public:
  Int8Gate(const Target& target, const Flash::Problem& problem, Workspace& workspace);

  /// Returns a mark for each key head of each sequence, from a sample of its own queries and keys.
  const uint8_t* compute(const Launch& launch, const Flash::Operands& operands) const;

 private:
  [[nodiscard]] bool admits(const Flash::Operands& operands, int64_t unit, float* scratch) const;

  const Microkernels& micro_;
  Flash::Problem problem_;
  Scratch marks_;
  Scratch rows_;
};

}  // namespace stretto::cpu

#pragma once

#include <span>

#include "cpu/matmul/microkernel.h"

namespace stretto::cpu {

/// The fastest microkernel for each type; null where there is none that beats float32.
struct MatmulKernels {
  const MatmulKernel* float32;
  const MatmulKernel* bfloat16 = nullptr;
  const MatmulKernel* int16 = nullptr;
  const MatmulKernel* int8 = nullptr;
  int rejected = 0;  ///< by their self-check
};

/// What this machine has on that instruction set. Each is checked on first use, and one that disagrees with
/// plain arithmetic is left out with a warning.
MatmulKernels find_matmul_kernels(const Microkernels& micro);

/// Whether a ragged product agrees with plain arithmetic, to the type's precision.
bool passes_self_check(const Microkernels& micro, const MatmulKernel& kernel);

/// While it lives, plans made on this thread use these extensions, the first preferred, in place of the
/// machine's. Tests use it to reach emulated instructions.
class ExtensionOverride {
 public:
  explicit ExtensionOverride(std::span<const Extension* const> extensions);
  ~ExtensionOverride();
  ExtensionOverride(const ExtensionOverride&) = delete;
  ExtensionOverride& operator=(const ExtensionOverride&) = delete;
};

}  // namespace stretto::cpu

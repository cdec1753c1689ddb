#pragma once

#include <functional>

#include "cpu/conv/image.h"
#include "cpu/matmul/microkernel.h"

namespace stretto::cpu {

class PartialConv : public Kernel {
 public:
  /// Computes at least the wanted pixels of the result, which are numbered through all samples.
  virtual void run_where(const Launch& launch, const std::function<bool(int64_t pixel)>& wanted) const = 0;
};

/// Any convolution. Its workspace follows `start`.
std::unique_ptr<PartialConv> make_direct_conv(const Site& site, const Target& target, Workspace start = {});

/// One whose groups have one input and one output each, with no group norm before it.
std::unique_ptr<Kernel> make_depthwise_conv(const Site& site, const Target& target);

/// Winograd works on planes, whose columns are the image's. Their rows are the image's too, and a filter that
/// spans several frames is a sum of planar ones; or, for a filter along time alone, their rows are frames.
struct Planes {
  size_t down;   ///< the axis of their rows
  size_t stack;  ///< the remaining one
  /// The filter's taps along the stack, without those that meet only zero padding, as two of the three do at
  /// a causal video's first frame.
  Dims slabs;
};

struct WinogradChoice {
  const WinogradScheme* scheme;
  const MatmulKernel* kernel;
  Planes planes;
  int64_t tiles;
};

/// The start of a Winograd convolution's workspace.
struct WinogradMemory {
  Workspace start;
  Scratch marks;  ///< PixelMarks for each tile, from which it clears the pixels that came out well
};

/// A convolution whose filter is 3x3 or 3x1 in its planes, with unit stride and dilation there.
std::unique_ptr<Kernel> make_winograd_conv(const Site& site, const Target& target,
                                           const WinogradChoice& choice, const WinogradMemory& memory);
/// The same, with the direct product for the filters and pixels that Winograd would get wrong.
std::unique_ptr<Kernel> make_checked_winograd_conv(const Site& site, const Target& target,
                                                   const WinogradChoice& choice);

/// Shapes, the algorithm and what was fused, for a step's detail.
std::string describe_conv(const Site& site, const std::string& algorithm);

}  // namespace stretto::cpu

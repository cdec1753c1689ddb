// Calls of a microkernel, with the sizes that follow from it filled in. Depths count numbers, not words.
#pragma once

#include <string>

#include "cpu/matmul/microkernel.h"

namespace stretto::cpu {

/// `count` contiguous rows of `depth` floats of any width, and how to pack them.
struct Unpacked {
  Source rows;
  int64_t count;
  int64_t depth;
  const float* factors = nullptr;
  Role role{};
};

Rows pack_rows(const MatmulKernel& kernel, const Unpacked& from, Word* to);
/// Makes each row a column of the panel at `to`, whose pitch is given. `stage` has room for a vector's worth
/// of packed rows.
void pack_transposed(const Microkernels& micro, const MatmulKernel& kernel, const Unpacked& from, Word* stage,
                     Word* to, int64_t pitch);
/// `from` has a row for each depth, in whole vectors.
Panel pack_columns(const MatmulKernel& kernel, const Block& from, Role role, Word* to);

/// For a step's detail.
std::string suffix_of(const MatmulKernel& kernel);

/// A thread may call a microkernel's `multiply` and `spin` while it has one of these. Tiles are released in
/// between, since oneDNN shares the threads, and a context switch is cheaper without them.
class HeldTiles {
 public:
  explicit HeldTiles(const MatmulKernel& kernel) : HeldTiles(kernel, kernel) {}
  HeldTiles(const MatmulKernel& one, const MatmulKernel& other)
      : hold_(one.on_tiles ? one.hold_tiles : other.hold_tiles) {
    if (hold_ != nullptr) hold_(true);
  }
  ~HeldTiles() {
    if (hold_ != nullptr) hold_(false);
  }
  HeldTiles(const HeldTiles&) = delete;
  HeldTiles& operator=(const HeldTiles&) = delete;

 private:
  void (*hold_)(bool);
};

}  // namespace stretto::cpu

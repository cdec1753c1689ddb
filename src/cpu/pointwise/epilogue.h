#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/matmul/prefetch.h"
#include "cpu/pointwise/tile_program.h"

namespace stretto::cpu {

/// What happens to each block of a product's or a norm's result while it is in the cache: the pointwise node
/// after it, if there is one, and its store in the output's type. Rows are pixels or tokens, and columns are
/// channels.
class Epilogue {
 public:
  /// The blocks hold the result of the part before the pointwise one, and number its elements in `order`.
  Epilogue(const Site& site, const Dims& order, const Target& target, Workspace& workspace);

  /// Sets what the epilogue needs; `order` is the result's.
  static void require(const Site& site, const Dims& order, Requirements& needs);

  /// Where a block lies in the whole result.
  struct Corner {
    int64_t row;
    int64_t col;
    size_t output = 0;
  };

  /// The block's own place in the output, if that is float32; else `spare`. A producer that writes there
  /// saves a copy.
  [[nodiscard]] Block place(const Launch& launch, const Block& spare, Corner corner) const;
  /// It may overwrite the block. `twin` is the same block of the other linear layer, if there are two.
  void finish(const Launch& launch, int thread, const Block& block, Corner corner, Tile twin = {}) const;
  /// Only the pointwise node, into `to`, which may be the block.
  void apply(const Launch& launch, int thread, const Block& block, Corner corner, Tile twin,
             const Block& to) const;
  /// Only the store.
  void store(const Launch& launch, const Block& block, Corner corner) const;
  /// The memory of the output, and of the first whole operand, such as a residual.
  [[nodiscard]] std::array<Region, 2> footprints(const Launch& launch, Corner corner, int64_t rows,
                                                 int64_t cols) const;

 private:
  struct Operand {
    enum class Kind : uint8_t { kProduct, kTwin, kTensor } kind = Kind::kTensor;
    Input input;
    Layout layout{};  ///< broadcast, in the result's order
    int64_t row_stride = 0;
    bool whole = false;
  };

  struct Output {
    DType dtype;
    int64_t pitch;
  };

  [[nodiscard]] Tile tile_of(const Launch& launch, const Operand& operand, Corner corner) const;
  [[nodiscard]] void* address(const Launch& launch, Corner corner) const;

  const Microkernels& micro_;
  std::vector<Output> outputs_;
  std::optional<TileProgram> program_;
  std::vector<Operand> operands_;
  /// Rows come in runs, over the dimensions from `outer_` on, in which every operand is evenly spaced.
  size_t outer_ = 0;
  int64_t run_rows_ = 0;
  Scratch scratch_;
};

}  // namespace stretto::cpu

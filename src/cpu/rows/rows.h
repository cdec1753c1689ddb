// Microkernels for the rows that ranks exchange. Like microkernels.h, this header is compiled for every
// instruction set, so it must define no function. A `dtype` is float32, float16 or bfloat16.
#pragma once

#include <cstdint>

#include "stretto/dtype.h"

namespace stretto::cpu {

/// The values that share an FP8 scale, or LogFMT's range.
inline constexpr int64_t kRowGroup = 128;
/// What LogFMT adds to a group that it leaves as it is.
inline constexpr int64_t kLogFmtHeaderBytes = 8;

/// to = 0 + weights[0] * rows[0] + ..., in that order and in float32. Nothing is fused, so every instruction
/// set gives the same bits.
struct RowSum {
  const void* const* rows;
  const float* weights;  ///< null for ones
  int64_t count;
  int64_t cols;
  DType dtype;
  void* to;
  bool streaming;  ///< past the caches, if there are no weights
};

struct RowKernels {
  /// Copies past the caches.
  void (*stream)(void* to, const void* from, int64_t bytes);
  /// Orders all that this thread has streamed before its later stores.
  void (*fence)();
  void (*sum)(const RowSum&);
  void (*convert_sums)(const float* from, int64_t cols, DType dtype, void* to);
  /// To e4m3, with a scale for each group.
  void (*to_fp8)(const void* from, DType dtype, int64_t cols, bool round_scale, uint8_t* to, float* scales);
  /// Returns the bytes written, a multiple of 4. Groups below 1 in magnitude take 10 bits a value.
  int64_t (*to_logfmt)(const void* from, DType dtype, int64_t cols, uint8_t* to);
  /// False if the row would need more than `bytes`.
  bool (*from_logfmt)(const uint8_t* from, int64_t bytes, DType dtype, int64_t cols, float* to);
};

}  // namespace stretto::cpu

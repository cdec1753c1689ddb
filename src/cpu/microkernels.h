// The vector code's whole interface. Microkernels neither allocate nor start threads; the kernels that
// schedule them are compiled once, for the baseline. This header is also compiled for every instruction set,
// so it must define no function.
#pragma once

#include <cstdint>

#include "cpu/attention/decode_step.h"
#include "stretto/dtype.h"
#include "stretto/program.h"

namespace stretto::cpu {

/// Floats to read: element (r, c) is data[r * pitch + c], or data[r * pitch] if `scalar`.
struct Tile {
  const float* data;
  int64_t pitch;
  bool scalar;
};

/// Floats to write.
struct Block {
  float* data;
  int64_t pitch;
  int64_t rows;
  int64_t cols;
};

/// Elements to read and convert, with any strides: float32, float16, bfloat16, int8, uint8 or bool.
struct Source {
  const void* data;
  DType dtype;
  int64_t row_stride;
  int64_t col_stride;
};

struct MatmulKernel;
struct ThinProduct;

/// x * scale + shift for each channel, then SiLU if asked: how a group norm is applied.
struct Affine {
  const float* scale = nullptr;  ///< null for none at all
  const float* shift = nullptr;
  bool silu = false;
};

inline constexpr int kMaxWindow = 8;

/// Transforms a run of neighbouring Winograd tiles.
struct WinogradInput {
  const void* rows[kMaxWindow];  ///< the first channel of each image row; null in the padding
  DType dtype;                   ///< float32 or bfloat16
  const int64_t* columns;        ///< where each column starts in a row; negative in the padding
  int64_t tiles;
  int64_t channels;
  Affine affine;
  float* out;  ///< [position][tile][channel]
  int64_t tile_stride;
  int64_t position_stride;
};

struct WinogradFilter {
  const float* filters;  ///< vectors run over output channels
  int64_t channel_stride;
  int64_t tap_stride;
  int64_t channels;
  int64_t width;  ///< whole vectors
  float* out;     ///< [position][channel][width]
  int64_t position_stride;
};

/// A bit for each pixel of a tile.
using PixelMarks = uint64_t;

struct WinogradOutput {
  const float* sums;  ///< [position][tile][channel]
  int64_t tile_stride;
  int64_t position_stride;
  const float* bias;
  float* out;
  int64_t pixel_pitch;
  int64_t row_pitch;
  int64_t rows;  ///< of pixels inside the image
  int64_t cols;
  int64_t channels;
  int64_t checked;  ///< of the first channels, in whole vectors unless they are all
  float quiet;
  /// For each tile, if any are checked: all bits but those of pixels at which no checked channel, less its
  /// bias, exceeds `quiet` times its largest value in the tile. A NaN or an infinity exceeds nothing.
  PixelMarks* loud;
};

/// F(tile x tile, 3x3), or F(tile x 1, 3x1).
struct WinogradScheme {
  int tile;
  int tile_cols;
  int filter_cols;
  int positions;  ///< products for each tile, input channel and output channel
  bool doubled;   ///< only for inputs upsampled by two, where some positions are always zero
  void (*input)(const WinogradInput&);
  void (*filter)(const WinogradFilter&);
  /// Writes panels for an int16 product (cpu/matmul/operands.h), with each channel times its factor,
  /// and without corrections.
  void (*filter_int16)(const WinogradFilter&, const float* factors, int64_t words);
  void (*output)(const WinogradOutput&);
};

/// Neighbouring pixels of a depthwise convolution.
struct DepthwiseLine {
  DType dtype;
  const void* const* lines;  ///< the first channel of the image row for each row of taps; null in the padding
  int64_t line_count;
  const int64_t* columns;  ///< where each column starts in a row; negative in the padding
  int64_t taps;            ///< in a row
  int64_t stride;
  int64_t dilation;
  Tile filters;  ///< [tap][channel], in whole vectors
  const float* bias;
  Block to;
};

struct Microkernels {
  const char* isa;
  int64_t lanes;
  int64_t panel_width;  ///< of every matrix product
  const MatmulKernel* float32;

  /// Fills `to` from `from`, and zeroes each row's columns from to.cols up to `padded_cols`.
  void (*convert)(const Source& from, const Block& to, int64_t padded_cols);
  /// Writes rows of float32, float16 or bfloat16, `pitch` elements apart.
  void (*store)(const Block& from, DType dtype, void* to, int64_t pitch);
  /// to = op(args...), where kInput copies. `to` may be one of the arguments.
  void (*map)(Scalar op, const Tile* args, const Block& to);
  void (*multiply_thin)(const ThinProduct&);
  void (*depthwise)(const DepthwiseLine&);

  /// Sums of (x - first row) and of its square, down each column. Its rows are contiguous floats.
  void (*column_moments)(const Source& x, int64_t rows, int64_t cols, float* sums, float* squares);
  /// Adds the squares of x over their mean to `sums`, unless that is 0 or not finite. Returns how many
  /// numbers are under 1/256 of its root.
  int64_t (*add_relative_squares)(const float* x, int64_t count, float* sums);
  /// The rows of `x` are contiguous floats.
  void (*apply_affine)(const Source& x, const Affine& affine, const Block& to);
  /// Weight and bias may be null.
  void (*layer_norm)(const Tile& x, const float* weight, const float* bias, float eps, const Block& to);
  void (*rms_norm)(const Tile& x, float eps, float floor, const Block& to);
  /// `args` are x, the cosines and the sines of Op::kRotary, or of Op::kRotaryHalves. `to` is apart from
  /// them.
  void (*rotary)(const Tile* args, bool halves, const Block& to);
  void (*softmax)(const Tile& x, const Block& to);
  float (*sum)(const float* x, int64_t count);

  void (*decode)(const DecodeStep&);
  /// to += from * factor, for whole vectors.
  void (*add_scaled)(const float* from, float factor, int64_t count, float* to);
  /// Writes codes from -127 to 127, and returns what they are multiples of: NaN if the row is not finite.
  float (*quantise_row)(const float* from, int64_t count, int8_t* to);
  WinogradScheme winograd[9];

  /// Reads each cache line of `streams` equal parts side by side, and returns a number that depends on all.
  int32_t (*read_through)(const char* from, int64_t bytes, int64_t streams);
};

}  // namespace stretto::cpu

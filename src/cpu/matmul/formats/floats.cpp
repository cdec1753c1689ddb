// The float types, which microkernels read as they are.

#include "base/element.h"
#include "cpu/matmul/formats/format.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

Source decode(const Microkernels& micro, const Source& stored, Range channels, const Block& scratch) {
  Source rows = stored;
  rows.data = advance(stored.data, stored.dtype, channels.begin * stored.col_stride);
  if (rows.col_stride == 1 || channels.count == 1) return {rows.data, rows.dtype, rows.row_stride, 1};
  micro.convert(rows, scratch, scratch.cols);
  return {scratch.data, DType::kFloat32, scratch.pitch, 1};
}

constexpr WeightFormat kFormats[] = {
    {DType::kFloat32, decode},
    {DType::kFloat16, decode},
    {DType::kBFloat16, decode},
};

}  // namespace

const WeightFormat& plain_format(DType dtype) {
  for (const WeightFormat& format : kFormats) {
    if (format.storage == dtype) return format;
  }
  throw InvalidArgument(message("weights must be float32, float16 or bfloat16; got ", name_of(dtype)));
}

}  // namespace stretto::cpu

#include "cpu/attention/heads.h"

#include <algorithm>

#include "base/element.h"

namespace stretto::cpu {

Heads::Heads(void* start, const Layout& layout) : data(start), dtype(layout.dtype) {
  std::copy_n(layout.strides.begin(), std::min(layout.strides.size(), strides.size()), strides.begin());
}

void* Heads::at(int64_t batch, int64_t head, int64_t token, int64_t channel) const {
  return advance(data, dtype,
                 batch * strides[0] + head * strides[1] + token * strides[2] + channel * strides[3]);
}

Source gather_rows(const Microkernels& micro, const Source& from, const int64_t* tokens, const Block& to) {
  for (int64_t row = 0, run = 0; row < to.rows; row += run) {
    for (run = 1; row + run < to.rows && tokens[row + run] == tokens[row] + run;) ++run;
    Source part = from;
    part.data = advance(from.data, from.dtype, tokens[row] * from.row_stride);
    micro.convert(part, {to.data + row * to.pitch, to.pitch, run, to.cols}, to.cols);
  }
  return source_of(to);
}

}  // namespace stretto::cpu

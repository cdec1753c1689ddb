// How attention reaches its tensors.
#pragma once

#include <array>

#include "base/math.h"
#include "cpu/microkernels.h"
#include "stretto/tensor.h"

namespace stretto::cpu {

/// A tensor of [batch, heads, tokens, channels], or none. It owns nothing, not even its strides' memory.
struct Heads {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::array<int64_t, 4> strides{};

  Heads() = default;
  /// A layout of three dimensions has one channel.
  Heads(void* start, const Layout& layout);
  explicit Heads(const TensorView& view) : Heads(view.data, view.layout) {}

  explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] void* at(int64_t batch, int64_t head, int64_t token, int64_t channel = 0) const;
  [[nodiscard]] Source rows(int64_t batch, int64_t head, int64_t token, int64_t channel = 0) const {
    return {at(batch, head, token, channel), dtype, strides[2], strides[3]};
  }
};

inline Source transposed(const Source& source) {
  return {source.data, source.dtype, source.col_stride, source.row_stride};
}
inline Source source_of(const Block& block) { return {block.data, DType::kFloat32, block.pitch, 1}; }
inline Tile tile_of(const Block& block) { return {block.data, block.pitch, false}; }

/// Fills `to` with the rows of `from` that `tokens` lists.
Source gather_rows(const Microkernels& micro, const Source& from, const int64_t* tokens, const Block& to);
/// Writes contiguous elements of any float type.
inline void store_row(const Microkernels& micro, const float* from, int64_t count, DType dtype, void* to) {
  micro.store({const_cast<float*>(from), 0, 1, count}, dtype, to, 0);
}

/// Where the keys and values of each sequence and key head lie.
class KeyReader {
 public:
  enum class Part : uint8_t { kKeys, kValues };

  virtual ~KeyReader() = default;
  /// Gives [token][channel], in place or in `scratch`, which has that shape. Any thread may call it.
  [[nodiscard]] virtual Source read(Part part, int64_t sequence, int64_t head, Range tokens,
                                    const Block& scratch) const = 0;
};

/// A sequence is an item of the batch.
class DenseKeys final : public KeyReader {
 public:
  DenseKeys(const Heads& keys, const Heads& values) : parts_{keys, values} {}

  [[nodiscard]] Source read(Part part, int64_t sequence, int64_t head, Range tokens,
                            const Block& /*scratch*/) const override {
    return parts_[static_cast<int>(part)].rows(sequence, head, tokens.begin);
  }

 private:
  Heads parts_[2];
};

}  // namespace stretto::cpu

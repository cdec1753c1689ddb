#pragma once

#include "cpu/simd/vec.h"

namespace stretto::cpu::STRETTO_TARGET {

struct Float32 {
  using Element = float;
  static Vec read(const float* from) { return load(from); }
};

struct Float16 {
  using Element = uint16_t;
  static Vec read(const uint16_t* from) { return load_float16(from); }
};

struct Bfloat16 {
  using Element = uint16_t;
  static Vec read(const uint16_t* from) { return from_bits(widen(from) << 16); }
};

struct SignedByte {
  using Element = int8_t;
  static Vec read(const int8_t* from) { return load_int8(from); }
};

struct Byte {
  using Element = uint8_t;
  static Vec read(const uint8_t* from) {
    float values[kLanes];
    for (int i = 0; i < kLanes; ++i) values[i] = from[i];
    return load(values);
  }
};

/// Up to a vector of elements that lie `stride` apart; the other lanes are zero.
template <class Type>
Vec read_some(const typename Type::Element* from, int64_t stride, int64_t count) {
  if constexpr (sizeof(*from) == sizeof(float)) {
    if (stride == 1) return load(from, count < 0 ? 0 : count);
  }
  typename Type::Element elements[kLanes] = {};
  for (int64_t i = 0; i < least(count, kLanes); ++i) elements[i] = from[i * stride];
  return Type::read(elements);
}

/// The first `count` of a vector's contiguous elements, which may be all of them or more.
template <class Type>
STRETTO_INLINE Vec read(const typename Type::Element* from, int64_t count) {
  return count >= kLanes ? Type::read(from) : read_some<Type>(from, 1, count);
}

/// Calls body(type) with the one of those structs that reads this float type.
template <class Body>
STRETTO_INLINE void with_float_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16: return body(Float16{});
    case DType::kBFloat16: return body(Bfloat16{});
    default: return body(Float32{});
  }
}

/// For sources whose rows are neighbours, such as weights on their way into a panel.
template <class Type>
void convert_transposed(const typename Type::Element* from, int64_t stride, const Block to,
                        int64_t padded_cols) {
  for (int64_t c = 0; c < padded_cols; c += kLanes) {
    int64_t r = 0;
    for (; c + kLanes <= to.cols && r + kLanes <= to.rows; r += kLanes) {
      Vec v[kLanes];
      const auto* column = from + c * stride + r;
      STRETTO_UNROLL for (int i = 0; i < kLanes; ++i, column = opaque(column + stride)) v[i] =
          Type::read(column);
      transpose(v);
      float* row = to.data + r * to.pitch + c;
      STRETTO_UNROLL for (int i = 0; i < kLanes; ++i, row = opaque(row + to.pitch)) store(row, v[i]);
    }
    for (; r < to.rows; r += kLanes) {
      Vec v[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        v[i] = c + i < to.cols ? read_some<Type>(from + (c + i) * stride + r, 1, to.rows - r) : splat(0);
      }
      transpose(v);
      for (int i = 0; i < least(kLanes, to.rows - r); ++i)
        store(to.data + (r + i) * to.pitch + c, v[i], padded_cols - c);
    }
  }
}

template <class Type>
void convert_as(const Source& source, const Block to, int64_t padded_cols) {
  const auto* from = static_cast<const typename Type::Element*>(source.data);
  const int64_t stride = source.col_stride;
  if (stride != 1 && source.row_stride == 1) return convert_transposed<Type>(from, stride, to, padded_cols);
  for (int64_t r = 0; r < to.rows; ++r, from += source.row_stride) {
    float* row = to.data + r * to.pitch;
    int64_t c = 0;
    for (; stride == 1 && c + kLanes <= to.cols; c += kLanes) store(row + c, Type::read(from + c));
    for (; c < padded_cols; c += kLanes)
      store(row + c, read_some<Type>(from + c * stride, stride, to.cols - c), padded_cols - c);
  }
}

/// The nearest bfloat16 in the upper half of each lane. The lower half is left over.
STRETTO_INLINE Ints bfloat16_above(Vec x) {
  const Ints bits = bits_of(abs(x) <= kInfinity ? x : splat(__builtin_nanf("")));
  return bits + 0x7fff + ((bits >> 16) & 1);
}

STRETTO_INLINE Vec round_to_bfloat16(Vec x) { return from_bits(bfloat16_above(x) & ~0xffff); }

STRETTO_INLINE Vec round_to_float16(Vec x) {
  uint16_t halves[kLanes];
  store_float16(halves, x);
  return load_float16(halves);
}

/// `round(to, x)` writes a whole vector.
template <class Element, class Round>
STRETTO_INLINE void store_rows_with(const Block from, void* rows, int64_t pitch, Round round) {
  for (int64_t r = 0; r < from.rows; ++r) {
    const float* row = from.data + r * from.pitch;
    Element* to = static_cast<Element*>(rows) + r * pitch;
    int64_t c = 0;
    for (; c + kLanes <= from.cols; c += kLanes) round(to + c, load(row + c));
    if (c == from.cols) continue;
    Element rest[kLanes];
    round(rest, load_part(row + c, from.cols - c));
    __builtin_memcpy(to + c, rest, (from.cols - c) * sizeof(Element));
  }
}

inline void store_rows(const Block& from, DType dtype, void* to, int64_t pitch) {
  if (dtype == DType::kFloat32) {
    store_rows_with<float>(from, to, pitch, [](float* at, Vec x) { store(at, x); });
  } else if (dtype == DType::kFloat16) {
    store_rows_with<uint16_t>(from, to, pitch, [](uint16_t* at, Vec x) { store_float16(at, x); });
  } else {
    store_rows_with<uint16_t>(from, to, pitch,
                              [](uint16_t* at, Vec x) { store_low_halves(at, bfloat16_above(x) >> 16); });
  }
}

inline void convert(const Source& from, const Block& to, int64_t padded_cols) {
  switch (from.dtype) {
    case DType::kFloat32: return convert_as<Float32>(from, to, padded_cols);
    case DType::kFloat16: return convert_as<Float16>(from, to, padded_cols);
    case DType::kBFloat16: return convert_as<Bfloat16>(from, to, padded_cols);
    case DType::kInt8: return convert_as<SignedByte>(from, to, padded_cols);
    default: return convert_as<Byte>(from, to, padded_cols);
  }
}

}  // namespace stretto::cpu::STRETTO_TARGET

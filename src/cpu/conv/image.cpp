#include "cpu/conv/image.h"

#include <algorithm>
#include <numeric>

#include "base/element.h"
#include "base/strides.h"

namespace stretto::cpu {
namespace {

Triple last_three(std::span<const int64_t> values) {
  Triple result = {1, 1, 1};
  std::copy_backward(values.begin(), values.end(), result.end());
  return result;
}

/// The source's coordinate for each one that the site's last part reads along `dim`.
Dims coordinates(const Site& site, int64_t size, int64_t dim) {
  Dims table = natural_order(size);
  const auto pad = [&](int64_t before, int64_t total) {
    table.insert(table.begin(), before, -1);
    table.resize(total, -1);
  };
  for (const Node& part : parts_of(site.node)) {
    const Dims& result = site.graph.shape(part.output());
    if (part.op == Op::kResample) {
      const auto first = part.dims("sources").begin() + std::accumulate(&result[2], &result[dim], int64_t{0});
      table = permuted(table, {first, first + result[dim]});
    } else if (part.op == Op::kPad) {
      pad(part.dims("before")[dim], result[dim]);
    } else if (part.op == Op::kConv) {
      pad(part.dims("padding")[dim - 2], std::ssize(table) + 2 * part.dims("padding")[dim - 2]);
    }
  }
  return table;
}

bool doubles(const Dims& table) {
  for (size_t i = 1; i < table.size(); i += 2) {
    if (table[i] != (i + 1 < table.size() ? table[i + 1] : -1)) return false;
  }
  return true;
}

}  // namespace

Triple extents_of(const Dims& shape) { return last_three(std::span(shape).subspan(2)); }

Window::Window(const Graph& graph, const Node& conv)
    : taps(extents_of(graph.shape(conv.inputs[1]))),
      stride(last_three(conv.dims("stride"))),
      dilation(last_three(conv.dims("dilation"))),
      outputs(extents_of(graph.shape(conv.output()))) {}

Image::Image(const Site& site)
    : source(site, parts_of(site.node)[0], 0),
      dtype(source.layout(site).dtype),
      samples(source.layout(site).shape[0]),
      channels(source.layout(site).shape[1]),
      pixels(1),
      pitch(pixel_pitch(source.layout(site))),
      offsets{Dims{0}} {
  const Dims& shape = source.layout(site).shape;
  for (int64_t dim = std::ssize(shape) - 1, axis = 2; dim >= 2; pixels *= shape[dim], --dim, --axis) {
    offsets[axis] = coordinates(site, shape[dim], dim);
    is_source = is_source && offsets[axis] == natural_order(shape[dim]);
    for (int64_t& each : offsets[axis]) each = each < 0 ? -1 : each * pixels;
  }
}

Source Image::pixels_from(const Launch& launch, int64_t pixel, int64_t channel) const {
  return {advance(source.data(launch), dtype, pixel * pitch + channel), dtype, pitch, 1};
}

bool Image::is_doubled() const { return doubles(offsets[1]) && doubles(offsets[2]); }

}  // namespace stretto::cpu

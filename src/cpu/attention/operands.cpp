#include "cpu/attention/operands.h"

#include <cmath>

#include "base/element.h"
#include "base/strides.h"
#include "stretto/error.h"

namespace stretto::cpu {

void require_rank(std::string_view name, const TensorView& view, size_t rank, std::string_view dimensions) {
  require_view(name, view);
  require(view.layout.shape.size() == rank, name, " must be ", dimensions, "; got shape ", view.layout.shape);
}

void require_floats(std::string_view name, const TensorView& view) {
  require(fits_float32(view.layout.dtype), name, " must be float32, float16 or bfloat16; got ",
          name_of(view.layout.dtype));
}

void require_shape(std::string_view name, const TensorView& view, const Dims& shape) {
  require_view(name, view);
  require(view.layout.shape == shape, name, " must have shape ", shape, "; got ", view.layout.shape);
}

void require_writable(std::string_view name, const TensorView& view, const Dims& shape) {
  require_shape(name, view, shape);
  require_floats(name, view);
  require(element_count(shape) == 0 || shape.back() == 1 || view.layout.strides.back() == 1, name,
          " must have contiguous rows; got ", view.layout);
  require_distinct_elements(name, view.layout);
}

void require_lse(std::string_view name, const TensorView& view, const Dims& shape) {
  require_shape(name, view, shape);
  require(view.layout.dtype == DType::kFloat32, name, " must be float32; got ", name_of(view.layout.dtype));
}

Layout require_broadcast(std::string_view name, const TensorView& view, const Dims& shape) {
  require_view(name, view);
  require(broadcasts_to(view.layout.shape, shape), name, " must broadcast to ", shape, "; got shape ",
          view.layout.shape);
  return broadcast(view.layout, shape);
}

void require_starts(std::string_view name, std::span<const int64_t> starts, int64_t total) {
  require(!starts.empty(), name, " must have one entry more than there are sequences; got none");
  require(starts.front() == 0 && starts.back() == total, name, " must go from 0 to the ", total,
          " tokens; got from ", starts.front(), " to ", starts.back());
  for (size_t i = 1; i < starts.size(); ++i)
    require(starts[i] >= starts[i - 1], name, " must not fall; got ", starts[i], " after ", starts[i - 1],
            " at ", i);
}

AttentionSizes check_operands(const attention::Operands& operands) {
  for (const auto& [name, view] : {std::pair("query", &operands.query), std::pair("key", &operands.key),
                                   std::pair("value", &operands.value)}) {
    require_rank(name, *view, 4, "[batch, heads, tokens, head size]");
    require_floats(name, *view);
    const int64_t size = view->layout.shape[3];
    require(size >= 1 && size <= attention::kMaxHeadSize, name, " must have a head size from 1 to ",
            attention::kMaxHeadSize, "; got ", size);
  }
  const Dims& q = operands.query.layout.shape;
  const Dims& k = operands.key.layout.shape;
  const int64_t value_size = operands.value.layout.shape[3];
  require(k[1] == q[1] || (k[1] > 0 && q[1] % k[1] == 0), "key must have heads that divide query's ", q[1],
          "; got ", k[1]);
  require_shape("key", operands.key, {q[0], k[1], k[2], q[3]});
  require_shape("value", operands.value, {q[0], k[1], k[2], value_size});
  require_writable("out", operands.out, {q[0], q[1], q[2], value_size});
  if (operands.lse) {
    require_lse("lse", *operands.lse, {q[0], q[1], q[2]});
    require_distinct_elements("lse", operands.lse->layout);
  }
  const double scale = operands.scale.value_or(1 / std::sqrt(static_cast<double>(q[3])));
  require(std::isfinite(scale), "scale must be finite; got ", scale);
  return {q[0],
          q[1],
          k[1],
          q[2],
          k[2],
          {.key_size = q[3],
           .value_size = value_size,
           .scale = scale,
           .dtype = operands.query.layout.dtype,
           .wants_lse = operands.lse.has_value()}};
}

CheckedOptions check_options(const attention::Options& options, int64_t heads) {
  CheckedOptions checked{options.window, {}};
  require(options.window.left >= -1 && options.window.right >= -1,
          "window must have sides of 0 or more, or -1 for no bound; got (", options.window.left, ", ",
          options.window.right, ")");
  if (options.causal) checked.window.right = 0;
  constexpr double kRange = 1e18;  // keeps scale / softcap, and the capped scores, well inside float32
  require(options.softcap == 0 || (options.softcap >= 1 / kRange && options.softcap <= kRange),
          "softcap must be from ", 1 / kRange, " to ", kRange, ", or 0 for none; got ", options.softcap);
  if (!options.sinks) return checked;
  const auto& [data, layout] = *options.sinks;
  require_shape("sinks", *options.sinks, {heads});
  require_floats("sinks", *options.sinks);
  for (int64_t head = 0; head < heads; ++head)
    checked.sinks.push_back(load_float(data, layout.dtype, head * layout.strides[0]));
  return checked;
}

}  // namespace stretto::cpu

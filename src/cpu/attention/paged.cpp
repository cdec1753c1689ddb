// The API's paged attention: checks the call, and writes to the cache or hands it to the kernels.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/element.h"
#include "cpu/attention/operands.h"
#include "cpu/attention/page_table.h"
#include "cpu/attention/router.h"
#include "cpu/call.h"
#include "stretto/error.h"

namespace stretto::attention {
namespace {

using cpu::Heads;

Heads with_strides(const TensorView& view, std::array<int64_t, 4> strides) {
  Heads heads(view);
  heads.strides = strides;
  return heads;
}

/// From [blocks, tokens, heads] and maybe channels.
Heads from_pages(const TensorView& view) {
  Heads heads(view);
  std::swap(heads.strides[1], heads.strides[2]);
  if (view.layout.shape.size() == 4 && view.layout.shape[3] == 1) heads.strides[3] = 1;
  return heads;
}

/// From [tokens, heads, channels].
Heads from_tokens(const TensorView& view) {
  const Dims& strides = view.layout.strides;
  return with_strides(view, {0, strides[1], strides[0], strides[2]});
}

struct PageSizes {
  int64_t blocks;
  int64_t block_size;
  int64_t heads;
  int64_t sizes[2];
};

PageSizes check_pages(const CachePages& pages) {
  for (const auto& [name, view] :
       {std::pair("key_cache", &pages.keys), std::pair("value_cache", &pages.values)}) {
    cpu::require_rank(name, *view, 4, "[blocks, block size, key heads, head size]");
    const Dims& shape = view->layout.shape;
    require(shape[2] >= 1 && shape[3] >= 1 && shape[3] <= kMaxHeadSize, name,
            " must have 1 head or more, of a size from 1 to ", kMaxHeadSize, "; got shape ", shape);
  }
  const Dims& shape = pages.keys.layout.shape;
  const DType dtype = pages.keys.layout.dtype;
  const int64_t value_size = pages.values.layout.shape[3];
  require(fits_float32(dtype) || dtype == DType::kInt8,
          "key_cache must be float32, float16, bfloat16 or int8; got ", name_of(dtype));
  require(pages.values.layout.dtype == dtype, "value_cache must be ", name_of(dtype),
          ", as key_cache is; got ", name_of(pages.values.layout.dtype));
  cpu::require_shape("value_cache", pages.values, {shape[0], shape[1], shape[2], value_size});
  for (const auto& [name, scales] :
       {std::pair("key_scales", &pages.key_scales), std::pair("value_scales", &pages.value_scales)}) {
    require(scales->has_value() == (dtype == DType::kInt8), name,
            " must be given with an int8 cache, and with no other; got ", *scales ? "them" : "none", " with ",
            name_of(dtype));
    if (*scales) cpu::require_lse(name, **scales, {shape[0], shape[1], shape[2]});
  }
  return {shape[0], shape[1], shape[2], {shape[3], value_size}};
}

cpu::StoredKeys keys_in(const CachePages& pages) {
  cpu::StoredKeys keys(from_pages(pages.keys), from_pages(pages.values));
  if (pages.key_scales && pages.value_scales) {
    keys.scales[0] = from_pages(*pages.key_scales);
    keys.scales[1] = from_pages(*pages.value_scales);
  }
  return keys;
}

/// `scratch` has room for two rows of floats. `scale` is null unless the cache is int8.
void write_row(const cpu::Microkernels& micro, const cpu::Source& from, int64_t size, const Heads& cache,
               void* to, void* scale, float* scratch) {
  const int64_t bytes = size_of(cache.dtype);
  const int64_t stride = cache.strides[3];
  void* row = stride == 1 ? to : scratch + size;
  if (from.dtype == cache.dtype && from.col_stride == 1) {
    std::memmove(row, from.data, size * bytes);
  } else {
    micro.convert(from, {scratch, size, 1, size}, size);
    if (scale == nullptr) {
      cpu::store_row(micro, scratch, size, cache.dtype, row);
    } else {
      *static_cast<float*>(scale) = micro.quantise_row(scratch, size, static_cast<int8_t*>(row));
    }
  }
  for (int64_t c = 0; stride != 1 && c < size; ++c)
    std::memcpy(advance(to, cache.dtype, c * stride), advance(row, cache.dtype, c), bytes);
}

}  // namespace

void write_pages(const TensorView& key, const TensorView& value, const CachePages& pages,
                 const PagedBatch& batch, const Execution& execution) {
  const PageSizes sizes = check_pages(pages);
  require_distinct_elements("key_cache", pages.keys.layout);
  require_distinct_elements("value_cache", pages.values.layout);
  if (pages.key_scales) require_distinct_elements("key_scales", pages.key_scales->layout);
  if (pages.value_scales) require_distinct_elements("value_scales", pages.value_scales->layout);
  cpu::require_rank("key", key, 3, "[tokens, key heads, head size]");
  const Range tokens{0, key.layout.shape[0]};
  cpu::require_shape("key", key, {tokens.count, sizes.heads, sizes.sizes[0]});
  cpu::require_shape("value", value, {tokens.count, sizes.heads, sizes.sizes[1]});
  cpu::require_floats("key", key);
  cpu::require_floats("value", value);
  const std::vector<int64_t> slots =
      cpu::PageTable(batch, tokens.count, sizes.blocks, sizes.block_size).new_slots();

  cpu::Call call(execution);
  cpu::Workspace workspace;
  const cpu::Scratch scratch =
      workspace.reserve(2 * std::max(sizes.sizes[0], sizes.sizes[1]), call.target().threads);
  const Launch launch = call.launch(workspace);
  const cpu::StoredKeys cache = keys_in(pages);
  const Heads news[] = {from_tokens(key), from_tokens(value)};
  const int64_t per_task = cpu::rows_per_task(sizes.heads * (sizes.sizes[0] + sizes.sizes[1]));
  launch.workers.for_each(tokens.blocks(per_task), [&](int64_t task, int thread) {
    const Range mine = tokens.block(task, per_task);
    for (int64_t token = mine.begin; token < mine.end(); ++token) {
      const int64_t block = slots[token] / sizes.block_size;
      const int64_t row = slots[token] % sizes.block_size;
      for (int part = 0; part < 2; ++part) {
        const Heads& scales = cache.scales[part];
        for (int64_t head = 0; head < sizes.heads; ++head) {
          write_row(call.target().micro, news[part].rows(0, head, token), sizes.sizes[part],
                    cache.parts[part], cache.parts[part].at(block, head, row),
                    scales ? scales.at(block, head, row) : nullptr, scratch.in(launch, thread));
        }
      }
    }
  });
}

void paged(const PagedQueries& queries, const CachePages& pages, const PagedBatch& batch,
           const Options& options, const Execution& execution) {
  require(!options.mask, "paged sequences take no mask; got one");
  const PageSizes sizes = check_pages(pages);
  cpu::require_rank("query", queries.query, 3, "[tokens, heads, head size]");
  cpu::require_floats("query", queries.query);
  const Dims& shape = queries.query.layout.shape;
  require(shape[2] == sizes.sizes[0] && shape[1] % sizes.heads == 0,
          "key_cache must have heads that divide query's ", shape[1], ", and its head size, ", shape[2],
          "; got shape ", pages.keys.layout.shape);
  cpu::require_writable("out", queries.out, {shape[0], shape[1], sizes.sizes[1]});
  Heads lse;
  if (queries.lse) {
    cpu::require_lse("lse", *queries.lse, {shape[1], shape[0]});
    require_distinct_elements("lse", queries.lse->layout);
    lse = with_strides(*queries.lse, {0, queries.lse->layout.strides[0], queries.lse->layout.strides[1], 0});
  }
  const double scale = queries.scale.value_or(1 / std::sqrt(static_cast<double>(shape[2])));
  require(std::isfinite(scale), "scale must be finite; got ", scale);
  const cpu::CheckedOptions checked = cpu::check_options(options, shape[1]);
  const cpu::PageTable table(batch, shape[0], sizes.blocks, sizes.block_size);
  cpu::Call call(execution);
  if (element_count(shape) == 0) return;

  // bfloat16 products would round any other kind of cache a second time.
  const DType query_dtype = queries.query.layout.dtype;
  const DType dtype = pages.keys.layout.dtype == query_dtype ? query_dtype : DType::kFloat32;
  cpu::Flash::Problem problem{.sequences = {},
                              .heads = shape[1],
                              .key_heads = sizes.heads,
                              .scoring = {.key_size = shape[2],
                                          .value_size = sizes.sizes[1],
                                          .scale = scale,
                                          .softcap = options.softcap,
                                          .dtype = dtype,
                                          .query_dtype = query_dtype,
                                          .wants_lse = queries.lse.has_value()},
                              .window = checked.window,
                              .precision = queries.precision,
                              .int8_scores = options.int8_scores};
  for (int64_t s = 0; s < table.sequences(); ++s)
    problem.sequences.push_back(
        {0, table.queries(s), table.lengths[s], table.lengths[s] - table.queries(s).count});
  cpu::StoredKeys keys = keys_in(pages);
  keys.starts = table.page_starts.data();
  keys.pages = table.pages.data();
  keys.page_size = table.page_size;
  keys.micro = &call.target().micro;
  cpu::Workspace workspace;
  const cpu::Router router(call.target(), std::move(problem), keys, workspace);
  router.run(call.launch(workspace),
             {.query = from_tokens(queries.query),
              .keys = keys,
              .out = from_tokens(queries.out),
              .lse = lse,
              .sinks = checked.sinks.empty() ? nullptr : checked.sinks.data()},
             keys);
}

}  // namespace stretto::attention

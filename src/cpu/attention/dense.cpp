// The API's dense attention: checks the call, and hands it to the kernels.

#include "base/strides.h"
#include "cpu/attention/operands.h"
#include "cpu/attention/router.h"
#include "cpu/call.h"
#include "cpu/isa.h"
#include "stretto/error.h"

namespace stretto::attention {
namespace {

using cpu::Flash;
using cpu::Heads;

/// `key_starts` is null if each sequence is an item of the batch.
void attend(const Operands& operands, const cpu::AttentionSizes& sizes,
            std::vector<Flash::Sequence> sequences, const int64_t* key_starts, const Options& options,
            const Execution& execution) {
  const cpu::CheckedOptions checked = cpu::check_options(options, sizes.heads);
  for (Flash::Sequence& sequence : sequences)
    sequence.diagonal = options.bottom_right ? sequence.keys - sequence.queries.count : 0;
  Flash::Problem problem{.sequences = std::move(sequences),
                         .heads = sizes.heads,
                         .key_heads = sizes.key_heads,
                         .scoring = sizes.scoring,
                         .window = checked.window,
                         .precision = operands.precision,
                         .int8_scores = options.int8_scores};
  problem.scoring.softcap = options.softcap;
  Heads mask;
  if (options.mask) {
    const DType dtype = options.mask->layout.dtype;
    require(dtype == DType::kBool || fits_float32(dtype),
            "mask must be bool, float32, float16 or bfloat16; got ", name_of(dtype));
    const Layout layout =
        cpu::require_broadcast("mask", *options.mask, {sizes.batch, sizes.heads, sizes.queries, sizes.keys});
    if (sizes.keys > 0) mask = Heads(options.mask->data, problem.mask.emplace(layout));
  }
  cpu::Call call(execution);
  if (sizes.is_empty()) return;

  cpu::Workspace workspace;
  cpu::StoredKeys keys(Heads(operands.key), Heads(operands.value));
  keys.starts = key_starts;
  const cpu::Router router(call.target(), std::move(problem), keys, workspace);
  router.run(call.launch(workspace),
             {.query = Heads(operands.query),
              .keys = keys,
              .out = Heads(operands.out),
              .mask = mask,
              .lse = operands.lse ? Heads(*operands.lse) : Heads(),
              .sinks = checked.sinks.empty() ? nullptr : checked.sinks.data()},
             keys);
}

/// The view with its dimensions in `order`, as the only item of a batch.
TensorView as_batch(const TensorView& view, const Dims& order) {
  Layout layout{view.layout.dtype, permuted(view.layout.shape, order), permuted(view.layout.strides, order)};
  layout.shape.insert(layout.shape.begin(), 1);
  layout.strides.insert(layout.strides.begin(), 0);
  return {view.data, layout};
}

}  // namespace

void dense(const Operands& operands, const Options& options, const Execution& execution) {
  const cpu::AttentionSizes sizes = cpu::check_operands(operands);
  std::vector<Flash::Sequence> sequences;
  for (int64_t batch = 0; batch < sizes.batch && !sizes.is_empty(); ++batch)
    sequences.push_back({batch, {0, sizes.queries}, sizes.keys});
  attend(operands, sizes, std::move(sequences), nullptr, options, execution);
}

void packed(const Operands& operands, Starts starts, const Options& options, const Execution& execution) {
  require(!options.mask, "packed sequences take no mask; got one");
  Operands batch = operands;
  for (const auto& [name, view] : {std::pair("query", &batch.query), std::pair("key", &batch.key),
                                   std::pair("value", &batch.value), std::pair("out", &batch.out)}) {
    cpu::require_rank(name, *view, 3, "[tokens, heads, head size]");
    *view = as_batch(*view, {1, 0, 2});
  }
  if (batch.lse) {
    cpu::require_rank("lse", *batch.lse, 2, "[heads, tokens]");
    batch.lse = as_batch(*batch.lse, {0, 1});
  }
  const cpu::AttentionSizes sizes = cpu::check_operands(batch);
  cpu::require_starts("query_starts", starts.queries, sizes.queries);
  cpu::require_starts("key_starts", starts.keys, sizes.keys);
  require(starts.keys.size() == starts.queries.size(), "key_starts must have the ", starts.queries.size(),
          " entries of query_starts; got ", starts.keys.size());
  std::vector<Flash::Sequence> sequences;
  for (size_t s = 0; s + 1 < starts.keys.size(); ++s) {
    sequences.push_back({0,
                         {starts.queries[s], starts.queries[s + 1] - starts.queries[s]},
                         starts.keys[s + 1] - starts.keys[s]});
  }
  attend(batch, sizes, std::move(sequences), starts.keys.data(), options, execution);
}

std::string int8_scores_instruction(const Execution& execution) {
  const cpu::AttentionNeeds usual{.queries = 1024, .head_size = 128, .int8_scores = true};
  return cpu::attention_microkernels(cpu::find_microkernels(execution.isa), usual).keys.name;
}

}  // namespace stretto::attention

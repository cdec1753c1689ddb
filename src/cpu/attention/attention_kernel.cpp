#include "cpu/attention/attention_kernel.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "cpu/matmul/calls.h"
#include "cpu/matmul/prefetch.h"

namespace stretto::cpu {
namespace {

constexpr int64_t kLineWords = kCacheLine / sizeof(Word);
constexpr Role kScoring{.rotated = true};
constexpr Role kWeighing{.nonnegative_right = true};

float* maxima_of(const QueryPanel& panel) { return panel.state.data; }
float* sums_of(const QueryPanel& panel) { return panel.state.data + panel.state.pitch; }
Block result_of(const QueryPanel& panel) {
  const Block& state = panel.state;
  return {state.data + 2 * state.pitch, state.pitch, state.rows - 2, state.cols};
}

}  // namespace

AttentionKernel::AttentionKernel(const Target& target, AttentionMicrokernels kernels, const Scoring& scoring,
                                 Limits limits, Workspace& workspace)
    : micro_(target.micro),
      keys_(kernels.keys),
      values_(kernels.values),
      scoring_(scoring),
      weighs_directly_(keys_.weigh_directly != nullptr && !scoring.adds_mask && scoring.softcap == 0 &&
                       (keys_.element == Element::kBfloat16) == (values_.element == Element::kBfloat16) &&
                       (!scoring.wants_lse || keys_.element != Element::kBfloat16)),
      score_floats_(std::max(round_up(limits.keys, keys_.tile_rows), values_.stored_words(limits.keys)) *
                    values_.panel_pitch(micro_.panel_width)) {
  const double unit = scoring.adds_mask ? 1 : std::numbers::log2e;
  const auto scale = static_cast<float>(scoring.scale * (scoring.softcap > 0 ? 1 / scoring.softcap : unit));
  unit_ = static_cast<float>(unit);
  if (keys_.element != Element::kBfloat16 || scoring.query_dtype != DType::kBFloat16) {
    query_scale_ = scale;
  } else if (!scoring.adds_mask && scoring.softcap == 0 && scale > 0x1p-40F && scale < 0x1p40F) {
    unit_ = static_cast<float>(1 / scoring.scale);
  } else {
    score_scale_ = scale;
    weighs_directly_ = false;
  }
  const int64_t width = micro_.panel_width;
  const int64_t panels = ceil_div(limits.queries, width);
  const int64_t floats = (std::max(scoring.key_size, scoring.value_size) + 2) * std::max(width, limits.keys);
  rows_ = workspace.reserve(floats, target.threads);
  floats_ = workspace.reserve(floats, target.threads);
  stage_ = workspace.reserve(keys_.row_pitch(scoring.key_size) * micro_.lanes, target.threads);
  scores_ = workspace.reserve(2 * score_floats_, target.threads);
  queries_ = workspace.reserve(panels * keys_.stored_words(scoring.key_size) * keys_.panel_pitch(width),
                               target.threads);
  states_ = workspace.reserve(panels * (scoring.value_size + 3) * width, target.threads);
}

int64_t AttentionKernel::block_keys(const AttentionMicrokernels& kernels, int64_t keys) {
  // Whole tiles of the scores, and whole words of the weights.
  const int64_t unit = std::lcm(kernels.keys.tile_rows, kernels.values.group * kernels.values.word_multiple);
  return even_block(std::max<int64_t>(keys, 1), kBlockKeys, unit);
}

int64_t AttentionKernel::task_queries(const Microkernels& micro) {
  return std::min(kTaskQueries, kMaxPanels * micro.panel_width);
}

Block AttentionKernel::rows(Thread thread, int64_t count, int64_t cols) const {
  return {rows_.in(thread.launch, thread.index), cols, count, cols};
}

// Both leave room to read whole tiles, from any row on.
int64_t AttentionKernel::key_words(int64_t keys) const {
  return round_up((keys + keys_.tile_rows - 1) * keys_.row_pitch(scoring_.key_size), kLineWords);
}

int64_t AttentionKernel::packed_words(int64_t keys) const {
  const int64_t channels = round_up(scoring_.value_size, values_.on_tiles ? values_.tile_rows : 1);
  return key_words(keys) + round_up(channels * values_.row_pitch(keys), kLineWords);
}

void AttentionKernel::pack(Thread thread, const KeyReader& reader, KeyRun run, const float* mean,
                           Word* to) const {
  const auto read = [&](KeyReader::Part part, int64_t size) {
    return reader.read(part, run.sequence, run.head, run.tokens, rows(thread, run.tokens.count, size));
  };
  const auto pack_part = [&](const MatmulKernel& kernel, Unpacked part, const float* subtracted,
                             Word* packed) {
    if (part.rows.col_stride != 1 || subtracted != nullptr) {
      const bool is_final = kernel.element == Element::kFloat32;
      const Block floats{
          is_final ? reinterpret_cast<float*>(packed) : floats_.in(thread.launch, thread.index), part.depth,
          part.count, part.depth};
      micro_.convert(part.rows, floats, floats.cols);
      const Tile args[] = {tile_of(floats), {subtracted, 0, false}};
      if (subtracted != nullptr) micro_.map(Scalar::kSub, args, floats);
      if (is_final) return;
      part.rows = source_of(floats);
    }
    pack_rows(kernel, part, packed);
  };
  const int64_t count = run.tokens.count;
  const int64_t size = scoring_.key_size;
  pack_part(keys_, {read(KeyReader::Part::kKeys, size), count, size, nullptr, kScoring}, mean, to);
  pack_part(values_,
            {transposed(read(KeyReader::Part::kValues, scoring_.value_size)), scoring_.value_size, count,
             nullptr, kWeighing},
            nullptr, to + key_words(count));
}

Prefetch AttentionKernel::prefetch(PackedKeys next, int64_t panels, int64_t keys) const {
  const int64_t fetches = keys_.fetches(keys, keys_.words(scoring_.key_size)) +
                          values_.fetches(scoring_.value_size, values_.words(keys));
  return prefetch_over(panels * fetches, {region_of(next.data, 0, 1, packed_words(next.count))});
}

Range AttentionKernel::part_covering(PackedKeys block, Range wanted) const {
  if (values_.is_integer()) return {0, block.count};  // their steps lie behind the whole block
  const int64_t unit = values_.group * values_.word_multiple;
  const int64_t begin = wanted.begin / unit * unit;
  return {begin, wanted.end() - begin};
}

QueryPanel AttentionKernel::begin(Thread thread, int64_t slot, const Source& queries, int64_t count,
                                  const float* mean) const {
  const int64_t width = round_up(count, micro_.lanes);
  const int64_t size = scoring_.key_size;
  const Block state{
      states_.in(thread.launch, thread.index) + slot * (scoring_.value_size + 3) * micro_.panel_width, width,
      scoring_.value_size + 2, width};
  std::fill_n(state.data, width, kHidden);
  std::fill_n(state.data + width, (state.rows - 1) * width, 0.0F);

  Word* packed = queries_.in<Word>(thread.launch, thread.index) +
                 slot * keys_.stored_words(size) * keys_.panel_pitch(micro_.panel_width);
  float* const floats = floats_.in(thread.launch, thread.index);
  const bool in_floats = keys_.element == Element::kFloat32;
  const Block offsets{mean == nullptr ? nullptr : state.data + state.rows * width, width, 1, width};
  if (in_floats || mean != nullptr) {
    const Block columns{in_floats ? reinterpret_cast<float*>(packed) : floats, width, size, width};
    micro_.convert(transposed(queries), {columns.data, width, size, count}, width);
    scale_by(query_scale_, columns);
    if (mean != nullptr) {
      micro_.float32->multiply({.a = {reinterpret_cast<const Word*>(mean), size},
                                .b = {reinterpret_cast<const Word*>(columns.data), width},
                                .words = size,
                                .c = offsets});
      scale_by(score_scale_, offsets);
    }
  }
  if (!in_floats) {
    Source rows = queries;
    if (rows.col_stride != 1 || query_scale_ != 1) {
      const Block scaled{floats, size, count, size};
      micro_.convert(queries, scaled, size);
      scale_by(query_scale_, scaled);
      rows = source_of(scaled);
    }
    pack_transposed(micro_, keys_, {rows, count, size, nullptr, kScoring},
                    stage_.in<Word>(thread.launch, thread.index), packed, keys_.panel_pitch(count));
  }
  return {count, {packed, keys_.panel_pitch(count)}, state, offsets.data, false};
}

void AttentionKernel::resume(QueryPanel& panel, const Source& rows) const {
  const Block& state = panel.state;
  micro_.convert(transposed(rows), {state.data, state.pitch, state.rows, panel.count}, state.cols);
  panel.has_maxima = std::find(state.data, state.data + panel.count, kHidden) == state.data + panel.count;
}

void AttentionKernel::weigh(QueryPanel& panel, const Product& product, const ScoreEditor* editor) const {
  const Block& scores = product.c;
  const SoftmaxStep step{scores, std::numbers::log2e_v<float> / unit_, maxima_of(panel), sums_of(panel),
                         result_of(panel)};
  const bool plain = std::exchange(panel.has_maxima, true) && weighs_directly_ && editor == nullptr;
  if (plain && keys_.weigh_directly(product, step)) return;
  keys_.multiply(product);
  scale_by(score_scale_, scores);
  if (scoring_.softcap > 0) {
    const Tile args[] = {tile_of(scores), {panel.offsets, 0, false}};
    if (panel.offsets != nullptr) micro_.map(Scalar::kAdd, args, scores);
    micro_.map(Scalar::kTanh, args, scores);
    scale_by(static_cast<float>(scoring_.softcap) * unit_, scores);
  }
  if (editor != nullptr) {
    editor->edit({scores.data, scores.pitch, scores.rows, panel.count},
                 {scores.data + score_floats_, scores.pitch, scores.rows, panel.count});
  }
  values_.softmax_step(step, values_.words(scores.rows));
}

void AttentionKernel::add(Thread thread, QueryPanel& panel, PackedKeys block, Range part,
                          const ScoreEditor* editor, Prefetch& ahead) const {
  const HeldTiles tiles(keys_, values_);
  const int64_t width = panel.state.cols;
  const int64_t key_pitch = keys_.row_pitch(scoring_.key_size);
  const Block scores{scores_.in(thread.launch, thread.index), values_.panel_pitch(width), part.count, width};
  weigh(panel,
        {.a = {block.data + part.begin * key_pitch, key_pitch},
         .b = panel.packed,
         .words = keys_.words(scoring_.key_size),
         .c = scores,
         .prefetch = &ahead},
        editor);
  auto* const in_place = reinterpret_cast<Word*>(scores.data);
  values_.multiply(
      {.a = {block.data + key_words(block.count) + values_.words(part.begin), values_.row_pitch(block.count)},
       .b = values_.is_integer() ? pack_columns(values_, scores, kWeighing, in_place + score_floats_)
                                 : Panel{in_place, scores.pitch},
       .words = values_.words(part.count),
       .c = result_of(panel),
       .accumulate = true,
       .prefetch = &ahead});
}

void AttentionKernel::finish(const QueryPanel& panel, const Block& to, float* lse, float sink) const {
  float* const factors = sums_of(panel);
  for (int64_t i = 0; i < panel.count; ++i) {
    const float sum = factors[i];
    factors[i] = sum == 0 ? 0 : 1 / sum;  // no visible key gives zeros
    if (lse == nullptr && sink == kHidden) continue;
    const float offset = panel.offsets != nullptr && scoring_.softcap == 0 ? panel.offsets[i] : 0;
    double total = (double{maxima_of(panel)[i]} + offset) / unit_ + std::log(sum);
    if (sink != kHidden) {
      const double keys = total;
      total = std::max<double>(keys, sink) + std::log1p(std::exp(-std::abs(keys - sink)));
      factors[i] *= static_cast<float>(std::exp(keys - total));
    }
    if (lse != nullptr) lse[i] = static_cast<float>(total);
  }
  const Block result = result_of(panel);
  const Tile normalised[] = {tile_of(result), {factors, 0, false}};
  micro_.map(Scalar::kMul, normalised, result);
  micro_.convert(transposed(source_of(result)), to, to.cols);
}

void AttentionKernel::scale_by(float factor, const Block& block) const {
  if (factor == 1) return;
  const Tile args[] = {tile_of(block), {&factor, 0, true}};
  micro_.map(Scalar::kMul, args, block);
}

}  // namespace stretto::cpu

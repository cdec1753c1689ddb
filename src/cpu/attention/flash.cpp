#include "cpu/attention/flash.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/element.h"
#include "base/flush_to_zero.h"
#include "cpu/pointwise/tile_program.h"

namespace stretto::cpu {
namespace {

// Short sequences make short tasks, so a wave also holds at least this much.
constexpr int64_t kWaveWords = 1 << 18;

/// Hides what lies outside the window, and applies the mask.
class Visibility final : public ScoreEditor {
 public:
  /// `lead` is the first query's position less the first key's. `mask` starts at those two, or has no data.
  Visibility(const Microkernels& micro, attention::Window window, int64_t lead, const Source& mask)
      : micro_(micro), window_(window), lead_(lead), mask_(mask) {}

  [[nodiscard]] bool hides(int64_t keys, int64_t queries) const {
    return mask_.data != nullptr || keys - 1 > lead_ + window_.right || lead_ + queries - 1 > window_.left;
  }

  void edit(const Block& scores, const Block& spare) const override {
    if (mask_.data != nullptr) {
      const Tile args[] = {as_tile(micro_, transposed(mask_), spare), tile_of(scores), {&kHidden, 0, true}};
      micro_.map(mask_.dtype == DType::kBool ? Scalar::kWhere : Scalar::kAdd, args, scores);
    }
    for (int64_t key = 0; key < scores.rows; ++key) {
      const auto column = [&](int64_t query) {
        return scores.data + key * scores.pitch + std::clamp<int64_t>(query, 0, scores.cols);
      };
      std::fill(column(0), column(key - lead_ - window_.right), kHidden);
      std::fill(column(key - lead_ + window_.left + 1), column(scores.cols), kHidden);
    }
  }

 private:
  const Microkernels& micro_;
  attention::Window window_;
  int64_t lead_;
  Source mask_;
};

Flash::Problem completed(Flash::Problem problem) {
  problem.scoring.adds_mask = problem.mask && problem.mask->dtype != DType::kBool;
  for (int64_t* side : {&problem.window.left, &problem.window.right})
    *side = *side < 0 ? kMaxElements : std::min(*side, kMaxElements);
  return problem;
}

int64_t largest_block(const AttentionMicrokernels& kernels, const Flash::Problem& problem) {
  int64_t largest = 1;
  for (const Flash::Sequence& sequence : problem.sequences)
    largest = std::max(largest, AttentionKernel::block_keys(kernels, sequence.keys));
  return largest;
}

Range overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max<int64_t>(std::min(a.end(), b.end()) - begin, 0)};
}

/// Padding is what a mask hides from the first query and from the last.
bool is_padding(const Heads& mask, const Flash::Sequence& sequence, int64_t head, int64_t key) {
  constexpr float kFarBelow = -1000;  // masks hide with -inf, the lowest finite value, or -10,000
  const auto hides = [&](int64_t query) {
    const float value = load_float(mask.at(sequence.batch, head, query, key), mask.dtype, 0);
    return mask.dtype == DType::kBool ? value == 0 : value < kFarBelow;
  };
  return hides(0) && hides(sequence.queries.count - 1);
}

}  // namespace

AttentionNeeds Flash::Problem::needs() const {
  const auto bounds = [](int64_t side) { return side >= 0 && side < kMaxElements; };
  AttentionNeeds needs{.precision = precision,
                       .dtype = scoring.dtype,
                       .queries = 1,
                       .head_size = scoring.key_size,
                       .hides_keys = mask || bounds(window.left) || bounds(window.right),
                       .int8_scores = int8_scores,
                       .wants_lse = scoring.wants_lse};
  for (const Sequence& sequence : sequences) {
    needs.queries = std::max(needs.queries, sequence.queries.count);
    needs.keys = std::max(needs.keys, sequence.keys);
  }
  return needs;
}

Flash::Flash(const Target& target, Problem problem, Workspace& workspace)
    : problem_(completed(std::move(problem))),
      kernels_(attention_microkernels(target.micro, problem_.needs())),
      attention_kernel_(target, kernels_, problem_.scoring,
                        {largest_block(kernels_, problem_),
                         std::min(problem_.needs().queries, AttentionKernel::task_queries(target.micro))},
                        workspace),
      map_(problem_.mask, target.micro.panel_width, largest_block(kernels_, problem_), workspace) {
  cut_sequences(target);
  cut_waves(target, workspace);
}

void Flash::cut_sequences(const Target& target) {
  const int64_t width = target.micro.panel_width;
  const auto tasks_with = [&](int64_t limit) {
    int64_t tasks = 0;
    for (const Sequence& sequence : problem_.sequences) tasks += sequence.queries.blocks(limit);
    return tasks * problem_.heads;
  };
  int64_t limit = AttentionKernel::task_queries(target.micro);
  while (limit > width && tasks_with(limit) < target.wanted_tasks()) limit -= width;

  Work total;
  spans_.reserve(problem_.sequences.size() + 1);
  for (const Sequence& sequence : problem_.sequences) {
    const Range seen = visible(sequence, {0, sequence.queries.count});
    const int64_t block_keys = AttentionKernel::block_keys(kernels_, sequence.keys);
    const int64_t skipped = seen.count == 0 ? 0 : seen.begin % block_keys;
    Span span{total,
              {},
              {seen.begin - skipped, seen.count + skipped},
              block_keys,
              even_block(std::max<int64_t>(sequence.queries.count, 1), limit, width)};
    const int64_t rest = span.seen.count % block_keys;
    span.unit = {1, span.seen.blocks(block_keys),
                 span.seen.count / block_keys * attention_kernel_.packed_words(block_keys) +
                     (rest > 0 ? attention_kernel_.packed_words(rest) : 0),
                 sequence.queries.blocks(span.task_queries) * (problem_.heads / problem_.key_heads)};
    for (const auto kind : {&Work::units, &Work::blocks, &Work::words, &Work::tasks})
      total.*kind += span.unit.*kind * problem_.key_heads;
    spans_.push_back(span);
  }
  spans_.push_back({total, {}, {}});
}

void Flash::cut_waves(const Target& target, Workspace& workspace) {
  Work done;
  Work largest;
  waves_.push_back(done);
  for (const Span& span : std::span(spans_).first(spans_.size() - 1)) {
    for (int64_t head = 0; head < problem_.key_heads; ++head) {
      const Work start = waves_.back();
      for (const auto kind : {&Work::units, &Work::blocks, &Work::words, &Work::tasks}) {
        done.*kind += span.unit.*kind;
        largest.*kind = std::max(largest.*kind, done.*kind - start.*kind);
      }
      if (done.units == spans_.back().first.units ||
          (done.tasks - start.tasks >= kWaveTasks * target.threads && done.words - start.words >= kWaveWords))
        waves_.push_back(done);
    }
  }
  packed_ = workspace.reserve(largest.words);
  if (smooths_keys()) means_ = workspace.reserve(largest.units * problem_.scoring.key_size);
}

Range Flash::visible(const Sequence& sequence, Range queries) const {
  const auto [left, right] = problem_.window;
  if (queries.count == 0) return {};
  return overlap({0, sequence.keys},
                 {sequence.diagonal + queries.begin - left, left + queries.count + right});
}

Flash::Place Flash::locate(const Launch& launch, const Work& wave, int64_t Work::*kind, int64_t item) const {
  item += wave.*kind;
  const auto span = std::partition_point(spans_.begin(), spans_.end(),
                                         [&](const Span& each) { return each.first.*kind <= item; }) -
                    1;
  item -= span->first.*kind;
  const int64_t head = item / span->unit.*kind;
  const int64_t unit = span->first.units + head - wave.units;
  return {span - spans_.begin(), head, item % span->unit.*kind,
          packed_.in<Word>(launch) + span->first.words + head * span->unit.words - wave.words,
          smooths_keys() ? means_.in(launch) + unit * problem_.scoring.key_size : nullptr};
}

void Flash::run(const Launch& launch, const Operands& operands, Selection selection) const {
  map_.compute(launch, operands.mask.data);
  for (size_t i = 0; i + 1 < waves_.size(); ++i) {
    const auto for_each = [&](int64_t Work::*kind, const auto& body) {
      const auto task = [&](int64_t item, int thread) {
        const FlushToZero guard;  // Peaked attention is full of subnormal weights, which are slow.
        const Place place = locate(launch, waves_[i], kind, item);
        const int64_t unit = place.sequence * problem_.key_heads + place.key_head;
        if (selection.marks == nullptr || selection.marks[unit] == selection.wanted)
          body(AttentionKernel::Thread{launch, thread}, place);
      };
      launch.workers.for_each(waves_[i + 1].*kind - waves_[i].*kind, std::cref(task));
    };
    if (smooths_keys())
      for_each(&Work::units,
               [&](AttentionKernel::Thread thread, const Place& at) { find_mean(thread, operands, at); });
    for_each(&Work::blocks, [&](AttentionKernel::Thread thread, const Place& at) {
      const Span& span = spans_[at.sequence];
      attention_kernel_.pack(thread, operands.keys,
                             {at.sequence, at.key_head, span.seen.block(at.index, span.block_keys)}, at.mean,
                             at.packed + at.index * attention_kernel_.packed_words(span.block_keys));
    });
    for_each(&Work::tasks,
             [&](AttentionKernel::Thread thread, const Place& at) { attend(thread, operands, at); });
  }
}

void Flash::find_mean(AttentionKernel::Thread thread, const Operands& operands, const Place& place) const {
  const Microkernels& micro = attention_kernel_.micro();
  const Span& span = spans_[place.sequence];
  const int64_t size = problem_.scoring.key_size;
  const int64_t head = place.key_head * (problem_.heads / problem_.key_heads);
  const Block mean{place.mean, size, 1, size};
  std::fill_n(mean.data, size, 0.0F);
  int64_t count = 0;
  for (int64_t block = 0; block < span.unit.blocks; ++block) {
    const Range keys = span.seen.block(block, span.block_keys);
    const Block scratch = attention_kernel_.rows(thread, keys.count, size);
    const Tile rows = as_tile(
        micro, operands.keys.read(KeyReader::Part::kKeys, place.sequence, place.key_head, keys, scratch),
        scratch);
    for (int64_t r = 0; r < keys.count; ++r) {
      if (operands.mask &&
          is_padding(operands.mask, problem_.sequences[place.sequence], head, keys.begin + r))
        continue;
      const Tile args[] = {tile_of(mean), {rows.data + r * rows.pitch, 0, rows.scalar}};
      micro.map(Scalar::kAdd, args, mean);
      ++count;
    }
  }
  // Any vector gives the same softmax, and a NaN here would reach queries that do not see its key.
  for (float& x : std::span(mean.data, size))
    x = count > 0 && std::isfinite(x) ? x / static_cast<float>(count) : 0;
}

void Flash::attend(AttentionKernel::Thread thread, const Operands& operands, const Place& place) const {
  const Sequence& sequence = problem_.sequences[place.sequence];
  const Span& span = spans_[place.sequence];
  const int64_t width = attention_kernel_.micro().panel_width;
  const int64_t per_head = sequence.queries.blocks(span.task_queries);
  const int64_t head = place.key_head * (problem_.heads / problem_.key_heads) + place.index / per_head;
  // The last queries first: under a causal mask they take longest.
  const Range queries =
      Range{0, sequence.queries.count}.block(per_head - 1 - place.index % per_head, span.task_queries);

  QueryPanel panels[kMaxPanels];
  const int64_t count = queries.blocks(width);
  for (int64_t i = 0; i < count; ++i) {
    const Range own = queries.block(i, width);
    panels[i] = attention_kernel_.begin(
        thread, i, operands.query.rows(sequence.batch, head, sequence.queries.begin + own.begin), own.count,
        place.mean);
  }
  const auto packed = [&](int64_t block) {
    return PackedKeys{place.packed + block * attention_kernel_.packed_words(span.block_keys),
                      span.seen.block(block, span.block_keys).count};
  };
  const Range seen = visible(sequence, queries);
  const int64_t first = (seen.begin - span.seen.begin) / span.block_keys;
  // Backwards, so that the block which finds the first maxima is also the ragged or the diagonal one.
  for (int64_t block = ceil_div(seen.end() - span.seen.begin, span.block_keys);
       seen.count > 0 && block-- > first;) {
    const Range keys = span.seen.block(block, span.block_keys);
    const PackedKeys from = packed(block);
    Prefetch ahead = attention_kernel_.prefetch(packed(std::max(block - 1, first)), count, keys.count);
    for (int64_t i = 0; i < count; ++i) {
      const Range own = queries.block(i, width);
      const Range wanted = overlap(keys, visible(sequence, own));
      const MaskMap::Block kind =
          map_.at(thread.launch, {sequence.batch, head, own.begin / width, keys.begin / span.block_keys});
      if (wanted.count == 0 || kind == MaskMap::Block::kHidden) continue;
      const Range part = attention_kernel_.part_covering(from, {wanted.begin - keys.begin, wanted.count});
      const int64_t key = keys.begin + part.begin;
      const Visibility visibility(
          attention_kernel_.micro(), problem_.window, sequence.diagonal + own.begin - key,
          kind == MaskMap::Block::kMixed ? operands.mask.rows(sequence.batch, head, own.begin, key)
                                         : Source{});
      attention_kernel_.add(thread, panels[i], from, part,
                            visibility.hides(part.count, own.count) ? &visibility : nullptr, ahead);
    }
  }
  for (int64_t i = 0; i < count; ++i)
    finish(thread, operands, panels[i], sequence, head, sequence.queries.begin + queries.begin + i * width);
}

void Flash::finish(AttentionKernel::Thread thread, const Operands& operands, const QueryPanel& panel,
                   const Sequence& sequence, int64_t head, int64_t first_query) const {
  const Heads& out = operands.out;
  const bool in_place = out.dtype == DType::kFloat32;
  Block rows = attention_kernel_.rows(thread, panel.count, problem_.scoring.value_size);
  if (in_place)
    rows = {static_cast<float*>(out.at(sequence.batch, head, first_query)), out.strides[2], rows.rows,
            rows.cols};
  float lse[kTaskQueries];
  attention_kernel_.finish(panel, rows, operands.lse ? lse : nullptr,
                           operands.sinks != nullptr ? operands.sinks[head] : kHidden);
  if (!in_place)
    attention_kernel_.micro().store(rows, out.dtype, out.at(sequence.batch, head, first_query),
                                    out.strides[2]);
  for (int64_t r = 0; r < rows.rows && operands.lse; ++r)
    *static_cast<float*>(operands.lse.at(sequence.batch, head, first_query + r)) = lse[r];
}

}  // namespace stretto::cpu

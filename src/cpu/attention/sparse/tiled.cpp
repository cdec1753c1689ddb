#include "cpu/attention/sparse/tiled.h"

#include <algorithm>

#include "base/flush_to_zero.h"
#include "base/strides.h"

namespace stretto::cpu {
namespace {

class OrderedKeys final : public KeyReader {
 public:
  OrderedKeys(const Microkernels& micro, const attention::Operands& operands, const Dims& order)
      : micro_(micro), plain_(Heads(operands.key), Heads(operands.value)), order_(order) {}

  [[nodiscard]] Source read(Part part, int64_t sequence, int64_t head, Range tokens,
                            const Block& scratch) const override {
    return gather_rows(micro_, plain_.read(part, sequence, head, {}, scratch), &order_[tokens.begin],
                       scratch);
  }

 private:
  const Microkernels& micro_;
  DenseKeys plain_;
  const Dims& order_;
};

/// Tiles are short, and their queries few, so they count as hiding keys.
AttentionMicrokernels kernels_for(const Call& call, const attention::Operands& operands,
                                  const AttentionSizes& sizes) {
  return attention_microkernels(call.target().micro, {.precision = operands.precision,
                                                      .dtype = sizes.scoring.dtype,
                                                      .queries = sizes.queries,
                                                      .head_size = sizes.scoring.key_size,
                                                      .wants_lse = sizes.scoring.wants_lse});
}

}  // namespace

TiledAttention::TiledAttention(Call& call, const attention::Operands& operands, const AttentionSizes& sizes,
                               const TokenTiles& keys, const Dims& key_counts)
    : call_(call),
      operands_(operands),
      sizes_(sizes),
      keys_(keys),
      key_counts_(key_counts),
      kernels_(kernels_for(call, operands, sizes)),
      attention_kernel_(call.target(), kernels_, sizes.scoring,
                        {kBlockKeys, AttentionKernel::task_queries(call.target().micro)}, workspace_) {
  for (int64_t tile = 0; tile < keys.count(); ++tile) {
    const int64_t size = AttentionKernel::block_keys(kernels_, keys[tile].count);
    for (int64_t block = 0; block < keys[tile].blocks(size); ++block) {
      blocks_.push_back({keys[tile].block(block, size), head_words_});
      head_words_ += attention_kernel_.packed_words(blocks_.back().positions.count);
    }
    first_blocks_.push_back(std::ssize(blocks_));
  }
}

PackedKeys TiledAttention::packed(const Word* head, int64_t batch, int64_t block) const {
  const auto& [positions, offset] = blocks_[block];
  return {head + offset, std::clamp<int64_t>(key_counts_[batch] - positions.begin, 0, positions.count)};
}

void TiledAttention::run(int64_t tasks, const std::function<void(const Head&, int64_t task)>& body) {
  const Range units{0, sizes_.batch * sizes_.key_heads};
  const int64_t group = sizes_.heads / sizes_.key_heads;
  const int64_t wave_units =
      even_block(units.count, ceil_div(kWaveTasks * call_.target().threads, group * tasks), 1);
  const Scratch heads = workspace_.reserve(wave_units * head_words_);
  const Launch launch = call_.launch(workspace_);
  const OrderedKeys reader(micro(), operands_, keys_.order);
  const int64_t blocks = std::ssize(blocks_);
  for (int64_t index = 0; index < units.blocks(wave_units); ++index) {
    const Range wave = units.block(index, wave_units);
    launch.workers.for_each(wave.count * blocks, [&](int64_t task, int thread) {
      const int64_t unit = wave.begin + task / blocks;
      const int64_t batch = unit / sizes_.key_heads;
      Word* head = heads.in<Word>(launch) + task / blocks * head_words_;
      const auto& [positions, offset] = blocks_[task % blocks];
      const Range keys{positions.begin, packed(head, batch, task % blocks).count};
      if (keys.count > 0)
        attention_kernel_.pack({launch, thread}, reader, {batch, unit % sizes_.key_heads, keys}, nullptr,
                               head + offset);
    });
    launch.workers.for_each(wave.count * group * tasks, [&](int64_t task, int thread) {
      const FlushToZero guard;
      const int64_t head = wave.begin * group + task / tasks;
      // Backwards: text comes last, and its queries take longest.
      body({{launch, thread},
            head / sizes_.heads,
            head % sizes_.heads,
            heads.in<Word>(launch) + task / tasks / group * head_words_},
           tasks - 1 - task % tasks);
    });
  }
}

QueryPanel TiledAttention::begin(const Head& head, int64_t slot, std::span<const int64_t> tokens) const {
  const Source queries =
      gather_rows(micro(), Heads(operands_.query).rows(head.batch, head.index, 0), tokens.data(),
                  attention_kernel_.rows(head.thread, std::ssize(tokens), sizes_.scoring.key_size));
  return attention_kernel_.begin(head.thread, slot, queries, std::ssize(tokens));
}

void TiledAttention::add(const Head& head, std::span<QueryPanel> panels,
                         std::span<const int64_t> tiles) const {
  PackedKeys current{nullptr, 0};
  const auto move_to = [&](PackedKeys next) {
    Prefetch ahead = attention_kernel_.prefetch(next, std::ssize(panels), current.count);
    for (QueryPanel& panel : panels.first(current.count > 0 ? panels.size() : 0))
      attention_kernel_.add(head.thread, panel, current, {0, current.count}, nullptr, ahead);
    current = next;
  };
  for (const int64_t tile : tiles) {
    for (int64_t block = first_blocks_[tile]; block < first_blocks_[tile + 1]; ++block)
      move_to(packed(head.packed, head.batch, block));
  }
  move_to(current);
}

void TiledAttention::finish(const Head& head, const QueryPanel& panel, const int64_t* tokens,
                            const std::function<void(const Block&)>& adjust) const {
  const Block rows = attention_kernel_.rows(head.thread, panel.count, sizes_.scoring.value_size);
  float lse[kTaskQueries];
  attention_kernel_.finish(panel, rows, operands_.lse ? lse : nullptr);
  if (adjust) adjust(rows);
  const Heads out(operands_.out);
  for (int64_t r = 0; r < rows.rows; ++r) {
    store_row(micro(), rows.data + r * rows.pitch, rows.cols, out.dtype,
              out.at(head.batch, head.index, tokens[r]));
    if (operands_.lse)
      *static_cast<float*>(Heads(*operands_.lse).at(head.batch, head.index, tokens[r])) = lse[r];
  }
}

void attend_by_tile(TiledAttention& tiled, const TokenTiles& queries, const ChooseTiles& choose,
                    const AdjustRows& adjust) {
  const int64_t width = tiled.micro().panel_width;
  std::vector<std::pair<int64_t, Range>> tasks;
  for (int64_t tile = 0; tile < queries.count(); ++tile) {
    const int64_t size = even_block(queries[tile].count, AttentionKernel::task_queries(tiled.micro()), width);
    for (int64_t part = 0; part < queries[tile].blocks(size); ++part)
      tasks.emplace_back(tile, queries[tile].block(part, size));
  }
  tiled.run(std::ssize(tasks), [&](const TiledAttention::Head& head, int64_t task) {
    const int64_t tile = tasks[task].first;
    const Range positions = tasks[task].second;
    Dims chosen;
    choose(head.batch, head.index, tile, chosen);
    QueryPanel all[kMaxPanels];
    const std::span panels(all, positions.blocks(width));
    const int64_t* const tokens = &queries.order[positions.begin];
    for (int64_t i = 0; i < std::ssize(panels); ++i)
      panels[i] = tiled.begin(head, i, std::span(tokens + i * width, positions.block(i, width).count));
    tiled.add(head, panels, chosen);
    for (int64_t i = 0; i < std::ssize(panels); ++i) {
      tiled.finish(head, panels[i], tokens + i * width, [&](const Block& rows) {
        if (adjust) adjust(head.batch, head.index, tile, tokens + i * width, rows);
      });
    }
  });
}

void attend_video(Call& call, const attention::Operands& operands, const AttentionSizes& sizes,
                  const VideoTiles& video, const ChooseTiles& choose, const AdjustRows& adjust) {
  if (sizes.is_empty()) return;
  TiledAttention tiled(call, operands, sizes, video.tiles, video.key_counts);
  const int64_t text = video.video_tiles;
  attend_by_tile(
      tiled, video.tiles,
      [&](int64_t batch, int64_t head, int64_t tile, Dims& chosen) {
        if (tile == text) {
          chosen = natural_order(text);
        } else {
          choose(batch, head, tile, chosen);
        }
        if (video.tiles.count() > text) chosen.push_back(text);
      },
      [&](int64_t batch, int64_t head, int64_t tile, const int64_t* tokens, const Block& rows) {
        if (adjust && tile != text) adjust(batch, head, tile, tokens, rows);
      });
}

}  // namespace stretto::cpu

// Mixture-of-block attention. Each token has its own tiles, so a task takes many tokens, and for each tile
// gathers those that chose it into panels. Between tiles, a token's softmax state waits in a row.

#include <algorithm>
#include <atomic>
#include <cmath>

#include "cpu/attention/sparse/tiled.h"
#include "cpu/attention/sparse/token_choice.h"
#include "stretto/error.h"

namespace stretto::attention {
namespace {

using cpu::Block;
using cpu::QueryPanel;
using cpu::TiledAttention;

// At a tenth of the tiles, this many fill a task's panels about once for each tile.
constexpr int64_t kTaskTokens = 1792;

/// The tokens of one task. They are numbered from 0 here.
class TokenStates {
 public:
  /// `rows` has room for each token's state.
  TokenStates(const TiledAttention& tiled, const TiledAttention::Head& head, std::span<const int64_t> tokens,
              float* rows)
      : tiled_(tiled),
        head_(head),
        tokens_(tokens),
        width_(tiled.micro().panel_width),
        rows_{rows, state_size(tiled), std::ssize(tokens), state_size(tiled)} {
    std::fill_n(rows, rows_.rows * rows_.pitch, 0.0F);
    for (int64_t i = 0; i < rows_.rows; ++i) rows[i * rows_.pitch] = cpu::kHidden;
  }

  static int64_t state_size(const TiledAttention& tiled) {
    return tiled.attention_kernel().scoring().value_size + 2;
  }

  void add(std::span<const int64_t> members, std::span<const int64_t> tiles) const {
    const Range all{0, std::ssize(members)};
    if (all.count == 0) return;
    const int64_t step = even_block(all.count, cpu::AttentionKernel::task_queries(tiled_.micro()), width_);
    for (int64_t index = 0; index < all.blocks(step); ++index) {
      const Range group = all.block(index, step);
      QueryPanel storage[cpu::kMaxPanels];
      const std::span panels(storage, group.blocks(width_));
      for (int64_t i = 0; i < std::ssize(panels); ++i)
        panels[i] = resume(i, members.subspan(group.begin + i * width_, group.block(i, width_).count));
      tiled_.add(head_, panels, tiles);
      for (int64_t i = 0; i < std::ssize(panels); ++i) save(panels[i], &members[group.begin + i * width_]);
    }
  }

  void finish() const {
    const Range all{0, rows_.rows};
    for (int64_t i = 0; i < all.blocks(width_); ++i) {
      const Range own = all.block(i, width_);
      QueryPanel panel = tiled_.begin(head_, 0, tokens_.subspan(own.begin, own.count));
      tiled_.attention_kernel().resume(
          panel, source_of(Block{rows_.data + own.begin * rows_.pitch, rows_.pitch, 0, 0}));
      tiled_.finish(head_, panel, &tokens_[own.begin]);
    }
  }

 private:
  [[nodiscard]] QueryPanel resume(int64_t slot, std::span<const int64_t> members) const {
    int64_t tokens[cpu::kTaskQueries];
    std::transform(members.begin(), members.end(), tokens, [&](int64_t member) { return tokens_[member]; });
    QueryPanel panel = tiled_.begin(head_, slot, {tokens, members.size()});
    const Block scratch = tiled_.attention_kernel().rows(head_.thread, panel.count, rows_.cols);
    tiled_.attention_kernel().resume(panel,
                                     gather_rows(tiled_.micro(), source_of(rows_), members.data(), scratch));
    return panel;
  }

  void save(const QueryPanel& panel, const int64_t* members) const {
    const Block scratch = tiled_.attention_kernel().rows(head_.thread, panel.count, rows_.cols);
    tiled_.micro().convert(transposed(source_of(panel.state)), scratch, scratch.cols);
    for (int64_t i = 0; i < panel.count; ++i)
      std::copy_n(scratch.data + i * scratch.pitch, scratch.cols, rows_.data + members[i] * rows_.pitch);
  }

  const TiledAttention& tiled_;
  const TiledAttention::Head& head_;
  std::span<const int64_t> tokens_;
  int64_t width_;
  Block rows_;
};

void check(const Mixture& mixture) {
  require(mixture.top_k.value_or(1) >= 1, "top_k must be 1 or more; got ", mixture.top_k.value_or(1));
  require(mixture.threshold >= 0 && mixture.threshold <= 1, "threshold must be from 0 to 1; got ",
          mixture.threshold);
  require(!mixture.top_k || mixture.group != Mixture::Group::kBlock,
          "the group 'block' needs a threshold; got top_k");
}

}  // namespace

double mixture_of_blocks(const Operands& operands, const Video& video, const Mixture& mixture,
                         const Execution& execution) {
  const cpu::AttentionSizes sizes = cpu::check_operands(operands);
  const cpu::VideoTiles tiles(video, sizes);
  check(mixture);
  cpu::Call call(execution);
  if (sizes.is_empty()) return 0;

  const cpu::TokenChoice choice(call, operands, tiles, mixture);
  TiledAttention tiled(call, operands, sizes, tiles.tiles, tiles.key_counts);
  const Range all{0, sizes.queries};
  const int64_t step = even_block(all.count, kTaskTokens, tiled.micro().panel_width);
  const cpu::Scratch rows =
      tiled.workspace().reserve(step * TokenStates::state_size(tiled), call.target().threads);
  std::atomic<int64_t> pairs = 0;
  tiled.run(all.blocks(step), [&](const TiledAttention::Head& head, int64_t task) {
    const Range positions = all.block(task, step);
    const int64_t count = tiles.video_tiles;
    const int64_t chooser_count =
        std::clamp<int64_t>(tiles.video_tokens - positions.begin, 0, positions.count);
    std::vector<uint8_t> kept(chooser_count * count);
    if (chooser_count > 0)
      choice.choose(head.batch, head.index, {positions.begin, chooser_count}, kept.data());

    const TokenStates states(tiled, head, std::span(&tiles.tiles.order[positions.begin], positions.count),
                             rows.in(head.thread.launch, head.thread.index));
    Dims members(positions.count);
    for (int64_t tile = 0; tile < tiles.tiles.count(); ++tile) {
      int64_t found = 0;
      for (int64_t i = 0; i < chooser_count; ++i) {
        members[found] = i;
        found += tile == count ? 1 : kept[i * count + tile];
      }
      if (tile < count) pairs += found * tiles.tiles[tile].count;
      for (int64_t text = chooser_count; text < positions.count; ++text) members[found++] = text;
      states.add(std::span(members).first(found), {&tile, 1});
    }
    states.finish();
  });
  const auto tokens = static_cast<double>(tiles.video_tokens);
  return static_cast<double>(pairs) / (static_cast<double>(sizes.batch * sizes.heads) * tokens * tokens);
}

}  // namespace stretto::attention

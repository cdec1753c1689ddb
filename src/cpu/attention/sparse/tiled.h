#pragma once

#include <functional>
#include <span>

#include "cpu/attention/attention_kernel.h"
#include "cpu/attention/sparse/tiling.h"
#include "cpu/call.h"

namespace stretto::cpu {

/// Flash attention over chosen tiles of keys: what the sparse kernels share. The choosing is theirs.
class TiledAttention {
 public:
  /// One query head, on the thread that works on it.
  struct Head {
    AttentionKernel::Thread thread;
    int64_t batch;
    int64_t index;
    const Word* packed;
  };

  /// `key_counts` has, for each item of the batch, how many positions are keys. All must outlive this.
  TiledAttention(Call& call, const attention::Operands& operands, const AttentionSizes& sizes,
                 const TokenTiles& keys, const Dims& key_counts);

  [[nodiscard]] const Microkernels& micro() const { return attention_kernel_.micro(); }
  [[nodiscard]] const AttentionKernel& attention_kernel() const { return attention_kernel_; }
  /// To reserve more in, before run().
  [[nodiscard]] Workspace& workspace() { return workspace_; }

  /// Packs a few heads' keys at a time, and runs `tasks` tasks for each of their query heads.
  void run(int64_t tasks, const std::function<void(const Head&, int64_t task)>& body);

  /// `tokens` has at most a panel's worth.
  [[nodiscard]] QueryPanel begin(const Head& head, int64_t slot, std::span<const int64_t> tokens) const;
  void add(const Head& head, std::span<QueryPanel> panels, std::span<const int64_t> tiles) const;
  /// `adjust`, if set, may change the float32 rows before they are stored.
  void finish(const Head& head, const QueryPanel& panel, const int64_t* tokens,
              const std::function<void(const Block&)>& adjust = {}) const;

 private:
  struct KeyBlock {
    Range positions;
    int64_t offset;  ///< in a packed head
  };

  [[nodiscard]] PackedKeys packed(const Word* head, int64_t batch, int64_t block) const;

  Call& call_;
  const attention::Operands& operands_;
  AttentionSizes sizes_;
  const TokenTiles& keys_;
  const Dims& key_counts_;
  Workspace workspace_;
  AttentionMicrokernels kernels_;
  AttentionKernel attention_kernel_;
  std::vector<KeyBlock> blocks_;
  Dims first_blocks_ = {0};  ///< of each tile
  int64_t head_words_ = 0;
};

/// Appends the tiles of keys that a tile of queries sees. Any thread may call it.
using ChooseTiles = std::function<void(int64_t batch, int64_t head, int64_t tile, Dims& chosen)>;
/// Changes the results of `tokens`, which lie in `tile`.
using AdjustRows =
    std::function<void(int64_t batch, int64_t head, int64_t tile, const int64_t* tokens, const Block& rows)>;

void attend_by_tile(TiledAttention& tiled, const TokenTiles& queries, const ChooseTiles& choose,
                    const AdjustRows& adjust = {});

/// The same for a video, where `choose` and `adjust` know only the video's tiles.
void attend_video(Call& call, const attention::Operands& operands, const AttentionSizes& sizes,
                  const VideoTiles& video, const ChooseTiles& choose, const AdjustRows& adjust = {});

}  // namespace stretto::cpu

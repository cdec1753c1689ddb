// The inner steps of flash attention, which the dense, paged and sparse kernels share. Scores are held
// transposed, [key][query], with vectors across the queries: then the softmax needs no reduction across
// lanes, and no head size needs padding to whole vectors.
#pragma once

#include <limits>
#include <vector>

#include "cpu/attention/heads.h"
#include "cpu/matmul/policy.h"

namespace stretto::cpu {

// Long blocks touch the result least often; the scores of one still fit the level 2 cache many times.
inline constexpr int64_t kBlockKeys = 288;
// Queries that pass over a block of keys while it is in the level 2 cache.
inline constexpr int64_t kTaskQueries = 192;
inline constexpr int64_t kMaxPanels = 32;
// Keys are packed in waves of a few heads. Each ends in a wait for its last task, which this many tasks for
// each thread make negligible.
inline constexpr int64_t kWaveTasks = 64;
inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

/// What is computed for a query and a key.
struct Scoring {
  int64_t key_size = 0;
  int64_t value_size = 0;
  double scale = 1;
  double softcap = 0;
  bool adds_mask = false;
  DType dtype = DType::kFloat32;  ///< the model's own precision
  DType query_dtype = dtype;      ///< as stored
  bool wants_lse = false;
};

/// A vector-wide group of queries on its way through the keys.
struct QueryPanel {
  int64_t count;
  Panel packed;
  /// A column for each query: its largest score, the sum of its weights, then its result so far.
  Block state;
  const float* offsets;  ///< what smoothing the keys took from its scores, or null
  bool has_maxima;
};

/// Keys as [key][channel], then their values as [channel][key].
struct PackedKeys {
  const Word* data;
  int64_t count;
};

/// Hides or changes scores before their softmax.
class ScoreEditor {
 public:
  virtual ~ScoreEditor() = default;
  /// `scores` is [key][query], and `spare` is scratch of the same shape.
  virtual void edit(const Block& scores, const Block& spare) const = 0;
};

class AttentionKernel {
 public:
  /// The most that one block or task will hold.
  struct Limits {
    int64_t keys;
    int64_t queries;
  };

  /// One thread's use of the workspace.
  struct Thread {
    const Launch& launch;
    int index;
  };

  AttentionKernel(const Target& target, AttentionMicrokernels kernels, const Scoring& scoring, Limits limits,
                  Workspace& workspace);

  /// The most queries that a task should take.
  static int64_t task_queries(const Microkernels& micro);

  /// The size of even blocks of that many keys.
  static int64_t block_keys(const AttentionMicrokernels& kernels, int64_t keys);

  [[nodiscard]] const Microkernels& micro() const { return micro_; }
  [[nodiscard]] const Scoring& scoring() const { return scoring_; }
  /// Scratch for up to a block or a panel of rows. It lasts until the next call that is given another.
  [[nodiscard]] Block rows(Thread thread, int64_t count, int64_t cols) const;

  [[nodiscard]] int64_t packed_words(int64_t keys) const;
  struct KeyRun {
    int64_t sequence;
    int64_t head;
    Range tokens;
  };
  /// `mean`, unless null, is subtracted from each key.
  void pack(Thread thread, const KeyReader& reader, KeyRun run, const float* mean, Word* to) const;
  /// Fetches `next` while `panels` panels pass over `keys` keys.
  [[nodiscard]] Prefetch prefetch(PackedKeys next, int64_t panels, int64_t keys) const;
  /// The least part of a block that covers `wanted` and that add() can take.
  [[nodiscard]] Range part_covering(PackedKeys block, Range wanted) const;

  /// `slot` tells the panels of a task apart.
  [[nodiscard]] QueryPanel begin(Thread thread, int64_t slot, const Source& queries, int64_t count,
                                 const float* mean = nullptr) const;
  /// Takes the state from a row for each query.
  void resume(QueryPanel& panel, const Source& rows) const;
  /// `editor` may be null.
  void add(Thread thread, QueryPanel& panel, PackedKeys block, Range part, const ScoreEditor* editor,
           Prefetch& ahead) const;
  /// Writes the result as rows of `to`. `lse`, unless null, gets a number for each query.
  void finish(const QueryPanel& panel, const Block& to, float* lse, float sink = kHidden) const;

 private:
  [[nodiscard]] int64_t key_words(int64_t keys) const;
  /// Leaves the weights in place of the scores.
  void weigh(QueryPanel& panel, const Product& product, const ScoreEditor* editor) const;
  void scale_by(float factor, const Block& block) const;

  const Microkernels& micro_;
  const MatmulKernel& keys_;
  const MatmulKernel& values_;
  Scoring scoring_;
  /// What the queries are scaled by, or else the scores. bfloat16 queries would be rounded a second time.
  float query_scale_ = 1;
  float score_scale_ = 1;
  /// A score of 1, as it is held. It is that of powers of two, unless a mask is added, whose lowest finite
  /// value would overflow, or unless the exponential can take the scale.
  float unit_ = 1;
  bool weighs_directly_;
  int64_t score_floats_;
  Scratch rows_;
  Scratch floats_;  ///< queries, keys or values before they are packed
  Scratch stage_;
  Scratch scores_;  ///< and after them the editor's scratch, or the weights as integers
  Scratch queries_;
  Scratch states_;  ///< each followed by its offsets
};

}  // namespace stretto::cpu

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/attention/attention_kernel.h"
#include "cpu/attention/mask_map.h"
#include "stretto/attention.h"

namespace stretto::cpu {

/// Dense attention for fixed sizes: which thread takes which queries, and which keys they meet. It checks
/// nothing, and allocates nothing when it runs.
class Flash {
 public:
  struct Sequence {
    int64_t batch = 0;  ///< of the queries, the output and the mask
    Range queries;      ///< their tokens there
    int64_t keys = 0;
    int64_t diagonal = 0;  ///< the first query's position among the keys
  };

  struct Problem {
    std::vector<Sequence> sequences;
    int64_t heads = 0;
    int64_t key_heads = 0;
    Scoring scoring;             ///< `adds_mask` is filled in
    attention::Window window{};  ///< causal is a right side of 0
    /// [batch, heads, queries, keys]; all sequences then have the same lengths, and start at token 0.
    std::optional<Layout> mask{};
    Precision precision = Precision::kExact;
    bool int8_scores = false;

    [[nodiscard]] AttentionNeeds needs() const;
  };

  struct Operands {
    Heads query;
    const KeyReader& keys;  ///< is asked for no token past a sequence's length
    Heads out;              ///< with contiguous rows
    Heads mask{};
    Heads lse{};
    const float* sinks = nullptr;  ///< one for each head
  };

  Flash(const Target& target, Problem problem, Workspace& workspace);

  [[nodiscard]] int64_t tasks() const { return spans_.back().first.tasks; }
  [[nodiscard]] const AttentionMicrokernels& kernels() const { return kernels_; }
  /// The key heads, numbered through all sequences, whose mark is `wanted`; all if there are no marks.
  struct Selection {
    const uint8_t* marks;
    uint8_t wanted;
  };
  void run(const Launch& launch, const Operands& operands, Selection selection = {}) const;

 private:
  /// Amounts of work. A unit is one key head of one sequence.
  struct Work {
    int64_t units = 0;
    int64_t blocks = 0;
    int64_t words = 0;  ///< of the packed blocks
    int64_t tasks = 0;
  };

  /// How a sequence is cut up.
  struct Span {
    Work first;  ///< all before it
    Work unit;   ///< each of its units
    Range seen;  ///< the keys that any query sees, from the start of a block
    int64_t block_keys = 0;
    int64_t task_queries = 0;
  };

  /// An item of some kind of work, in the wave that starts at `wave`.
  struct Place {
    int64_t sequence;
    int64_t key_head;
    int64_t index;  ///< within the unit
    Word* packed;   ///< the unit's blocks
    float* mean;    ///< its mean key, or null if keys are not smoothed
  };

  [[nodiscard]] bool smooths_keys() const {
    return problem_.int8_scores || kernels_.keys.element == Element::kInt8;
  }
  void cut_sequences(const Target& target);
  void cut_waves(const Target& target, Workspace& workspace);
  [[nodiscard]] Range visible(const Sequence& sequence, Range queries) const;
  [[nodiscard]] Place locate(const Launch& launch, const Work& wave, int64_t Work::*kind, int64_t item) const;
  void find_mean(AttentionKernel::Thread thread, const Operands& operands, const Place& place) const;
  void attend(AttentionKernel::Thread thread, const Operands& operands, const Place& place) const;
  void finish(AttentionKernel::Thread thread, const Operands& operands, const QueryPanel& panel,
              const Sequence& sequence, int64_t head, int64_t first_query) const;

  Problem problem_;
  AttentionMicrokernels kernels_;
  AttentionKernel attention_kernel_;
  MaskMap map_;
  std::vector<Span> spans_;  ///< and one more, for the totals
  /// Units are packed a few at a time, which bounds the workspace and keeps it in the cache.
  std::vector<Work> waves_;
  Scratch packed_;
  Scratch means_;
};

}  // namespace stretto::cpu

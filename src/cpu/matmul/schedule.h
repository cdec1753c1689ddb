#pragma once

#include <span>

#include "cpu/matmul/microkernel.h"
#include "cpu/matmul/problem.h"

namespace stretto::cpu {

/// How a product is cut up. None of it changes the order of any sum.
///
/// A group is the rows of one call of the microkernel. A task takes some groups through a block of columns
/// whose panels fit the level 2 cache. A wave is the tasks whose rows are packed together beforehand, which
/// bounds the memory for them.
struct Schedule {
  struct Task {
    Range groups;
    size_t output;
    Range cols;
  };

  struct Wave {
    Range groups;
    Range rows;  ///< with those that only taps read
    Range tasks;
  };

  struct Costs {
    int64_t column_bytes;  ///< of one block of packed weights
    int64_t row_bytes;     ///< of the whole packed left side; 0 if it needs no packing
    bool packs_weights;
  };

  Schedule(const Problem& problem, const MatmulKernel& kernel, Costs costs, const Target& target);

  /// The rows to pack for a group of a wave: its own, and any after it that only taps read.
  [[nodiscard]] Segment rows_to_pack(const Wave& wave, int64_t group) const;

  std::vector<Segment> groups;
  std::vector<Task> tasks;
  std::vector<Wave> waves;
  int64_t reach = 0;  ///< the largest shift
  int64_t most_wave_rows = 0;
  int64_t most_task_groups = 0;
  int64_t most_task_cols = 0;
};

}  // namespace stretto::cpu

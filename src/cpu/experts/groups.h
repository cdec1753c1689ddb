// Sorts the tokens' choices by expert, and cuts them into pieces of work.
#pragma once

#include <vector>

#include "cpu/matmul/problem.h"
#include "stretto/experts.h"

namespace stretto::cpu {

/// One token's choice of one expert.
struct Pair {
  int64_t token;
  float weight;
};

struct GroupLimits {
  int64_t group_rows;
  int64_t round_rows;
};

/// A group is pairs of one expert that pass its weights together. Groups run in rounds, so that a batch of
/// any size needs bounded memory.
struct Groups {
  /// Throws IndexOutOfRange for a choice that is neither an expert nor -1.
  Groups(const Choices& choices, int64_t experts, const GroupLimits& limits);

  std::vector<Pair> pairs;  ///< by expert, then token
  /// Each takes the next pairs, which its rows number from 0.
  std::vector<std::vector<Segment>> rounds;
};

}  // namespace stretto::cpu

// Recognises formulas in a graph whose pointwise nodes have not been merged yet.
#pragma once

#include <optional>
#include <vector>

#include "graph/edit.h"

namespace stretto {

/// An operand of a formula: a value, or a constant.
struct Term {
  static constexpr ValueId kConstant = -1;

  ValueId value = kConstant;
  double constant = 0;

  [[nodiscard]] bool is_constant() const { return value == kConstant; }
};

/// Reads backwards from values, through the nodes of one back end. Questions about a constant find nothing.
class Matcher {
 public:
  using Pair = std::pair<Term, Term>;

  /// For formulas whose result is of type `dtype`. With `doubles`, they may compute in float64, also in
  /// pointwise nodes that the back end refused.
  Matcher(const Graph& graph, const Uses& uses, int backend, DType dtype, bool doubles = false)
      : graph_(graph), uses_(uses), backend_(backend), dtype_(dtype), doubles_(doubles) {}

  [[nodiscard]] Matcher in_doubles() const { return {graph_, uses_, backend_, DType::kFloat32, true}; }
  [[nodiscard]] const Uses& uses() const { return uses_; }
  /// The node that makes `id`, if it is an `op`.
  [[nodiscard]] const Node* made_by(ValueId id, Op op) const;
  /// The operands, if `id` is the float32 result of just that instruction. With one operand, both are it.
  [[nodiscard]] std::optional<Pair> operands(ValueId id, Scalar op) const;
  /// The same in both orders, for an instruction that does not care.
  [[nodiscard]] std::vector<Pair> either_way(ValueId id, Scalar op) const;

  /// The value before any casts that lose nothing.
  [[nodiscard]] ValueId unwidened(ValueId id) const;
  /// The value before any reshapes, widening casts, and roundings to the type that the formula ends in.
  [[nodiscard]] ValueId unwrapped(ValueId id) const;

 private:
  [[nodiscard]] const Node* formula(ValueId id) const;

  const Graph& graph_;
  const Uses& uses_;
  int backend_;
  DType dtype_;
  bool doubles_;
};

/// Adds nodes before a position, in the scope of the node there.
class Writer {
 public:
  Writer(Graph& graph, Editor& editor, int at, int backend)
      : graph_(graph), editor_(editor), at_(at), backend_(backend) {}

  ValueId add(Node node, Value result);
  ValueId reshape(ValueId x, Dims shape);
  ValueId permute(ValueId x, const Dims& order);
  ValueId concat(const std::vector<ValueId>& parts, int64_t dim);
  /// `b` broadcasts to `a`.
  ValueId apply(Scalar op, ValueId a, Term b, DType dtype);

 private:
  Graph& graph_;
  Editor& editor_;
  int at_;
  int backend_;
};

/// Calls `find` with each node's result. If it gives another value, of the same dtype and size, that takes
/// the node's place.
using Finder = std::optional<ValueId> (*)(const Graph&, const Matcher&, Writer&, ValueId);
void replace_matches(Graph& graph, int backend, Finder find);

}  // namespace stretto

// Models spell the rotation of neighbouring channels in two ways, with x0 and x1 the even and the odd ones:
//   x * cos + interleave(-x1, x0) * sin
//   interleave(x0 * cos - x1 * sin, x0 * sin + x1 * cos)
// Reshapes keep the sequence of the numbers, which is all that "even" and "interleave" depend on.
// Channels half a row apart, in the halves x0 and x1, turn as x * cos + concatenate(-x1, x0) * sin.

#include <utility>

#include "passes/match.h"
#include "passes/passes.h"

namespace stretto {
namespace {

/// The pointwise node that makes `id` from one float64 value of its shape, if `id` is a narrower float.
const Node* downcast_of(const Graph& graph, const Matcher& matcher, ValueId id) {
  const Node* node = matcher.made_by(id, Op::kPointwise);
  return node != nullptr && node->inputs.size() == 1 && graph.dtype(node->inputs[0]) == DType::kFloat64 &&
                 fits_float32(graph.dtype(id)) && graph.shape(node->inputs[0]) == graph.shape(id)
             ? node
             : nullptr;
}

bool is_cast(const Program& program, DType dtype) {
  Program cast = {{.op = Scalar::kInput}};
  if (dtype != DType::kFloat32)
    cast.push_back({.op = dtype == DType::kFloat16 ? Scalar::kRoundFloat16 : Scalar::kRoundBfloat16});
  return program == cast;
}

ValueId to_float32(Writer& writer, ValueId id) {
  return writer.apply(Scalar::kMul, id, {.constant = 1}, DType::kFloat32);
}

class RotaryFinder {
 public:
  RotaryFinder(const Graph& graph, const Matcher& matcher, Writer& writer)
      : graph_(graph), matcher_(matcher), writer_(writer) {}

  std::optional<ValueId> from_sum(ValueId result, Op op) {
    for (const auto& [straight, crossed] : matcher_.either_way(result, Scalar::kAdd)) {
      for (const auto& [x, cos] : matcher_.either_way(straight.value, Scalar::kMul)) {
        for (const auto& [turned, sin] : matcher_.either_way(crossed.value, Scalar::kMul)) {
          if (!is_whole(x, result) || !is_whole(turned, result) || !is_table(cos, result) ||
              !is_table(sin, result) || graph_.shape(result).back() % 2 != 0)
            continue;
          if (op == Op::kRotary ? !is_turned(turned.value, matcher_.unwrapped(x.value))
                                : !has_turned_halves(turned.value, matcher_.unwidened(x.value)))
            continue;
          if (fits_float32(graph_.dtype(result)))
            return rotary(op, matcher_.unwidened(x.value), cos.value, sin.value, graph_.dtype(result));
          return downcast(op, x.value, graph_.shape(result), cos.value, sin.value, DType::kFloat32);
        }
      }
    }
    return std::nullopt;
  }

  std::optional<ValueId> from_halves(ValueId result) {
    const Node* concat = interleaving(result);
    if (concat == nullptr) return std::nullopt;
    const ValueId even = before_downcast(concat->inputs[0]);
    const ValueId odd = before_downcast(concat->inputs[1]);
    const auto difference = matcher_.operands(even, Scalar::kSub);
    if (!difference || graph_.shape(even) != graph_.shape(odd)) return std::nullopt;
    for (const auto& [first, second] : matcher_.either_way(odd, Scalar::kAdd)) {
      const Scaled terms[] = {scaled(difference->first, 0, even), scaled(difference->second, 1, even),
                              scaled(first, 0, even), scaled(second, 1, even)};
      const auto& [even_cos, odd_sin, even_sin, odd_cos] = terms;
      const ValueId x = even_cos.source;
      const auto agree = [&](const Scaled& a, const Scaled& b) {
        return matcher_.unwrapped(a.source) == matcher_.unwrapped(x) &&
               matcher_.unwrapped(b.source) == matcher_.unwrapped(x) &&
               graph_.shape(a.table) == graph_.shape(b.table) &&
               graph_.dtype(a.table) == graph_.dtype(b.table);
      };
      if (x == Term::kConstant || !agree(even_cos, odd_cos) || !agree(odd_sin, even_sin)) continue;
      Dims shape = graph_.shape(even);
      shape.back() *= 2;
      const ValueId cos = interleave(even_cos.table, odd_cos.table);
      const ValueId sin = interleave(odd_sin.table, even_sin.table);
      const DType dtype = fits_float32(graph_.dtype(result)) ? graph_.dtype(result) : DType::kFloat32;
      if (fits_float32(graph_.dtype(even)) && fits_float32(graph_.dtype(odd)))
        return rotary(Op::kRotary, writer_.reshape(x, shape), cos, sin, dtype);
      return downcast(Op::kRotary, x, shape, cos, sin, dtype);
    }
    return std::nullopt;
  }

 private:
  /// The even or the odd numbers of `source`, times `table`.
  struct Scaled {
    ValueId source = Term::kConstant;
    ValueId table = Term::kConstant;
  };

  /// As Matcher::unwrapped, but also before a cast from float64.
  [[nodiscard]] ValueId before_downcast(ValueId id) const {
    id = matcher_.unwrapped(id);
    const Node* cast = downcast_of(graph_, matcher_, id);
    return cast != nullptr && is_cast(cast->program, graph_.dtype(id)) ? matcher_.unwrapped(cast->inputs[0])
                                                                       : id;
  }

  [[nodiscard]] bool is_whole(Term term, ValueId like) const {
    return !term.is_constant() && graph_.shape(term.value) == graph_.shape(like);
  }

  [[nodiscard]] bool is_table(Term term, ValueId like) const {
    return !term.is_constant() && !graph_.shape(term.value).empty() &&
           graph_.shape(term.value).back() == graph_.shape(like).back();
  }

  [[nodiscard]] bool along_last(const Node* node) const {
    return node != nullptr && node->integer("dim") + 1 == std::ssize(graph_.shape(node->output()));
  }

  [[nodiscard]] const Node* interleaving(ValueId id) const {
    const Node* concat = matcher_.made_by(id, Op::kConcat);
    return along_last(concat) && concat->inputs.size() == 2 && graph_.shape(id).back() == 2 &&
                   graph_.shape(concat->inputs[0]).back() == 1
               ? concat
               : nullptr;
  }

  /// The value of which `id` is every second number, from number `parity` on; or kConstant.
  [[nodiscard]] ValueId source_of(ValueId id, int64_t parity) const {
    const Node* slice = matcher_.made_by(matcher_.unwrapped(id), Op::kSlice);
    if (!along_last(slice) || slice->integer("start") != parity) return Term::kConstant;
    const int64_t length = graph_.shape(slice->output()).back();
    const bool halves =
        graph_.shape(slice->inputs[0]).back() == 2 * length && (length == 1 || slice->integer("step") == 2);
    return halves ? slice->inputs[0] : Term::kConstant;
  }

  [[nodiscard]] bool is_turned(ValueId id, ValueId x) const {
    const Node* concat = interleaving(matcher_.unwrapped(id));
    if (concat == nullptr) return false;
    const auto negated = matcher_.operands(matcher_.unwrapped(concat->inputs[0]), Scalar::kNeg);
    const auto is_half = [&](ValueId half, int64_t parity) {
      return matcher_.unwrapped(source_of(half, parity)) == x;
    };
    return negated && is_half(negated->first.value, 1) && is_half(concat->inputs[1], 0);
  }

  [[nodiscard]] bool has_turned_halves(ValueId id, ValueId x) const {
    const Node* concat = matcher_.made_by(matcher_.unwidened(id), Op::kConcat);
    if (!along_last(concat) || concat->inputs.size() != 2) return false;
    const int64_t half = graph_.shape(x).back() / 2;
    const auto is_half = [&](ValueId part, int64_t start) {
      const Node* slice = matcher_.made_by(part, Op::kSlice);
      return along_last(slice) && matcher_.unwidened(slice->inputs[0]) == x &&
             slice->integer("start") == start && slice->integer("step") == 1 &&
             graph_.shape(part).back() == half;
    };
    const auto negated = matcher_.operands(concat->inputs[0], Scalar::kNeg);
    return negated && is_half(negated->first.value, half) && is_half(concat->inputs[1], 0);
  }

  [[nodiscard]] Scaled scaled(Term product, int64_t parity, ValueId like) const {
    for (const auto& [half, table] : matcher_.either_way(product.value, Scalar::kMul)) {
      if (is_whole(half, like) && is_table(table, like) && source_of(half.value, parity) != Term::kConstant &&
          graph_.shape(like).size() < kMaxRank)
        return {source_of(half.value, parity), table.value};
    }
    return {};
  }

  /// Layers that share their tables share these nodes too, once the graph is simplified.
  ValueId interleave(ValueId even, ValueId odd) {
    Dims shape = graph_.shape(even);
    Dims column = shape;
    column.push_back(1);
    shape.back() *= 2;
    return writer_.reshape(
        writer_.concat({writer_.reshape(even, column), writer_.reshape(odd, column)}, std::ssize(shape)),
        shape);
  }

  ValueId rotary(Op op, ValueId x, ValueId cos, ValueId sin, DType dtype) {
    return writer_.add({.op = op, .inputs = {x, cos, sin}}, {dtype, graph_.shape(x)});
  }

  /// In float32, if `x` was no wider before.
  std::optional<ValueId> downcast(Op op, ValueId x, Dims shape, ValueId cos, ValueId sin, DType dtype) {
    const ValueId before = matcher_.unwrapped(x);
    if (!fits_float32(graph_.dtype(before))) return std::nullopt;
    const ValueId rows = writer_.reshape(before, std::move(shape));
    const ValueId cosines = to_float32(writer_, cos);
    return rotary(op, rows, cosines, to_float32(writer_, sin), dtype);
  }

  const Graph& graph_;
  const Matcher& matcher_;
  Writer& writer_;
};

std::optional<ValueId> find_neighbours(const Graph& graph, const Matcher& matcher, Writer& writer,
                                       ValueId result) {
  RotaryFinder finder(graph, matcher, writer);
  const std::optional<ValueId> found = finder.from_sum(result, Op::kRotary);
  return found ? found : finder.from_halves(result);
}

/// The float64 value `id` in float32, if it is a rotary embedding or a concatenation that holds one.
std::optional<ValueId> in_float32(const Graph& graph, const Matcher& doubles, Writer& writer, ValueId id) {
  const ValueId wide = doubles.unwrapped(id);
  if (graph.dtype(wide) != DType::kFloat64) return std::nullopt;
  std::optional<ValueId> found = find_neighbours(graph, doubles, writer, wide);
  if (!found) found = RotaryFinder(graph, doubles, writer).from_sum(wide, Op::kRotaryHalves);
  const Node* concat = doubles.made_by(wide, Op::kConcat);
  if (!found && concat != nullptr) {
    std::vector<ValueId> parts;
    bool holds_one = false;
    for (const ValueId part : concat->inputs) {
      const std::optional<ValueId> turned = in_float32(graph, doubles, writer, part);
      holds_one = holds_one || turned;
      parts.push_back(turned ? *turned : to_float32(writer, doubles.unwidened(part)));
    }
    if (holds_one) found = writer.concat(parts, concat->integer("dim"));
  }
  return found ? std::optional(writer.reshape(*found, graph.shape(id))) : std::nullopt;
}

/// `result` is the cast back down, or the interleaving of two such casts.
std::optional<ValueId> find_doubles(const Graph& graph, const Matcher& matcher, Writer& writer,
                                    ValueId result) {
  if (!fits_float32(graph.dtype(result))) return std::nullopt;
  const Matcher doubles = matcher.in_doubles();
  const Node* cast = downcast_of(graph, matcher, result);
  if (cast == nullptr) return RotaryFinder(graph, doubles, writer).from_halves(result);
  const std::optional<ValueId> found = in_float32(graph, doubles, writer, cast->inputs[0]);
  if (!found) return std::nullopt;
  return writer.add({.op = Op::kPointwise, .inputs = {*found}, .program = cast->program},
                    graph.values[result]);
}

std::optional<ValueId> find_any(const Graph& graph, const Matcher& matcher, Writer& writer, ValueId result) {
  std::optional<ValueId> found = find_neighbours(graph, matcher, writer, result);
  if (!found) found = RotaryFinder(graph, matcher, writer).from_sum(result, Op::kRotaryHalves);
  return found ? found : find_doubles(graph, matcher, writer, result);
}

}  // namespace

void find_rotaries(Graph& graph, int backend) { replace_matches(graph, backend, find_neighbours); }
void find_all_rotaries(Graph& graph, int backend) { replace_matches(graph, backend, find_any); }

}  // namespace stretto

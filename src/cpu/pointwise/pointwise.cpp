// Pointwise nodes and copies.

#include <algorithm>
#include <cstring>

#include "base/element.h"
#include "base/strides.h"
#include "cpu/operations.h"
#include "cpu/pointwise/tile_program.h"
#include "cpu/pointwise/tiling.h"
#include "cpu/pointwise/wide_program.h"
#include "graph/rules.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

int64_t index_of(const Source& source, int64_t row, int64_t col) {
  return row * source.row_stride + col * source.col_stride;
}
void* writable(const Source& output) { return const_cast<void*>(output.data); }

class TiledKernel : public Kernel {
 public:
  explicit TiledKernel(const Site& site)
      : tiling_(site),
        facts_{.name = std::string(name_of(site.node.op)),
               .detail = message(site.outputs[0].shape, fused_names(site.node, site.node.op)),
               .tasks = tiling_.tasks()} {}

  [[nodiscard]] Facts facts() const override { return facts_; }

 protected:
  Tiling tiling_;
  Facts facts_;
};

class FloatKernel final : public TiledKernel {
 public:
  FloatKernel(const Site& site, const Target& target, const Program& program)
      : TiledKernel(site), micro_(target.micro), program_(target.micro, program) {
    Workspace workspace;
    converted_ = workspace.reserve((std::ssize(site.inputs) + 1) * kTileFloats, target.threads);
    temporaries_ = workspace.reserve(program_.scratch_floats(), target.threads);
    facts_.workspace_bytes = workspace.bytes();
  }

  void run(const Launch& launch) const override {
    tiling_.for_each(launch, [&](const Source* operands, int64_t rows, int64_t cols, int thread) {
      Tile tiles[kMaxInstructions];
      Block spare{converted_.in(launch, thread), cols, rows, cols};
      for (size_t i = 0; i < launch.inputs.size(); ++i, spare.data += kTileFloats)
        tiles[i] = as_tile(micro_, operands[i], spare);
      const Source& out = operands[launch.inputs.size()];
      const bool direct = out.dtype == DType::kFloat32 && out.col_stride == 1;
      program_.run(tiles,
                   direct ? Block{static_cast<float*>(writable(out)), out.row_stride, rows, cols} : spare,
                   temporaries_.in(launch, thread));
      if (direct) return;
      if (out.col_stride == 1 && fits_float32(out.dtype))
        return micro_.store(spare, out.dtype, writable(out), out.row_stride);
      for (int64_t r = 0; r < rows; ++r) {
        store_row(spare.data + r * cols, cols, advance(writable(out), out.dtype, r * out.row_stride), out);
      }
    });
  }

 private:
  static void store_row(const float* from, int64_t count, void* to, const Source& out) {
    if (out.col_stride == 1 && out.dtype == DType::kBool) {
      std::transform(from, from + count, static_cast<uint8_t*>(to), [](float value) { return value != 0; });
    } else {
      for (int64_t c = 0; c < count; ++c) store_float(to, out.dtype, c * out.col_stride, from[c]);
    }
  }

  const Microkernels& micro_;
  TileProgram program_;
  Scratch converted_;
  Scratch temporaries_;
};

class WideKernel final : public TiledKernel {
 public:
  explicit WideKernel(const Site& site)
      : TiledKernel(site),
        program_(site.node.program),
        run_(computes_in_doubles(site.graph, site.node) ? run_in_doubles : run_in_integers) {}

  void run(const Launch& launch) const override {
    tiling_.for_each(launch, [&](const Source* operands, int64_t rows, int64_t cols, int /*thread*/) {
      run_(program_, {operands, launch.inputs.size() + 1}, rows, cols);
    });
  }

 private:
  Program program_;
  decltype(&run_in_integers) run_;
};

/// For dtypes that float32 cannot hold.
class ByteCopy final : public TiledKernel {
 public:
  using TiledKernel::TiledKernel;

  void run(const Launch& launch) const override {
    tiling_.for_each(launch, [](const Source* operands, int64_t rows, int64_t cols, int /*thread*/) {
      const Source& in = operands[0];
      const Source& out = operands[1];
      const int64_t run = in.col_stride == 1 && out.col_stride == 1 ? cols : 1;
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < cols; c += run) {
          std::memcpy(advance(writable(out), out.dtype, index_of(out, r, c)),
                      advance(in.data, in.dtype, index_of(in, r, c)), run * size_of(in.dtype));
        }
      }
    });
  }
};

std::optional<std::string> refusal_in_doubles(const Graph& graph, const Node& node) {
  // The kernel is not vectorised. Tables of positions for a long video stay below this.
  constexpr int64_t kMaxElementsInDoubles = 1 << 22;
  const DType out = graph.dtype(node.output());
  const auto is_complex = [&](ValueId id) { return graph.dtype(id) >= DType::kComplex64; };
  if ((out != DType::kFloat64 && out != DType::kBool) ||
      std::any_of(node.inputs.begin(), node.inputs.end(), is_complex) ||
      !std::all_of(node.program.begin(), node.program.end(), has_double_form))
    return "the program has no float64 form";
  if (element_count(graph.shape(node.output())) > kMaxElementsInDoubles)
    return "PyTorch is faster for this much float64 arithmetic";
  return std::nullopt;
}

std::optional<std::string> refusal(const Graph& graph, const Node& node) {
  if (std::max(node.program.size(), node.inputs.size()) > kMaxInstructions) {
    return message("a program may have ", kMaxInstructions, " instructions");
  }
  if (computes_in_integers(graph, node)) {
    if (std::all_of(node.program.begin(), node.program.end(), has_integer_form)) return std::nullopt;
    return "the program has no integer form";
  }
  if (computes_in_doubles(graph, node)) return refusal_in_doubles(graph, node);
  const DType out = graph.dtype(node.output());
  if (!fits_float32(out) && !is_integral(out))
    return message("there is no pointwise kernel for ", name_of(out));
  for (const ValueId id : node.inputs) {
    // PyTorch, too, converts a float64 operand first where the result is a narrower float.
    const DType in = graph.dtype(id);
    if (!fits_float32(in) && !is_integral(in) && in != DType::kFloat64) {
      return message("there is no pointwise kernel for ", name_of(in));
    }
  }
  return std::nullopt;
}

Requirements requirements(const Site& site) {
  const Value& out = site.graph.values[site.node.output()];
  Requirements needs{{}, {{stored_as(out.dtype), Requirement::Form::kAny, {}}}};
  needs.outputs[0].may_be_half = true;
  Dims& order = needs.outputs[0].order;
  for (const Layout& input : site.inputs) {
    needs.inputs.push_back(as_it_is(input));
    if (computes_in_doubles(site.graph, site.node)) needs.inputs.back().dtype = stored_as(input.dtype);
    if (order.empty() && input.shape == out.shape) order = order_of(input);
  }
  if (order.empty()) order = natural_order(out.shape.size());
  return needs;
}

std::unique_ptr<Kernel> prepare(const Site& site, const Target& target) {
  if (!computes_in_floats(site.graph, site.node)) return std::make_unique<WideKernel>(site);
  return std::make_unique<FloatKernel>(site, target, site.node.program);
}

std::unique_ptr<Kernel> prepare_copy(const Site& site, const Target& target) {
  if (!fits_float32(site.outputs[0].dtype)) return std::make_unique<ByteCopy>(site);
  return std::make_unique<FloatKernel>(site, target, Program{{.op = Scalar::kInput}});
}

}  // namespace

const Operation kPointwise = {refusal, requirements, prepare};
const Operation kCopy = {nullptr, nullptr, prepare_copy};

}  // namespace stretto::cpu

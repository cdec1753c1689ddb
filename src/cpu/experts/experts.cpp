// A grouped product: every expert's two layers over its own tokens, and the weighted sum of the results.

#include "stretto/experts.h"

#include <algorithm>

#include "base/checks.h"
#include "base/element.h"
#include "cpu/call.h"
#include "cpu/experts/groups.h"
#include "cpu/matmul/matmul.h"
#include "stretto/error.h"

namespace stretto {
namespace cpu {
namespace {

// Enough tokens to repay reading and packing a weight.
constexpr int64_t kGroupRows = 1024;
// A round's activations stay in a level 3 cache.
constexpr int64_t kRoundFloats = int64_t{2} << 20;
// Channels that are summed at a time.
constexpr int64_t kChunk = 256;
// Copying fewer floats takes less time than waking a thread.
constexpr int64_t kLeastSharedFloats = 1 << 16;

/// Tasks that together touch `floats` floats.
void copy_tasks(Workers& workers, int64_t floats, int64_t count, const Workers::Task& task) {
  if (floats >= kLeastSharedFloats) return workers.for_each(count, task);
  for (int64_t index = 0; index < count; ++index) task(index, 0);
}

/// Both layers for some neighbouring pairs, each of which is a row of the products.
class Round {
 public:
  Round(const Experts& experts, const TensorView& x, std::span<const Pair> pairs,
        const std::vector<Segment>& segments, const Target& target)
      : micro_(target.micro),
        experts_(experts),
        x_(x),
        pairs_(pairs),
        hidden_{0, experts.down.layout.shape[1]},
        inner_{0, experts.down.layout.shape[2]},
        inner_dtype_(own_precision(experts.down) == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat32),
        inner_pitch_(2 * odd_lines(ceil_div(inner_.count, 2))),
        inner_values_(workspace_.reserve(std::ssize(pairs) * inner_pitch_)),
        results_(workspace_.reserve(std::ssize(pairs) * odd_lines(hidden_.count))),
        expand_({.weights = {{0, experts.gate_up.layout, inner_},
                             {0, experts.gate_up.layout, {inner_.count, inner_.count}}},
                 .twins = true,
                 .segments = segments,
                 .dtype = own_precision(experts.gate_up)},
                target, workspace_),
        contract_({.weights = {{1, experts.down.layout, hidden_}},
                   .segments = segments,
                   .in_place = std::pair(inner_dtype_, inner_pitch_),
                   .dtype = own_precision(experts.down)},
                  target, workspace_) {}

  void add_to(Call& call, const Block& sums) const {
    void* const weights[] = {experts_.gate_up.data, experts_.down.data};
    Launch launch = call.launch(workspace_);
    launch.inputs = weights;
    expand_.run(launch, Expansion(*this, launch));
    contract_.run(launch, Contraction(*this, launch));
    copy_tasks(
        launch.workers, std::ssize(pairs_) * hidden_.count, hidden_.blocks(kChunk),
        [&](int64_t chunk, int /*thread*/) { add_results(launch, hidden_.block(chunk, kChunk), sums); });
  }

 private:
  /// activation(gate * x) * (up * x).
  class Expansion final : public Ends {
   public:
    Expansion(const Round& round, const Launch& launch) : round_(round), launch_(launch) {}

    [[nodiscard]] Source read(const Segment& part, int64_t /*plane*/, Range channels,
                              const Block& scratch) const override {
      const auto& [dtype, shape, strides] = round_.x_.layout;
      for (int64_t i = 0; i < part.rows.count; ++i) {
        const int64_t first =
            round_.pairs_[part.rows.begin + i].token * strides[0] + channels.begin * strides[1];
        round_.micro_.convert({advance(round_.x_.data, dtype, first), dtype, 0, strides[1]},
                              {scratch.data + i * scratch.pitch, 0, 1, channels.count}, channels.count);
      }
      return {scratch.data, DType::kFloat32, scratch.pitch, 1};
    }

    void write(int /*thread*/, const Patch& patch, const Block& sums, const Tile& twin) const override {
      const Block gate{const_cast<float*>(twin.data), twin.pitch, sums.rows, sums.cols};
      round_.micro_.map(round_.experts_.activation, &twin, gate);
      const Tile factors[] = {twin, {sums.data, sums.pitch, false}};
      round_.micro_.map(Scalar::kMul, factors, sums);
      round_.micro_.store(sums, round_.inner_dtype_, round_.inner_at(launch_, patch.part.rows, patch.cols),
                          round_.inner_pitch_);
    }

   private:
    const Round& round_;
    const Launch& launch_;
  };

  class Contraction final : public Ends {
   public:
    Contraction(const Round& round, const Launch& launch) : round_(round), launch_(launch) {}

    [[nodiscard]] Source read(const Segment& part, int64_t /*plane*/, Range channels,
                              const Block& /*scratch*/) const override {
      return {round_.inner_at(launch_, part.rows, channels), round_.inner_dtype_, round_.inner_pitch_, 1};
    }

    void write(int /*thread*/, const Patch& patch, const Block& sums, const Tile& /*twin*/) const override {
      for (int64_t i = 0; i < sums.rows; ++i) {
        const int64_t row = patch.part.rows.begin + i;
        const Tile factors[] = {{sums.data + i * sums.pitch, 0, false},
                                {&round_.pairs_[row].weight, 0, true}};
        round_.micro_.map(Scalar::kMul, factors,
                          {round_.result_at(launch_, row, patch.cols), 0, 1, sums.cols});
      }
    }

   private:
    const Round& round_;
    const Launch& launch_;
  };

  /// Products take 16 bits only where both sides have no more.
  [[nodiscard]] DType own_precision(const TensorView& weights) const {
    return weights.layout.dtype == x_.layout.dtype ? x_.layout.dtype : DType::kFloat32;
  }

  [[nodiscard]] void* inner_at(const Launch& launch, Range rows, Range channels) const {
    return advance(inner_values_.in<void>(launch), inner_dtype_, rows.begin * inner_pitch_ + channels.begin);
  }

  [[nodiscard]] float* result_at(const Launch& launch, int64_t row, Range channels) const {
    return results_.in(launch) + row * odd_lines(hidden_.count) + channels.begin;
  }

  void add_results(const Launch& launch, Range channels, const Block& sums) const {
    for (int64_t row = 0; row < std::ssize(pairs_); ++row) {
      float* sum = sums.data + pairs_[row].token * sums.pitch + channels.begin;
      const Tile terms[] = {{sum, 0, false}, {result_at(launch, row, channels), 0, false}};
      micro_.map(Scalar::kAdd, terms, {sum, 0, 1, channels.count});
    }
  }

  const Microkernels& micro_;
  const Experts& experts_;
  const TensorView& x_;
  std::span<const Pair> pairs_;
  Range hidden_;
  Range inner_;
  /// bfloat16 is rounded for every expert, so that how busy one is hardly moves a token's result.
  DType inner_dtype_;
  int64_t inner_pitch_;
  Workspace workspace_;
  Scratch inner_values_;
  Scratch results_;
  Matmul expand_;
  Matmul contract_;
};

void run(const Experts& experts, const TensorView& x, const Choices& choices, const Block& sums, Call& call) {
  const Dims& shape = experts.down.layout.shape;
  const Groups groups(choices, shape[0], {kGroupRows, kRoundFloats / (shape[1] + shape[2])});
  copy_tasks(call.workers(), sums.rows * sums.cols, sums.rows, [&](int64_t token, int /*thread*/) {
    std::fill_n(sums.data + token * sums.pitch, sums.cols, 0.0F);
  });
  std::span<const Pair> pairs = groups.pairs;
  for (const std::vector<Segment>& segments : groups.rounds) {
    const int64_t rows = segments.back().rows.end();
    Round(experts, x, pairs.first(rows), segments, call.target()).add_to(call, sums);
    pairs = pairs.subspan(rows);
  }
}

void require_tensor(std::string_view name, const Layout& layout, const Dims& shape) {
  require(layout.shape == shape, name, " must have the shape ", shape, ", got ", layout.shape);
}

void require_floats(std::string_view name, const Layout& layout, const Dims& shape) {
  require_tensor(name, layout, shape);
  require(fits_float32(layout.dtype), name, " must be float32, float16 or bfloat16, got ",
          name_of(layout.dtype));
}

void require_rows(std::string_view name, const Layout& layout, const Dims& shape) {
  require_floats(name, layout, shape);
  require(element_count(shape) == 0 || shape.back() == 1 || layout.strides.back() == 1, name,
          " must have contiguous rows, got the strides ", layout.strides);
}

void check(const Experts& experts, const TensorView& x, const Choices& choices, const TensorView& out) {
  require_view("gate_up", experts.gate_up);
  require_view("down", experts.down);
  require_view("x", x);
  require_view("topk_idx", choices.experts);
  require_view("topk_weights", choices.weights);
  require_view("out", out);
  const Dims& down = experts.down.layout.shape;
  const Layout& indices = choices.experts.layout;
  require(down.size() == 3 && down[1] > 0 && down[2] > 0,
          "down must be [experts, hidden, inner] with some channels, got ", down);
  require(indices.shape.size() == 2 && indices.dtype == DType::kInt64,
          "topk_idx must be int64 [tokens, choices], got ", indices);
  require_rows("down", experts.down.layout, down);
  require_rows("gate_up", experts.gate_up.layout, {down[0], 2 * down[2], down[1]});
  require_floats("x", x.layout, {indices.shape[0], down[1]});
  require_rows("out", out.layout, x.layout.shape);
  require_distinct_elements("out", out.layout);
  require_tensor("topk_weights", choices.weights.layout, indices.shape);
  require(choices.weights.layout.dtype == DType::kFloat32, "topk_weights must be float32, got ",
          name_of(choices.weights.layout.dtype));
  require(out.layout.dtype == DType::kFloat32, "out must be float32, got ", name_of(out.layout.dtype));
  require(operand_count(experts.activation) == 1, "activation must take one operand, got ",
          name_of(experts.activation));
}

}  // namespace
}  // namespace cpu

void run_experts(const Experts& experts, const TensorView& x, const Choices& choices, const TensorView& out,
                 const Execution& execution) {
  cpu::check(experts, x, choices, out);
  cpu::Call call(execution);
  cpu::run(experts, x, choices,
           {static_cast<float*>(out.data), out.layout.strides[0], out.layout.shape[0], out.layout.shape[1]},
           call);
}

}  // namespace stretto

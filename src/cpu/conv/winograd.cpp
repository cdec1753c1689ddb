// The two schedules of a Winograd convolution. Transformed filters are up to seven times the size of the
// weights, and transformed inputs twice the size of the image; each schedule stores the smaller of the two.

#include <algorithm>

#include "cpu/conv/algorithms.h"
#include "cpu/conv/winograd_stages.h"
#include "cpu/matmul/calls.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

// Channels in a chunk. Stored filters take deep ones, which touch the sums least; int16 rows lose half a bit
// each time they double; and streamed filters must fit the level 2 cache at all their positions.
constexpr int64_t kStoredDepth = 512;
constexpr int64_t kInt16Depth = 160;
constexpr int64_t kStreamedDepth = 64;
// Enough tiles to hide reading the stored filters, and few enough that their sums stay in the cache.
constexpr int64_t kTilesPerPass = 36;
// Enough tiles to repay transforming streamed filters once more.
constexpr int64_t kTilesPerTransform = 144;

class WinogradConv : public Kernel {
 public:
  WinogradConv(const Site& site, const Target& target, const WinogradChoice& choice,
               const WinogradMemory& memory, int64_t max_depth)
      : micro_(target.micro),
        kernel_(*choice.kernel),
        positions_(choice.scheme->positions),
        slabs_(choice.planes.slabs),
        tiles_{0, choice.tiles},
        channels_{0, site.inputs[0].shape[1]},
        outputs_{0, site.outputs[0].shape[1]},
        depth_(even_block(channels_.count, max_depth, micro_.lanes)),
        width_(std::min(micro_.panel_width, round_up(outputs_.count, micro_.lanes))),
        workspace_(memory.start),
        stages_(site, target, choice, depth_, memory.marks, workspace_),
        detail_(describe_conv(site, message("winograd F(", choice.scheme->tile,
                                            choice.scheme->doubled ? ") doubled" : ")", suffix_of(kernel_)))),
        saved_flops_(count_flops(site.graph, *find_part(site.node, Op::kConv)) -
                     2 * static_cast<double>(positions_ * tiles_.count * std::ssize(slabs_)) *
                         static_cast<double>(channels_.count * outputs_.count)) {}

  [[nodiscard]] Facts facts() const override {
    return {"conv", detail_, workspace_.bytes(), saved_flops_, tasks()};
  }

 protected:
  [[nodiscard]] virtual int64_t tasks() const = 0;
  [[nodiscard]] int64_t chunks() const { return channels_.blocks(depth_) * std::ssize(slabs_); }
  [[nodiscard]] Range channels_of(int64_t chunk) const {
    return channels_.block(chunk / std::ssize(slabs_), depth_);
  }
  [[nodiscard]] Chunk chunk_at(int64_t index, const ChannelScales::Factors& factors) const {
    return {channels_of(index), slabs_[index % std::ssize(slabs_)], factors};
  }

  // The distances between positions, for one chunk of channels.
  [[nodiscard]] int64_t input_stride(int64_t tiles) const {
    return odd_lines(tiles * kernel_.row_pitch(depth_));
  }
  [[nodiscard]] int64_t panel_floats() const { return kernel_.stored_words(depth_) * width_; }
  [[nodiscard]] int64_t filter_stride() const { return odd_lines(panel_floats() * panels_); }
  [[nodiscard]] int64_t sum_stride() const { return odd_lines(block_tiles_ * width_ * panels_); }

  /// One of the chunks at `data`, each with room for `tiles` tiles.
  [[nodiscard]] Positions inputs_at(float* data, int64_t chunk, int64_t tiles) const {
    const int64_t depth = kernel_.is_integer() ? channels_of(chunk).count : depth_;
    return {data + chunk * positions_ * input_stride(tiles), kernel_.row_pitch(depth), input_stride(tiles)};
  }

  [[nodiscard]] Positions filters_at(float* data, int64_t index, Range outputs) const {
    return {data + index * positions_ * filter_stride(), round_up(outputs.count, micro_.lanes),
            filter_stride()};
  }

  struct Operands {
    Positions inputs;
    Positions filters;
    Positions sums;
  };

  /// Multiplies one chunk at every position, with each panel of the outputs; a panel's filters follow the
  /// one before's. Each position fetches the next one's inputs, and its share of the weights in `later`, or
  /// else the next stored filters.
  void multiply(const Operands& operands, int64_t chunk, Range tiles, Range outputs, Region later) const {
    const auto& [inputs, filters, sums] = operands;
    const int64_t depth = channels_of(chunk).count;
    const int64_t panels = outputs.blocks(width_);
    const int64_t steps = kernel_.fetches(tiles.count, kernel_.words(depth)) * panels;
    for (int64_t position = 0; position < positions_; ++position) {
      const Region right = later.rows > 0 ? share_of(later, position, positions_)
                                          : region_of(filters.at(position + 1), panel_floats(), panels,
                                                      kernel_.stored_words(depth) * width_);
      Prefetch ahead = prefetch_over(
          steps, {right, region_of(inputs.at(position + 1), inputs.pitch, tiles.count, inputs.pitch)});
      for (int64_t p = 0; p < panels; ++p) {
        const int64_t cols = outputs.block(p, width_).count;
        kernel_.multiply({.a = {inputs.words_at(position), inputs.pitch},
                          .b = {filters.words_at(position) + p * panel_floats(), kernel_.panel_pitch(cols)},
                          .words = kernel_.words(depth),
                          .c = {sums.at(position) + p * width_, sums.pitch, tiles.count, cols},
                          .accumulate = chunk > 0,
                          .prefetch = &ahead});
      }
    }
  }

  const Microkernels& micro_;
  const MatmulKernel& kernel_;
  int64_t positions_;
  Dims slabs_;
  Range tiles_;
  Range channels_;
  Range outputs_;
  int64_t depth_;       ///< channels in a chunk
  int64_t width_;       ///< of a panel
  int64_t panels_ = 1;  ///< multiplied together
  int64_t block_tiles_ = 0;
  Workspace workspace_;
  WinogradStages stages_;
  Scratch inputs_;
  Scratch filters_;
  Scratch sums_;

 private:
  std::string detail_;
  double saved_flops_;
};

/// For many tiles: all filters are transformed first; then each task takes a few tiles through every stage.
class StoredFilters final : public WinogradConv {
 public:
  StoredFilters(const Site& site, const Target& target, const WinogradChoice& choice,
                const WinogradMemory& memory)
      : WinogradConv(site, target, choice, memory, choice.kernel->is_integer() ? kInt16Depth : kStoredDepth) {
    const int64_t most =
        std::clamp<int64_t>(tiles_.count / (2 * target.threads), kernel_.tile_rows, kTilesPerPass);
    block_tiles_ = even_block(tiles_.count, most, kernel_.tile_rows);
    panels_ = even_block(outputs_.count, kOutputsPerPass, width_) / width_;
    filters_ =
        workspace_.reserve((outputs_.blocks(width_ * panels_) * chunks() * positions_ + 1) * filter_stride());
    inputs_ = workspace_.reserve(chunks() * positions_ * input_stride(block_tiles_), target.threads);
    sums_ = workspace_.reserve(positions_ * sum_stride(), target.threads);
  }

  void run(const Launch& launch) const override {
    const ChannelScales::Factors factors = stages_.begin(launch);
    launch.workers.for_each(outputs_.blocks(width_) * chunks(), [&](int64_t index, int thread) {
      const int64_t panel = index / chunks();
      const Range outputs = outputs_.block(panel, width_);
      stages_.filters(launch, thread, outputs, chunk_at(index % chunks(), factors),
                      filters_at(filters_.in(launch) + panel % panels_ * panel_floats(),
                                 panel / panels_ * chunks() + index % chunks(), outputs));
    });
    launch.workers.for_each(tasks(), [&](int64_t task, int thread) {
      run_tiles(launch, thread, tiles_.block(task, block_tiles_), factors);
    });
  }

 private:
  [[nodiscard]] int64_t tasks() const override { return tiles_.blocks(block_tiles_); }

  void run_tiles(const Launch& launch, int thread, Range tiles, const ChannelScales::Factors& factors) const {
    const auto inputs = [&](int64_t chunk) {
      return inputs_at(inputs_.in(launch, thread), chunk, block_tiles_);
    };
    for (int64_t chunk = 0; chunk < chunks(); ++chunk)
      stages_.input(launch, thread, tiles, chunk_at(chunk, factors), inputs(chunk));
    const Positions sums{sums_.in(launch, thread), width_ * panels_, sum_stride()};
    for (int64_t pass = 0; pass < outputs_.blocks(sums.pitch); ++pass) {
      const Range outputs = outputs_.block(pass, sums.pitch);
      for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
        multiply({inputs(chunk), filters_at(filters_.in(launch), pass * chunks() + chunk, outputs), sums},
                 chunk, tiles, outputs, {});
      }
      stages_.output(launch, thread, tiles, outputs, sums);
    }
  }
};

/// For few tiles: all inputs are transformed first; then each task takes a panel of output channels, and
/// transforms its filters chunk by chunk as they stream from memory.
class StoredInputs final : public WinogradConv {
 public:
  StoredInputs(const Site& site, const Target& target, const WinogradChoice& choice,
               const WinogradMemory& memory)
      : WinogradConv(site, target, choice, memory, kStreamedDepth * (choice.kernel->is_integer() ? 2 : 1)),
        threads_(target.threads) {
    block_tiles_ = even_block(tiles_.count, kTilesPerTransform, kernel_.tile_rows);
    const auto too_few = [&] {
      return outputs_.blocks(width_) * tiles_.blocks(block_tiles_) < int64_t{2} * threads_;
    };
    while (too_few() && width_ > micro_.lanes) width_ = round_up(width_ / 2, micro_.lanes);
    while (too_few() && block_tiles_ >= 4 * kernel_.tile_rows)
      block_tiles_ = round_up(block_tiles_ / 2, kernel_.tile_rows);
    block_tiles_ = std::min(block_tiles_, tiles_.count);
    inputs_ = workspace_.reserve(chunks() * positions_ * input_stride(tiles_.count));
    filters_ = workspace_.reserve(positions_ * filter_stride(), threads_);
    sums_ = workspace_.reserve(positions_ * sum_stride(), threads_);
  }

  void run(const Launch& launch) const override {
    constexpr int64_t kTilesPerTask = 16;
    const ChannelScales::Factors factors = stages_.begin(launch);
    launch.workers.for_each(tiles_.blocks(kTilesPerTask) * chunks(), [&](int64_t task, int thread) {
      const Range tiles = tiles_.block(task / chunks(), kTilesPerTask);
      stages_.input(launch, thread, tiles, chunk_at(task % chunks(), factors),
                    inputs(launch, task % chunks(), tiles));
    });
    launch.workers.for_each(tasks(),
                            [&](int64_t task, int thread) { run_panel(launch, thread, task, factors); });
  }

 private:
  [[nodiscard]] int64_t tasks() const override {
    return outputs_.blocks(width_) * tiles_.blocks(block_tiles_);
  }
  [[nodiscard]] Range outputs_of(int64_t task) const {
    return outputs_.block(task % outputs_.blocks(width_), width_);
  }

  [[nodiscard]] Positions inputs(const Launch& launch, int64_t chunk, Range tiles) const {
    return inputs_at(inputs_.in(launch), chunk, tiles_.count).from_row(tiles.begin);
  }

  void run_panel(const Launch& launch, int thread, int64_t task,
                 const ChannelScales::Factors& factors) const {
    const Range outputs = outputs_of(task);
    const Range tiles = tiles_.block(task / outputs_.blocks(width_), block_tiles_);
    const Positions filters = filters_at(filters_.in(launch, thread), 0, outputs);
    const Positions sums{sums_.in(launch, thread), width_, sum_stride()};
    const Weights& weights = stages_.weights();
    for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
      stages_.filters(launch, thread, outputs, chunk_at(chunk, factors), filters);
      const bool last = chunk + 1 == chunks();
      const Region next = weights.footprint(
          launch, {0, last ? outputs_of(task + threads_) : outputs, channels_of(last ? 0 : chunk + 1)});
      multiply({inputs(launch, chunk, tiles), filters, sums}, chunk, tiles, outputs, next);
    }
    stages_.output(launch, thread, tiles, outputs, sums);
  }

  int threads_;
};

}  // namespace

std::unique_ptr<Kernel> make_winograd_conv(const Site& site, const Target& target,
                                           const WinogradChoice& choice, const WinogradMemory& memory) {
  if (choice.tiles >= site.outputs[0].shape[1])
    return std::make_unique<StoredFilters>(site, target, choice, memory);
  return std::make_unique<StoredInputs>(site, target, choice, memory);
}

}  // namespace stretto::cpu

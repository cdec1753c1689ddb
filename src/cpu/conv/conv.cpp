// Chooses a convolution's algorithm from its shape, never by timing, so that results repeat bit for bit.

#include "base/strides.h"
#include "cpu/conv/algorithms.h"
#include "cpu/matmul/policy.h"
#include "cpu/matmul/weights.h"
#include "cpu/operations.h"
#include "cpu/pointwise/epilogue.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

// Filters with fewer channels are mostly image processing, such as dilating a mask, and take little time.
constexpr int64_t kLeastWinogradChannels = 16;

// Costs for one vector, in units of a multiply-add; mostly they are the time that memory takes.
constexpr double kReadPixel = 14;
constexpr double kPackFilter = 6;       // for each tap
constexpr double kTransformFilter = 8;  // for each position
constexpr double kTransformInput = 16;
constexpr double kTransformOutput = 12;
constexpr double kQuantiseInput = 8;

Planes planes_of(const Window& window, const Image& image) {
  const size_t down = window.taps == Triple{3, 1, 1} ? 0 : 1;
  Planes planes{down, 1 - down, {}};
  const size_t axis = planes.stack;
  for (int64_t tap = 0; tap < window.taps[axis]; ++tap) {
    bool sees = planes.slabs.empty() && tap + 1 == window.taps[axis];
    for (int64_t i = 0; i < window.outputs[axis] && !sees; ++i)
      sees = image.offset(axis, i * window.stride[axis] + tap * window.dilation[axis]) >= 0;
    if (sees) planes.slabs.push_back(tap);
  }
  return planes;
}

/// Such an output is exactly its bias. Winograd would add its neighbours' rounding, which a norm then
/// magnifies.
bool has_outputs_of_padding_alone(const Window& window, const Image& image, size_t axis) {
  const auto is_blind = [&](int64_t output) {
    for (int64_t tap = 0; tap < window.taps[axis]; ++tap) {
      if (image.offset(axis, output + tap) >= 0) return false;
    }
    return true;
  };
  return is_blind(0) || is_blind(window.outputs[axis] - 1);
}

/// The cheapest way with Winograd, or nothing if the direct product is cheaper or the only way.
std::optional<WinogradChoice> choose_winograd(const Site& site, const Target& target) {
  const Microkernels& micro = target.micro;
  const Node& conv = *find_part(site.node, Op::kConv);
  const ProductShape shape = shape_of(site.graph, conv);
  const Window window(site.graph, conv);
  const Image image(site);
  const Planes planes = planes_of(window, image);
  const auto is_dense = [&](size_t axis) { return window.stride[axis] == 1 && window.dilation[axis] == 1; };
  if (window.taps[planes.down] != 3 || !is_dense(planes.down) || !is_dense(2) ||
      image.channels < kLeastWinogradChannels || conv.integer("groups") != 1)
    return std::nullopt;
  if (has_outputs_of_padding_alone(window, image, planes.down) ||
      has_outputs_of_padding_alone(window, image, 2))
    return std::nullopt;
  const Dims& out = site.outputs[0].shape;
  const auto in_vectors = static_cast<double>(ceil_div(image.channels, micro.lanes));
  const auto out_vectors = static_cast<double>(ceil_div(out[1], micro.lanes));
  const double filters = static_cast<double>(image.channels) * out_vectors;
  const auto slabs = static_cast<double>(planes.slabs.size());
  const bool doubled = window.taps[2] == 3 && image.is_doubled();

  std::optional<WinogradChoice> best;
  const double rate = choose_arithmetic(shape, target).kernel->rate;
  const auto taps = static_cast<double>(shape.taps);
  const int64_t rows =
      shape.rows / window.outputs[2] * (window.outputs[2] + window.taps[2] - 1);  // with surplus
  double least = static_cast<double>(rows) *
                     (taps * filters / rate + static_cast<double>(window.taps[0]) * in_vectors * kReadPixel) +
                 taps * filters * kPackFilter;
  for (const WinogradScheme& scheme : micro.winograd) {
    if (scheme.filter_cols != window.taps[2] || scheme.doubled != doubled) continue;
    const int64_t tiles = out[0] * window.outputs[planes.stack] *
                          ceil_div(window.outputs[planes.down], scheme.tile) *
                          ceil_div(window.outputs[2], scheme.tile_cols);
    for (const MatmulKernel* kernel : {micro.float32, winograd_int16(shape, scheme.tile, target)}) {
      if (kernel == nullptr) continue;
      const double input = kTransformInput + (kernel->is_integer() ? kQuantiseInput : 0);
      const double per_tile =
          slabs * (filters / kernel->rate + in_vectors * input) + out_vectors * kTransformOutput;
      const double cost =
          scheme.positions * (slabs * filters * kTransformFilter + static_cast<double>(tiles) * per_tile);
      if (cost >= least) continue;
      least = cost;
      best = {&scheme, kernel, planes, tiles};
    }
  }
  return best;
}

bool is_depthwise(const Graph& graph, const Node& conv) {
  const Dims& filter = graph.shape(conv.inputs[1]);
  return filter[1] == 1 && filter[0] > 1 && filter[0] == conv.integer("groups");
}

std::optional<std::string> refusal(const Graph& graph, const Node& node) {
  const Dims& filter = graph.shape(node.inputs[1]);
  const int64_t groups = node.integer("groups");
  const int64_t lanes =
      is_depthwise(graph, node) ? groups : filter[0] / groups * (groups > 1 ? 1 : filter[1]);
  if (auto slow = refuse_if_few_lanes(graph, node, lanes)) return slow;
  return refuse_unless_floats(graph, node, node.inputs.size());
}

Requirements requirements(const Site& site) {
  Requirements needs = float_requirements(site);
  needs.inputs[0] = needs.outputs[0] = rows_in(channels_last_order(site.inputs[0].shape.size()));
  if (site.inputs[0].dtype == DType::kBFloat16) needs.inputs[0].dtype = DType::kBFloat16;
  const Input weights(site, *find_part(site.node, Op::kConv), 1);
  needs.inputs[weights.index] = Weights::requirement(weights.layout(site), Op::kConv);
  Epilogue::require(site, needs.outputs[0].order, needs);
  return needs;
}

std::unique_ptr<Kernel> prepare(const Site& site, const Target& target) {
  if (is_depthwise(site.graph, *find_part(site.node, Op::kConv)) &&
      find_part(site.node, Op::kGroupNorm) == nullptr)
    return make_depthwise_conv(site, target);
  const std::optional<WinogradChoice> choice = choose_winograd(site, target);
  return choice ? make_checked_winograd_conv(site, target, *choice) : make_direct_conv(site, target);
}

/// Also if it then takes float32 Winograd or is depthwise, which memory limits.
bool rounds_input(const Graph& graph, const Node& node, size_t input, const Target& target) {
  const Node& conv = *find_part(node, Op::kConv);
  ProductShape shape = shape_of(graph, conv);
  shape.taps = 1;
  return input == 0 &&
         (is_depthwise(graph, conv) || choose_arithmetic(shape, target).kernel->element != Element::kFloat32);
}

}  // namespace

std::string describe_conv(const Site& site, const std::string& algorithm) {
  const Dims& filter = site.graph.shape(find_part(site.node, Op::kConv)->inputs[1]);
  std::string taps;
  for (size_t d = 2; d < filter.size(); ++d) taps += message(d == 2 ? "" : "x", filter[d]);
  return message(taps, " ", filter[1], " -> ", site.outputs[0].shape, " ", algorithm,
                 fused_names(site.node, Op::kConv));
}

const Operation kConv = {refusal, requirements, prepare, rounds_input};

}  // namespace stretto::cpu

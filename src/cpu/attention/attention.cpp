// The graph's attention node.

#include <algorithm>

#include "base/strides.h"
#include "cpu/attention/router.h"
#include "cpu/operations.h"
#include "stretto/error.h"

namespace stretto::cpu {
namespace {

Flash::Problem problem_of(const Site& site, const Target& target) {
  const Dims& out = site.outputs[0].shape;
  const Dims& keys = site.inputs[1].shape;
  Flash::Problem problem{.sequences = {},
                         .heads = out[1],
                         .key_heads = keys[1],
                         .scoring = {.key_size = keys[3],
                                     .value_size = out[3],
                                     .scale = site.node.real("scale"),
                                     .dtype = site.graph.dtype(site.node.output()),
                                     .query_dtype = site.inputs[0].dtype},
                         .window = {.right = site.node.integer("causal") != 0 ? 0 : -1},
                         .precision = target.precision};
  for (int64_t batch = 0; batch < out[0]; ++batch) problem.sequences.push_back({batch, {0, out[2]}, keys[2]});
  if (site.inputs.size() > 3) problem.mask = site.inputs[3];
  return problem;
}

class Attention final : public Kernel {
 public:
  Attention(const Site& site, const Target& target)
      : inputs_(site.inputs),
        out_(site.outputs[0]),
        causal_(site.node.integer("causal") != 0),
        router_(target, problem_of(site, target), {{nullptr, inputs_[1]}, {nullptr, inputs_[2]}},
                workspace_) {}

  [[nodiscard]] Facts facts() const override {
    return {
        .name = "attention",
        .detail = message(inputs_[0].shape, " over ", inputs_[1].shape[2], " keys", causal_ ? " causal" : "",
                          inputs_.size() > 3 ? " masked" : "", router_.suffix()),
        .workspace_bytes = workspace_.bytes(),
        .tasks = router_.tasks()};
  }

  void run(const Launch& launch) const override {
    const auto input = [&](size_t i) {
      return i < inputs_.size() ? Heads(launch.inputs[i], inputs_[i]) : Heads();
    };
    const StoredKeys keys(input(1), input(2));
    router_.run(launch, {.query = input(0), .keys = keys, .out = {launch.outputs[0], out_}, .mask = input(3)},
                keys);
  }

 private:
  std::vector<Layout> inputs_;  ///< queries, keys, values and the mask
  Layout out_;
  bool causal_;
  Workspace workspace_;
  Router router_;
};

std::optional<std::string> refusal(const Graph& graph, const Node& node) {
  return refuse_unless_floats(graph, node,
                              graph.dtype(node.inputs.back()) == DType::kBool ? 3 : node.inputs.size());
}

Requirements requirements(const Site& site) {
  // Heads end up side by side for each token, as the projection that follows wants them.
  Requirements needs{{}, {{DType::kFloat32, Requirement::Form::kUnitStride, {0, 2, 1, 3}}}};
  needs.outputs[0].may_be_half = true;
  for (const Layout& input : site.inputs) needs.inputs.push_back(as_it_is(input));
  // T5's bias has its heads innermost. Reading across them is slow, and all its layers share one copy.
  if (site.inputs.size() > 3 && site.inputs[3].strides[1] == 1 &&
      std::min(site.inputs[3].strides[2], site.inputs[3].strides[3]) > 1 &&
      (site.inputs[3].shape[0] == 1 || site.inputs[3].strides[0] > 0))
    needs.inputs[3] = {site.inputs[3].dtype, Requirement::Form::kUnitStride, natural_order(4)};
  return needs;
}

bool rounds_input(const Graph& graph, const Node& node, size_t input, const Target& target) {
  const Dims& queries = graph.shape(node.inputs[0]);
  const AttentionNeeds needs{.precision = target.precision,
                             .dtype = graph.dtype(node.output()),
                             .queries = queries[2],
                             .head_size = queries[3]};
  return input < 3 && attention_microkernels(target.micro, needs).keys.element != Element::kFloat32;
}

}  // namespace

const Operation kAttention = {refusal, requirements, prepare_as<Attention>, rounds_input};

}  // namespace stretto::cpu

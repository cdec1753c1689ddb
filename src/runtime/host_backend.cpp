#include <algorithm>

#include "base/strides.h"
#include "runtime/site.h"
#include "stretto/error.h"

namespace stretto {
namespace {

class HostCall final : public Kernel {
 public:
  HostCall(const Site& site, int64_t call)
      : call_(call), name_(name_in_host(site.node)), inputs_(site.inputs), outputs_(site.outputs) {}

  [[nodiscard]] Facts facts() const override {
    return {.name = name_,
            .detail = outputs_.empty() ? "" : message(name_of(outputs_[0].dtype), outputs_[0].shape)};
  }

  void run(const Launch& launch) const override {
    require(static_cast<bool>(launch.host), "this plan needs a host function for ", name_);
    launch.host(call_, views_of(inputs_, launch.inputs), views_of(outputs_, launch.outputs));
  }

 private:
  int64_t call_;
  std::string name_;
  std::vector<Layout> inputs_;
  std::vector<Layout> outputs_;
};

class HostBackend final : public Backend {
 public:
  [[nodiscard]] bool native() const override { return false; }

  [[nodiscard]] std::optional<std::string> refusal(const Graph& /*graph*/, const Node& node) const override {
    return node.call < 0 ? std::optional("the host has no function for it") : std::nullopt;
  }

  void rewrite(Graph& /*graph*/, int /*self*/) const override {}

  [[nodiscard]] bool rounds_input(const Graph& /*graph*/, const Node& /*node*/,
                                  size_t /*input*/) const override {
    return true;
  }

  [[nodiscard]] Requirements requirements(const Site& site) const override {
    Requirements result;
    for (size_t i = 0; i < site.inputs.size(); ++i) {
      result.inputs.push_back(
          {site.graph.dtype(site.node.inputs[i]), Requirement::Form::kAny, order_of(site.inputs[i])});
      if (site.node.op != Op::kAttention || i > 2) continue;
      // PyTorch's flash attention takes nothing else, and its plain one is several times slower.
      Requirement& heads = result.inputs.back();
      heads.form = Requirement::Form::kUnitStride;
      std::stable_partition(heads.order.begin(), heads.order.end(), [](int64_t dim) { return dim != 3; });
    }
    const bool is_product = site.node.op == Op::kLinear || site.node.op == Op::kMatmul;
    for (const ValueId id : site.node.outputs) {
      // PyTorch's other operators mostly keep their input's order, so this makes the copy back a plain one.
      const size_t rank = site.graph.shape(id).size();
      const bool follows = !is_product && !result.inputs.empty() && result.inputs[0].order.size() == rank;
      result.outputs.push_back({site.graph.dtype(id), Requirement::Form::kAny,
                                follows ? result.inputs[0].order : natural_order(rank)});
    }
    return result;
  }

  [[nodiscard]] std::unique_ptr<Kernel> prepare(const Site& site) const override {
    return site.node.call < 0 ? make_definition_call(site) : std::make_unique<HostCall>(site, site.node.call);
  }
};

}  // namespace

std::unique_ptr<Backend> make_host_backend() { return std::make_unique<HostBackend>(); }

std::unique_ptr<Kernel> make_definition_call(const Site& site) {
  return std::make_unique<HostCall>(site, -1 - (&site.node - site.graph.nodes.data()));
}

}  // namespace stretto

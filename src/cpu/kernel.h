// What all CPU kernels share.
#pragma once

#include <memory>
#include <vector>

#include "base/math.h"
#include "cpu/microkernels.h"
#include "runtime/site.h"

namespace stretto::cpu {

/// The machine that a plan is made for.
struct Target {
  const Microkernels& micro;
  std::shared_ptr<KeptWeights> kept;
  Precision precision = Precision::kExact;
  int threads = 1;
  int64_t cache_bytes = 0;  ///< one core's level 2 cache
  bool has_onednn = false;  ///< see PlanOptions

  /// Enough tasks that threads of unequal speed still finish together.
  [[nodiscard]] int64_t wanted_tasks() const { return threads == 1 ? 1 : int64_t{8} * threads; }
};

/// How the CPU runs one kind of node.
struct Operation {
  /// May be null, if it takes every node whose values are non-empty floats.
  std::optional<std::string> (*refusal)(const Graph&, const Node&);
  Requirements (*requirements)(const Site&);
  std::unique_ptr<Kernel> (*prepare)(const Site&, const Target&);
  /// Whether its kernel multiplies that input of the node in 16 bits or fewer. Null for never.
  bool (*rounds_input)(const Graph&, const Node&, size_t input, const Target&) = nullptr;
};

template <class Concrete>
std::unique_ptr<Kernel> prepare_as(const Site& site, const Target& target) {
  return std::make_unique<Concrete>(site, target);
}

/// A piece of a kernel's workspace, possibly one copy for each thread.
struct Scratch {
  int64_t offset = 0;
  int64_t stride = 0;

  template <class Element = float>
  [[nodiscard]] Element* in(const Launch& launch, int thread = 0) const {
    return reinterpret_cast<Element*>(launch.workspace + offset + thread * stride);
  }
};

class Workspace {
 public:
  /// Floats, or any other 32-bit words.
  Scratch reserve(int64_t floats, int copies = 1);
  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

/// A refusal for a large node that would use only `lanes` of each vector, which PyTorch does faster.
std::optional<std::string> refuse_if_few_lanes(const Graph& graph, const Node& node, int64_t lanes);

/// Float32 rows whose columns are the last dimension of `order`.
Requirement rows_in(Dims order);
/// Dense float32 for every input, and rows for every output: the start for most kernels.
Requirements float_requirements(const Site& site);
/// How a computed value of this dtype is held: half types stay wide between kernels, unless the planner
/// finds that all their readers round them.
DType stored_as(DType dtype);
/// The distance between channels-last rows.
int64_t pixel_pitch(const Layout& layout);

/// Rows for one task of a kernel that streams through memory.
int64_t rows_per_task(int64_t cols);

}  // namespace stretto::cpu

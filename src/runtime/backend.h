#pragma once

#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/workers.h"
#include "stretto/graph.h"
#include "stretto/plan.h"

namespace stretto {

/// What an accelerator loads at once, in bytes. Its buffers start at multiples of this.
inline constexpr int64_t kVectorBytes = 16;

/// What a kernel needs of one operand's layout. An input that does not meet it is copied first.
struct Requirement {
  enum class Form : uint8_t {
    kAny,
    kUnitStride,  ///< the last dimension in `order` is contiguous
    kRows,        ///< and all the others merge into one, with any pitch
    kDense,       ///< and there are no gaps
  };

  DType dtype = DType::kFloat32;  ///< as stored; float16 and bfloat16 values may be held as float32
  Form form = Form::kAny;
  Dims order;            ///< also the order in which a new buffer is laid out
  bool aligned = false;  ///< every row starts at a multiple of kVectorBytes, which its length must allow
  /// For an output: the kernel can also write it as float16 or bfloat16, if that is the value's own type.
  bool may_be_half = false;

  [[nodiscard]] bool met_by(const Layout& layout, int64_t offset = 0) const;
};

struct Requirements {
  std::vector<Requirement> inputs;
  std::vector<Requirement> outputs;
};

/// A node, and the layouts of its operands by position. Outputs are unknown while requirements are asked for.
struct Site {
  const Graph& graph;
  const Node& node;
  std::vector<Layout> inputs{};
  std::vector<Layout> outputs{};
  /// For each input that is a view of a weight, what tells it from all others; else empty.
  std::vector<std::string> identities{};
  /// In bytes from the start of their buffers: of the inputs, then the outputs.
  Dims offsets{};
};

/// The addresses for one run of a kernel.
struct Launch {
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  std::byte* workspace;  ///< aligned to a cache line
  Workers& workers;
  const HostFunction& host;
  void* stream = nullptr;  ///< an accelerator's
};

/// A kernel cannot do its work. From `Backend::prepare`, it hands the node's definition to the host.
class KernelFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A node prepared for fixed layouts.
class Kernel {
 public:
  struct Facts {
    std::string name;
    std::string detail{};
    int64_t workspace_bytes = 0;
    double saved_flops = 0;  ///< against the plain definition
    int64_t tasks = 1;
  };

  virtual ~Kernel() = default;
  [[nodiscard]] virtual Facts facts() const = 0;
  virtual void run(const Launch& launch) const = 0;
};

/// One way to compute nodes. Views and concatenations never reach a back end: they are matters of layout.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual bool native() const = 0;
  /// Why it does not take the node, or nothing if it does.
  [[nodiscard]] virtual std::optional<std::string> refusal(const Graph& graph, const Node& node) const = 0;
  /// Fuses and rewrites the nodes whose `backend` is `self`. It must take every node that this makes.
  virtual void rewrite(Graph& graph, int self) const = 0;
  /// Whether the node's kernel loses nothing if that input, of a half type, is stored as such.
  [[nodiscard]] virtual bool rounds_input(const Graph& /*graph*/, const Node& /*node*/,
                                          size_t /*input*/) const {
    return false;
  }
  [[nodiscard]] virtual Requirements requirements(const Site& site) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Kernel> prepare(const Site& site) const = 0;
};

using Backends = std::vector<std::unique_ptr<Backend>>;

/// Gives the node to the first back end that takes it, noting the refusals before that.
void assign_backend(const Backends& backends, const Graph& graph, Node& node);

/// Hands nodes to the HostFunction of the run, which for Python calls PyTorch's operators.
std::unique_ptr<Backend> make_host_backend();
/// Has the host compute the node by its definition, whatever its `call`.
std::unique_ptr<Kernel> make_definition_call(const Site& site);

/// Makes plans for any list of back ends, which are in order of preference.
struct Planner {
  Backends backends;
  Workers::Team team{};
  bool on_accelerator = false;

  [[nodiscard]] Plan plan(Graph graph) const;
};

}  // namespace stretto

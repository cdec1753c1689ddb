#pragma once

#include <optional>

#include "cpu/attention/decode.h"
#include "cpu/attention/int8_gate.h"

namespace stretto::cpu {

/// Gives the sequences with few queries to the decoding kernel, and the others to the flash kernel.
class Router {
 public:
  /// It takes only dtypes and strides from `keys`.
  Router(const Target& target, Flash::Problem problem, const StoredKeys& keys, Workspace& workspace);

  /// `operands.keys` is `keys`.
  void run(const Launch& launch, const Flash::Operands& operands, const StoredKeys& keys) const;
  [[nodiscard]] int64_t tasks() const;
  /// For a step's detail.
  [[nodiscard]] std::string suffix() const;

 private:
  std::optional<Decoder> decoder_;
  std::optional<Flash> flash_;
  /// At Precision::kInt8, for the heads that the gate keeps from int8.
  std::optional<Int8Gate> gate_;
  std::optional<Flash> wider_;
};

}  // namespace stretto::cpu

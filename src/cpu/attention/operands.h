// Checks of what the attention API is given. Each throws InvalidArgument.
#pragma once

#include <string_view>
#include <vector>

#include "base/checks.h"
#include "cpu/attention/attention_kernel.h"
#include "stretto/attention.h"

namespace stretto::cpu {

/// `dimensions` is for the message, such as "[batch, heads]". Also checks that the view makes sense at all.
void require_rank(std::string_view name, const TensorView& view, size_t rank, std::string_view dimensions);
void require_floats(std::string_view name, const TensorView& view);
void require_shape(std::string_view name, const TensorView& view, const Dims& shape);
/// Of floats, with contiguous rows, and no elements that coincide.
void require_writable(std::string_view name, const TensorView& view, const Dims& shape);
void require_lse(std::string_view name, const TensorView& view, const Dims& shape);
Layout require_broadcast(std::string_view name, const TensorView& view, const Dims& shape);
/// Offsets that rise from 0 to `total`.
void require_starts(std::string_view name, std::span<const int64_t> starts, int64_t total);

struct AttentionSizes {
  int64_t batch;
  int64_t heads;
  int64_t key_heads;
  int64_t queries;
  int64_t keys;
  Scoring scoring;

  [[nodiscard]] bool is_empty() const { return batch == 0 || heads == 0 || queries == 0; }
};

AttentionSizes check_operands(const attention::Operands& operands);

/// Options as the kernels take them.
struct CheckedOptions {
  attention::Window window;  ///< causality included
  std::vector<float> sinks;  ///< empty for none
};

/// All but the mask.
CheckedOptions check_options(const attention::Options& options, int64_t heads);

}  // namespace stretto::cpu

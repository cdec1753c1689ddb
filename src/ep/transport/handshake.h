// How ranks find each other, through the caller's all-gather.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "stretto/ep.h"

namespace stretto::ep {

using Fields = std::vector<std::string>;

/// Runs `step` on every rank and returns what each has made, which must be `count` fields. If it throws on
/// any rank, it throws on all: Unavailable if that is all that was thrown, or else the rank's own error or
/// RankError.
std::vector<Fields> together(const AllGather& all_gather, size_t count, const std::function<Fields()>& step);

}  // namespace stretto::ep

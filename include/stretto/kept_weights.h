#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace stretto {

/// Converted copies of weights that their owner promises not to change. Plans that share this object share
/// the copies, which they find by `Port::weight` and never check.
class KeptWeights {
 public:
  /// The copy under `key`. If there is none yet, `fill` writes its `bytes`, aligned to a cache line.
  const std::byte* get(const std::string& key, int64_t bytes, const std::function<void(std::byte*)>& fill);
  [[nodiscard]] int64_t bytes() const;
  /// The key of a weight's copy begins with its `Port::weight`.
  [[nodiscard]] std::vector<std::string> keys() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const std::byte>> copies_;
  int64_t bytes_ = 0;
};

}  // namespace stretto

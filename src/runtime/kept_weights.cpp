#include "stretto/kept_weights.h"

#include "platform/memory.h"

namespace stretto {

const std::byte* KeptWeights::get(const std::string& key, int64_t bytes,
                                  const std::function<void(std::byte*)>& fill) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = copies_.find(key); found != copies_.end()) return found->second.get();
  }
  // Outside the lock, since filling polls for signals, whose handlers may call the model again.
  const auto pages = std::make_shared<Pages>(bytes);
  fill(pages->data());
  const std::scoped_lock lock(mutex_);
  const auto [copy, added] = copies_.try_emplace(key, pages, pages->data());
  if (added) bytes_ += bytes;
  return copy->second.get();
}

std::vector<std::string> KeptWeights::keys() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> all;
  all.reserve(copies_.size());
  for (const auto& [key, copy] : copies_) all.push_back(key);
  return all;
}

int64_t KeptWeights::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

}  // namespace stretto

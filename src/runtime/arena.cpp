#include "runtime/arena.h"

#include <utility>

#include "platform/process.h"

namespace stretto {

ArenaPool::Lease::Lease(ArenaPool& pool, int64_t bytes) : pool_(pool) {
  {
    const std::scoped_lock lock(os::fork_safe_mutex());
    pages_ = std::move(pool_.idle_);
  }
  if (pages_ && pages_->size() >= bytes) return;
  pages_.reset();  // First, so that its memory counts as available.
  pages_ = std::make_unique<Pages>(bytes);
}

ArenaPool::Lease::~Lease() {
  const std::scoped_lock lock(os::fork_safe_mutex());
  if (!pool_.idle_ || pool_.idle_->size() < pages_->size()) std::swap(pool_.idle_, pages_);
}

std::shared_ptr<ArenaPool> ArenaPool::shared() {
  static std::weak_ptr<ArenaPool> current;
  const std::scoped_lock lock(os::fork_safe_mutex());
  std::shared_ptr<ArenaPool> pool = current.lock();
  if (!pool) current = pool = std::make_shared<ArenaPool>();
  return pool;
}

int64_t ArenaPool::release() {
  std::unique_ptr<Pages> pages;
  {
    const std::scoped_lock lock(os::fork_safe_mutex());
    pages = std::move(idle_);
  }
  return pages ? pages->size() : 0;
}

int64_t ArenaPool::idle_bytes() const {
  const std::scoped_lock lock(os::fork_safe_mutex());
  return idle_ ? idle_->size() : 0;
}

}  // namespace stretto

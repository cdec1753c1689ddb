#pragma once

#include <memory>

#include "platform/memory.h"

namespace stretto {

/// Keeps one arena between calls: the largest that was returned. A call that finds it taken, because it is
/// nested or concurrent, gets one of its own.
class ArenaPool {
 public:
  /// An arena for the length of one call.
  class Lease {
   public:
    Lease(ArenaPool& pool, int64_t bytes);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    [[nodiscard]] std::byte* data() const { return pages_->data(); }

   private:
    ArenaPool& pool_;
    std::unique_ptr<Pages> pages_;
  };

  /// The pool of this process; it lives while someone holds it.
  static std::shared_ptr<ArenaPool> shared();

  [[nodiscard]] int64_t idle_bytes() const;
  /// Frees the idle arena, and returns its size.
  int64_t release();

 private:
  std::unique_ptr<Pages> idle_;  ///< under os::fork_safe_mutex
};

}  // namespace stretto

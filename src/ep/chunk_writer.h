// Copies rows into one audience's chunks, through the caches or past them.
//
// A chunk's lines were last held by a reader. If that shares a cache with the writer, plain stores are
// fastest. If it is on another die or socket, each line must first be fetched back, and streaming stores win.
// Threads move and virtual machines hide their dies, so the writer times both ways instead of asking the
// topology.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "ep/arguments.h"
#include "ep/session.h"

namespace stretto::ep {

/// Now and then gives one chunk to the way that is out of favour, and compares it with the chunk before.
class StoreChoice {
 public:
  [[nodiscard]] bool streams() const { return (votes_ > 0) != is_trial(); }

  /// Takes what a row cost in the chunk for which streams() was last asked.
  void record(double cost) {
    if (!is_trial()) {
      last_cost_ = cost;
      ++since_trial_;
      return;
    }
    const double streamed = streams() ? cost : last_cost_;
    const double cached = streams() ? last_cost_ : cost;
    votes_ = std::clamp(votes_ + (streamed < kWinningShare * cached ? 1 : -1), -kMostVotes, kMostVotes);
    since_trial_ = 0;
  }

 private:
  /// A tie goes to the caches, since the reader then need not go to memory.
  static constexpr double kWinningShare = 0.75;
  static constexpr int kMostVotes = 2;
  static constexpr int kChunksIfUnsure = 5;
  static constexpr int kChunksIfSure = 31;

  [[nodiscard]] bool is_trial() const {
    return since_trial_ == (std::abs(votes_) == kMostVotes ? kChunksIfSure : kChunksIfUnsure);
  }

  int votes_ = 0;  // for streaming
  int since_trial_ = 0;
  double last_cost_ = 0;
};

class ChunkWriter {
 public:
  /// A chunk for the network is read by this process, and always stays in the caches.
  void begin(const cpu::RowKernels& kernels, const Audience& audience) {
    kernels_ = &kernels;
    streams_ = audience.gateway < 0 && choice_.streams();
    start_ = Clock::now();
  }

  void copy(std::byte* to, const std::byte* row, int64_t bytes) const {
    streams_ ? kernels_->stream(to, row, bytes) : copy_bytes(to, row, bytes);
  }

  /// Must come before the chunk is sent. `rows` are all that were copied since begin(), to anywhere.
  void end(int64_t rows) {
    if (streams_) kernels_->fence();
    const std::chrono::duration<double> time = Clock::now() - start_;
    if (rows > 0) choice_.record(time.count() / static_cast<double>(rows));
  }

 private:
  StoreChoice choice_;
  const cpu::RowKernels* kernels_ = nullptr;
  bool streams_ = false;
  Clock::time_point start_;
};

}  // namespace stretto::ep

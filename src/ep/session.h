// What a buffer knows of the other ranks from call to call, and the messages that no call has taken yet.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "cpu/rows/rows.h"
#include "ep/outputs.h"
#include "ep/transport/mesh.h"

namespace stretto::ep {

using sys::Clock;

/// The ranks that one message reaches: those of this host, or those that `gateway` passes it to.
struct Audience {
  std::vector<int> ranks;
  int gateway = -1;  ///< none on this host
};

/// A call's number with each rank; 0 for those that are left out.
using CallNumbers = std::vector<uint64_t>;

class Session {
 public:
  Session(int rank, const AllGather& all_gather, const Options& options);

  [[nodiscard]] int rank() const { return mesh.rank(); }
  [[nodiscard]] int size() const { return mesh.size(); }
  /// False in a forked child, which must send nothing.
  [[nodiscard]] bool is_in_its_process() const;
  /// Throws InvalidArgument if it has been closed, or this is such a child.
  void require_open() const;

  void set_mask(int rank, bool masked);
  [[nodiscard]] std::vector<bool> masks();
  void close();

  const Options options;
  /// Unique in this process.
  const uint64_t id;
  Mesh mesh;
  const cpu::RowKernels& kernels;
  const Outputs outputs;
  /// Other hosts come first, since their messages take longer. With `shrink`, no rank depends on a gateway.
  const std::vector<Audience> by_host;
  const std::vector<Audience> by_rank;

  /// A buffer for zero-copy combines, which is free when the lease has run out.
  struct CombineBuffer {
    BlockPtr block;
    Layout layout;
    std::weak_ptr<void> lease;
  };
  /// These two belong to the thread that starts calls.
  std::vector<CombineBuffer> used_combine_buffers;
  std::optional<CombineBuffer> next_combine_buffer;

 private:
  friend class Exchange;

  struct Peer {
    uint64_t next_call = 1;
    std::vector<Message> inbox;
    Clock::time_point heard_at;  // its last notice that it is waiting
    bool masked = false;
    bool given_up = false;            // for good
    std::optional<uint64_t> left_at;  // the call of its goodbye
    std::string loss;
    Clock::time_point lost_at;
  };

  // All of these need the lock.
  /// Sorts what has arrived into the inboxes.
  void collect();
  /// Drops the messages of calls that are over.
  void sweep(int source);
  void give_up(int rank);
  void look_for_losses(Clock::time_point now);
  void notify(int rank, Kind kind, uint64_t call, const std::string& text = {});

  const int64_t process_;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::vector<const CallNumbers*> open_;
  std::vector<Message> arrivals_;
  /// A rank has died or left. The others may have learnt that in different calls, and be out of step, so
  /// later calls throw this before they send an opening.
  std::optional<RankError> lasting_fault_;
};

}  // namespace stretto::ep

// One call's messages, its waits, and what happens when a rank fails in it.
//
// A call first sends an opening to every rank, without waiting, and ends only when it has all of theirs. So
// every rank sees any disagreement. Throughput mode then streams chunks, a few at a time.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "ep/session.h"
#include "ep/signature.h"

namespace stretto::ep {

enum class Step : uint8_t { kStuck, kMoved, kDone };

class Exchange {
 public:
  /// The chunks that a stream keeps in flight.
  static constexpr int64_t kWindow = 4;
  /// Where an opening's own content starts.
  static constexpr int64_t kBody = sizeof(Signature);

  /// Takes the next call's number, even if the call then fails, so that the ranks stay in step.
  explicit Exchange(std::shared_ptr<Session> session);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  /// Runs `work`. If that throws, the other ranks are told, and the call is over.
  template <class Work>
  void guard(Work work) {
    try {
      work();
    } catch (...) {
      abort(std::current_exception());
      throw;
    }
  }
  void abort(const std::exception_ptr& error) noexcept;

  /// `subjects` are the numbers of the dispatch whose routing this call follows, if any. A call that
  /// `streams` leaves the others waiting if it is dropped.
  void begin(const Signature& signature, const std::vector<Audience>& audiences, const CallNumbers* subjects,
             bool streams);
  [[nodiscard]] const CallNumbers& numbers() const { return numbers_; }
  [[nodiscard]] const std::vector<Audience>& audiences() const { return *audiences_; }
  /// With `shrink`, a rank may drop out at any step.
  [[nodiscard]] bool takes_part(int rank) const { return !sources_[rank].dropped; }

  [[nodiscard]] BlockPtr allocate(int64_t bytes) const { return session_->mesh.host().allocate(bytes); }
  /// Writes the signature at the start of the block, and sends it.
  void open(size_t audience, const BlockPtr& block);
  /// Sends openings that hold no more than these bytes.
  void open_all(const std::vector<std::byte>& body = {});
  /// Chunks reach all of an audience but this rank.
  void send(size_t audience, const BlockPtr& chunk);

  // Those of these that fail note whom the call is waiting for.
  bool has_room(size_t audience);
  bool has_all_openings();
  const Message* chunk(int source);

  [[nodiscard]] const Message& opening(int source) const { return sources_[source].opening; }
  void release_chunk(int source);
  /// The part of a message, or else RankError.
  template <class T = std::byte>
  const T* read(const Message& message, int64_t offset, int64_t count = 1) const {
    const bool sane = count >= 0 && count <= kMaxElements && offset % alignof(T) == 0;
    const std::byte* data = sane ? message.at(offset, count * sizeof(T)) : nullptr;
    expect(data != nullptr, message.envelope.source);
    return reinterpret_cast<const T*>(data);
  }
  /// Throws RankError unless what came from that rank is sound.
  static void expect(bool sound, int source) {
    if (!sound) reject(source);
  }

  /// Calls `step`, and waits for messages whenever that is stuck, until it is done.
  void run(const std::function<Step()>& step, const Observer& observer);
  /// Ends a call that has worked.
  void finish() { streams_ = false; }
  /// Adds the nanoseconds waited for each rank.
  void add_waits(int64_t* totals) const;

 private:
  struct Source {
    bool dropped = false;
    bool opened = false;
    bool awaited = false;
    Message opening;
    std::vector<Message> chunks;
    int64_t credits = 0;
    Clock::duration waited{};
  };
  struct Stream {
    int64_t sent = 0;
    std::vector<BlockPtr> unread;
  };

  [[noreturn]] static void reject(int source);
  [[noreturn]] void throw_abort(const Message& notice);
  /// Needs the session's lock.
  [[noreturn]] void fail(const RankError& error, bool for_good);
  void post(const Audience& audience, Kind kind, const BlockPtr& block);
  void gather();
  void take(Message message);
  void idle(uint32_t rings) const;
  void check_ranks(Clock::time_point now, Clock::time_point stuck_since);
  [[nodiscard]] std::vector<int> awaited() const;

  std::shared_ptr<Session> session_;
  CallNumbers numbers_;
  Signature signature_;
  const std::vector<Audience>* audiences_ = nullptr;
  CallNumbers subjects_;
  std::vector<Source> sources_;
  std::vector<Stream> streams_by_audience_;
  bool streams_ = false;
  bool aborted_ = false;
  bool disagrees_ = false;
  bool for_good_ = false;
  int64_t bytes_sent_ = 0;
  Clock::time_point notified_at_;
};

/// A call between its start and the end of its wait.
class Operation {
 public:
  explicit Operation(std::shared_ptr<Session> owner) : session(*owner), exchange(std::move(owner)) {}
  virtual ~Operation() = default;

  /// Does some of what can be done without waiting.
  virtual Step step() = 0;

  Session& session;
  Exchange exchange;
};

}  // namespace stretto::ep

#include "ep/exchange.h"

#include <thread>

#include "base/text.h"
#include "ep/arguments.h"

namespace stretto::ep {
namespace {

using namespace std::chrono_literals;

// Waking from a sleep takes tens of microseconds, so a waiter first looks for a while. It yields as it does,
// since the rank that it waits for may need this core.
constexpr auto kSpinTime = 200us;
constexpr int kLooksPerYield = 256;
constexpr auto kTick = 50ms;
// What a lost rank sent last may still be passing through a gateway. One that has sent all that this call
// needs may simply have exited, so it counts only if the call stays stuck.
constexpr auto kGrace = 200ms;
constexpr auto kGraceIfNotNeeded = 2s;
constexpr size_t kMostText = 1000;
constexpr size_t kMostRanksNamed = 16;

}  // namespace

Exchange::Exchange(std::shared_ptr<Session> session)
    : session_(std::move(session)), numbers_(session_->size()), sources_(session_->size()) {
  session_->require_open();
  const std::lock_guard lock(session_->mutex_);
  for (int rank = 0; rank < session_->size(); ++rank) {
    Session::Peer& peer = session_->peers_[rank];
    sources_[rank].dropped = rank != session_->rank() && (peer.masked || peer.given_up);
    if (takes_part(rank)) numbers_[rank] = peer.next_call++;
  }
  session_->open_.push_back(&numbers_);
}

Exchange::~Exchange() {
  if (!session_->is_in_its_process()) {
    // The parent is still to read its messages.
    static_cast<void>(new (std::nothrow) std::vector(std::move(sources_)));
    return;  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
  }
  if (streams_) abort(std::make_exception_ptr(std::runtime_error("it never waited for it")));
  const std::lock_guard lock(session_->mutex_);
  std::erase(session_->open_, &numbers_);
  for (int rank = 0; rank < session_->size(); ++rank) session_->sweep(rank);
}

// An abort says in text whether the fault is for good, how many ranks are at fault, which they are, and what
// happened. None are in a disagreement.
void Exchange::abort(const std::exception_ptr& error) noexcept {
  if (std::exchange(aborted_, true) || !session_->is_in_its_process()) return;
  try {
    std::string text = message("1 ", session_->rank(), " rank ", session_->rank(), " gave up the call");
    try {
      std::rethrow_exception(error);
    } catch (const RankError& failure) {
      text = message(failure.ranks.size(), " ");
      for (const int rank : failure.ranks) text += message(rank, " ");
      text += failure.what();
    } catch (const std::logic_error& failure) {
      text = disagrees_ ? message("0 ", failure.what()) : message(text, ": ", failure.what());
    } catch (const std::runtime_error& failure) {
      text += message(": ", failure.what());
    } catch (...) {
      text += ": it was interrupted";
    }
    text.insert(0, for_good_ ? "1 " : "0 ");
    const std::lock_guard lock(session_->mutex_);
    for (int rank = 0; rank < session_->size(); ++rank) {
      if (rank != session_->rank() && takes_part(rank))
        session_->notify(rank, Kind::kAbort, numbers_[rank], text);
    }
  } catch (...) {  // with no memory for the notice, the others' deadlines remain
    return;
  }
}

void Exchange::throw_abort(const Message& notice) {
  std::istringstream in(std::string(read<char>(notice, 0, notice.bytes), notice.bytes));
  bool for_good = false;
  int count = -1;
  in >> for_good >> count;
  expect(count >= 0 && count <= session_->size(), notice.envelope.source);
  std::vector<int> ranks(count);
  for (int& rank : ranks) expect(in >> rank && rank >= 0 && rank < session_->size(), notice.envelope.source);
  std::string text;
  std::getline(in >> std::ws, text, '\0');
  text = printable(text.substr(0, kMostText));
  disagrees_ = ranks.empty();
  if (disagrees_) throw InvalidArgument(text);
  fail(RankError(text, ranks), for_good);
}

void Exchange::fail(const RankError& error, bool for_good) {
  for_good_ = for_good;
  if (for_good && !session_->lasting_fault_) session_->lasting_fault_ = error;
  throw RankError(error);
}

void Exchange::reject(int source) {
  throw RankError(message("rank ", source, " sent a malformed message"), {source});
}

void Exchange::begin(const Signature& signature, const std::vector<Audience>& audiences,
                     const CallNumbers* subjects, bool streams) {
  {
    const std::lock_guard lock(session_->mutex_);
    if (const std::optional<RankError>& fault = session_->lasting_fault_) fail(*fault, true);
  }
  signature_ = signature;
  audiences_ = &audiences;
  if (subjects != nullptr) subjects_ = *subjects;
  streams_ = streams;
  if (streams) streams_by_audience_.resize(audiences.size());
}

void Exchange::post(const Audience& audience, Kind kind, const BlockPtr& block) {
  const bool spread = audience.gateway >= 0 && audience.ranks.size() > 1;
  for (const int rank : audience.ranks) {
    if (!takes_part(rank) || (spread && rank != audience.gateway) ||
        (kind == Kind::kChunk && rank == session_->rank()))
      continue;
    const uint64_t subject = subjects_.empty() ? 0 : subjects_[rank];
    session_->mesh.send(rank, {.call = numbers_[rank], .subject = subject, .kind = kind, .spread = spread},
                        block);
  }
  bytes_sent_ += block->bytes;
}

void Exchange::open(size_t audience, const BlockPtr& block) {
  std::memcpy(block->data(), &signature_, sizeof signature_);
  post(audiences()[audience], Kind::kOpening, block);
}

void Exchange::open_all(const std::vector<std::byte>& body) {
  for (size_t audience = 0; audience < audiences().size(); ++audience) {
    const BlockPtr block = allocate(kBody + std::ssize(body));
    copy_bytes(block->data() + kBody, body.data(), std::ssize(body));
    open(audience, block);
  }
}

void Exchange::send(size_t audience, const BlockPtr& chunk) {
  post(audiences()[audience], Kind::kChunk, chunk);
  Stream& stream = streams_by_audience_[audience];
  ++stream.sent;
  if (audiences()[audience].gateway < 0) stream.unread.push_back(chunk);
}

bool Exchange::has_room(size_t audience) {
  const Audience& to = audiences()[audience];
  Stream& stream = streams_by_audience_[audience];
  if (to.gateway >= 0) {
    if (!takes_part(to.gateway) || stream.sent - sources_[to.gateway].credits < kWindow) return true;
    for (const int rank : to.ranks) sources_[rank].awaited = true;
    return false;
  }
  const auto owes = [&](int rank, const BlockPtr& block) {
    return takes_part(rank) && block->is_unread_by(session_->mesh.placement().slot[rank]);
  };
  std::erase_if(stream.unread, [&](const BlockPtr& block) {
    return std::none_of(to.ranks.begin(), to.ranks.end(), [&](int rank) { return owes(rank, block); });
  });
  if (std::ssize(stream.unread) < kWindow) return true;
  for (const int rank : to.ranks) sources_[rank].awaited |= owes(rank, stream.unread.front());
  return false;
}

bool Exchange::has_all_openings() {
  bool all = true;
  for (Source& source : sources_) {
    if (source.dropped || source.opened) continue;
    source.awaited = true;
    all = false;
  }
  return all;
}

const Message* Exchange::chunk(int source) {
  Source& from = sources_[source];
  from.awaited |= from.chunks.empty();
  return from.chunks.empty() ? nullptr : &from.chunks.front();
}

void Exchange::release_chunk(int source) { sources_[source].chunks.erase(sources_[source].chunks.begin()); }

void Exchange::gather() {
  require(!session_->closed_, "this buffer has been destroyed");
  const std::lock_guard lock(session_->mutex_);
  session_->collect();
  for (int rank = 0; rank < session_->size(); ++rank) {
    Session::Peer& peer = session_->peers_[rank];
    sources_[rank].awaited = false;
    if (session_->options.shrink && takes_part(rank) && peer.left_at <= numbers_[rank] && peer.left_at)
      session_->give_up(rank);
    sources_[rank].dropped |= peer.given_up;
    for (size_t i = 0; takes_part(rank) && i < peer.inbox.size();) {
      if (peer.inbox[i].envelope.call != numbers_[rank]) {
        ++i;
        continue;
      }
      Message message = std::move(peer.inbox[i]);
      peer.inbox.erase(peer.inbox.begin() + static_cast<std::ptrdiff_t>(i));
      take(std::move(message));
    }
  }
}

void Exchange::take(Message arrived) {
  const int rank = arrived.envelope.source;
  Source& source = sources_[rank];
  switch (arrived.envelope.kind) {
    case Kind::kOpening: {
      expect(!source.opened, rank);
      const Signature theirs = *read<Signature>(arrived, 0);
      disagrees_ = true;
      require_agreement(signature_, theirs, session_->rank(), rank);
      require(arrived.envelope.subject == (subjects_.empty() ? 0 : subjects_[rank]),
              "ranks must pass handles of the same dispatch; got a stale one on rank ",
              subjects_.empty() || arrived.envelope.subject < subjects_[rank] ? rank : session_->rank());
      disagrees_ = false;
      source.opening = std::move(arrived);
      source.opened = true;
      return;
    }
    case Kind::kChunk:
      expect(source.opened, rank);
      source.chunks.push_back(std::move(arrived));
      return;
    case Kind::kCredit: ++source.credits; return;
    default: throw_abort(arrived);
  }
}

std::vector<int> Exchange::awaited() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < session_->size(); ++rank) {
    if (sources_[rank].awaited && takes_part(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Exchange::idle(uint32_t rings) const {
  Bell& bell = session_->mesh.host().bell();
  for (const Clock::time_point end = Clock::now() + kSpinTime; Clock::now() < end;
       std::this_thread::yield()) {
    for (int look = 0; look < kLooksPerYield; ++look) {
      if (bell.rings() != rings) return;
    }
  }
  bell.sleep(rings, kTick);
}

void Exchange::check_ranks(Clock::time_point now, Clock::time_point stuck_since) {
  Session& session = *session_;
  const std::chrono::duration<double> timeout(session.options.timeout);
  const std::lock_guard lock(session.mutex_);
  session.mesh.host().tidy();
  session.look_for_losses(now);
  // A rank that is waiting says so. The blame then falls on the one that it waits for.
  const bool notify = now - std::max(notified_at_, stuck_since) > timeout / 4;
  if (notify) notified_at_ = now;

  std::vector<int> ranks;
  std::string text;
  bool for_good = false;
  for (int rank = 0; rank < session.size(); ++rank) {
    if (rank == session.rank() || !takes_part(rank)) continue;
    if (notify) session.notify(rank, Kind::kWaiting, 0);
    const Session::Peer& peer = session.peers_[rank];
    const bool needed = sources_[rank].awaited;
    const bool lost = !peer.loss.empty() && !peer.left_at && now - peer.lost_at > kGrace;
    std::string fault;
    if (peer.left_at && *peer.left_at <= numbers_[rank]) {
      fault = "has destroyed its buffer";
      for_good = true;
    } else if (lost && (needed || (!session.options.shrink && now - stuck_since > kGraceIfNotNeeded))) {
      fault = peer.loss;
      for_good = true;
    } else if (needed &&
               (now - std::max(stuck_since, peer.heard_at) > timeout || now - stuck_since > 3 * timeout)) {
      fault = message("has not answered within the timeout of ", timeout.count(), " s");
    }
    if (fault.empty()) continue;
    if (ranks.size() < kMostRanksNamed) text += message(ranks.empty() ? "" : "; ", "rank ", rank, " ", fault);
    ranks.push_back(rank);
  }
  if (ranks.empty()) return;
  if (session.options.shrink) {
    for (const int rank : ranks) session.give_up(rank);
    session.mesh.host().bell().ring();
    return;
  }
  // A rank that has left may have done so because another was lost, so that one is named too.
  for (int rank = 0; rank < session.size(); ++rank) {
    const Session::Peer& peer = session.peers_[rank];
    if (peer.loss.empty() || peer.left_at || std::find(ranks.begin(), ranks.end(), rank) != ranks.end())
      continue;
    if (ranks.size() < kMostRanksNamed) text += message("; rank ", rank, " ", peer.loss);
    ranks.push_back(rank);
  }
  fail(RankError(text, ranks), for_good);
}

void Exchange::run(const std::function<Step()>& step, const Observer& observer) {
  session_->require_open();
  Clock::time_point now = Clock::now();
  Clock::time_point stuck_since = now;
  Clock::time_point ticked = now;
  const auto record = [&](std::vector<int> ranks) {
    const Clock::time_point start = std::exchange(now, Clock::now());
    std::vector<Span>* spans = observer.spans;
    if (spans == nullptr) return;
    if (spans->empty() || spans->back().ranks != ranks) spans->push_back({start, now, std::move(ranks)});
    spans->back().end = now;
    spans->back().bytes_sent += std::exchange(bytes_sent_, 0);
  };
  for (bool first = true;; first = false) {
    const uint32_t rings = session_->mesh.host().bell().rings();
    gather();
    const Step result = step();
    if (first || result != Step::kStuck) record({});
    if (result == Step::kDone) return;
    // Time in which this process was stopped itself counts against no one.
    if (result == Step::kMoved || now - ticked > 20 * kTick) stuck_since = now;
    if (now - ticked >= kTick) {
      ticked = now;
      if (observer.poll) observer.poll();
      if (result == Step::kStuck) check_ranks(now, stuck_since);
    }
    if (result == Step::kMoved) continue;
    idle(rings);
    const Clock::time_point before = now;
    record(observer.spans != nullptr ? awaited() : std::vector<int>());
    for (Source& source : sources_) {
      if (source.awaited) source.waited += now - before;
    }
  }
}

void Exchange::add_waits(int64_t* totals) const {
  for (size_t rank = 0; rank < sources_.size(); ++rank)
    totals[rank] += std::chrono::nanoseconds(sources_[rank].waited).count();
}

void Pending::wait(const Observer& observer) {
  if (const std::shared_ptr<Operation> operation = std::move(operation_)) {
    Exchange& exchange = operation->exchange;
    exchange.guard([&] { exchange.run([&] { return operation->step(); }, observer); });
    exchange.finish();
  }
}

}  // namespace stretto::ep

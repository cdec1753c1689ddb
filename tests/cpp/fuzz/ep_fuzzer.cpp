// Expert parallelism: what the all-gather returns, what the network brings, and the tensors of each call.

#include <cmath>
#include <cstring>

#include "ep/exchange.h"
#include "fuzz/mirror.h"
#include "fuzz/tensors.h"

namespace stretto::fuzz {
namespace {

using namespace ep;

enum class Fault : uint8_t { kNone, kHandshake, kArguments, kFrames, kMessages, kMoreMessages };

template <class T>
void damage_word(Input& input, std::string& message, int64_t begin, int64_t end) {
  const int64_t words = (end - begin) / int64_t{sizeof(T)};
  if (words <= 0) return;
  char* at = &message[begin + (input.one_in(3) ? 0 : input.pick(0, words - 1)) * sizeof(T)];
  T word = 0;
  std::memcpy(&word, at, sizeof word);
  word = static_cast<T>(input.wrong(word));
  std::memcpy(at, &word, sizeof word);
}

/// Rank 0 and its mirror image. Each token's choices come in pairs, one for each rank, so that what it sends
/// is also what a real rank 1 could send.
class Pair {
 public:
  explicit Pair(Input& input)
      : input_(input),
        fault_(static_cast<Fault>(input.pick(0, 5))),
        tokens_(input.pick(0, 9)),
        hidden_(input.one_of({0, 1, 19, 128, 130})),
        local_(input.pick(1, 3)),
        topk_(2 * input.pick(1, 2)),
        dtype_(static_cast<DType>(input.pick(0, 2))) {
    for (int64_t pair = 0; pair < std::max<int64_t>(tokens_, 1) * topk_ / 2; ++pair) {
      const int64_t expert = input.pick(-1, local_ - 1);
      choices_.push_back(static_cast<double>(expert));
      choices_.push_back(static_cast<double>(expert < 0 ? -1 : expert + local_));
    }
    tamper = [this](std::string& message) { return pass(message); };
  }

  void run() {
    std::optional<Buffer> buffer;
    attempt([&] {
      const AllGather all_gather = [this](const std::string& mine) { return gather(mine); };
      buffer.emplace(0, all_gather, Options{.network_bytes = input_.pick(0, 1), .shrink = input_.one_in(4)});
    });
    for (int64_t calls = input_.pick(1, 3); buffer && calls > 0; --calls) {
      attempt([&] { input_.flip() ? throughput(*buffer) : low_latency(*buffer); });
      if (input_.one_in(4)) attempt([&] { buffer->barrier(); });
    }
  }

 private:
  void attempt(const std::function<void()>& call) const {
    try {
      call();
    } catch (const InvalidArgument& error) {
      expect(harmed_, "a sound call is taken: ", error.what());
    } catch (const IndexOutOfRange& error) {
      expect(harmed_ && fault_ == Fault::kArguments, "only the caller has indices: ", error.what());
    } catch (const RankError& error) {
      expect(harmed_ && !error.ranks.empty(), "a rank is blamed, and for a reason: ", error.what());
    } catch (const Unavailable& error) {
      expect(harmed_ && fault_ == Fault::kHandshake, "only a handshake finds a lack: ", error.what());
    } catch (const OutOfMemory& error) {
      expect(harmed_, "a small call fits: ", error.what());
    } catch (const Stuck&) {
      expect(harmed_, "a sound call ends");
    }
  }

  bool strikes(Fault fault, int64_t one_in) {
    const bool now = fault_ == fault && input_.one_in(one_in);
    harmed_ |= now;
    return now;
  }

  std::vector<std::string> gather(const std::string& mine) {
    std::vector<std::string> all = {mine, mine};
    if (const size_t at = mine.find("1:04:here"); at != std::string::npos)
      all[1].replace(at, 9, "1:15:there");
    if (strikes(Fault::kHandshake, 3)) input_.damage(input_.among(all));
    if (strikes(Fault::kHandshake, 12)) all.resize(input_.pick(0, 3), mine);
    return all;
  }

  int pass(std::string& message) {
    constexpr int64_t kFrame = sizeof(Frame);
    if (strikes(Fault::kFrames, 8)) return input_.flip() ? 0 : 2;
    if (strikes(Fault::kFrames, 8)) damage_word<int8_t>(input_, message, 0, offsetof(Frame, unused));
    if (strikes(Fault::kFrames, 8))
      message[offsetof(Frame, envelope) + offsetof(Envelope, kind)] = static_cast<char>(input_.pick(0, 6));
    if (!strikes(Fault::kMessages, 4) && !strikes(Fault::kMoreMessages, 2)) return 1;

    Frame frame;
    std::memcpy(&frame, message.data(), kFrame);
    // Damage to a signature is found at once, so most goes to the starts of the lines after it.
    const int64_t line = frame.envelope.kind == Kind::kOpening && !input_.one_in(8) ? 1 : 0;
    const int64_t begin = kFrame + kCacheLine * (line + input_.pick(0, 2));
    const int64_t end = input_.flip() ? std::ssize(message) : std::min(std::ssize(message), begin + 32);
    switch (input_.pick(0, 4)) {
      case 0: damage_word<int8_t>(input_, message, begin, end); break;
      case 1: damage_word<int32_t>(input_, message, begin, end); break;
      case 2: damage_word<int64_t>(input_, message, begin, end); break;
      case 3: message.resize(kFrame + input_.pick(0, frame.bytes + 8)); break;
      default:
        std::string notice = input_.one_of({"0 1 1 it failed", "0 0 they disagree", "1 2 0 1 both died"});
        input_.damage(notice);
        message.replace(kFrame, std::string::npos, notice);
        frame.envelope.kind = Kind::kAbort;
    }
    frame.bytes = std::ssize(message) - kFrame;
    std::memcpy(message.data(), &frame, kFrame);
    return 1;
  }

  TensorView tensor(DType dtype, const Dims& shape, const std::vector<double>& numbers = {1}) {
    Layout layout{dtype, shape, contiguous_strides(shape)};
    if (strikes(Fault::kArguments, 12)) damage(input_, layout);
    TensorView view = tensors_.make(layout, numbers);
    if (strikes(Fault::kArguments, 60)) view.data = nullptr;
    return view;
  }

  TensorView copy(const TensorView& view) { return tensor(view.layout.dtype, view.layout.shape, read(view)); }
  TensorView topk_idx() { return tensor(DType::kInt64, {tokens_, topk_}, choices_); }
  int64_t number(int64_t usual) { return strikes(Fault::kArguments, 12) ? input_.wrong(usual) : usual; }

  /// All rows were ones. `times` says how often a token's comes back, from the number of its choices.
  void check_sums(const TensorView& sums, const std::function<int64_t(int64_t)>& times) const {
    if (harmed_) return;
    const std::vector<double> got = read(sums);
    for (int64_t i = 0; i < tokens_ * hidden_; ++i) {
      const auto first = choices_.begin() + i / hidden_ * topk_;
      const int64_t wanted = times(topk_ - std::count(first, first + topk_, -1));
      expect(std::abs(got.at(i) - static_cast<double>(wanted)) < 0.1, "a sum is ", wanted, "; got ", got[i]);
    }
  }

  void throughput(Buffer& buffer) {
    const DispatchLayout layout = buffer.layout(topk_idx(), number(2 * local_));
    if (!is_small(layout.tokens_per_expert.layout)) return;
    Dispatch call{{tensor(dtype_, {tokens_, hidden_})},
                  copy(layout.tokens_per_rank),
                  copy(layout.tokens_per_expert),
                  copy(layout.is_token_in_rank)};
    if (input_.flip()) call.x.scales = tensor(DType::kFloat32, {tokens_, 2});
    if (input_.flip()) call.topk_idx = topk_idx();
    if (call.topk_idx && input_.flip()) call.topk_weights = tensor(DType::kFloat32, {tokens_, topk_});
    if (input_.flip()) call.worst_tokens = number(2 * tokens_ + 1);
    Dispatched got = buffer.dispatch(call);
    if (!is_small(got.x.layout)) return;  // padding millions of rows is sound, and slow
    got.pending.wait();
    if (input_.one_in(4)) buffer.replay({tensor(dtype_, {tokens_, hidden_})}, got.route).pending.wait();
    Combine back{copy(got.x)};
    if (got.topk_weights) back.topk_weights = copy(*got.topk_weights);
    if (input_.flip()) back.biases.push_back(tensor(dtype_, {tokens_, hidden_}, {0}));
    Combined sums = buffer.combine(back, got.route);
    sums.pending.wait();
    check_sums(sums.x, [](int64_t chosen) { return chosen > 0 ? 2 : 0; });
  }

  void low_latency(Buffer& buffer) {
    const auto cast = static_cast<Cast>(strikes(Fault::kArguments, 12) ? input_.byte() : input_.pick(0, 3));
    LowLatencyDispatch call{tensor(dtype_, {tokens_, hidden_}), topk_idx(), number(tokens_),
                            number(2 * local_), cast};
    if (input_.flip()) call.received = tensor(DType::kInt32, {local_});
    if (input_.flip()) call.waits = tensor(DType::kInt64, {2});
    LowLatencyDispatched got = buffer.low_latency_dispatch(call);
    got.pending.wait();
    if (!is_small(got.x.layout)) return;
    LowLatencyCombine back{.x = std::nullopt,
                           .topk_idx = topk_idx(),
                           .topk_weights = tensor(DType::kFloat32, {tokens_, topk_}),
                           .logfmt = input_.flip(),
                           .x_lasts = input_.flip()};
    if (input_.one_in(4)) {
      write(buffer.combine_buffer(*got.route, dtype_), {1});
    } else {
      back.x = tensor(dtype_, got.x.layout.shape);
    }
    if (input_.flip()) back.out = tensor(dtype_, {tokens_, hidden_}, {0});
    Combined sums = buffer.low_latency_combine(back, *got.route);
    sums.pending.wait();
    check_sums(sums.x, [](int64_t chosen) { return chosen; });
  }

  Input& input_;
  Fault fault_;
  bool harmed_ = false;
  int64_t tokens_;
  int64_t hidden_;
  int64_t local_;
  int64_t topk_;
  DType dtype_;
  std::vector<double> choices_;  // [tokens, topk]
  Tensors tensors_;
};

}  // namespace

void try_case(Input& input) { Pair(input).run(); }

}  // namespace stretto::fuzz

// Combine in low-latency mode. Each rank gets one message: a table with the int64 offset of each of its rows,
// by expert and token, and then the rows. Within a host, the offsets may point into the sender's combine
// buffer.

#include "ep/low_latency.h"

namespace stretto::ep {
namespace {

void check_route(const LowLatencyRoute& route, const Session& session) {
  require(route.session == session.id, "handle must come from this buffer; got a stale one");
}

Dims shape_of(const LowLatencyRoute& route) {
  return {route.local_experts, std::ssize(route.numbers) * route.most_tokens, route.hidden};
}

class LowLatencyCombiner final : public Operation {
 public:
  using Operation::Operation;

  void start(const LowLatencyCombine& input, const LowLatencyRoute& route) {
    check_route(route, session);
    require(route.is_complete, "handle must be of a dispatch that has been received; call its hook first");
    const std::optional<Session::CombineBuffer>& buffer = session.next_combine_buffer;
    TensorView x;
    if (input.x) {
      x = *input.x;
    } else if (buffer) {
      x = {buffer->block->data(), buffer->layout};
    } else {
      throw InvalidArgument(
          "zero_copy needs the rows in get_next_low_latency_combine_buffer, which was not called for this "
          "combine");
    }
    check(input.x ? "x" : "the combine buffer", x, kFloats,
          {route.local_experts, ranks_ * route.most_tokens, route.hidden});
    dtype_ = x.layout.dtype;
    tokens_ = route.tokens;
    hidden_ = route.hidden;
    topk_ = route.topk;
    row_bytes_ = row_bytes(x);
    logfmt_ = input.logfmt;
    take_slots(input, route);
    if (input.waits) check("combine_wait_recv_cost_stats", *input.waits, {DType::kInt64}, {ranks_});
    waits_ = input.waits ? data_of<int64_t>(*input.waits) : nullptr;
    if (input.out) check("out", *input.out, {dtype_}, {tokens_, hidden_});
    result = input.out ? Array{*input.out, nullptr} : session.outputs.dense(dtype_, {tokens_, hidden_});

    std::shared_ptr<void> lease;
    if (!input.x && buffer) {
      lease = std::make_shared<BlockPtr>(buffer->block);
      session.used_combine_buffers.push_back({buffer->block, buffer->layout, lease});
      session.next_combine_buffer.reset();
    }
    exchange.begin({.call = static_cast<int64_t>(Call::kLowLatencyCombine),
                    .dtype = static_cast<int64_t>(dtype_),
                    .hidden = hidden_,
                    .scales = logfmt_},
                   session.by_rank, &route.numbers, false);
    for (size_t audience = 0; audience < exchange.audiences().size(); ++audience) {
      const int rank = exchange.audiences()[audience].ranks[0];
      if (!exchange.takes_part(rank)) continue;
      std::vector<const std::byte*> rows = rows_for(rank, x, route);
      if (rank == session.rank() && input.x && input.x_lasts && !logfmt_) own_rows_.swap(rows);
      exchange.open(audience, pack(rows, session.mesh.is_local(rank) && !logfmt_ ? lease : nullptr));
    }
  }

  Step step() override {
    if (!exchange.has_all_openings()) return Step::kStuck;
    std::vector<const int64_t*> tables(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (!exchange.takes_part(rank) || (rank == session.rank() && !own_rows_.empty())) continue;
      const Message& message = exchange.opening(rank);
      Exchange::expect(exchange.read<RowCount>(message, Exchange::kBody)->rows == rows_from_[rank], rank);
      tables[rank] = exchange.read<int64_t>(message, kTableAt, rows_from_[rank]);
    }
    std::vector<const void*> rows(topk_);
    std::vector<float> weights(topk_);
    std::vector<float> wide(logfmt_ ? (topk_ + 1) * hidden_ : 0);
    for (int64_t token = 0; token < tokens_; ++token) {
      int64_t count = 0;
      for (int64_t i = token * topk_; i < (token + 1) * topk_; ++i) {
        const auto [rank, weight, place] = slots_[i];
        if (rank < 0 || !exchange.takes_part(rank)) continue;
        rows[count] = tables[rank] == nullptr ? own_rows_[place]
                                              : find_row(rank, tables[rank][place],
                                                         logfmt_ ? wide.data() + count * hidden_ : nullptr);
        weights[count++] = weight;
      }
      std::byte* to = data_of(result) + token * row_bytes_;
      if (logfmt_) {
        float* total = wide.data() + topk_ * hidden_;
        session.kernels.sum({rows.data(), weights.data(), count, hidden_, DType::kFloat32, total, false});
        session.kernels.convert_sums(total, hidden_, dtype_, to);
      } else {
        session.kernels.sum({rows.data(), weights.data(), count, hidden_, dtype_, to, false});
      }
    }
    if (waits_ != nullptr) exchange.add_waits(waits_);
    return Step::kDone;
  }

  Array result;

 private:
  struct Slot {
    int rank = -1;
    float weight = 0;
    int64_t place = 0;
  };

  void take_slots(const LowLatencyCombine& input, const LowLatencyRoute& route) {
    check("topk_idx", input.topk_idx, {DType::kInt64}, {tokens_, topk_});
    check("topk_weights", input.topk_weights, {DType::kFloat32}, {tokens_, topk_});
    const std::vector<int32_t> indices = checked_indices(input.topk_idx, tokens_, route.experts);
    const Split split(route.experts, ranks_);
    slots_.resize(indices.size());
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      if (indices[i] < 0) continue;
      int64_t sent = i;
      if (route.indices[i] != indices[i]) {
        const auto first = route.indices.begin() + i / topk_ * topk_;
        const auto found = std::find(first, first + topk_, indices[i]);
        require(found != first + topk_, "topk_idx must be that of the handle's dispatch, or -1; token ",
                i / topk_, " was not sent to expert ", indices[i], ", so the handle may be stale");
        sent = found - route.indices.begin();
      }
      const int rank = split.owner(indices[i]);
      if (route.numbers[rank] != 0)
        slots_[i] = {rank, data_of<const float>(input.topk_weights)[i], route.places[sent]};
    }
    rows_from_ = route.rows_from;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (route.numbers[rank] == 0) rows_from_[rank] = 0;
    }
  }

  [[nodiscard]] std::vector<const std::byte*> rows_for(int rank, const TensorView& x,
                                                       const LowLatencyRoute& route) const {
    std::vector<const std::byte*> rows;
    for (int64_t expert = 0; expert < route.local_experts; ++expert) {
      const Range range = route.received[expert * ranks_ + rank];
      for (int64_t row = range.begin; row < range.end(); ++row)
        rows.push_back(data_of(x) + (expert * x.layout.shape[1] + row) * row_bytes_);
    }
    return rows;
  }

  /// With a lease on the combine buffer, the rows stay there.
  [[nodiscard]] BlockPtr pack(const std::vector<const std::byte*>& rows,
                              const std::shared_ptr<void>& lease) const {
    const int64_t count = std::ssize(rows);
    const int64_t headers = logfmt_ ? ceil_div(hidden_, cpu::kRowGroup) * cpu::kLogFmtHeaderBytes : 0;
    int64_t used = kTableAt + whole_lines(count * sizeof(int64_t));
    BlockPtr block = exchange.allocate(used + (lease ? 0 : count * whole_lines(row_bytes_ + headers)));
    new (block->data() + Exchange::kBody) RowCount{count};
    auto* table = reinterpret_cast<int64_t*>(block->data() + kTableAt);
    for (int64_t i = 0; i < count; ++i) {
      table[i] = lease ? rows[i] - block->data() : used;
      if (logfmt_) {
        used += session.kernels.to_logfmt(rows[i], dtype_, hidden_,
                                          reinterpret_cast<uint8_t*>(block->data() + used));
      } else if (!lease) {
        copy_bytes(block->data() + used, rows[i], row_bytes_);
        used += whole_lines(row_bytes_);
      }
    }
    block->bytes = used;
    block->attachment = lease;
    return block;
  }

  /// LogFMT is decoded into `wide`.
  const void* find_row(int rank, int64_t offset, float* wide) const {
    const Message& message = exchange.opening(rank);
    Exchange::expect(offset % size_of(dtype_) == 0, rank);
    if (!logfmt_) return exchange.read(message, offset, row_bytes_);
    Exchange::expect(offset >= 0 && offset <= message.bytes, rank);
    const int64_t rest = message.bytes - offset;
    Exchange::expect(session.kernels.from_logfmt(exchange.read<uint8_t>(message, offset, rest), rest, dtype_,
                                                 hidden_, wide),
                     rank);
    return wide;
  }

  const int ranks_ = session.size();
  DType dtype_ = DType::kBFloat16;
  int64_t tokens_ = 0;
  int64_t hidden_ = 0;
  int64_t topk_ = 0;
  int64_t row_bytes_ = 0;
  bool logfmt_ = false;
  std::vector<Slot> slots_;                 // [T, K]
  std::vector<int64_t> rows_from_;          // [R]
  std::vector<const std::byte*> own_rows_;  // if they are read where they are
  int64_t* waits_ = nullptr;
};

}  // namespace

Combined Buffer::low_latency_combine(const LowLatencyCombine& input, const LowLatencyRoute& route) {
  const auto call = std::make_shared<LowLatencyCombiner>(session_);
  call->exchange.guard([&] { call->start(input, route); });
  return {call->result, std::nullopt, Pending(call)};
}

Array Buffer::combine_buffer(const LowLatencyRoute& route, DType dtype) {
  Session& session = *session_;
  session.require_open();
  check_route(route, session);
  require(fits_float32(dtype), "the combine buffer must be bfloat16, float16 or float32; got ",
          name_of(dtype));
  const Dims shape = shape_of(route);
  const int64_t bytes = checked_bytes(dtype, shape);
  const Layout layout{dtype, shape, contiguous_strides(shape)};
  std::optional<Session::CombineBuffer>& next = session.next_combine_buffer;
  if (next && (next->layout.dtype != dtype || next->layout.shape != shape)) next.reset();
  session.mesh.host().tidy();
  // One that is free is used again, since its pages are there. Those of other sizes go.
  std::erase_if(session.used_combine_buffers, [&](const Session::CombineBuffer& each) {
    if (!each.lease.expired() || (next && each.block->bytes == bytes)) return false;
    if (each.block->bytes == bytes) next = {each.block, layout, {}};
    return true;
  });
  if (!next) next = {session.mesh.host().allocate_sparse(bytes), layout, {}};
  return {{next->block->data(), layout}, next->block};
}

}  // namespace stretto::ep

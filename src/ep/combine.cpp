// Combine in throughput mode. Each rank streams its rows straight back to their source, which sums a token as
// soon as it holds all of its rows. No host sums for another, so the result does not depend on the placement.

#include "ep/chunk_writer.h"
#include "ep/throughput.h"

namespace stretto::ep {
namespace {

class Combiner final : public Operation {
 public:
  using Operation::Operation;

  void start(const Combine& input, const std::shared_ptr<const Route>& route) {
    check("x", input.x, kFloats, {checked_route(route, session).rows, kAny});
    const DType dtype = input.x.layout.dtype;
    hidden_ = input.x.layout.shape[1];
    for (const TensorView& bias : input.biases) check("bias", bias, {dtype}, {route->tokens, hidden_});
    result.x = session.outputs.dense(dtype, {route->tokens, hidden_});
    if (input.topk_weights) {
      check("topk_weights", *input.topk_weights, {DType::kFloat32}, {route->rows, kAny});
      topk_ = input.topk_weights->layout.shape[1];
      weights_ = data_of<const float>(*input.topk_weights);
      result.topk_weights = session.outputs.dense(DType::kFloat32, {route->tokens, topk_});
    }
    input_ = input;
    route_ = route;
    row_bytes_ = row_bytes(input.x);
    weights_at_ = whole_lines(row_bytes_);
    record_bytes_ = std::max(kCacheLine, weights_at_ + whole_lines(topk_ * sizeof(float)));
    sent_.assign(session.by_rank.size(), 0);
    writers_.resize(sent_.size());
    cursors_.resize(ranks_);
    own_row_ = route->received[me_].begin;
    exchange.begin({.call = static_cast<int64_t>(Call::kCombine),
                    .dtype = static_cast<int64_t>(dtype),
                    .hidden = hidden_,
                    .weights = topk_},
                   session.by_rank, &route->numbers, true);
    exchange.open_all();
  }

  Step step() override {
    bool moved = false;
    bool done = exchange.has_all_openings();
    for (size_t audience = 0; audience < sent_.size(); ++audience) {
      const int rank = exchange.audiences()[audience].ranks[0];
      if (rank == me_ || !exchange.takes_part(rank) || sent_[audience] == route_->received[rank].count)
        continue;
      done = false;
      if (!exchange.has_room(audience)) continue;
      pack(audience, route_->received[rank]);
      moved = true;
    }
    // About a chunk's worth, so that the others are never kept waiting for long.
    const int64_t last = std::min(route_->tokens, token_ + ceil_div(kHostChunkBytes, record_bytes_));
    for (; token_ < last && has_rows(); ++token_) {
      sum();
      moved = true;
    }
    if (!done || token_ < route_->tokens) return moved ? Step::kMoved : Step::kStuck;
    session.kernels.fence();
    return Step::kDone;
  }

  Combined result;

 private:
  /// What is left of a source's current chunk.
  struct Cursor {
    const std::byte* record = nullptr;
    int64_t rows = 0;
  };

  void pack(size_t audience, Range all) {
    const int64_t rows = std::min(chunk_rows(session, exchange.audiences()[audience], record_bytes_),
                                  all.count - sent_[audience]);
    const BlockPtr block = exchange.allocate(sizeof(ChunkHeader) + rows * record_bytes_);
    ChunkWriter& writer = writers_[audience];
    writer.begin(session.kernels, exchange.audiences()[audience]);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t row = all.begin + sent_[audience]++;
      std::byte* to = block->data() + sizeof(ChunkHeader) + i * record_bytes_;
      writer.copy(to, data_of(input_.x) + row * row_bytes_, row_bytes_);
      copy_bytes(to + weights_at_, weights_ + row * topk_, topk_ * sizeof(float));
    }
    writer.end(rows);
    new (block->data()) ChunkHeader{rows, sent_[audience] == all.count};
    exchange.send(audience, block);
  }

  [[nodiscard]] bool answers(int rank) const {
    return route_->in_rank[token_ * ranks_ + rank] != 0 && exchange.takes_part(rank);
  }

  bool has_rows() {
    bool all = true;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == me_ || cursors_[rank].rows > 0 || !answers(rank)) continue;
      const Message* chunk = exchange.chunk(rank);
      all &= chunk != nullptr;
      if (chunk == nullptr) continue;
      const int64_t rows = exchange.read<ChunkHeader>(*chunk, 0)->rows;
      Exchange::expect(rows > 0 && rows <= chunk->bytes / record_bytes_, rank);
      cursors_[rank] = {exchange.read(*chunk, sizeof(ChunkHeader), rows * record_bytes_), rows};
    }
    return all;
  }

  void sum() {
    rows_.clear();
    weight_rows_.clear();
    for (const TensorView& bias : input_.biases) rows_.push_back(data_of(bias) + token_ * row_bytes_);
    for (int rank = 0; rank < ranks_; ++rank) {
      if (!answers(rank)) continue;
      if (rank == me_) {
        rows_.push_back(data_of(input_.x) + own_row_ * row_bytes_);
        weight_rows_.push_back(weights_ + own_row_++ * topk_);
      } else {
        rows_.push_back(cursors_[rank].record);
        weight_rows_.push_back(cursors_[rank].record + weights_at_);
      }
    }
    session.kernels.sum({rows_.data(), nullptr, std::ssize(rows_), hidden_, input_.x.layout.dtype,
                         data_of(result.x) + token_ * row_bytes_,
                         should_stream(route_->tokens * row_bytes_)});
    if (result.topk_weights) {
      session.kernels.sum({weight_rows_.data(), nullptr, std::ssize(weight_rows_), topk_, DType::kFloat32,
                           data_of<float>(*result.topk_weights) + token_ * topk_, false});
    }
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == me_ || !answers(rank)) continue;
      cursors_[rank].record += record_bytes_;
      if (--cursors_[rank].rows == 0) exchange.release_chunk(rank);
    }
  }

  const int me_ = session.rank();
  const int ranks_ = session.size();
  Combine input_;
  std::shared_ptr<const Route> route_;
  const float* weights_ = nullptr;
  int64_t hidden_ = 0;
  int64_t topk_ = 0;
  int64_t row_bytes_ = 0;
  int64_t weights_at_ = 0;  // in a record, after the row
  int64_t record_bytes_ = 0;
  std::vector<int64_t> sent_;         // by audience
  std::vector<ChunkWriter> writers_;  // by audience
  std::vector<Cursor> cursors_;       // by source
  int64_t own_row_ = 0;
  int64_t token_ = 0;
  std::vector<const void*> rows_;
  std::vector<const void*> weight_rows_;
};

}  // namespace

Combined Buffer::combine(const Combine& input, const std::shared_ptr<const Route>& route) {
  const auto call = std::make_shared<Combiner>(session_);
  call->exchange.guard([&] { call->start(input, route); });
  return {call->result.x, call->result.topk_weights, Pending(call)};
}

}  // namespace stretto::ep

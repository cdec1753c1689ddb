#include <algorithm>
#include <cmath>
#include <numeric>

#include "stretto/error.h"
#include "stretto/paged_attention.h"
#include "support/attention_case.h"
#include "support/machines.h"

namespace stretto::testing {
namespace {

using attention::Operands;

Array list(const Dims& shape, const Dims& numbers, DType dtype = DType::kInt64) {
  return {shape, dtype, {}, [&](int64_t i) { return static_cast<double>(numbers[i]); }};
}

/// Rows that every type of cache holds exactly, with scales that differ.
Array exact_rows(Model& m, const Dims& shape) {
  return {shape, DType::kFloat32, {}, [&](int64_t i) {
            const int64_t row = i / shape[3];
            const int64_t code = i % shape[3] == row % shape[3] ? 127 : m.pick(-127, 127);
            return std::ldexp(static_cast<double>(code), -6 - static_cast<int>(row % 3));
          }};
}

/// The only item of [batch, heads, tokens, channels], with the tokens first.
TensorView tokens_of(const TensorView& view, int64_t count) {
  Layout layout = view.layout;
  layout.shape = {count, layout.shape[1], layout.shape[3]};
  layout.strides = {layout.strides[2], layout.strides[1], layout.strides[3]};
  return {view.data, layout};
}

/// One new token and one block that holds it; each test spoils something.
struct Smallest {
  static Array ones(const Dims& shape) {
    return {shape, DType::kFloat32, {}, [](int64_t /*position*/) { return 1; }};
  }

  void attend() const {
    attention::paged({query.view(), out.view()}, {cache.view(), cache.view()},
                     {table.view(), starts.view(), lengths.view()});
  }

  Array query = ones({1, 2, 8});
  Array out = ones({1, 2, 8});
  Array cache = ones({1, 4, 2, 8});
  Array table = list({1, 1}, {0});
  Array starts = list({2}, {0, 1});
  Array lengths = list({1}, {1});
};

TEST(PagedAttention, AnyCacheGivesTheDenseResultAndNoUnusedSlotIsRead) {
  for_seeds(48, [](Model& m) {
    // The second sequence has no queries in this step, and is there to be left alone.
    const int64_t queries = m.flip() ? 1 : m.pick(2, 20);
    const int64_t keys = queries + m.pick(0, m.pick(0, 2) == 0 ? 600 : 60);
    const int64_t size = m.flip() ? 64 : m.pick(1, 40);
    AttentionCase c(m, {.key_heads = m.pick(1, 3),
                        .group = m.pick(1, 3),
                        .queries = queries,
                        .keys = keys,
                        .key_size = size});
    c.key = exact_rows(m, c.key.shape());
    c.value = exact_rows(m, c.value.shape());

    const int64_t block_size = m.flip() ? 16 : m.pick(1, 90);
    const int64_t used = (keys + block_size - 1) / block_size;
    Dims blocks(used + 1);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), std::mt19937(keys));
    const int64_t spare = blocks.back();
    blocks.back() = -7;
    blocks.push_back(spare);
    blocks.resize(2 * (used + 1), -7);
    const Array table = list({2, used + 1}, blocks, m.flip() ? DType::kInt32 : DType::kInt64);
    const Array lengths = list({2}, {keys, 1});

    const DType dtype = m.pick(0, 2) == 0 ? DType::kInt8 : m.random_float();
    const Dims order = m.pick(0, 3) == 0 ? m.random_order(4) : m.flip() ? Dims{0, 2, 1, 3} : Dims{};
    const attention::Options options{.causal = true, .window = {.left = m.flip() ? -1 : m.pick(0, 300)}};
    const auto run = [&](const Operands& operands, const Execution& execution) {
      const auto stale = [&](bool is_scales) {
        Dims shape = {used + 1, block_size, c.sizes.key_heads, size};
        if (is_scales) shape.pop_back();
        const double number = is_scales || dtype != DType::kInt8 ? NAN : 0;
        return Array(shape, is_scales ? DType::kFloat32 : dtype, is_scales ? Dims{} : order,
                     [&](int64_t /*position*/) { return number; });
      };
      const Array memory[] = {stale(false), stale(false), stale(true), stale(true)};
      attention::CachePages pages{memory[0].view(), memory[1].view()};
      if (dtype == DType::kInt8) pages = {pages.keys, pages.values, memory[2].view(), memory[3].view()};
      attention::write_pages(tokens_of(operands.key, keys), tokens_of(operands.value, keys), pages,
                             {table.view(), list({3}, {0, keys, keys}).view(), lengths.view()}, execution);
      const auto [data, layout] = c.lse.view();
      const TensorView lse{
          data, {layout.dtype, {layout.shape[1], queries}, {layout.strides[1], layout.strides[2]}}};
      attention::paged({tokens_of(operands.query, queries), tokens_of(operands.out, queries), lse}, pages,
                       {table.view(), list({3}, {0, queries, queries}).view(), lengths.view()}, options,
                       execution);
    };
    c.check(run, c.expected([&](int64_t, int64_t, int64_t i, int64_t j, double score) {
      const int64_t behind = i + keys - queries - j;
      return behind < 0 || (options.window.left >= 0 && behind > options.window.left) ? kHide : score;
    }));
  });
}

class LowPrecisionPagedAttention : public OnEachMachine {};
INSTANTIATE_TEST_SUITE_P(On, LowPrecisionPagedAttention, ::testing::ValuesIn(machines()), machine_name);

TEST_P(LowPrecisionPagedAttention, Bfloat16QueriesDoNotRoundAnotherKindOfCache) {
  constexpr int64_t kQueries = 40;
  constexpr int64_t kKeys = 90;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    Model m;
    AttentionCase c(m, {.queries = kQueries, .keys = kKeys, .key_size = 64, .dtype = dtype});
    c.query = random_array(m, c.query.shape(), 3, DType::kBFloat16);
    const auto run = [&](Operands operands, const Execution& execution) {
      // The keys and values are one block of a cache as they are.
      for (TensorView* view : {&operands.key, &operands.value}) {
        std::swap(view->layout.shape[1], view->layout.shape[2]);
        std::swap(view->layout.strides[1], view->layout.strides[2]);
      }
      const auto [data, layout] = c.lse.view();
      const TensorView lse{data, {layout.dtype, {1, kQueries}, {layout.strides[1], layout.strides[2]}}};
      attention::paged({tokens_of(operands.query, kQueries), tokens_of(operands.out, kQueries), lse},
                       {operands.key, operands.value},
                       {list({1, 1}, {0}).view(), list({2}, {0, kQueries}).view(), list({1}, {kKeys}).view()},
                       {.causal = false}, execution);
    };
    c.check(run, c.expected([](int64_t, int64_t, int64_t, int64_t, double score) { return score; }), 4e-6,
            GetParam().isa);
  }
}

TEST(PagedAttention, RefusesTablesAndShapesThatDoNotFit) {
  EXPECT_NO_THROW(Smallest().attend());
  EXPECT_THROW(Smallest{.table = list({1, 1}, {1})}.attend(), IndexOutOfRange);
  EXPECT_THROW(Smallest{.table = list({1, 1}, {-1})}.attend(), IndexOutOfRange);
  for (const Smallest& bad :
       {Smallest{.query = Smallest::ones({1, 3, 8})}, Smallest{.out = Smallest::ones({1, 2, 7})},
        Smallest{.cache = Smallest::ones({1, 0, 2, 8})},
        Smallest{.cache = list({1, 1, 1, 8}, Dims(8), DType::kInt8)},
        Smallest{.table = Smallest::ones({1, 1})}, Smallest{.table = list({1, 0}, {})},
        Smallest{.starts = list({2}, {0, 2})}, Smallest{.lengths = list({1}, {0})},
        Smallest{.lengths = list({1}, {5})}, Smallest{.lengths = list({2}, {1, 1})}})
    EXPECT_THROW(bad.attend(), InvalidArgument);
}

}  // namespace
}  // namespace stretto::testing

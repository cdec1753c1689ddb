#include "cpu/attention/int8_gate.h"

#include <algorithm>
#include <cmath>

namespace stretto::cpu {
namespace {

constexpr int64_t kSamples = 32;
// The deviation of the scores at which the result errs by 4%.
constexpr double kMostDeviation = 3;

}  // namespace

Int8Gate::Int8Gate(const Target& target, const Flash::Problem& problem, Workspace& workspace)
    : micro_(target.micro),
      problem_(problem),
      marks_(workspace.reserve(ceil_div(std::ssize(problem.sequences) * problem.key_heads, sizeof(float)))),
      rows_(workspace.reserve((kSamples + 2) * problem.scoring.key_size, target.threads)) {}

bool Int8Gate::admits(const Flash::Operands& operands, int64_t unit, float* scratch) const {
  const int64_t index = unit / problem_.key_heads;
  const int64_t head = unit % problem_.key_heads;
  const Flash::Sequence& sequence = problem_.sequences[index];
  if (sequence.queries.count == 0 || sequence.keys == 0) return true;
  const int64_t size = problem_.scoring.key_size;
  const int64_t group = problem_.heads / problem_.key_heads;
  const auto row = [&](int64_t i) { return Block{scratch + i * size, size, 1, size}; };

  for (int64_t i = 0; i < kSamples; ++i) {
    const Source key =
        operands.keys.read(KeyReader::Part::kKeys, index, head, {i * sequence.keys / kSamples, 1}, row(i));
    if (key.data != row(i).data) micro_.convert(key, row(i), size);
  }
  // The mean key is subtracted before the rounding.
  float* const sums = row(kSamples).data;
  float* const squares = row(kSamples + 1).data;
  micro_.column_moments(source_of(row(0)), kSamples, size, sums, squares);
  double keys = 0;
  for (int64_t c = 0; c < size; ++c) keys += (squares[c] - double{sums[c]} * sums[c] / kSamples) / kSamples;

  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t token = sequence.queries.begin + i * sequence.queries.count / kSamples;
    micro_.convert(operands.query.rows(sequence.batch, head * group + i % group, token), row(i), size);
  }
  const Block all{scratch, 0, 1, kSamples * size};
  const Tile twice[] = {tile_of(all), tile_of(all)};
  micro_.map(Scalar::kMul, twice, all);
  const double queries = micro_.sum(scratch, all.cols) / double{kSamples};
  return std::abs(problem_.scoring.scale) * std::sqrt(queries * keys / static_cast<double>(size)) <=
         kMostDeviation;
}

const uint8_t* Int8Gate::compute(const Launch& launch, const Flash::Operands& operands) const {
  auto* marks = marks_.in<uint8_t>(launch);
  launch.workers.for_each(std::ssize(problem_.sequences) * problem_.key_heads, [&](int64_t unit, int thread) {
    marks[unit] = admits(operands, unit, rows_.in(launch, thread)) ? 1 : 0;
  });
  return marks;
}

}  // namespace stretto::cpu

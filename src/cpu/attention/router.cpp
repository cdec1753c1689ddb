#include "cpu/attention/router.h"

#include <utility>

#include "cpu/matmul/calls.h"

namespace stretto::cpu {

Router::Router(const Target& target, Flash::Problem problem, const StoredKeys& keys, Workspace& workspace) {
  // Packing transposes scattered channels a vector at a time; decoding would gather them one by one.
  const bool contiguous = keys.parts[0].strides[3] == 1 && keys.parts[1].strides[3] == 1;
  Flash::Problem few = problem;
  bool decodes = false;
  bool prefills = false;
  for (size_t s = 0; s < problem.sequences.size(); ++s) {
    const int64_t queries = problem.sequences[s].queries.count;
    // Decoding saves the packing of the keys, and pays for each query.
    const int64_t most = problem.sequences[s].keys > kBlockKeys ? kMaxDecodeQueries : kMaxDecodeQueries / 2;
    const bool is_few = contiguous && queries <= most;
    (is_few ? problem : few).sequences[s] = {};
    if (queries > 0) (is_few ? decodes : prefills) = true;
  }
  if (decodes) decoder_.emplace(target, std::move(few), keys, workspace);
  if (!prefills) return;
  if (flash_.emplace(target, problem, workspace).kernels().keys.element != Element::kInt8 ||
      problem.int8_scores)
    return;
  gate_.emplace(target, problem, workspace);
  problem.precision = Precision::kFast;
  wider_.emplace(target, std::move(problem), workspace);
}

void Router::run(const Launch& launch, const Flash::Operands& operands, const StoredKeys& keys) const {
  const uint8_t* marks = gate_ ? gate_->compute(launch, operands) : nullptr;
  if (flash_) flash_->run(launch, operands, {marks, 1});
  if (wider_) wider_->run(launch, operands, {marks, 0});
  if (decoder_) decoder_->run(launch, operands, keys);
}

int64_t Router::tasks() const { return (flash_ ? flash_->tasks() : 0) + (decoder_ ? decoder_->tasks() : 0); }

std::string Router::suffix() const {
  if (!flash_) return " decoding";
  const auto& [keys, values] = flash_->kernels();
  return suffix_of(keys) + (&keys == &values ? "" : std::string(" and ") + values.name);
}

}  // namespace stretto::cpu

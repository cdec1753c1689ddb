#include "cpu/isa.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>

#include "base/math.h"
#include "base/names.h"
#include "base/workers.h"
#include "cpu/matmul/calls.h"
#include "cpu/matmul/select.h"
#include "platform/cpu.h"
#include "stretto/cpu.h"
#include "stretto/error.h"

namespace stretto::cpu {

namespace avx512 {
extern const Microkernels kMicrokernels;
}
namespace avx2 {
extern const Microkernels kMicrokernels;
}
namespace neon {
extern const Microkernels kMicrokernels;
}
namespace scalar {
extern const Microkernels kMicrokernels;
}

namespace {

std::vector<const Microkernels*> supported() {
  std::vector<const Microkernels*> found;
#if defined(__x86_64__)
#ifndef STRETTO_WITHOUT_AVX512
  if (cpu_features().avx512) found.push_back(&avx512::kMicrokernels);
#endif
  if (cpu_features().avx2) found.push_back(&avx2::kMicrokernels);
#elif defined(__aarch64__)
  if (cpu_features().neon) found.push_back(&neon::kMicrokernels);
#endif
  found.push_back(&scalar::kMicrokernels);
  return found;
}

const Microkernels& named(std::string_view name, std::string_view argument) {
  std::string names;
  for (const Microkernels* each : supported()) {
    if (each->isa == name) return *each;
    names += message(names.empty() ? "" : ", ", each->isa);
  }
  throw InvalidArgument(message(argument, " must be one of ", names, " on this machine; got '", name, "'"));
}

}  // namespace

const Microkernels& find_microkernels(std::string_view isa) {
  if (!isa.empty()) return named(isa, "isa");
  const char* chosen = std::getenv("STRETTO_ISA");
  return chosen != nullptr && *chosen != '\0' ? named(chosen, "STRETTO_ISA") : *supported().front();
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Microkernels* each : supported()) names.emplace_back(each->isa);
  return names;
}

std::string default_isa() { return find_microkernels("").isa; }

double measure_peak(std::string_view arithmetic, int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must lie in 1..", kMaxThreads, ", got ", threads);
  const MatmulKernels kernels = find_matmul_kernels(find_microkernels(""));
  const MatmulKernel* const all[] = {kernels.float32, kernels.bfloat16, kernels.int16, kernels.int8};
  constexpr std::array<std::string_view, 4> kNames = {"float32", "bf16", "int16", "int8"};
  const MatmulKernel* kernel = all[parse_name<size_t>(kNames, arithmetic, "arithmetic")];
  if (kernel == nullptr) return 0;
  constexpr int kRounds = 8;
  constexpr int64_t kTasksPerThread = 40;
  const int64_t flops = kernel->lanes * kernel->group << (kernel->on_tiles ? 26 : 23);  // about a millisecond
  Workers workers({threads});
  std::atomic<float> sink;
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    workers.for_each(threads * kTasksPerThread, [&](int64_t /*task*/, int /*thread*/) {
      const HeldTiles tiles(*kernel);
      sink = kernel->spin(flops);
    });
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(threads * kTasksPerThread * flops) / taken.count());
  }
  return best;
}

double measure_fma_peak(int threads) { return measure_peak("float32", threads); }

void read_memory(std::span<const std::byte> memory, int streams, int threads) {
  require(streams >= 1, "streams must be 1 or more, got ", streams);
  const Microkernels& micro = find_microkernels("");
  constexpr int64_t kTaskBytes = 4 << 20;
  const Range all{0, std::ssize(memory)};
  std::atomic<int32_t> sink;
  Workers(Workers::Team::of(threads, std::nullopt))
      .for_each(all.blocks(kTaskBytes), [&](int64_t task, int /*thread*/) {
        const Range mine = all.block(task, kTaskBytes);
        sink = micro.read_through(reinterpret_cast<const char*>(memory.data()) + mine.begin, mine.count,
                                  streams);
      });
}

}  // namespace stretto::cpu

#include "platform/cpu.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "platform/system.h"
#include "stretto/error.h"

namespace stretto {
namespace {

constexpr std::pair<std::string_view, bool CpuFeatures::*> kNamed[] = {
    {"avx2", &CpuFeatures::avx2},
    {"avx_vnni", &CpuFeatures::avx_vnni},
    {"avx512", &CpuFeatures::avx512},
    {"avx512_vnni", &CpuFeatures::avx512_vnni},
    {"avx512_bf16", &CpuFeatures::avx512_bf16},
    {"amx", &CpuFeatures::amx},
    {"neon", &CpuFeatures::neon},
    {"neon_dot", &CpuFeatures::neon_dot}};

/// Lets one machine stand in for an older one.
CpuFeatures without_disabled(CpuFeatures features) {
  const char* variable = std::getenv("STRETTO_DISABLE_CPU_FEATURES");
  std::istringstream names(variable != nullptr ? variable : "");
  for (std::string name; std::getline(names, name, ',');) {
    const auto* found = std::ranges::find(kNamed, name, [](const auto& each) { return each.first; });
    require(found != std::end(kNamed),
            "STRETTO_DISABLE_CPU_FEATURES must list features such as amx,avx_vnni; got '", name, "'");
    features.*(found->second) = false;
  }
  return features;
}

}  // namespace

const CpuFeatures& cpu_features() {
  static const CpuFeatures features = [] {
    CpuFeatures found;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C.
    found.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    found.avx512 = found.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    found.amd = __builtin_cpu_is("amd") != 0;
    const auto has = [](unsigned subleaf, int reg, int bit) {
      unsigned r[4] = {};
      return __get_cpuid_count(7, subleaf, &r[0], &r[1], &r[2], &r[3]) != 0 && (r[reg] >> bit & 1U) != 0;
    };
    found.fast_madd = found.avx2 && found.amd && has(0, 2, 9);  // VAES came with Zen 3
    found.avx_vnni = found.avx2 && has(1, 0, 4);
    found.avx512_vnni = found.avx512 && has(0, 2, 11);
    found.avx512_bf16 = found.avx512_vnni && has(1, 0, 5);
    found.amx = found.avx512_bf16 && has(0, 3, 22) && has(0, 3, 24) && has(0, 3, 25);
#elif defined(__aarch64__)
    found.neon = true;
    found.neon_dot = os::has_neon_dot();
#endif
    return without_disabled(found);
  }();
  return features;
}

std::vector<std::string> cpu_feature_names() {
  std::vector<std::string> names;
  for (const auto& [name, present] : kNamed) {
    if (cpu_features().*present) names.emplace_back(name);
  }
  return names;
}

bool request_amx() {
  static const bool granted = os::request_amx();
  return granted;
}

int64_t l2_cache_bytes() {
  static const int64_t bytes = [] {
    const int64_t found = os::l2_cache_bytes();
    // Emulators report nonsense, and some processors report a cache that a whole cluster shares.
    return found <= 0 ? int64_t{1} << 20 : std::clamp<int64_t>(found, 256 << 10, 2 << 20);
  }();
  return bytes;
}

}  // namespace stretto

#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace stretto::cpu {

/// The instruction sets that this build has and this machine runs, the best first.
std::vector<std::string> supported_isas();

/// The one in use: STRETTO_ISA, or else the best. Throws InvalidArgument if the variable names no other.
std::string default_isa();

/// The most float32 multiply-adds that `threads` threads manage on that instruction set, in GFLOP/s.
double measure_fma_peak(int threads);
/// The same for the instruction with which products run in "float32", "bf16", "int16" or "int8"; 0 if they do
/// not on this machine.
double measure_peak(std::string_view arithmetic, int threads);

/// Reads the memory once, each thread in `streams` runs side by side. The fastest such read of a buffer far
/// larger than the caches is the machine's bandwidth.
void read_memory(std::span<const std::byte> memory, int streams, int threads);

}  // namespace stretto::cpu

#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace opsmith {

/// The instruction-set levels that kernels are built for. docs/cpus.md describes each.
enum class Isa : uint8_t {
  scalar,
  avx2,
  avx512,
  avx512vnni,
  sse2,
  sse41,
  avxvnni,
  neon,
  neonfp16,
  neondot,
  neoni8mm,
  rvv,
  rvv256,
  avx512bf16
};

std::string_view name_of(Isa isa);

/// The levels that this build, CPU and operating system can run, slowest first.
std::span<const Isa> available_isas();

/// The available level of this name. Throws if it is unknown or unavailable.
Isa parse_isa(std::string_view name);

/// The level that `OPSMITH_ISA` names, or else the fastest available. Decided once per process.
Isa default_isa();

}  // namespace opsmith

#include "opsmith/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iterator>
#include <vector>

#include "base/check.h"
#include "built_isas.h"
#include "runtime/cpu.h"

namespace opsmith {
namespace {

// In the order of the enumeration.
constexpr auto names = std::to_array<std::string_view>(
    {"scalar", "avx2", "avx512", "avx512vnni", "sse2", "sse41", "avxvnni", "neon", "neonfp16",
     "neondot", "neoni8mm", "rvv", "rvv256", "avx512bf16"});

#define OPSMITH_ENUMERATOR(level, ...) Isa::level,
constexpr std::array built_isas{OPSMITH_OWNERS_OF_every_level(OPSMITH_ENUMERATOR, )};

Isa parse(const Check& check, std::string_view name) {
  std::string available;
  for (const Isa isa : available_isas()) {
    if (name_of(isa) == name) return isa;
    available += format_text(available.empty() ? "{}" : ", {}", name_of(isa));
  }
  const bool known = std::ranges::find(names, name) != names.end();
  check.fail("\"{}\" is {}; choose from {}", name,
             known ? "not supported on this machine" : "not a known instruction set", available);
}

}  // namespace

std::string_view name_of(Isa isa) { return names.at(static_cast<size_t>(isa)); }

std::span<const Isa> available_isas() {
  static const std::vector<Isa> available = [] {
    std::vector<Isa> isas;
    std::ranges::copy_if(built_isas, std::back_inserter(isas), cpu_runs);
    return isas;
  }();
  return available;
}

Isa parse_isa(std::string_view name) { return parse(Check("parse_isa"), name); }

Isa default_isa() {
  static const Isa isa = [] {
    const char* forced = std::getenv("OPSMITH_ISA");
    if (forced == nullptr || *forced == '\0') return available_isas().back();
    return parse(Check("OPSMITH_ISA"), forced);
  }();
  return isa;
}

}  // namespace opsmith

#include "runtime/cpu.h"

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace opsmith {

#if defined(__x86_64__)
namespace {

struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned part = 0) {
    __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_all(uint32_t value, uint32_t bits) { return (value & bits) == bits; }

// XCR0. Only valid when CPUID reports OSXSAVE.
uint32_t saved_registers() {
  uint32_t low = 0;
  uint32_t high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

}  // namespace

bool cpu_runs(Isa isa) {
  constexpr uint32_t ymm_state = 0x06;
  constexpr uint32_t zmm_state = 0xe6;
  switch (isa) {
    case Isa::scalar:
    case Isa::sse2:
      return true;
    case Isa::sse41:
      return has_all(Cpuid(1).ecx, bit_SSSE3 | bit_SSE4_1);
    case Isa::avx2:
      return has_all(Cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) &&
             has_all(Cpuid(7).ebx, bit_AVX2) && has_all(saved_registers(), ymm_state);
    case Isa::avxvnni:
      return cpu_runs(Isa::avx2) && Cpuid(7).eax >= 1 && has_all(Cpuid(7, 1).eax, bit_AVXVNNI);
    case Isa::avx512:
      return cpu_runs(Isa::avx2) && has_all(saved_registers(), zmm_state) &&
             has_all(Cpuid(7).ebx,
                     bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    case Isa::avx512vnni:
      return cpu_runs(Isa::avx512) && has_all(Cpuid(7).ecx, bit_AVX512VNNI);
    // Intel's cores do no more bfloat16 products in a cycle than float32 ones, so only AMD's gain.
    case Isa::avx512bf16:
      return cpu_runs(Isa::avx512vnni) && Cpuid(0).ebx == signature_AMD_ebx && Cpuid(7).eax >= 1 &&
             has_all(Cpuid(7, 1).eax, bit_AVX512BF16);
    default:
      return false;
  }
}
#elif defined(__linux__)
namespace {

// By number, since older C libraries lack the newer names.
[[maybe_unused]] bool has_capability(int bit, int word = AT_HWCAP) {
  return (getauxval(word) >> bit & 1) != 0;
}

#if defined(__riscv)
/// The bytes of a vector of version 1.0, or zero. Boards with the draft 0.7.1 set the same
/// capability bit, and know this instruction too. But their vector type has no agnostic tails and
/// masks, and the answer to an unknown type is a length of zero.
uint64_t vector_bytes() {
  if (!has_capability('V' - 'A')) return 0;
  uint64_t bytes = 0;
  // This is `vsetvli bytes, zero, e8, m1, ta, ma`, which a baseline assembler does not know.
  asm volatile(".insn i 0x57, 7, %0, zero, 0xc0" : "=r"(bytes));
  return bytes;
}
#endif

}  // namespace

bool cpu_runs(Isa isa) {
  switch (isa) {
#if defined(__aarch64__)
    case Isa::neon:
      return true;
    case Isa::neondot:
      return has_capability(20);
    case Isa::neoni8mm:
      return cpu_runs(Isa::neondot) && has_capability(13, AT_HWCAP2);
#elif defined(__arm__)
    case Isa::neon:
      return has_capability(12);
    case Isa::neonfp16:
      return cpu_runs(Isa::neon) && has_capability(16);
#elif defined(__riscv)
    case Isa::rvv:
      return vector_bytes() >= 16;
    case Isa::rvv256:
      return vector_bytes() >= 32;
#endif
    default:
      return isa == Isa::scalar;
  }
}
#else
bool cpu_runs(Isa isa) { return isa == Isa::scalar; }
#endif

}  // namespace opsmith

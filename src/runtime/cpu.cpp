#include "runtime/cpu.h"

#include <unistd.h>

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
      return has_capability('V' - 'A');
    case Isa::rvv256: {
      if (!cpu_runs(Isa::rvv)) return false;
      uint64_t vector_bytes = 0;
      asm volatile("csrr %0, 0xc22" : "=r"(vector_bytes));  // vlenb
      return vector_bytes >= 32;
    }
#endif
    default:
      return isa == Isa::scalar;
  }
}
#else
bool cpu_runs(Isa isa) { return isa == Isa::scalar; }
#endif

const CacheSizes& cache_sizes() {
  static const CacheSizes sizes = [] {
    CacheSizes found{512 << 10, 32 << 20};
#ifdef _SC_LEVEL2_CACHE_SIZE
    const auto ask = [](int name, int64_t& size) {
      if (const int64_t answer = sysconf(name); answer > 0) size = answer;
    };
    ask(_SC_LEVEL2_CACHE_SIZE, found.second);
    ask(_SC_LEVEL3_CACHE_SIZE, found.shared);
#endif
    // The system reports a whole socket's, of which a core can count on only so much.
    found.shared = found.shared < (32 << 20) ? found.shared : 32 << 20;
    return found;
  }();
  return sizes;
}

}  // namespace opsmith

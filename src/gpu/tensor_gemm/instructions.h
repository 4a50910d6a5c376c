#pragma once

// The PTX instructions that feed and drive NVIDIA's tensor cores. The emulator has a header of this
// name, which says in C++ what each of them does.
//
// Addresses in shared memory are 32-bit numbers. Sums are the bits of a float32 or of an int32.

#include "gpu/dialect.h"

#include <cstddef>
#include <type_traits>

#include "base/half.h"

namespace opsmith::gpu {

/// The memory that the launch asked for. Swizzling repeats every 1024 bytes, hence the alignment.
OPSMITH_DEVICE std::byte* launch_shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

OPSMITH_DEVICE uint32_t shared_address(const std::byte* place) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(place));
}

/// Starts to copy 16 aligned bytes.
OPSMITH_DEVICE void start_copy(uint32_t to, const std::byte* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from));
}
/// The same, but only `valid` bytes are read, and zeros follow them.
OPSMITH_DEVICE void start_copy(uint32_t to, const std::byte* from, int valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid));
}
/// Makes a group of the copies that this thread has started since the last one.
OPSMITH_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits for all but this thread's last `pending` groups.
template <int pending>
OPSMITH_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// A warp loads four 8 x 8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of
/// matrix i, and lane 4r + c receives its elements 2c and 2c + 1, or those of its transpose.
template <bool transposed>
OPSMITH_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) {
#define OPSMITH_LOAD(option)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (transposed) {
    OPSMITH_LOAD(".trans");
  } else {
    OPSMITH_LOAD("");
  }
#undef OPSMITH_LOAD
}

/// A warp adds the product of 16 rows of `a` and 8 of `b`, of 32 bytes each, to four sums a lane.
template <class Element>
OPSMITH_DEVICE void warp_multiply(uint32_t* sums, const uint32_t (&a)[4], const uint32_t* b) {
#define OPSMITH_MULTIPLY(shape, types)                                   \
  asm("mma.sync.aligned." shape ".row.col." types                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Element, Float16>) {
    OPSMITH_MULTIPLY("m16n8k16", "f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    OPSMITH_MULTIPLY("m16n8k16", "f32.bf16.bf16.f32");
  } else {
    OPSMITH_MULTIPLY("m16n8k32", "s32.s8.s8.s32");
  }
#undef OPSMITH_MULTIPLY
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

/// Lets the tensor cores read what this thread's finished copies have written.
OPSMITH_DEVICE void publish_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

OPSMITH_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OPSMITH_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// Waits for all but the warpgroup's last `pending` groups of products.
template <int pending>
OPSMITH_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
/// Keeps the compiler from moving a use of a sum to before the wait for it.
OPSMITH_DEVICE void pin(uint32_t& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// The instruction names each register of its sums.
#define OPSMITH_SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define OPSMITH_SUMS_16(i) \
  OPSMITH_SUMS_4(i), OPSMITH_SUMS_4(i + 4), OPSMITH_SUMS_4(i + 8), OPSMITH_SUMS_4(i + 12)
#define OPSMITH_SUMS_32(i) OPSMITH_SUMS_16(i), OPSMITH_SUMS_16(i + 16)
#define OPSMITH_SUMS_64(i) OPSMITH_SUMS_32(i), OPSMITH_SUMS_32(i + 32)
#define OPSMITH_SUMS_128(i) OPSMITH_SUMS_64(i), OPSMITH_SUMS_64(i + 64)
#define OPSMITH_TEN(tens)                                                                 \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens \
  "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define OPSMITH_FIRST_30 OPSMITH_TEN() OPSMITH_TEN(1) OPSMITH_TEN(2)
#define OPSMITH_FIRST_60 OPSMITH_FIRST_30 OPSMITH_TEN(3) OPSMITH_TEN(4) OPSMITH_TEN(5)
#define OPSMITH_FIRST_90 OPSMITH_FIRST_60 OPSMITH_TEN(6) OPSMITH_TEN(7) OPSMITH_TEN(8)
#define OPSMITH_FIRST_120 OPSMITH_FIRST_90 OPSMITH_TEN(9) OPSMITH_TEN(10) OPSMITH_TEN(11)

#define OPSMITH_WGMMA(sum_count, text)                  \
  asm volatile("wgmma.mma_async.sync.aligned." text ";" \
               : OPSMITH_SUMS_##sum_count(0)            \
               : "l"(a), "l"(b), "n"(int{a_transposed}), "n"(int{b_transposed}))
#define OPSMITH_WGMMA_OF_TYPE(sum_count, shape, operands, transposes)                       \
  if constexpr (std::is_same_v<Element, Float16>) {                                         \
    OPSMITH_WGMMA(sum_count, shape "k16.f32.f16.f16 " operands ", 1, 1, 1, " transposes);   \
  } else if constexpr (std::is_same_v<Element, BFloat16>) {                                 \
    OPSMITH_WGMMA(sum_count, shape "k16.f32.bf16.bf16 " operands ", 1, 1, 1, " transposes); \
  } else {                                                                                  \
    OPSMITH_WGMMA(sum_count, shape "k32.s32.s8.s8 " operands ", 1");                        \
  }

/// Four warps start to add the product of 64 rows of `a` and 2 x `count` of `b`, of 32 bytes each,
/// to their sums. `a` and `b` describe matrices in shared memory.
template <class Element, bool a_transposed, bool b_transposed, int count>
OPSMITH_DEVICE void start_product(uint32_t (&sums)[count], uint64_t a, uint64_t b) {
  if constexpr (count == 32) {
    OPSMITH_WGMMA_OF_TYPE(32, "m64n64", "{" OPSMITH_FIRST_30 "%30, %31}, %32, %33", "%34, %35")
  } else if constexpr (count == 64) {
    OPSMITH_WGMMA_OF_TYPE(64, "m64n128", "{" OPSMITH_FIRST_60 "%60, %61, %62, %63}, %64, %65",
                          "%66, %67")
  } else {
    OPSMITH_WGMMA_OF_TYPE(128, "m64n256",
                          "{" OPSMITH_FIRST_120
                          "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129",
                          "%130, %131")
  }
}

#endif

}  // namespace opsmith::gpu

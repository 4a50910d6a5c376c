#pragma once

// All that differs between CUDA and HIP. Include it first.

#if defined(__HIP__)
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#define OPSMITH_BY_VALUE
// Through its name, an argument that is indexed at run time would first be copied by each thread.
#define OPSMITH_IN_PLACE(Arguments, name) *(const Arguments*)__builtin_amdgcn_kernarg_segment_ptr()
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define OPSMITH_BY_VALUE __grid_constant__
#define OPSMITH_IN_PLACE(Arguments, name) name
#endif

#include <cstdint>

#include "gpu/arguments.h"

#define OPSMITH_DEVICE __device__ inline __attribute__((always_inline))
/// A variable in the device's memory, which the host finds by its name.
#define OPSMITH_VARIABLE __device__ __attribute__((visibility("default"), used))

/// Begins a kernel, whose body follows and reads `arguments`. It gets few enough registers for an
/// NVIDIA multiprocessor to hold `blocks` of its blocks.
#define OPSMITH_KERNEL_OF_OCCUPANCY(blocks, name, Arguments)          \
  OPSMITH_DEVICE void name##_body(const Arguments& arguments);        \
  extern "C" __global__ void __launch_bounds__(block_threads, blocks) \
      name([[maybe_unused]] const Arguments OPSMITH_BY_VALUE given) { \
    name##_body(OPSMITH_IN_PLACE(Arguments, given));                  \
  }                                                                   \
  OPSMITH_DEVICE void name##_body(const Arguments& arguments)

#define OPSMITH_KERNEL(name, Arguments) OPSMITH_KERNEL_OF_OCCUPANCY(3, name, Arguments)

namespace opsmith::gpu {

// `lanes` has a bit for each lane of the warp that makes the call.

#if defined(__HIP__)

template <class T>
OPSMITH_DEVICE T shuffle_xor(uint32_t /*lanes*/, T value, int distance) {
  return __shfl_xor(value, distance, warp_lanes);
}
OPSMITH_DEVICE uint32_t ballot(bool vote) { return static_cast<uint32_t>(__ballot(vote)); }
// A wave runs in step, so only the compiler has to keep the order.
OPSMITH_DEVICE void sync_lanes(uint32_t /*lanes*/) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
OPSMITH_DEVICE int32_t add_byte_quads(int32_t sum, int32_t a, int32_t b) {
  return __builtin_amdgcn_sdot4(a, b, sum, false);
}
template <class T>
OPSMITH_DEVICE T* in_global_memory(T* address) {
  return address;
}

#else

template <class T>
OPSMITH_DEVICE T shuffle_xor(uint32_t lanes, T value, int distance) {
  return __shfl_xor_sync(lanes, value, distance);
}
OPSMITH_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
OPSMITH_DEVICE void sync_lanes(uint32_t lanes) { __syncwarp(lanes); }
OPSMITH_DEVICE int32_t add_byte_quads(int32_t sum, int32_t a, int32_t b) {
  return __dp4a(a, b, sum);
}
/// Tells the compiler that an address which it found in memory is not a shared one.
template <class T>
OPSMITH_DEVICE T* in_global_memory(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

#endif

}  // namespace opsmith::gpu

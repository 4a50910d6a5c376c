#pragma once

// The part of CUDA that the kernels use, for compiling them as ordinary C++. See ../threads.h.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "../threads.h"

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static
// A kernel then takes the address of its arguments, whatever their type.
#define __grid_constant__ &

#define __builtin_assume(condition) static_cast<void>(0)

#define threadIdx opsmith::emulator::place.thread
#define blockIdx opsmith::emulator::place.block
#define gridDim opsmith::emulator::place.grid

inline void __syncthreads() { opsmith::emulator::meet_block(false); }
inline bool __syncthreads_or(bool vote) { return opsmith::emulator::meet_block(vote); }
inline void __syncwarp(uint32_t lanes) { opsmith::emulator::meet_lanes(lanes, 0); }
inline void __threadfence() {}

template <class T>
T __shfl_xor_sync(uint32_t lanes, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* of_lane = opsmith::emulator::meet_lanes(lanes, bits);
  std::memcpy(&value, of_lane + (threadIdx.x ^ distance) % 32, sizeof value);
  return value;
}

inline uint32_t __ballot_sync(uint32_t lanes, bool vote) {
  const uint64_t* of_lane = opsmith::emulator::meet_lanes(lanes, vote);
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= static_cast<uint32_t>(of_lane[lane]) << lane;
  return votes;
}

using std::fma;

inline void sincospi(double x, double* sine, double* cosine) {
  *sine = static_cast<double>(std::sin(x * std::numbers::pi_v<long double>));
  *cosine = static_cast<double>(std::cos(x * std::numbers::pi_v<long double>));
}

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline int32_t __dp4a(int32_t a, int32_t b, int32_t sum) {
  auto wrapping = static_cast<uint32_t>(sum);
  for (int shift = 0; shift < 32; shift += 8)
    wrapping += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  return static_cast<int32_t>(wrapping);
}

template <class T>
T atomicAdd(T* address, T value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
template <class T>
T atomicOr(T* address, T value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}
template <class T>
T atomicCAS(T* address, T expected, T value) {
  return __sync_val_compare_and_swap(address, expected, value);
}

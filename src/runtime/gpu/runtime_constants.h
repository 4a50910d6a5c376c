#pragma once

// Numbers from the ABIs of CUDA and HIP. A test compares them with the vendors' headers.

#include <cstddef>
#include <cstdint>

namespace opsmith::gpu {

inline constexpr int cuda_major_attribute = 75;
inline constexpr int cuda_minor_attribute = 76;
inline constexpr int cuda_multiprocessors_attribute = 16;
inline constexpr int hip_multiprocessors_attribute = 63;
inline constexpr int cuda_shared_bytes_attribute = 97;
inline constexpr int cuda_kernel_shared_bytes_attribute = 8;

inline constexpr int not_capturing = 0;

// The markers in a launch's list of extra options.
inline constexpr uintptr_t launch_buffer = 1;
inline constexpr uintptr_t launch_buffer_size = 2;
inline constexpr uintptr_t cuda_launch_end = 0;
inline constexpr uintptr_t hip_launch_end = 3;

/// Several times the size of `hipDeviceProp_t` in any release.
inline constexpr size_t hip_properties_room = 8192;
inline constexpr size_t hip_name_bytes = 256;

}  // namespace opsmith::gpu

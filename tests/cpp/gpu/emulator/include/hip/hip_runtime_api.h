#pragma once

// The part of HIP that examples/gpu_lookup.cpp uses, which ../../driver.cpp implements.

#include <cstddef>

extern "C" {

enum hipError_t : int { hipSuccess = 0 };
enum hipMemcpyKind : int { hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost = 2 };

hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind direction);
const char* hipGetErrorString(hipError_t status);
}

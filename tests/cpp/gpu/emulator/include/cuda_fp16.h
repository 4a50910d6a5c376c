#pragma once

#include "base/half.h"

using __half = opsmith::Float16;

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half value) { return value.bits; }
inline float __half2float(__half value) { return opsmith::to_float(value); }
inline __half __float2half_rn(float value) { return opsmith::from_float<__half>(value); }

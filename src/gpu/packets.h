#pragma once

// A thread's few neighbouring elements, moved by one instruction where their address allows it.

#include "gpu/dialect.h"

#include <cstddef>
#include <type_traits>

#include "base/half.h"
#include "base/unaligned.h"

namespace opsmith::gpu {

template <class T, int count>
struct alignas(count * sizeof(T) < 16 ? count * sizeof(T) : 16) Packet {
  T item[count];

  OPSMITH_DEVICE T& operator[](int i) { return item[i]; }
  OPSMITH_DEVICE const T& operator[](int i) const { return item[i]; }
};

template <class T>
OPSMITH_DEVICE bool is_aligned_for(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(T) == 0;
}

/// Unless it is `whole`, the address may be any, and only `valid` elements are read.
template <class T, int count, bool whole>
OPSMITH_DEVICE Packet<T, count> load_packet(const std::byte* from, int64_t valid) {
  if constexpr (whole) {
    return *reinterpret_cast<const Packet<T, count>*>(from);
  } else {
    Packet<T, count> packet{};
    const bool aligned = is_aligned_for<T>(from);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (i >= valid) continue;
      packet[i] =
          aligned ? reinterpret_cast<const T*>(from)[i] : read_unaligned<T>(from + i * sizeof(T));
    }
    return packet;
  }
}

/// Unless it is `whole`, the address need only suit one element, and only `valid` are written.
template <bool whole, class T, int count>
OPSMITH_DEVICE void store_packet(std::byte* to, const Packet<T, count>& packet, int64_t valid) {
  if constexpr (whole) {
    *reinterpret_cast<Packet<T, count>*>(to) = packet;
  } else {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (i < valid) reinterpret_cast<T*>(to)[i] = packet[i];
    }
  }
}

template <class T>
OPSMITH_DEVICE float widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
  } else {
    return to_float(value);
  }
}

template <class T, int count>
OPSMITH_DEVICE Packet<float, count> widen(Packet<T, count> stored) {
  Packet<float, count> values;
#pragma unroll
  for (int i = 0; i < count; ++i) values[i] = widen(stored[i]);
  return values;
}

template <class T, Rounding rounding = Rounding::nearest_even>
OPSMITH_DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, Float16> && rounding == Rounding::nearest_even) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else {
    return from_float<T, rounding>(value);
  }
}

template <class T, Rounding rounding = Rounding::nearest_even, int count>
OPSMITH_DEVICE Packet<T, count> narrow(const Packet<float, count>& values) {
  Packet<T, count> stored;
#pragma unroll
  for (int i = 0; i < count; ++i) stored[i] = narrow<T, rounding>(values[i]);
  return stored;
}

/// Some columns of a row of float32, float16 or bfloat16.
struct Columns {
  std::byte* row;
  DType dtype;
  int64_t first;
  int64_t width;  ///< Of the row. Columns past it are read as zero, and are not written.

  template <int count>
  OPSMITH_DEVICE Packet<float, count> load() const {
    return with_float_type(dtype, [&]<class T>(T) {
      const std::byte* from = row + first * sizeof(T);
      const auto stored = first + count <= width && is_aligned_for<Packet<T, count>>(from)
                              ? load_packet<T, count, true>(from, count)
                              : load_packet<T, count, false>(from, width - first);
      return widen(stored);
    });
  }

  template <Rounding rounding = Rounding::nearest_even, int count>
  OPSMITH_DEVICE void store(const Packet<float, count>& values) const {
    with_float_type(dtype, [&]<class T>(T) {
      const Packet<T, count> stored = narrow<T, rounding>(values);
      std::byte* to = row + first * sizeof(T);
      first + count <= width&& is_aligned_for<Packet<T, count>>(to)
          ? store_packet<true>(to, stored, count)
          : store_packet<false>(to, stored, width - first);
    });
  }
};

/// Calls `body(Unit{})` with a type of `bytes` bytes, from 1 to 16, and as much alignment.
template <class Body>
OPSMITH_DEVICE void with_unit(int bytes, const Body& body) {
  if (bytes == 16) return body(Packet<uint32_t, 4>{});
  if (bytes == 8) return body(uint64_t{});
  if (bytes == 4) return body(uint32_t{});
  if (bytes == 2) return body(uint16_t{});
  body(uint8_t{});
}

OPSMITH_DEVICE void copy_element(const std::byte* from, std::byte* to, int bytes) {
  const auto bits = reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | bytes;
  with_unit(static_cast<int>(bits & -bits), [&]<class Unit>(Unit) {
    for (int i = 0; i < bytes; i += sizeof(Unit)) {
      *reinterpret_cast<Unit*>(to + i) = *reinterpret_cast<const Unit*>(from + i);
    }
  });
}

}  // namespace opsmith::gpu

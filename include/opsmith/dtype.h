#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace opsmith {

enum class DType : uint8_t {
  float32,
  float16,
  bfloat16,
  float64,
  int8,
  int16,
  int32,
  int64,
  uint8,
  boolean,
  // Elements that opsmith can move but not compute with, by size in bytes.
  opaque1,
  opaque2,
  opaque4,
  opaque8,
  opaque16,
  complex64,
  complex128,
};

/// IEEE binary16, held as bits because compilers disagree about `_Float16`.
struct Float16 {
  uint16_t bits;
};

/// The upper half of a float32.
struct BFloat16 {
  uint16_t bits;
};

int64_t size_of(DType dtype);
std::string_view name_of(DType dtype);

template <class T>
consteval DType dtype_of() {
  using U = std::remove_const_t<T>;
  if (std::is_same_v<U, float>) return DType::float32;
  if (std::is_same_v<U, Float16>) return DType::float16;
  if (std::is_same_v<U, BFloat16>) return DType::bfloat16;
  if (std::is_same_v<U, double>) return DType::float64;
  if (std::is_same_v<U, int8_t>) return DType::int8;
  if (std::is_same_v<U, int16_t>) return DType::int16;
  if (std::is_same_v<U, int32_t>) return DType::int32;
  if (std::is_same_v<U, int64_t>) return DType::int64;
  if (std::is_same_v<U, uint8_t>) return DType::uint8;
  if (std::is_same_v<U, bool>) return DType::boolean;
  throw "this type has no DType";
}

}  // namespace opsmith

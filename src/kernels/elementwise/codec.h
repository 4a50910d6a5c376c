#pragma once

// How real numbers are stored, so that one loop serves floats and 8-bit codes alike.

#include <cstddef>
#include <cstdint>

#include "base/half.h"

namespace opsmith {

struct RealFormat {
  DType dtype = DType::float32;
  float scale = 1;
  int32_t zero = 0;  ///< The zero point, as if int8 codes were uint8 ones 128 higher.

  OPSMITH_INLINE bool coded() const { return dtype == DType::int8 || dtype == DType::uint8; }
  /// What makes a code unsigned, by exclusive or.
  OPSMITH_INLINE uint8_t flip() const { return dtype == DType::int8 ? 0x80 : 0; }
  OPSMITH_INLINE bool same_as(const RealFormat& other) const {
    return dtype == other.dtype && scale == other.scale && zero == other.zero;
  }
};

// In bytes. On Skylake, 2 KiB was a little better than half or twice that.
inline constexpr int64_t map_prefetch_distance = 2048;

template <class V, class T>
struct FloatCodec {
  OPSMITH_INLINE explicit FloatCodec(const RealFormat& /*format*/) {}
  OPSMITH_INLINE void prefetch(const std::byte* array, int64_t i) const {
    __builtin_prefetch(array + i * sizeof(T) + map_prefetch_distance);
  }
  OPSMITH_INLINE auto load(const std::byte* array, int64_t i, auto... rest) const {
    return V::load(reinterpret_cast<const T*>(array) + i, rest...);
  }
  OPSMITH_INLINE void store(std::byte* array, int64_t i, typename V::Float values,
                            auto... rest) const {
    V::store(reinterpret_cast<T*>(array) + i, values, rest...);
  }
};

template <class V>
class ByteCodec {
 public:
  OPSMITH_INLINE explicit ByteCodec(const RealFormat& format)
      : scale_(format.scale),
        inverse_(1 / format.scale),
        zero_(format.zero),
        flip_(format.flip()) {}

  /// Arithmetic on codes is slower than memory.
  OPSMITH_INLINE void prefetch(const std::byte* /*array*/, int64_t /*i*/) const {}
  OPSMITH_INLINE auto load(const std::byte* array, int64_t i, auto... rest) const {
    const auto codes =
        V::template load_codes<8>(reinterpret_cast<const uint8_t*>(array) + i, 0, rest...);
    const auto steps = V::sub_bits(V::bit_xor(codes, V::splat_bits(flip_)), V::splat_bits(zero_));
    return V::mul(V::convert(steps), V::splat(scale_));
  }
  OPSMITH_INLINE void store(std::byte* array, int64_t i, typename V::Float values,
                            auto... rest) const {
    const auto raised =
        V::max(V::mul(values, V::splat(inverse_)), V::splat(static_cast<float>(-zero_)));
    const auto steps = V::round(V::min(raised, V::splat(static_cast<float>(255 - zero_))));
    const auto codes = V::bit_xor(V::add_bits(steps, V::splat_bits(zero_)), V::splat_bits(flip_));
    V::template store_codes<8>(reinterpret_cast<uint8_t*>(array) + i, 0, codes, rest...);
  }

 private:
  float scale_;
  float inverse_;
  int32_t zero_;
  uint32_t flip_;
};

/// Calls `body(codec)`. Its type also serves any other format of the same float type, or any coded
/// one.
template <class V>
OPSMITH_INLINE void with_codec(const RealFormat& format, const auto& body) {
  if (format.coded()) return body(ByteCodec<V>(format));
  with_float_type(format.dtype,
                  [&]<class T>(T) OPSMITH_INLINE_LAMBDA { body(FloatCodec<V, T>(format)); });
}

}  // namespace opsmith

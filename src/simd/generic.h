#pragma once

// The interface of portable.h in the compiler's own vectors. A level `V` derives from this, and
// hides whatever it has a better instruction for. Everything here calls back through `V`.

#include <cstdint>
#include <type_traits>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/unaligned.h"
#include "simd/loops.h"
#include "simd/math.h"
#include "simd/quads.h"
#include "simd/wide.h"

namespace opsmith::simd {

template <class V, int width>
struct Generic {
  template <class T, int count = width * sizeof(float) / sizeof(T)>
  using Of = typename Wide<T, count>::Vector;
  using Float = Of<float>;
  using Bits = Of<uint32_t>;
  using Words = Wide<uint32_t, width>;
  using Floats = Wide<float, width>;

  OPSMITH_INLINE static constexpr int64_t lanes() { return width; }

  // Memory.

  template <class T>
  OPSMITH_INLINE static Float load(const T* from, auto... count) {
    const Bits stored = load_lanes<StoredAs<T>>(from, count...);
    if constexpr (std::is_same_v<T, Float16>) return V::from_float16(stored);
    return as_float(sizeof(T) == 2 ? stored << 16 : stored);
  }
  template <class T>
  OPSMITH_INLINE static void store(T* to, Float a, auto... count) {
    Bits stored = as_bits(a);
    if constexpr (std::is_same_v<T, Float16>) stored = V::to_float16(a);
    if constexpr (std::is_same_v<T, BFloat16>)
      stored = V::select(is_nan(a), stored >> 16 | 0x40, rounded_shift(stored, 16));
    store_lanes<StoredAs<T>>(to, stored, count...);
  }
  OPSMITH_INLINE static void stream(float* to, Float a) { store(to, a); }
  OPSMITH_INLINE static void finish_streams() {}
  template <class T>
  OPSMITH_INLINE static void store_toward_zero(T* to, Float a, auto... count) {
    store_lanes<uint16_t>(
        to,
        std::is_same_v<T, Float16> ? encode_float16<Rounding::toward_zero>(a) : as_bits(a) >> 16,
        count...);
  }
  OPSMITH_INLINE static Bits load_bits(const uint32_t* from) { return read_unaligned<Bits>(from); }
  OPSMITH_INLINE static void store_bits(uint32_t* to, Bits a) { write_unaligned(to, a); }

  template <int bits>
  OPSMITH_INLINE static Bits load_codes(const uint8_t* bytes, int64_t first, auto... count) {
    bytes += (first * bits) >> 3;
    if constexpr (bits == 8) {
      return load_lanes<uint8_t>(bytes, count...);
    } else if constexpr (sizeof...(count) == 0) {
      return V::template spread_codes<bits>(read_unaligned<Unsigned<width * bits / 8>>(bytes));
    } else {
      uint32_t word = 0;
      for (int64_t i = divide_up(count * bits..., 8); i-- > 0;) word = word << 8 | bytes[i];
      return V::template spread_codes<bits>(word);
    }
  }
  template <int bits>
  OPSMITH_INLINE static void store_codes(uint8_t* bytes, int64_t first, Bits a, auto... count) {
    bytes += (first * bits) >> 3;
    if constexpr (bits == 8) {
      store_lanes<uint8_t>(bytes, a, count...);
    } else {
      const uint32_t word = fold<bit_or>(a << lane_numbers() * bits)[0];
      int64_t size = width * bits / 8;
      ((size = divide_up(count * bits, 8)), ...);
      for (int64_t i = 0; i < size; ++i) bytes[i] = word >> (8 * i);
    }
  }
  OPSMITH_INLINE static Bits load_byte_pairs(const uint8_t* bytes, int64_t first) {
    const Bits a = V::load_widened(bytes + first);
    return a << 8 | Words::shuffle(a, a, [](int i) { return i ^ 1; });
  }
  OPSMITH_INLINE static void store_interleaved(uint32_t* to, Bits a, Bits b, Bits c, Bits d) {
    unrolled<4>([&](auto i) OPSMITH_INLINE_LAMBDA {
      store_bits(to + i * lanes(), Words::template zip<i % 2>(Words::template zip<i / 2>(a, c),
                                                              Words::template zip<i / 2>(b, d)));
    });
  }

  // Floats.

  OPSMITH_INLINE static Float splat(float value) {
    return Floats::shuffle(Float{value}, Float{}, [](int) { return 0; });
  }
  OPSMITH_INLINE static Float splat(Float16 value) {
    return V::from_float16(splat_bits(value.bits));
  }
  OPSMITH_INLINE static Float add(Float a, Float b) { return a + b; }
  OPSMITH_INLINE static Float sub(Float a, Float b) { return a - b; }
  OPSMITH_INLINE static Float mul(Float a, Float b) { return a * b; }
  OPSMITH_INLINE static Float div(Float a, Float b) { return a / b; }
  OPSMITH_INLINE static Float sqrt(Float a) {
    unrolled<width>([&](int i) OPSMITH_INLINE_LAMBDA { a[i] = __builtin_sqrtf(a[i]); });
    return a;
  }
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) { return V::add(V::mul(a, b), c); }
  OPSMITH_INLINE static Float min(Float a, Float b) { return if_less(a, b, a, b); }
  OPSMITH_INLINE static Float max(Float a, Float b) { return if_less(b, a, a, b); }
  OPSMITH_INLINE static Float clamp(Float a, Float low, Float high) {
    return V::min(high, V::max(low, a));
  }
  OPSMITH_INLINE static Float if_less(Float a, Float b, Float then, Float otherwise) {
    return as_float(V::select(V::less(a, b), as_bits(then), as_bits(otherwise)));
  }
  OPSMITH_INLINE static Float first_from(Float a, int64_t count, Float b) {
    return as_float(
        V::select(below(lane_numbers(), static_cast<int32_t>(count)), as_bits(a), as_bits(b)));
  }
  template <Toward direction>
  OPSMITH_INLINE static Float whole(Float a) {
    return whole_by_shifting<V, direction>(a);
  }
  OPSMITH_INLINE static float sum(Float a) { return fold<V::add>(a)[0]; }
  OPSMITH_INLINE static float least(Float a) { return fold<V::min>(a)[0]; }
  OPSMITH_INLINE static float greatest(Float a) { return fold<V::max>(a)[0]; }
  OPSMITH_INLINE static void store_sums(float* to, int64_t count, Float a, Float b, Float c,
                                        Float d) {
    Float sums = add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
    for (int each = width / 4; each > 1; each /= 2) sums = add_neighbours(sums, sums);
    store(to, sums, count);
  }

  // Unsigned 32-bit integers.

  OPSMITH_INLINE static Bits splat_bits(uint32_t value) { return Bits{} + value; }
  OPSMITH_INLINE static Bits as_bits(Float a) { return as<uint32_t>(a); }
  OPSMITH_INLINE static Float as_float(Bits a) { return as<float>(a); }
  OPSMITH_INLINE static Float convert(Bits a) {
    return __builtin_convertvector(as<int32_t>(a), Float);
  }
  OPSMITH_INLINE static Bits round(Float a) {
    return as_bits(V::add(a, splat(0x1.8p23F))) - bits_of(0x1.8p23F);
  }
  OPSMITH_INLINE static Bits truncate(Float a) {
    return as<uint32_t>(__builtin_convertvector(a, Of<int32_t>));
  }
  OPSMITH_INLINE static Bits shift_left(Bits a, int count) { return a << count; }
  OPSMITH_INLINE static Bits shift_right(Bits a, int count) { return a >> count; }
  OPSMITH_INLINE static Bits shift_right_signed(Bits a, int count) {
    return as<uint32_t>(as<int32_t>(a) >> count);
  }
  OPSMITH_INLINE static Bits bit_and(Bits a, Bits b) { return a & b; }
  OPSMITH_INLINE static Bits bit_xor(Bits a, Bits b) { return a ^ b; }
  OPSMITH_INLINE static Bits bit_or(Bits a, Bits b) { return a | b; }
  OPSMITH_INLINE static Bits add_bits(Bits a, Bits b) { return a + b; }
  OPSMITH_INLINE static Bits mul_bits(Bits a, Bits b) { return a * b; }
  OPSMITH_INLINE static Bits sub_bits(Bits a, Bits b) { return a - b; }
  OPSMITH_INLINE static Bits max_bits(Bits a, Bits b) { return a > b ? a : b; }
  template <int distance = 1>
  OPSMITH_INLINE static Bits running_sum(Bits a) {
    a += Words::shuffle(Bits{}, a, [](int i) { return width + i - distance; });
    if constexpr (2 * distance < width) return running_sum<2 * distance>(a);
    return a;
  }
  OPSMITH_INLINE static Bits splat_last(Bits a) {
    return Words::shuffle(a, a, [](int) { return width - 1; });
  }
  OPSMITH_INLINE static void mul_wide(Bits a, uint32_t factor, Bits& high, Bits& low) {
    high = __builtin_convertvector(
        __builtin_convertvector(a, Of<uint64_t, width>) * uint64_t{factor} >> 32, Bits);
    low = a * factor;
  }
  OPSMITH_INLINE static Float look_up(const float* table, Bits index) {
    Float found{};
    unrolled<width>([&](int i) OPSMITH_INLINE_LAMBDA { found[i] = table[index[i]]; });
    return found;
  }

  // The same bits as 16-bit halves and as bytes.

  OPSMITH_INLINE static Bits shift_halves_right_signed(Bits a, int count) {
    return as<uint32_t>(as<int16_t>(a) >> count);
  }
  template <int which>
  OPSMITH_INLINE static Float widen_halves(Bits a) {
    return V::from_float16(as<uint32_t>(
        Wide<uint16_t, 2 * width>::template zip<which>(as<uint16_t>(a), Of<uint16_t>{})));
  }
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    auto bytes = as<uint8_t>(index);
    for (int i = 0; i < 4 * width; ++i) bytes[i] = table[bytes[i] % 16];
    return as<uint32_t>(bytes & as<uint8_t>(as<int8_t>(index) >= 0));
  }
  OPSMITH_INLINE static Bits add_byte_pairs(Bits sums, Bits u, Bits s) {
    const auto even = as<uint16_t>(as<int16_t>(as<uint16_t>(s) << 8) >> 8);
    const auto odd = as<uint16_t>(as<int16_t>(s) >> 8);
    return as<uint32_t>(as<uint16_t>(sums) + (as<uint16_t>(u) & 255) * even +
                        (as<uint16_t>(u) >> 8) * odd);
  }
  OPSMITH_INLINE static Bits add_nibble_pairs(Bits sums, Bits u, Bits s) {
    return V::add_byte_pairs(sums, u, s);
  }
  OPSMITH_INLINE static Bits add_half_pairs(Bits sums, Bits a, Bits b) {
    return sums + shift_right_signed(a << 16, 16) * shift_right_signed(b << 16, 16) +
           shift_right_signed(a, 16) * shift_right_signed(b, 16);
  }
  static constexpr Quads quads = Quads::none;

  // Matrices.

  OPSMITH_INLINE static Float add_products(Float sums, Float a, Float b) {
    return V::pinned(V::fma(a, b, sums));
  }
  static constexpr int64_t square_side = width;
  template <class T>
  OPSMITH_INLINE static void transpose_square(const T* from, int64_t from_stride, float* to,
                                              int64_t to_stride) {
    Floats::transpose([&](int i) OPSMITH_INLINE_LAMBDA { return load(from + i * from_stride); },
                      [&](int i, Float a) OPSMITH_INLINE_LAMBDA { store(to + i * to_stride, a); });
  }

  struct Doubles : Wide<double, width / 2> {
    using Base = Wide<double, width / 2>;
    using Float = typename Base::Vector;
    OPSMITH_INLINE static constexpr int64_t lanes() { return width / 2; }
    OPSMITH_INLINE static Float splat(double value) {
      return Base::shuffle(Float{value}, Float{}, [](int) { return 0; });
    }
    OPSMITH_INLINE static Float add(Float a, Float b) { return a + b; }
    OPSMITH_INLINE static Float add_products(Float sums, Float a, Float b) {
      return V::add_double_products(sums, a, b);
    }
    static constexpr int64_t square_side = width / 2;
    OPSMITH_INLINE static void transpose_square(const double* from, int64_t from_stride, double* to,
                                                int64_t to_stride) {
      Base::transpose(
          [&](int i) OPSMITH_INLINE_LAMBDA { return Base::load(from + i * from_stride); },
          [&](int i, Float a) OPSMITH_INLINE_LAMBDA { Base::store(to + i * to_stride, a); });
    }
  };

  // What the operations above are made of, for a level to replace.

  /// All ones where a < b.
  OPSMITH_INLINE static Bits less(Float a, Float b) { return as<uint32_t>(a < b); }
  OPSMITH_INLINE static Bits select(Bits mask, Bits then, Bits otherwise) {
    return (mask & then) | (~mask & otherwise);
  }
  /// `T` is uint8 or uint16, and holds every lane.
  template <class T>
  OPSMITH_INLINE static Bits load_widened(const T* from) {
    return __builtin_convertvector(read_unaligned<Of<T, width>>(from), Bits);
  }
  template <class T>
  OPSMITH_INLINE static void store_narrowed(T* to, Bits a) {
    write_unaligned(to, __builtin_convertvector(a, Of<T, width>));
  }
  template <int bits>
  OPSMITH_INLINE static Bits spread_codes(uint32_t word) {
    return splat_bits(word) >> lane_numbers() * bits & ((1 << bits) - 1);
  }
  /// Forms no subnormal float, which Armv7 would flush.
  OPSMITH_INLINE static Float from_float16(Bits half) {
    constexpr uint32_t rebias = (127 - 15) << 23;
    const Bits size = half & 0x7fff;
    const Bits normal = (size << 13) + rebias + (~below(size, 0x7c00) & rebias);
    const Bits subnormal = as_bits(V::mul(V::convert(size), splat(0x1p-24F)));
    return as_float(V::select(below(size, 0x400), subnormal, normal) | (half ^ size) << 16);
  }
  OPSMITH_INLINE static Bits to_float16(Float a) {
    return encode_float16<Rounding::nearest_even>(a);
  }
  OPSMITH_INLINE static Of<double> add_double_products(Of<double> sums, Of<double> a,
                                                       Of<double> b) {
    return V::pinned(sums + a * b);
  }
  /// Keeps the updates of a tile's sums in their order. See x86.h.
  OPSMITH_INLINE static auto pinned(auto sums) { return sums; }

 protected:
  template <class T>
  OPSMITH_INLINE static Of<T> as(auto a) {
    return __builtin_bit_cast(Of<T>, a);
  }

 private:
  template <int bytes>
  using Unsigned =
      std::conditional_t<bytes == 1, uint8_t, std::conditional_t<bytes == 2, uint16_t, uint32_t>>;
  template <class T>
  using StoredAs = Unsigned<sizeof(T)>;

  template <class T>
  OPSMITH_INLINE static Bits load_lanes(const void* from) {
    if constexpr (sizeof(T) == 4)
      return read_unaligned<Bits>(from);
    else
      return V::load_widened(static_cast<const T*>(from));
  }
  template <class T>
  OPSMITH_INLINE static Bits load_lanes(const void* from, int64_t count) {
    Bits a{};
    unrolled<width>([&](int i) OPSMITH_INLINE_LAMBDA {
      if (i == 0 || i < count) a[i] = read_unaligned<T>(static_cast<const T*>(from) + i);
    });
    return a;
  }
  template <class T>
  OPSMITH_INLINE static void store_lanes(void* to, Bits a) {
    if constexpr (sizeof(T) == 4)
      write_unaligned(to, a);
    else
      V::store_narrowed(static_cast<T*>(to), a);
  }
  template <class T>
  OPSMITH_INLINE static void store_lanes(void* to, Bits a, int64_t count) {
    unrolled<width>([&](int i) OPSMITH_INLINE_LAMBDA {
      if (i == 0 || i < count) write_unaligned(static_cast<T*>(to) + i, static_cast<T>(a[i]));
    });
  }

  OPSMITH_INLINE static Bits lane_numbers() {
    return []<uint32_t... i>(std::integer_sequence<uint32_t, i...>) OPSMITH_INLINE_LAMBDA {
      return Bits{i...};
    }(std::make_integer_sequence<uint32_t, width>{});
  }
  /// As signed numbers, which SSE2 compares in one instruction.
  OPSMITH_INLINE static Bits below(Bits a, int32_t limit) {
    return as<uint32_t>(as<int32_t>(a) < limit);
  }
  OPSMITH_INLINE static Bits is_nan(Float a) { return ~below(as_bits(a) & 0x7fffffff, 0x7f800001); }
  OPSMITH_INLINE static Bits rounded_shift(Bits a, int count) {
    return (a + ((1U << (count - 1)) - 1) + (a >> count & 1)) >> count;
  }

  template <Rounding rounding>
  OPSMITH_INLINE static Bits encode_float16(Float a) {
    const Bits size = as_bits(a) & 0x7fffffff;
    const Bits rebiased = size - ((127 - 15) << 23);
    const Bits tiny = below(size, (127 - 14) << 23);
    const Float scaled = V::mul(as_float(size & tiny), splat(0x1p24F));
    constexpr bool nearest = rounding == Rounding::nearest_even;
    Bits half = nearest ? V::select(tiny, V::round(scaled), rounded_shift(rebiased, 13))
                        : V::select(tiny, V::truncate(scaled), rebiased >> 13);
    half = V::select(below(size, (127 + 16) << 23), half, splat_bits(nearest ? 0x7c00 : 0x7bff));
    half = V::select(below(size, 0x7f800000), half, (size >> 13 & 0x7fff) | (is_nan(a) & 0x200));
    return half | (as_bits(a) ^ size) >> 16;
  }

  /// Every lane becomes the combination of all.
  template <auto combine, int distance = width / 2, class Vector>
  OPSMITH_INLINE static Vector fold(Vector a) {
    const Bits other = Words::shuffle(as<uint32_t>(a), Bits{}, [](int i) { return i ^ distance; });
    a = combine(a, __builtin_bit_cast(Vector, other));
    if constexpr (distance > 1) return fold<combine, distance / 2>(a);
    return a;
  }
  OPSMITH_INLINE static Float add_neighbours(Float a, Float b) {
    return V::add(Floats::template unzip<0>(a, b), Floats::template unzip<1>(a, b));
  }
};

}  // namespace opsmith::simd

#pragma once

// The vector interface, in plain C++ at any width. Width 1 is the scalar level. Wider ones let
// tests run the generic kernels at widths that the machine lacks, and are the reference that the
// other headers are tested against.
//
// Kernels keep to what scalable vectors (RVV, SVE) allow: `lanes()` is a call, arithmetic is by
// name, and vectors are never array elements or struct members.

#include <cstdint>

#include "base/half.h"
#include "base/inline.h"
#include "base/unaligned.h"
#include "simd/math.h"
#include "simd/quads.h"

namespace opsmith::simd {

template <int width>
struct Portable {
  template <class T>
  struct Lanes {
    T lane[width];
  };
  using Float = Lanes<float>;
  using Bits = Lanes<uint32_t>;

  OPSMITH_INLINE static constexpr int64_t lanes() { return width; }

  // Memory. Any alignment will do. With a `count`, from 1 to lanes(), nothing past that many
  // elements is touched, and the other lanes load as zero.

  /// Loads float, Float16 or BFloat16 elements as floats.
  template <class T>
  OPSMITH_INLINE static Float load(const T* from, int64_t count = width) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA {
      return i < count ? to_float(read_unaligned<T>(from + i)) : 0.0F;
    });
  }
  /// Stores as float, Float16 or BFloat16, rounding to nearest even.
  template <class T>
  OPSMITH_INLINE static void store(T* to, Float a, int64_t count = width) {
    for (int i = 0; i < width && i < count; ++i) write_unaligned(to + i, from_float<T>(a.lane[i]));
  }
  /// Stores past the caches, to an address aligned to the vector. `finish_streams` must follow
  /// before another thread reads it.
  OPSMITH_INLINE static void stream(float* to, Float a) { store(to, a); }
  OPSMITH_INLINE static void finish_streams() {}
  /// Stores as Float16 or BFloat16. A NaN must be quiet, as any result of arithmetic is.
  template <class T>
  OPSMITH_INLINE static void store_toward_zero(T* to, Float a, int64_t count = width) {
    for (int i = 0; i < width && i < count; ++i) {
      to[i] = from_float<T, Rounding::toward_zero>(a.lane[i]);
    }
  }
  OPSMITH_INLINE static Bits load_bits(const uint32_t* from) {
    return make<uint32_t>([&](int i)
                              OPSMITH_INLINE_LAMBDA { return read_unaligned<uint32_t>(from + i); });
  }
  OPSMITH_INLINE static void store_bits(uint32_t* to, Bits a) {
    for (int i = 0; i < width; ++i) to[i] = a.lane[i];
  }
  /// Loads the unsigned codes of 8, 4 or 2 `bits` from number `first` on. Earlier codes are in a
  /// byte's lower bits. Unless there is one lane, code `first` starts a byte. Lanes past `count`
  /// hold any code.
  template <int bits>
  OPSMITH_INLINE static Bits load_codes(const uint8_t* bytes, int64_t first,
                                        int64_t count = width) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA {
      const int64_t bit = (first + i) * bits;
      return i < count ? (bytes[bit >> 3] >> (bit & 7)) & ((1 << bits) - 1) : 0;
    });
  }
  /// The reverse, for a row that is written in order. Lanes past `count` must be zero.
  template <int bits>
  OPSMITH_INLINE static void store_codes(uint8_t* bytes, int64_t first, Bits a,
                                         int64_t count = width) {
    for (int i = 0; i < width && i < count; ++i) {
      const int64_t bit = (first + i) * bits;
      bytes[bit >> 3] = ((bit & 7) != 0 ? bytes[bit >> 3] : 0) | a.lane[i] << (bit & 7);
    }
  }
  /// Lane i is 256 * bytes[j] + bytes[j ^ 1], for j = first + i. `first` is a multiple of lanes().
  OPSMITH_INLINE static Bits load_byte_pairs(const uint8_t* bytes, int64_t first) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA {
      return 256U * bytes[first + i] + bytes[(first + i) ^ 1];
    });
  }
  /// Stores a[0], b[0], c[0], d[0], a[1], and so on.
  OPSMITH_INLINE static void store_interleaved(uint32_t* to, Bits a, Bits b, Bits c, Bits d) {
    for (int i = 0; i < width; ++i) {
      *to++ = a.lane[i];
      *to++ = b.lane[i];
      *to++ = c.lane[i];
      *to++ = d.lane[i];
    }
  }

  // Floats.

  OPSMITH_INLINE static Float splat(float value) {
    return make<float>([&](int) { return value; });
  }
  OPSMITH_INLINE static Float splat(Float16 value) { return splat(to_float(value)); }
  OPSMITH_INLINE static Float sub(Float a, Float b) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] - b.lane[i]; });
  }
  /// Both give `b` if either is a NaN, or if they are equal.
  OPSMITH_INLINE static Float min(Float a, Float b) {
    return make<float>(
        [&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
  }
  OPSMITH_INLINE static Float max(Float a, Float b) {
    return make<float>(
        [&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
  }
  /// The first `count` lanes of `a`, and the others of `b`.
  OPSMITH_INLINE static Float first_from(Float a, int64_t count, Float b) {
    return make<float>([&](int i)
                           OPSMITH_INLINE_LAMBDA { return i < count ? a.lane[i] : b.lane[i]; });
  }
  OPSMITH_INLINE static Float add(Float a, Float b) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] + b.lane[i]; });
  }
  OPSMITH_INLINE static Float mul(Float a, Float b) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] * b.lane[i]; });
  }
  OPSMITH_INLINE static Float div(Float a, Float b) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] / b.lane[i]; });
  }
  OPSMITH_INLINE static Float sqrt(Float a) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA { return __builtin_sqrtf(a.lane[i]); });
  }
  /// a * b + c. It rounds once where the level has the instruction, and twice here.
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) { return add(mul(a, b), c); }
  /// A NaN in `a` stays.
  OPSMITH_INLINE static Float clamp(Float a, Float low, Float high) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA {
      const float raised = a.lane[i] < low.lane[i] ? low.lane[i] : a.lane[i];
      return raised > high.lane[i] ? high.lane[i] : raised;
    });
  }
  /// `then` where a < b, and `otherwise` elsewhere, as where either is a NaN.
  OPSMITH_INLINE static Float if_less(Float a, Float b, Float then, Float otherwise) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA {
      return a.lane[i] < b.lane[i] ? then.lane[i] : otherwise.lane[i];
    });
  }
  template <Toward direction>
  OPSMITH_INLINE static Float whole(Float a) {
    return whole_by_shifting<Portable, direction>(a);
  }
  /// The sum of the lanes, in an order that is fixed for each level.
  OPSMITH_INLINE static float sum(Float a) {
    float total = a.lane[0];
    for (int i = 1; i < width; ++i) total += a.lane[i];
    return total;
  }
  /// Stores the first `count` of four vectors' sums.
  OPSMITH_INLINE static void store_sums(float* to, int64_t count, Float a, Float b, Float c,
                                        Float d) {
    const float sums[] = {sum(a), sum(b), sum(c), sum(d)};
    for (int64_t i = 0; i < count; ++i) to[i] = sums[i];
  }
  /// Of lanes that are not NaN.
  OPSMITH_INLINE static float least(Float a) {
    for (int i = 1; i < width; ++i) a.lane[0] = a.lane[i] < a.lane[0] ? a.lane[i] : a.lane[0];
    return a.lane[0];
  }
  OPSMITH_INLINE static float greatest(Float a) { return -least(mul(a, splat(-1.0F))); }

  // Unsigned 32-bit integers.

  OPSMITH_INLINE static Bits splat_bits(uint32_t value) {
    return make<uint32_t>([&](int) { return value; });
  }
  OPSMITH_INLINE static Bits as_bits(Float a) { return __builtin_bit_cast(Bits, a); }
  OPSMITH_INLINE static Float as_float(Bits a) { return __builtin_bit_cast(Float, a); }
  /// The values, taken as signed, as floats.
  OPSMITH_INLINE static Float convert(Bits a) {
    return make<float>([&](int i)
                           OPSMITH_INLINE_LAMBDA { return static_cast<int32_t>(a.lane[i]); });
  }
  /// The nearest signed integers, with ties to even. Magnitudes are below 2^22.
  OPSMITH_INLINE static Bits round(Float a) {
    const Float shifter = splat(0x1.8p23F);
    return sub_bits(as_bits(add(a, shifter)), as_bits(shifter));
  }
  /// Toward zero, for values that int32 holds.
  OPSMITH_INLINE static Bits truncate(Float a) {
    return make<uint32_t>([&](int i)
                              OPSMITH_INLINE_LAMBDA { return static_cast<int32_t>(a.lane[i]); });
  }
  OPSMITH_INLINE static Bits shift_left(Bits a, int count) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] << count; });
  }
  OPSMITH_INLINE static Bits bit_and(Bits a, Bits b) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] & b.lane[i]; });
  }
  OPSMITH_INLINE static Bits bit_xor(Bits a, Bits b) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] ^ b.lane[i]; });
  }
  OPSMITH_INLINE static Bits bit_or(Bits a, Bits b) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] | b.lane[i]; });
  }
  OPSMITH_INLINE static Bits add_bits(Bits a, Bits b) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] + b.lane[i]; });
  }
  /// The low halves of the products.
  OPSMITH_INLINE static Bits mul_bits(Bits a, Bits b) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] * b.lane[i]; });
  }
  /// Lane i is the sum of lanes 0 to i.
  OPSMITH_INLINE static Bits running_sum(Bits a) {
    for (int i = 1; i < width; ++i) a.lane[i] += a.lane[i - 1];
    return a;
  }
  OPSMITH_INLINE static Bits splat_last(Bits a) { return splat_bits(a.lane[width - 1]); }
  OPSMITH_INLINE static Bits sub_bits(Bits a, Bits b) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] - b.lane[i]; });
  }
  OPSMITH_INLINE static Bits max_bits(Bits a, Bits b) {
    return make<uint32_t>(
        [&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
  }
  OPSMITH_INLINE static Bits shift_right(Bits a, int count) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] >> count; });
  }
  /// Both halves of the 64-bit products of `a` with `factor`.
  OPSMITH_INLINE static void mul_wide(Bits a, uint32_t factor, Bits& high, Bits& low) {
    high = make<uint32_t>([&](int i)
                              OPSMITH_INLINE_LAMBDA { return uint64_t{a.lane[i]} * factor >> 32; });
    low = make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA { return a.lane[i] * factor; });
  }
  OPSMITH_INLINE static Bits shift_right_signed(Bits a, int count) {
    return make<uint32_t>(
        [&](int i) OPSMITH_INLINE_LAMBDA { return static_cast<int32_t>(a.lane[i]) >> count; });
  }
  OPSMITH_INLINE static Float look_up(const float* table, Bits index) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA { return table[index.lane[i]]; });
  }

  // The same bits as 16-bit halves and as bytes.

  OPSMITH_INLINE static Bits shift_halves_right_signed(Bits a, int count) {
    return make_halves([&](int h) OPSMITH_INLINE_LAMBDA { return half(a, h) >> count; });
  }
  /// The first (`which` is 0) or second lanes() halves, read as Float16.
  template <int which>
  OPSMITH_INLINE static Float widen_halves(Bits a) {
    return make<float>([&](int i) OPSMITH_INLINE_LAMBDA {
      return to_float(Float16{static_cast<uint16_t>(half(a, which * width + i))});
    });
  }
  /// For each byte, `table[byte % 16]`, or zero if its top bit is set.
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    const auto entry = [&](int b) OPSMITH_INLINE_LAMBDA {
      return byte(index, b) < 128 ? table[byte(index, b) % 16] : 0;
    };
    return make_halves([&](int h)
                           OPSMITH_INLINE_LAMBDA { return entry(2 * h) | entry(2 * h + 1) << 8; });
  }
  /// Adds to each half the products of its two unsigned bytes of `u` with its two signed bytes of
  /// `s`. The two products must sum to an int16; adding that wraps.
  OPSMITH_INLINE static Bits add_byte_pairs(Bits sums, Bits u, Bits s) {
    return make_halves([&](int h)
                           OPSMITH_INLINE_LAMBDA { return half(sums, h) + byte_pair(u, s, h); });
  }
  /// The same where the bytes of `u` are below 128.
  OPSMITH_INLINE static Bits add_nibble_pairs(Bits sums, Bits u, Bits s) {
    return add_byte_pairs(sums, u, s);
  }
  /// Adds to each lane the products of its two signed halves of `a` and `b`.
  OPSMITH_INLINE static Bits add_half_pairs(Bits sums, Bits a, Bits b) {
    const auto product = [&](int h) OPSMITH_INLINE_LAMBDA {
      return static_cast<uint32_t>(half(a, h) * half(b, h));
    };
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA {
      return sums.lane[i] + product(2 * i) + product(2 * i + 1);
    });
  }
  /// Sixteen lanes stand in for VNNI.
  static constexpr Quads quads = width == 16 ? Quads::mixed : Quads::none;
  /// Adds to each lane the products of its four bytes of `u` and signed bytes of `s`. Those of `u`
  /// are unsigned or signed as `quads` says, and with `none` a level need not have this.
  OPSMITH_INLINE static Bits add_byte_quads(Bits sums, Bits u, Bits s) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA {
      return sums.lane[i] + byte_pair(u, s, 2 * i) + byte_pair(u, s, 2 * i + 1);
    });
  }
  /// The same for unsigned `u`, and bytes of `s` from -64 to 64, so that two products fit in int16.
  /// A level has this only if it is faster than `add_half_pairs`.
  OPSMITH_INLINE static Bits add_small_quads(Bits sums, Bits u, Bits s) {
    return add_half_pairs(sums, add_byte_pairs(splat_bits(0), u, s), splat_bits(0x10001));
  }
  /// Adds to each lane the products of its two bfloat16 of `a` and of `b`, the upper ones first.
  /// A level has this only if it has the instruction, for which sixteen lanes stand in.
  OPSMITH_INLINE static Float add_bfloat16_pairs(Float sums, Bits a, Bits b)
    requires(width == 16)
  {
    const auto upper = [](Bits x) { return as_float(bit_and(x, splat_bits(0xffff0000))); };
    return fma(as_float(shift_left(a, 16)), as_float(shift_left(b, 16)),
               fma(upper(a), upper(b), sums));
  }

  // Matrices.

  /// `fma(a, b, sums)`, for sums that must stay in their registers.
  OPSMITH_INLINE static Float add_products(Float sums, Float a, Float b) { return fma(a, b, sums); }
  /// How many vectors the level has registers for.
  static constexpr int registers = width == 16 ? 32 : 16;

  /// Transposes a square of this side, of float, Float16 or BFloat16. Strides are in elements.
  static constexpr int64_t square_side = 4;
  template <class T>
  OPSMITH_INLINE static void transpose_square(const T* from, int64_t from_stride, float* to,
                                              int64_t to_stride) {
    for (int i = 0; i < square_side; ++i) {
      for (int j = 0; j < square_side; ++j)
        to[j * to_stride + i] = to_float(read_unaligned<T>(from + i * from_stride + j));
    }
  }

  /// The few operations that there are on float64, under the same names.
  struct Doubles {
    static constexpr int count = (width + 1) / 2;
    struct Float {
      double lane[count];
    };
    OPSMITH_INLINE static constexpr int64_t lanes() { return count; }
    OPSMITH_INLINE static Float load(const double* from) { return read_unaligned<Float>(from); }
    OPSMITH_INLINE static void store(double* to, Float a) { write_unaligned(to, a); }
    OPSMITH_INLINE static Float splat(double value) {
      Float result;
      for (double& lane : result.lane) lane = value;
      return result;
    }
    OPSMITH_INLINE static Float add(Float a, Float b) { return add_products(a, b, splat(1)); }
    OPSMITH_INLINE static Float add_products(Float sums, Float a, Float b) {
      for (int i = 0; i < count; ++i) sums.lane[i] += a.lane[i] * b.lane[i];
      return sums;
    }
    static constexpr int64_t square_side = 1;
    OPSMITH_INLINE static void transpose_square(const double* from, int64_t, double* to, int64_t) {
      __builtin_memcpy(to, from, sizeof(double));
    }
  };

 private:
  OPSMITH_INLINE static int half(const Bits& a, int h) {
    return static_cast<int16_t>(a.lane[h / 2] >> (h % 2 * 16));
  }
  OPSMITH_INLINE static int byte(const Bits& a, int b) {
    return static_cast<uint8_t>(a.lane[b / 4] >> (b % 4 * 8));
  }
  OPSMITH_INLINE static int byte_pair(const Bits& u, const Bits& s, int h) {
    return byte(u, 2 * h) * static_cast<int8_t>(byte(s, 2 * h)) +
           byte(u, 2 * h + 1) * static_cast<int8_t>(byte(s, 2 * h + 1));
  }
  template <class Half>
  OPSMITH_INLINE static Bits make_halves(const Half& value) {
    return make<uint32_t>([&](int i) OPSMITH_INLINE_LAMBDA {
      return (value(2 * i) & 0xffffU) | static_cast<uint32_t>(value(2 * i + 1)) << 16;
    });
  }

  template <class T, class Lane>
  OPSMITH_INLINE static Lanes<T> make(const Lane& lane) {
    // Without a loop, the compiler keeps a single lane out of memory from its first pass on.
    if constexpr (width == 1) {
      return {static_cast<T>(lane(0))};
    } else {
      Lanes<T> result;
      for (int i = 0; i < width; ++i) result.lane[i] = static_cast<T>(lane(i));
      return result;
    }
  }
};

}  // namespace opsmith::simd

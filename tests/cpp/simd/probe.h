#pragma once

// Runs each operation of a vector header on memory, so that baseline tests can look at the result.

#include <cstdint>

#include "base/half.h"
#include "kernels/dispatch.h"
#include "kernels/random/philox.h"
#include "simd/loops.h"

namespace opsmith {

struct VectorProbe {
  int64_t lanes;
  /// Loads `count` elements of `dtype`, and stores a whole vector of floats.
  void (*load)(DType dtype, const void* from, int64_t count, float* to);
  /// Loads a whole vector of floats, and stores `count` elements of `dtype`.
  void (*store)(const float* from, int64_t count, Rounding rounding, DType dtype, void* to);
  /// Applies each other operation to three vectors, and returns how many vectors it wrote.
  int64_t (*compute)(const float* a, const float* b, const float* c, float* out);
  /// Loads `count` codes of `bits` bits, and stores each with its bits inverted.
  void (*invert_codes)(int bits, const uint8_t* from, int64_t count, uint8_t* to);
  void (*philox_blocks)(PhiloxKey key, const uint32_t* counter, uint32_t* out);
};

template <class V>
struct ProbeOf {
  static void load(DType dtype, const void* from, int64_t count, float* to) {
    with_float_type(dtype, [&]<class T>(T) {
      const auto* typed = static_cast<const T*>(from);
      V::store(to, count == V::lanes() ? V::load(typed) : V::load(typed, count));
    });
  }

  static void store(const float* from, int64_t count, Rounding rounding, DType dtype, void* to) {
    const auto store_as = [&]<class T>(T, auto... rest) {
      if constexpr (sizeof(T) == 2) {
        if (rounding == Rounding::toward_zero) {
          return V::store_toward_zero(static_cast<T*>(to), V::load(from), rest...);
        }
      }
      V::store(static_cast<T*>(to), V::load(from), rest...);
    };
    with_float_type(dtype, [&](auto t) { count == V::lanes() ? store_as(t) : store_as(t, count); });
  }

  static int64_t compute(const float* first, const float* second, const float* third, float* out) {
    const auto a = V::load(first), b = V::load(second), c = V::load(third);
    const auto x = V::as_bits(a), y = V::as_bits(b), z = V::as_bits(c);
    typename V::Bits high, low;
    V::mul_wide(x, 0xD2511F53U, high, low);
    int64_t written = 0;
    const auto put = [&](auto... value) { (V::store(out + V::lanes() * written++, value), ...); };
    const auto put_bits = [&](auto... value) { put(V::as_float(value)...); };
    float sums[] = {0, 0, 0, 0, 0, 0, 0, 9};
    V::store_sums(sums, 4, a, b, c, V::add(a, c));
    V::store_sums(sums + 4, 3, c, a, b, b);
    for (const float sum : sums) put(V::splat(sum));
    put(V::add(a, b), V::mul(a, b), V::div(a, b), V::sqrt(V::mul(a, a)), V::fma(a, b, c),
        V::splat(V::sum(a)), V::clamp(a, V::splat(-3), V::splat(5)),
        V::clamp(V::splat(__builtin_nanf("")), a, b), V::convert(V::shift_right(x, 8)));
    put_bits(
        V::bit_and(x, y), V::bit_xor(x, y), V::sub_bits(x, y), V::max_bits(x, y), high, low,
        V::load_byte_pairs(reinterpret_cast<const uint8_t*>(out + 2 * V::lanes()), V::lanes()));
    put(V::sub(a, b), V::min(a, b), V::max(a, b), V::splat(V::least(a)), V::splat(V::greatest(a)),
        V::first_from(a, (V::lanes() + 1) / 2, b), V::splat(Float16{0x3555}), V::convert(low),
        V::min(V::splat(__builtin_nanf("")), a), V::max(V::splat(__builtin_nanf("")), a));
    put_bits(V::round(V::mul(a, V::splat(0.5F))), V::shift_left(x, 3));
    const auto quarters = V::mul(a, V::mul(b, V::splat(0.25F)));
    put(V::if_less(a, b, c, a), V::if_less(V::splat(__builtin_nanf("")), b, c, a),
        V::template whole<simd::Toward::nearest>(V::add(quarters, quarters)),
        V::template whole<simd::Toward::below>(quarters),
        V::template whole<simd::Toward::above>(quarters),
        V::template whole<simd::Toward::zero>(quarters), V::as_float(V::truncate(quarters)));
    const auto small = V::bit_and(low, V::splat_bits(0x7f7f7f7f));
    const auto finite_halves = V::bit_and(low, V::splat_bits(0xbfffbfff));
    put(V::look_up(first, V::bit_and(high, V::splat_bits(V::lanes() - 1))),
        V::template widen_halves<0>(finite_halves), V::template widen_halves<1>(finite_halves));
    put_bits(V::shift_right_signed(low, 5), V::shift_halves_right_signed(low, 3),
             V::look_up_bytes(reinterpret_cast<const uint8_t*>(out), low),
             V::add_byte_pairs(x, small, high), V::add_nibble_pairs(x, small, high),
             V::add_byte_pairs(x, low, V::bit_and(high, V::splat_bits(0x3f3f3f3f))),
             V::add_half_pairs(x, low, high));
    if constexpr (simd::has_quads<V>) {
      put_bits(V::add_byte_quads(x, small, high));
    } else {
      put_bits(V::add_half_pairs(x, V::add_byte_pairs(V::splat_bits(0), small, high),
                                 V::splat_bits(0x10001)));
    }
    const auto narrow = V::bit_and(high, V::splat_bits(0x3f3f3f3f));
    if constexpr (requires { V::add_small_quads(x, low, narrow); }) {
      put_bits(V::add_small_quads(x, low, narrow));
    } else {
      put_bits(V::add_half_pairs(x, V::add_byte_pairs(V::splat_bits(0), low, narrow),
                                 V::splat_bits(0x10001)));
    }
    put_bits(V::mul_bits(low, high), V::bit_or(x, y), V::add_bits(x, y), V::running_sum(low),
             V::splat_last(low));
    V::store_bits(reinterpret_cast<uint32_t*>(out + V::lanes() * written++), high);
    V::store_interleaved(reinterpret_cast<uint32_t*>(out + V::lanes() * written), x, y, z, low);
    return written + 4;
  }

  template <int bits>
  static void invert(const uint8_t* from, int64_t count, uint8_t* to) {
    simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) {
      auto mask = V::as_float(V::splat_bits((1 << bits) - 1));
      ((mask = V::first_from(mask, rest, V::splat(0.0F))), ...);
      const auto codes =
          V::bit_and(V::template load_codes<bits>(from, i, rest...), V::as_bits(mask));
      V::template store_codes<bits>(to, i, V::bit_xor(codes, V::as_bits(mask)), rest...);
    });
  }
  static void invert_codes(int bits, const uint8_t* from, int64_t count, uint8_t* to) {
    (bits == 8 ? invert<8> : bits == 4 ? invert<4> : invert<2>)(from, count, to);
  }

  static void philox_blocks(PhiloxKey key, const uint32_t* counter, uint32_t* out) {
    auto c0 = V::splat_bits(counter[0]), c1 = V::splat_bits(counter[1]);
    auto c2 = V::splat_bits(counter[2]), c3 = V::splat_bits(counter[3]);
    philox<V>(key, c0, c1, c2, c3);
    V::store_interleaved(out, c0, c1, c2, c3);
  }

  static constexpr VectorProbe table{V::lanes(), load, store, compute, invert_codes, philox_blocks};
};

OPSMITH_DISPATCH_FILE(VectorProbe, vector_probe, every_level)

}  // namespace opsmith

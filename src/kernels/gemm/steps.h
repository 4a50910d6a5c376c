#pragma once

// The kinds of step that tile.h takes: how a left word multiplies a vector of right words.

#include <cstdint>

#include "kernels/gemm/byte_matrices.h"
#include "kernels/gemm/microkernel.h"
#include "simd/math.h"
#include "simd/quads.h"

namespace opsmith::OPSMITH_TARGET {

/// `F` is a vector type or its doubles.
template <class F, class T>
struct FloatStep {
  using Sums = F;
  static constexpr Words words = sizeof(T) == 8 ? Words::doubles : Words::floats;
  static constexpr bool pairs_steps = false;
  static constexpr bool sums_in_int16 = false;
  static constexpr int spare_registers = 2;

  OPSMITH_INLINE static auto zero() { return F::splat(T{0}); }
  OPSMITH_INLINE static auto left(const std::byte* word) {
    return simd::load_factor<F>(reinterpret_cast<const T*>(word));
  }
  OPSMITH_INLINE static auto right(const std::byte* vector) {
    return F::load(reinterpret_cast<const T*>(vector));
  }
  OPSMITH_INLINE static auto add(auto sums, auto a, auto b) { return F::add_products(sums, a, b); }
};

/// What the steps on words of several values share. A scaled microkernel also calls `multiply`,
/// which is `add` to zero, and `widened`, which gives a run's sums as int32.
template <class V, class Step>
struct WordStep {
  using Sums = V;
  static constexpr bool pairs_steps = false;
  static constexpr bool sums_in_int16 = false;
  static constexpr int spare_registers = 2;

  OPSMITH_INLINE static auto zero() { return V::splat_bits(0); }
  OPSMITH_INLINE static auto left(const std::byte* word) {
    return simd::load_factor<V>(reinterpret_cast<const uint32_t*>(word));
  }
  OPSMITH_INLINE static auto right(const std::byte* vector) {
    return V::load_bits(reinterpret_cast<const uint32_t*>(vector));
  }
  OPSMITH_INLINE static auto multiply(auto a, auto b) { return Step::add(zero(), a, b); }
  OPSMITH_INLINE static auto widened(typename V::Bits sums) { return sums; }
};

template <class V>
struct BFloat16Step : WordStep<V, BFloat16Step<V>> {
  static constexpr Words words = Words::bfloat16_pairs;

  OPSMITH_INLINE static auto zero() { return V::splat(0.0F); }
  OPSMITH_INLINE static auto add(auto sums, auto a, auto b) {
    return V::add_bfloat16_pairs(sums, a, b);
  }
};

/// Exact for any bytes on any level, at two instructions for two products a lane.
template <class V>
struct HalvesStep : WordStep<V, HalvesStep<V>> {
  static constexpr Words words = Words::halves;

  OPSMITH_INLINE static auto add(auto sums, auto a, auto b) {
    return V::add_half_pairs(sums, b, a);
  }
};

/// One instruction for four products a lane.
template <class V>
struct QuadsStep : WordStep<V, QuadsStep<V>> {
  static constexpr Words words =
      V::quads == simd::Quads::mixed ? Words::unsigned_bytes : Words::signed_bytes;
  static constexpr bool pairs_steps = has_byte_matrices<V>;

  OPSMITH_INLINE static auto add(auto sums, auto a, auto b) {
    return V::add_byte_quads(sums, a, b);
  }
};

/// Three instructions for four products a lane. The first adds pairs of them in int16, which would
/// saturate if two right codes added up to more than 128.
template <class V>
struct SmallQuadsStep : WordStep<V, SmallQuadsStep<V>> {
  static constexpr Words words = Words::unsigned_bytes;
  // One more register holds the ones that widen the pairs.
  static constexpr int spare_registers = 3;

  OPSMITH_INLINE static auto add(auto sums, auto a, auto b) {
    return V::add_small_quads(sums, a, b);
  }
};

/// Two instructions for four products a lane, which stay in int16 until their run ends.
template <class V>
struct NibblesStep : WordStep<V, NibblesStep<V>> {
  static constexpr Words words =
      simd::has_signed_byte_pairs<V> ? Words::signed_bytes : Words::unsigned_bytes;
  static constexpr bool sums_in_int16 = true;

  OPSMITH_INLINE static auto add(auto sums, auto a, auto b) {
    if constexpr (simd::has_signed_byte_pairs<V>)
      return V::add_nibble_pairs(sums, b, a);
    else
      return V::add_byte_pairs(sums, a, b);
  }
  OPSMITH_INLINE static auto multiply(auto a, auto b) {
    if constexpr (requires { V::byte_pairs(a, b); })
      return V::byte_pairs(a, b);
    else
      return add(V::splat_bits(0), a, b);
  }
  OPSMITH_INLINE static auto widened(typename V::Bits sums) {
    return simd::sum_half_pairs<V>(sums);
  }
};

}  // namespace opsmith::OPSMITH_TARGET

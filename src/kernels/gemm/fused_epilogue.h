#pragma once

// Applying a `FusedEpilogue` to a tile in registers. The arithmetic is that of the steps in
// epilogue.h, in the same order, so a column gets the same bits by either way.

#include <cstdint>
#include <utility>

#include "kernels/gemm/epilogue_steps.h"
#include "simd/bytes.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// The rows of a tile. Those past `last` repeat it: they get the same sums, and store them in the
/// same place, which costs less than a branch for each.
struct TileRows {
  OPSMITH_INLINE int64_t operator[](int r) const {
    return r == 0 || first + r < last ? first + r : last;
  }

  int64_t first;
  int64_t last;
};

/// Sum number i is row i / vectors of the tile. If `partial`, it has one vector of `rest` columns.
template <class V, int vectors, bool partial = false>
struct TileFinisher {
  template <int... i>
  OPSMITH_INLINE void integers(std::integer_sequence<int, i...> numbers, auto... sums) const {
    if (e.left_zero_points != nullptr) {
      ((sums = V::sub_bits(sums, V::mul_bits(V::splat_bits(e.left_zero_points[rows[i / vectors]]),
                                             V::as_bits(at(e.column_sums, i))))),
       ...);
    }
    if (e.integer_bias != nullptr)
      ((sums = V::add_bits(sums, V::as_bits(at(e.integer_bias, i)))), ...);
    rest_of<true>(numbers, V::convert(sums)...);
  }

  /// The sums of an integer product with several scales are float32 too.
  template <int... i>
  OPSMITH_INLINE void floats(std::integer_sequence<int, i...> numbers, auto... sums) const {
    if (e.left_zero_points != nullptr) {
      ((sums = V::fma(V::convert(V::splat_bits(-e.left_zero_points[rows[i / vectors]])),
                      at(e.column_sums, i), sums)),
       ...);
    }
    rest_of<false>(numbers, sums...);
  }

  const FusedEpilogue& e;
  TileRows rows;
  int64_t column;
  int64_t rest = 0;

 private:
  OPSMITH_INLINE auto at(const void* by_column, int number) const {
    const float* first =
        static_cast<const float*>(by_column) + column + number % vectors * V::lanes();
    if constexpr (partial) return V::load(first, rest);
    return V::load(first);
  }

  OPSMITH_INLINE auto residual_codes(int number) const {
    const auto* first =
        reinterpret_cast<const uint8_t*>(e.residual + rows[number / vectors] * e.residual_stride) +
        column + number % vectors * V::lanes();
    if constexpr (partial) return V::template load_codes<8>(first, 0, rest);
    return V::template load_codes<8>(first, 0);
  }

  template <bool may_give_codes, int... i>
  OPSMITH_INLINE void rest_of(std::integer_sequence<int, i...> /*numbers*/, auto... sums) const {
    if (e.left_scales != nullptr)
      ((sums = V::mul(sums, V::splat(e.left_scales[rows[i / vectors]]))), ...);
    if (e.column_scales != nullptr) ((sums = V::mul(sums, at(e.column_scales, i))), ...);
    if (e.bias != nullptr) ((sums = V::add(sums, at(e.bias, i))), ...);
    // Every residual is loaded before anything is stored, because the output may be the residual.
    if (may_give_codes && e.coded_residual) {
      const auto scale = V::splat(e.residual_scale);
      const auto zero = V::splat_bits(e.residual_zero_point);
      ((sums = V::add(sums, V::mul(V::convert(V::sub_bits(residual_codes(i), zero)), scale))), ...);
    } else if (e.residual != nullptr) {
      ((sums = V::add(sums, at(e.residual + rows[i / vectors] * e.residual_stride, i))), ...);
    }
    if (e.clamps) {
      const auto low = V::splat(e.min), high = V::splat(e.max);
      ((sums = V::clamp(sums, low, high)), ...);
    }
    std::byte* const out = e.out;
    const int64_t stride = e.out_stride;
    if constexpr (may_give_codes) {
      if (e.gives_codes) {
        const auto zero = V::splat_bits(e.zero_point);
        return store_codes<0>(out + column, stride, V::add_bits(V::round(sums), zero)...);
      }
    }
    const auto store = [&](int number, auto sum) OPSMITH_INLINE_LAMBDA {
      float* to = reinterpret_cast<float*>(out + rows[number / vectors] * stride) + column +
                  number % vectors * V::lanes();
      partial ? V::store(to, sum, rest) : V::store(to, sum);
    };
    (store(i, sums), ...);
  }

  /// Takes neighbours in a row four or two at a time.
  template <int number>
  OPSMITH_INLINE void store_codes(std::byte* out, int64_t stride, auto a, auto... more) const {
    std::byte* to = out + rows[number / vectors] * stride + number % vectors * V::lanes();
    if constexpr (number % vectors + 3 < vectors) {
      [&](auto b, auto c, auto d, auto... others) OPSMITH_INLINE_LAMBDA {
        simd::store_low_bytes<V>(to, a, b, c, d);
        if constexpr (sizeof...(others) > 0) store_codes<number + 4>(out, stride, others...);
      }(more...);
    } else if constexpr (number % vectors + 1 < vectors) {
      [&](auto b, auto... others) OPSMITH_INLINE_LAMBDA {
        simd::store_low_bytes<V>(to, a, b);
        if constexpr (sizeof...(others) > 0) store_codes<number + 2>(out, stride, others...);
      }(more...);
    } else {
      partial ? simd::store_some_low_bytes<V>(to, a, rest) : simd::store_low_bytes<V>(to, a);
      if constexpr (sizeof...(more) > 0) store_codes<number + 1>(out, stride, more...);
    }
  }
};

/// Calls `body(finisher, column, numbers, rest...)` for the tiles of `height` rows that cover some
/// columns, which are `most` vectors wide and then one.
template <class V, int height, int most>
OPSMITH_INLINE void for_each_tile_across(const FusedEpilogue& epilogue, TileRows rows,
                                         int64_t first_column, int64_t columns, const auto& body) {
  simd::for_each_vectors<V, most>(
      columns, [&]<int... v>(int64_t column, std::integer_sequence<int, v...>,
                             auto... rest) OPSMITH_INLINE_LAMBDA {
        constexpr int vectors = sizeof...(v);
        body(TileFinisher<V, vectors, (sizeof...(rest) > 0)>{epilogue, rows, first_column + column,
                                                             rest...},
             column, std::make_integer_sequence<int, height * vectors>{}, rest...);
      });
}

}  // namespace opsmith::OPSMITH_TARGET

#pragma once

// The three transforms of F(4x4, 3x3). Each is a one-dimensional transform applied down the columns
// and then along the rows.
//
// They come from interpolating at 0, a, -a, b, -b and infinity. With a = 3/4 and b = 3/2 every
// constant of the input and output transforms is exact, and the error is about half of what the
// usual 1 and 2 give.

#include <cstdint>

#include "kernels/conv/kernels.h"
#include "kernels/gemm/panel.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

inline constexpr float point_a = 0.75F;
inline constexpr float point_b = 1.5F;

/// Calls `put(i, value)` for the six transformed inputs. That of a point is the inputs' sum with
/// the coefficients of the polynomial that is zero at all the other points.
template <class V>
OPSMITH_INLINE void transform_inputs(const auto& get, const auto& put) {
  constexpr float aa = point_a * point_a, bb = point_b * point_b;
  const auto times = [](float factor, auto x, auto addend)
                         OPSMITH_INLINE_LAMBDA { return V::fma(V::splat(factor), x, addend); };
  const auto d1 = get(1), d2 = get(2), d3 = get(3), d4 = get(4);
  put(0, times(aa * bb, get(0), times(-(aa + bb), d2, d4)));
  put(5, times(aa * bb, d1, times(-(aa + bb), d3, get(5))));
  const auto even_a = times(-bb, d2, d4), odd_a = times(-bb, d1, d3);
  put(1, times(point_a, odd_a, even_a));
  put(2, times(-point_a, odd_a, even_a));
  const auto even_b = times(-aa, d2, d4), odd_b = times(-aa, d1, d3);
  put(3, times(point_b, odd_b, even_b));
  put(4, times(-point_b, odd_b, even_b));
}

/// A filter's value at a point is its three taps as a polynomial there. The division that
/// interpolation needs is left to the outputs, of which there are far fewer.
template <class V>
OPSMITH_INLINE void transform_filter(typename V::Float g0, typename V::Float g1,
                                     typename V::Float g2, const auto& put) {
  put(0, g0);
  put(5, g2);
  const auto at = [&](int first, float point) OPSMITH_INLINE_LAMBDA {
    const auto even = V::fma(V::splat(point * point), g2, g0);
    put(first, V::fma(V::splat(point), g1, even));
    put(first + 1, V::fma(V::splat(-point), g1, even));
  };
  at(1, point_a);
  at(3, point_b);
}

/// Calls `put(i, value)` for the four outputs.
template <class V>
OPSMITH_INLINE void transform_sums(const auto& get, const auto& put) {
  constexpr double aa = point_a * point_a, bb = point_b * point_b;
  constexpr double at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));
  const auto constant = [](double value)
                            OPSMITH_INLINE_LAMBDA { return V::splat(static_cast<float>(value)); };
  const auto m1 = get(1), m2 = get(2), m3 = get(3), m4 = get(4);
  const auto even_a = V::add(m1, m2), odd_a = V::sub(m1, m2), even_b = V::add(m3, m4),
             odd_b = V::sub(m3, m4);
  put(0, V::fma(constant(1 / (aa * bb)), get(0),
                V::fma(constant(at_a), even_a, V::mul(constant(at_b), even_b))));
  put(1, V::fma(constant(at_a * point_a), odd_a, V::mul(constant(at_b * point_b), odd_b)));
  put(2, V::fma(constant(at_a * aa), even_a, V::mul(constant(at_b * bb), even_b)));
  put(3, V::fma(constant(at_a * aa * point_a), odd_a,
                V::fma(constant(at_b * bb * point_b), odd_b, get(5))));
}

/// A vector for each position of a tile, between the two directions of a transform.
template <class V>
struct Halfway {
  OPSMITH_INLINE auto get(int64_t row, int64_t column) const {
    return V::load(values + (6 * row + column) * V::lanes());
  }
  OPSMITH_INLINE void put(int64_t row, int64_t column, typename V::Float value) {
    V::store(values + (6 * row + column) * V::lanes(), value);
  }
  alignas(64) float values[36 * simd::max_lanes];
};

template <class V>
void transform_input_tile(const float* const* pixels, int64_t first, int64_t count, std::byte* to,
                          int64_t position_step) {
  Halfway<V> halfway;
  simd::for_each_vector<V>(count, [&](int64_t c, auto... rest) OPSMITH_INLINE_LAMBDA {
    for (int column = 0; column < 6; ++column) {
      transform_inputs<V>(
          [&](int row) OPSMITH_INLINE_LAMBDA {
            return V::load(pixels[6 * row + column] + first + c, rest...);
          },
          [&](int row, auto value) OPSMITH_INLINE_LAMBDA { halfway.put(row, column, value); });
    }
    std::byte* place = to + 4 * c;
    for (int row = 0; row < 6; ++row, place += 6 * position_step) {
      transform_inputs<V>(
          [&](int column) OPSMITH_INLINE_LAMBDA { return halfway.get(row, column); },
          [&](int column, auto value) OPSMITH_INLINE_LAMBDA {
            V::store(reinterpret_cast<float*>(place + column * position_step), value);
          });
    }
  });
}

template <class V>
void transform_filter_row(const float* const* given, int64_t row, int64_t count, std::byte* to,
                          int64_t position_step) {
  const float* taps[9];
  for (int tap = 0; tap < 9; ++tap) taps[tap] = given[tap];
  const auto transform = [&](const auto& down) OPSMITH_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; i += V::lanes()) {
      transform_filter<V>(
          down(0, i), down(1, i), down(2, i), [&](int column, auto value) OPSMITH_INLINE_LAMBDA {
            V::store(reinterpret_cast<float*>(to + column * position_step) + i, value);
          });
    }
  };
  if (row == 0 || row == 5) {
    for (int tap = 0; row == 5 && tap < 3; ++tap) taps[tap] = taps[tap + 6];
    return transform([&](int column, int64_t i)
                         OPSMITH_INLINE_LAMBDA { return V::load(taps[column] + i); });
  }
  const float point = (row <= 2 ? point_a : point_b) * (row % 2 == 1 ? 1.0F : -1.0F);
  transform([&](int column, int64_t i) OPSMITH_INLINE_LAMBDA {
    const auto upper =
        V::fma(V::splat(point), V::load(taps[6 + column] + i), V::load(taps[3 + column] + i));
    return V::fma(V::splat(point), upper, V::load(taps[column] + i));
  });
}

template <class V>
void transform_output_tiles(const std::byte* sums, int64_t position_step, int64_t tiles,
                            std::byte* to, int64_t row_step) {
  constexpr int64_t width = panel_columns<V>();
  Halfway<V> halfway;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    for (int64_t c = 0; c < width; c += V::lanes()) {
      const std::byte* place = sums + 4 * (tile * width + c);
      for (int column = 0; column < 6; ++column, place += position_step) {
        transform_sums<V>(
            [&](int row) OPSMITH_INLINE_LAMBDA {
              return V::load(reinterpret_cast<const float*>(place + 6 * position_step * row));
            },
            [&](int row, auto value) OPSMITH_INLINE_LAMBDA { halfway.put(row, column, value); });
      }
      for (int row = 0; row < 4; ++row) {
        float* pixels = reinterpret_cast<float*>(to + row * row_step) + 4 * tile * width + c;
        transform_sums<V>([&](int column)
                              OPSMITH_INLINE_LAMBDA { return halfway.get(row, column); },
                          [&](int column, auto value)
                              OPSMITH_INLINE_LAMBDA { V::store(pixels + column * width, value); });
      }
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

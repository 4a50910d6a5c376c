#pragma once

#include <cstdint>
#include <utility>

#include "kernels/conv/kernels.h"
#include "kernels/gemm/panel.h"
#include "kernels/gemm/requantize.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// `pixels` neighbours from number `pixel` on, which have the same taps. They share each weight.
template <class V, int pixels>
OPSMITH_INLINE void depthwise_pixels(const WindowRow& row, const DepthwiseFilter& filter,
                                     int64_t pixel, TapRange taps) {
  const int64_t column = row.first_column + pixel * row.stride + taps.first * row.dilation;
  const int64_t tap_rows = taps.count() > 0 ? row.tap_rows : 0;
  const int64_t pixel_step = row.stride * row.column_step;
  const int64_t tap_step = row.dilation * row.column_step;
  simd::for_each_vectors<V, 2>(row.channels, [&]<int... vector>(
                                                 int64_t channel,
                                                 std::integer_sequence<int, vector...>,
                                                 auto... rest) OPSMITH_INLINE_LAMBDA {
    constexpr int vectors = sizeof...(vector);
    const auto at = [&](const auto* base, int64_t number) OPSMITH_INLINE_LAMBDA {
      return V::load(reinterpret_cast<const float*>(base) + number * V::lanes(), rest...);
    };
    const auto place = static_cast<uint64_t>(channel);
    const float* weights = filter.weights + place / panel_columns<V>() * filter.panel_step +
                           place % panel_columns<V>();
    const auto start = [&](int number) OPSMITH_INLINE_LAMBDA {
      return filter.bias == nullptr ? V::splat(0.0F) : at(filter.bias + channel, number);
    };
    const auto put = [&](int p, int number, auto sum) OPSMITH_INLINE_LAMBDA {
      std::byte* out = row.out + (pixel + p) * row.out_step;
      const int64_t first = channel + number * V::lanes();
      if (filter.scales == nullptr) {
        sum = filter.integers ? V::as_float(V::truncate(sum))
                              : V::clamp(sum, V::splat(filter.min), V::splat(filter.max));
        return V::store(reinterpret_cast<float*>(out) + first, sum, rest...);
      }
      auto total = V::truncate(sum);
      if (filter.integer_bias != nullptr)
        total = V::add_bits(total, V::as_bits(at(filter.integer_bias + channel, number)));
      store_requantized<V>(reinterpret_cast<uint8_t*>(out), first, total,
                           at(filter.scales + channel, number), filter.min, filter.max,
                           filter.zero_point, rest...);
    };
    [&]<int... i>(std::integer_sequence<int, i...>) OPSMITH_INLINE_LAMBDA {
      [&](auto... sums) OPSMITH_INLINE_LAMBDA {
        for (int64_t r = 0; r < tap_rows; ++r) {
          int64_t x = r * row.tap_row_step + column * row.column_step + 4 * channel;
          int64_t w = r * filter.tap_row_step + taps.first * filter.tap_step;
          if (pixels > 1 && row.taps == 3 && pixel_step == tap_step) {
            // Neighbours then read the same pixels, which the compiler loads once.
            simd::unrolled<3>([&](auto t) OPSMITH_INLINE_LAMBDA {
              ((sums = V::fma(at(row.input + x + (i / vectors + t) * tap_step, i % vectors),
                              V::load(weights + w + t * filter.tap_step + i % vectors * V::lanes()),
                              sums)),
               ...);
            });
            continue;
          }
          for (int64_t t = taps.count(); t > 0; --t, x += tap_step, w += filter.tap_step) {
            ((sums = V::fma(at(row.input + x + i / vectors * pixel_step, i % vectors),
                            V::load(weights + w + i % vectors * V::lanes()), sums)),
             ...);
          }
        }
        (put(i / vectors, i % vectors, sums), ...);
      }(start(i % vectors)...);
    }(std::make_integer_sequence<int, pixels * vectors>{});
  });
}

template <class V>
void depthwise(const WindowRow& given_row, const DepthwiseFilter& given_filter) {
  constexpr int together = depthwise_pixels_together;
  const WindowRow row = given_row;
  const DepthwiseFilter filter = given_filter;
  const int64_t span = (together - 1) * row.stride + (row.taps - 1) * row.dilation;
  for (int64_t pixel = 0; pixel < row.pixels;) {
    const int64_t column = row.first_column + pixel * row.stride;
    const TapRange taps(column, row.dilation, row.taps, row.width);
    if (column >= 0 && column + span < row.width && pixel + together <= row.pixels) {
      depthwise_pixels<V, together>(row, filter, pixel, taps);
      pixel += together;
    } else {
      depthwise_pixels<V, 1>(row, filter, pixel++, taps);
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

#pragma once

#include <cstdint>
#include <utility>

#include "kernels/conv/kernels.h"
#include "simd/bytes.h"
#include "simd/loops.h"
#include "simd/math.h"

namespace opsmith::OPSMITH_TARGET {

/// One output pixel's window.
struct PoolWindow {
  OPSMITH_INLINE PoolWindow(const WindowRow& given, int64_t pixel)
      : row(given),
        start(given.first_column + pixel * given.stride),
        taps(start, given.dilation, given.taps, given.width) {}

  /// Calls `visit(the tap's pixel, its row, its column)`.
  OPSMITH_INLINE void for_each_tap(const auto& visit) const {
    for (int64_t r = 0; r < row.tap_rows; ++r) {
      for (int64_t t = taps.first, column = start + t * row.dilation; t < taps.last;
           ++t, column += row.dilation)
        visit(row.input + r * row.tap_row_step + column * row.column_step, r, column);
    }
  }

  const WindowRow& row;
  int64_t start;
  TapRange taps;
};

template <class V, Pool kind, class Codec>
void fold_windows(const WindowRow row, const PoolRow pool) {
  const Codec from(pool.from), to(pool.to);
  for (int64_t pixel = 0; pixel < row.pixels; ++pixel) {
    const PoolWindow window(row, pixel);
    const TapRange counted(window.start - pool.first_counted, row.dilation, row.taps,
                           pool.counted_columns);
    const auto factor = V::splat(pool.factor / static_cast<float>(counted.count()));
    std::byte* out = row.out + pixel * row.out_step;
    simd::for_each_vectors<V, 4>(row.channels, [&]<int... i>(int64_t channel,
                                                             std::integer_sequence<int, i...>,
                                                             auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto fold = [&](auto so_far, const std::byte* tap, int number) OPSMITH_INLINE_LAMBDA {
        const auto x = from.load(tap, channel + number * V::lanes(), rest...);
        return kind == Pool::max ? simd::max_or_nan<V>(so_far, x) : V::add(so_far, x);
      };
      const auto put = [&](auto result, int number) OPSMITH_INLINE_LAMBDA {
        to.store(out, channel + number * V::lanes(),
                 kind == Pool::max ? result : V::mul(result, factor), rest...);
      };
      [&](auto... results) OPSMITH_INLINE_LAMBDA {
        window.for_each_tap([&](const std::byte* tap, int64_t, int64_t) OPSMITH_INLINE_LAMBDA {
          ((results = fold(results, tap, i)), ...);
        });
        (put(results, i), ...);
      }((void(i), V::splat(kind == Pool::max ? -__builtin_inff() : 0.0F))...);
    });
  }
}

template <class V, class Codec>
void find_maxima(const WindowRow row, const PoolRow pool) {
  const Codec from(pool.from), to(pool.to);
  const auto index_of = [&](int64_t r, int64_t column) OPSMITH_INLINE_LAMBDA {
    return V::as_float(
        V::splat_bits(static_cast<uint32_t>(pool.first_index + r * pool.index_step + column)));
  };
  for (int64_t pixel = 0; pixel < row.pixels; ++pixel) {
    const PoolWindow window(row, pixel);
    simd::for_each_vector<V>(
        row.channels, [&](int64_t channel, auto... rest) OPSMITH_INLINE_LAMBDA {
          auto best = V::splat(-__builtin_inff());
          auto index = index_of(0, window.start + window.taps.first * row.dilation);
          // A window's pixels are read a vector at a time, in turns, and the CPU's own prefetcher
          // does not follow that order.
          window.for_each_tap([&](const std::byte* tap, int64_t r, int64_t column)
                                  OPSMITH_INLINE_LAMBDA {
                                    from.prefetch(tap, channel);
                                    const auto x = from.load(tap, channel, rest...);
                                    const auto here = index_of(r, column);
                                    index = V::if_less(simd::nan_or_zero<V>(x), V::splat(1.0F),
                                                       V::if_less(best, x, here, index), here);
                                    best = simd::max_or_nan<V>(best, x);
                                  });
          to.store(row.out + pixel * row.out_step, channel, best, rest...);
          V::store(reinterpret_cast<float*>(pool.indices) + pixel * row.channels + channel, index,
                   rest...);
        });
  }
}

/// For codes that keep their quantization.
template <class V>
void largest_codes(const WindowRow row, uint8_t flip) {
  for (int64_t pixel = 0; pixel < row.pixels; ++pixel) {
    const PoolWindow window(row, pixel);
    simd::Bytes<V>::cover(
        row.channels, [&]<class T>(int64_t channel, const T*) OPSMITH_INLINE_LAMBDA {
          T largest{}, x;
          window.for_each_tap([&](const std::byte* tap, int64_t, int64_t) OPSMITH_INLINE_LAMBDA {
            __builtin_memcpy(&x, tap + channel, sizeof(T));
            x ^= flip;
            largest = x > largest ? x : largest;
          });
          largest ^= flip;
          __builtin_memcpy(row.out + pixel * row.out_step + channel, &largest, sizeof(T));
        });
  }
}

template <class V>
void pool(const WindowRow& row, const PoolRow& given) {
  if (given.kind == Pool::max && given.from.coded() && given.from.same_as(given.to))
    return largest_codes<V>(row, given.from.flip());
  with_codec<V>(given.from, [&]<class Codec>(Codec) {
    if (given.kind == Pool::argmax) return find_maxima<V, Codec>(row, given);
    if (given.kind == Pool::max) return fold_windows<V, Pool::max, Codec>(row, given);
    fold_windows<V, Pool::average, Codec>(row, given);
  });
}

}  // namespace opsmith::OPSMITH_TARGET

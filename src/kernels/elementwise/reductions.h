#pragma once

#include <cstdint>

#include "kernels/elementwise/kernels.h"
#include "simd/exp.h"
#include "simd/loops.h"
#include "simd/math.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, Reduction reduction>
struct Fold {
  OPSMITH_INLINE static auto neutral() {
    return V::splat(reduction == Reduction::sum   ? 0
                    : reduction == Reduction::min ? __builtin_inff()
                                                  : -__builtin_inff());
  }
  OPSMITH_INLINE static auto of(typename V::Float a, typename V::Float b) {
    if (reduction == Reduction::sum) return V::add(a, b);
    return reduction == Reduction::min ? simd::min_or_nan<V>(a, b) : simd::max_or_nan<V>(a, b);
  }
  OPSMITH_INLINE static float of_lanes(typename V::Float a) {
    if (reduction == Reduction::sum) return V::sum(a);
    return (reduction == Reduction::min ? V::least(a) : V::greatest(a)) +
           V::sum(simd::nan_or_zero<V>(a));
  }
  /// Of `load(i)` for the vectors of a row. Four chains hide the latency of each step.
  OPSMITH_INLINE static float of_row(int64_t count, const auto& load) {
    auto a = neutral(), b = a, c = a, d = a;
    int64_t i = 0;
    for (; i + 4 * V::lanes() <= count; i += 4 * V::lanes()) {
      a = of(a, load(i));
      b = of(b, load(i + V::lanes()));
      c = of(c, load(i + 2 * V::lanes()));
      d = of(d, load(i + 3 * V::lanes()));
    }
    if (i > 0) a = of(of(a, b), of(c, d));
    for (; i + V::lanes() <= count; i += V::lanes()) a = of(a, load(i));
    if (i < count) a = of(a, V::first_from(load(i, count - i), count - i, neutral()));
    return of_lanes(a);
  }
};

template <class V>
OPSMITH_INLINE void with_fold(Reduction reduction, const RealFormat& format, const auto& body) {
  with_codec<V>(format, [&](auto codec) {
    if (reduction == Reduction::min) return body(Fold<V, Reduction::min>{}, codec);
    if (reduction == Reduction::max) return body(Fold<V, Reduction::max>{}, codec);
    body(Fold<V, Reduction::sum>{}, codec);
  });
}

template <class V>
void reduce_rows(Reduction reduction, const Strip& x, int64_t rows, int64_t count, float* out,
                 int64_t out_step) {
  with_fold<V>(reduction, x.format, [=]<class F>(F, auto codec) {
    for (int64_t r = 0; r < rows; ++r) {
      out[r * out_step] = F::of_row(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        return codec.load(x.row(r), i, rest...);
      });
    }
  });
}

template <class V>
void reduce_columns(Reduction reduction, const Strip& x, int64_t rows, int64_t count, float* out) {
  // A few rows at a time, which the processor's prefetcher can follow.
  const int64_t together = count <= 4 * V::lanes() ? rows : 16;
  with_fold<V>(reduction, x.format, [=]<class F>(F, auto codec) {
    for (int64_t first = 0; first < rows; first += together) {
      const int64_t last = first + together < rows ? first + together : rows;
      simd::for_each_vectors<V, 4>(count, [&]<int... n>(int64_t i, std::integer_sequence<int, n...>,
                                                        auto... rest) OPSMITH_INLINE_LAMBDA {
        const auto start = [&](int64_t at) OPSMITH_INLINE_LAMBDA {
          return first == 0 ? F::neutral() : V::load(out + at, rest...);
        };
        const auto load = [&](int64_t r, int64_t at)
                              OPSMITH_INLINE_LAMBDA { return codec.load(x.row(r), at, rest...); };
        const auto put = [&](int64_t at, auto result)
                             OPSMITH_INLINE_LAMBDA { V::store(out + at, result, rest...); };
        [&](auto... results) OPSMITH_INLINE_LAMBDA {
          for (int64_t r = first; r < last; ++r)
            ((results = F::of(results, load(r, i + n * V::lanes()))), ...);
          (put(i + n * V::lanes(), results), ...);
        }(start(i + n * V::lanes())...);
      });
    }
  });
}

template <class V, class T>
void softmax_of(const MapRows m, float* buffer) {
  // Sums of this many terms are added in float64, so the error does not grow with the row.
  const int64_t block = 256 * V::lanes();
  for (int64_t r = 0; r < m.rows; ++r) {
    const auto* x = reinterpret_cast<const T*>(m.in[0].row(r));
    auto* out = reinterpret_cast<T*>(m.out.row(r));
    float* terms = sizeof(T) == 4 ? reinterpret_cast<float*>(out) : buffer;
    const auto largest = V::splat(Fold<V, Reduction::max>::of_row(
        m.count,
        [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA { return V::load(x + i, rest...); }));
    double total = 0;
    for (int64_t first = 0; first < m.count; first += block) {
      total += Fold<V, Reduction::sum>::of_row(
          m.count - first < block ? m.count - first : block,
          [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
            const auto term =
                simd::exp_of_nonpositive<V>(V::sub(V::load(x + first + i, rest...), largest));
            V::store(terms + first + i, term, rest...);
            return term;
          });
    }
    const auto inverse = V::splat(static_cast<float>(1 / total));
    simd::for_each_vector<V>(m.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(out + i, V::mul(V::load(terms + i, rest...), inverse), rest...);
    });
  }
}

template <class V>
void softmax(const MapRows& m, float* buffer) {
  with_float_type(m.out.format.dtype, [&]<class T>(T) { softmax_of<V, T>(m, buffer); });
}

}  // namespace opsmith::OPSMITH_TARGET

#pragma once

// Finishing a block of sums. Each step is a pass over a row that is in the first-level cache, so
// the steps combine freely. The commonest combinations have one pass, for shallow products. Plain
// loops are left to the compiler to vectorise.

#include <cstdint>

#include "base/half.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/requantize.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// One row of the block, and where it lies in the output.
struct SumsRow {
  std::byte* sums;
  int64_t count;
  int64_t row;
  int64_t column;
};

template <class T>
OPSMITH_INLINE T* output_of(const Epilogue& e, const SumsRow& r) {
  return e.out.at<T>(r.row - e.out_row) + (r.column - e.out_column);
}

template <class V>
OPSMITH_INLINE void finish_floats(const Epilogue& e, const SumsRow& r) {
  auto* sums = reinterpret_cast<float*>(r.sums);
  const auto change = [&](const auto& step) OPSMITH_INLINE_LAMBDA {
    simd::for_each_vector<V>(r.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(sums + i, step(V::load(sums + i), [&](const auto* by_column) OPSMITH_INLINE_LAMBDA {
                 return V::load(by_column + r.column + i, rest...);
               }));
    });
  };
  if (e.sums == DType::int32) {
    change([](auto sum, auto) { return V::convert(V::as_bits(sum)); });
  } else if (e.row_zero_points != nullptr) {
    const auto zero = V::splat(static_cast<float>(-e.row_zero_points[r.row]));
    change([&](auto sum, auto at) {
      return V::fma(zero, at(static_cast<const float*>(e.column_sums)), sum);
    });
  }
  const auto scale_and_add = [&](float scale, const float* scales,
                                 const float* bias) OPSMITH_INLINE_LAMBDA {
    if (scale != 1) change([&](auto sum, auto) { return V::mul(sum, V::splat(scale)); });
    if (scales != nullptr) change([&](auto sum, auto at) { return V::mul(sum, at(scales)); });
    if (bias != nullptr) change([&](auto sum, auto at) { return V::add(sum, at(bias)); });
  };
  scale_and_add(e.row_scales != nullptr ? e.row_scales[r.row] : static_cast<float>(e.alpha[0]),
                e.column_scales, e.inner_bias);
  scale_and_add(e.outer_row_scales != nullptr ? e.outer_row_scales[r.row] : 1,
                e.outer_column_scales, e.bias);
  if (e.addend.data != nullptr) {
    const auto beta = V::splat(static_cast<float>(e.beta[0]));
    with_float_type(e.addend.dtype, [&]<class T>(T) {
      const T* addend = e.addend.at<T>(r.row);
      change([&](auto sum, auto at) { return V::fma(beta, at(addend), sum); });
    });
  }
  const auto low = V::splat(e.min);
  const auto high = V::splat(e.max);
  with_float_type(e.out.dtype, [&]<class T>(T) {
    T* out = output_of<T>(e, r);
    simd::for_each_vector<V>(r.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(out + i, V::clamp(V::load(sums + i), low, high), rest...);
    });
  });
}

/// For float64, the complex types as pairs, and int32 as unsigned, so that it wraps.
template <class T>
OPSMITH_INLINE void finish_plainly(const Epilogue& e, const SumsRow& r) {
  const auto factor = [](double value) OPSMITH_INLINE_LAMBDA {
    return T(0.5) == 0 ? static_cast<T>(static_cast<int64_t>(value)) : static_cast<T>(value);
  };
  // A real factor is not multiplied as a complex one, which would turn an infinity into NaN.
  const auto for_each_scaled = [&](const T* from, const double* by, const auto& use)
                                   OPSMITH_INLINE_LAMBDA {
                                     const T real = factor(by[0]);
                                     const T imaginary = factor(by[1]);
                                     const int64_t count = r.count;
                                     if (imaginary == 0) {
                                       for (int64_t i = 0; i < count; ++i) use(i, real * from[i]);
                                       return;
                                     }
                                     for (int64_t i = 0; i < count; i += 2) {
                                       const T x = from[i];
                                       const T y = from[i + 1];
                                       use(i, real * x - imaginary * y);
                                       use(i + 1, real * y + imaginary * x);
                                     }
                                   };
  auto* sums = reinterpret_cast<T*>(r.sums);
  T* out = output_of<T>(e, r);
  T* scaled = e.addend.data == nullptr ? out : sums;
  for_each_scaled(sums, e.alpha,
                  [&](int64_t i, T value) OPSMITH_INLINE_LAMBDA { scaled[i] = value; });
  if (e.addend.data == nullptr) return;
  for_each_scaled(e.addend.at<T>(r.row) + r.column, e.beta,
                  [&](int64_t i, T value) OPSMITH_INLINE_LAMBDA { out[i] = sums[i] + value; });
}

OPSMITH_INLINE void requantize_ties_up(const Epilogue& e, const SumsRow& r) {
  auto* out = output_of<uint8_t>(e, r);
  const float* scales = e.column_scales + r.column;
  const int32_t zero = e.output_zero_point;
  const float low = e.min - static_cast<float>(zero);
  const float high = e.max - static_cast<float>(zero);
  const auto* sums = reinterpret_cast<const int32_t*>(r.sums);
  const auto least = static_cast<int64_t>(low);
  const auto greatest = static_cast<int64_t>(high);
  for (int64_t i = 0, count = r.count; i < count; ++i) {
    const int64_t multiplier = (bits_of(scales[i]) & 0x7fffff) | 0x800000;
    const int64_t shift = 150 - (bits_of(scales[i]) >> 23);
    const int64_t code = (sums[i] * multiplier + (int64_t{1} << (shift - 1))) >> shift;
    out[i] = static_cast<uint8_t>((code < least      ? least
                                   : code > greatest ? greatest
                                                     : code) +
                                  zero);
  }
}

OPSMITH_INLINE void correct_integers(const Epilogue& e, const SumsRow r) {
  auto* sums = reinterpret_cast<uint32_t*>(r.sums);
  if (e.row_zero_points != nullptr) {
    const uint32_t zero = e.row_zero_points[r.row];
    const uint32_t* column_sums = static_cast<const uint32_t*>(e.column_sums) + r.column;
    for (int64_t i = 0; i < r.count; ++i) sums[i] -= zero * column_sums[i];
  }
  if (const int32_t* bias = e.integer_bias) {
    for (int64_t i = 0; i < r.count; ++i) sums[i] += bias[r.column + i];
  }
}

/// Calls `step(row, sum, at, column, rest...)` for each vector. `at(array)` loads its columns.
template <class V>
OPSMITH_INLINE void for_each_sum(const Rows sums, int64_t first_column, const auto& step) {
  for (int64_t row = 0; row < sums.count; ++row) {
    simd::for_each_vector<V>(sums.width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto at = [&](const auto* by_column) OPSMITH_INLINE_LAMBDA {
        return V::load(reinterpret_cast<const float*>(by_column) + first_column + i, rest...);
      };
      step(row, V::load(sums.at<float>(row) + i), at, i, rest...);
    });
  }
}

template <class V>
OPSMITH_INLINE void requantize(const Epilogue& e, const Rows& sums, int64_t first_row,
                               int64_t first_column) {
  for_each_sum<V>(
      sums, first_column,
      [&](int64_t row, auto sum, const auto& at, int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        auto total = V::as_bits(sum);
        if (e.integer_bias != nullptr) total = V::add_bits(total, V::as_bits(at(e.integer_bias)));
        store_requantized<V>(output_of<uint8_t>(e, {nullptr, 0, first_row + row, first_column}), i,
                             total, at(e.column_scales), e.min, e.max, e.output_zero_point,
                             rest...);
      });
}

OPSMITH_INLINE bool finishes_in_one_pass(const Epilogue& e) {
  const bool scaled_as_usual = e.sums == DType::int32
                                   ? e.column_scales != nullptr && e.integer_bias == nullptr
                                   : e.column_scales == nullptr && e.alpha[0] == 1;
  return e.out.dtype == DType::float32 && scaled_as_usual && e.row_zero_points == nullptr &&
         e.row_scales == nullptr && e.inner_bias == nullptr && e.outer_row_scales == nullptr &&
         e.outer_column_scales == nullptr &&
         (e.addend.data == nullptr || (e.addend.dtype == DType::float32 && e.beta[0] == 1));
}

template <class V, bool integers>
OPSMITH_INLINE void finish_in_one_pass(const Epilogue& e, const Rows& sums, int64_t first_row,
                                       int64_t first_column) {
  const auto alpha = V::splat(static_cast<float>(e.alpha[0]));
  const auto low = V::splat(e.min);
  const auto high = V::splat(e.max);
  for_each_sum<V>(
      sums, first_column,
      [&](int64_t row, auto sum, const auto& at, int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        if (integers) sum = V::mul(V::mul(V::convert(V::as_bits(sum)), alpha), at(e.column_scales));
        if (e.bias != nullptr) sum = V::add(sum, at(e.bias));
        if (e.addend.data != nullptr) sum = V::add(sum, at(e.addend.at<float>(first_row + row)));
        V::store(output_of<float>(e, {nullptr, 0, first_row + row, first_column}) + i,
                 V::clamp(sum, low, high), rest...);
      });
}

template <class V>
void finish(const Epilogue& given, const Rows& sums, int64_t first_row, int64_t first_column) {
  Epilogue e = given;
  if (finishes_in_one_pass(e)) {
    return e.sums == DType::int32 ? finish_in_one_pass<V, true>(e, sums, first_row, first_column)
                                  : finish_in_one_pass<V, false>(e, sums, first_row, first_column);
  }
  if ((e.out.dtype == DType::int8 || e.out.dtype == DType::uint8) &&
      e.requantization == Requantization::fp32) {
    if (e.row_zero_points != nullptr) {
      for (int64_t row = 0; row < sums.count; ++row)
        correct_integers(e, {sums.at(row), sums.width, first_row + row, first_column});
      e.integer_bias = nullptr;
    }
    return requantize<V>(e, sums, first_row, first_column);
  }
  for (int64_t row = 0; row < sums.count; ++row) {
    const SumsRow r{sums.at(row), sums.width, first_row + row, first_column};
    if (e.sums == DType::int32) correct_integers(e, r);
    switch (e.out.dtype) {
      case DType::float64:
      case DType::complex128:
        finish_plainly<double>(e, r);
        break;
      case DType::complex64:
        finish_plainly<float>(e, r);
        break;
      case DType::int32:
        finish_plainly<uint32_t>(e, r);
        break;
      case DType::int8:
      case DType::uint8:
        requantize_ties_up(e, r);
        break;
      default:
        finish_floats<V>(e, r);
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

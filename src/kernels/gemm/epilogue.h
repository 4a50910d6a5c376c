#pragma once

// Finishing a block of sums. Each step is a pass over a row that is in the first-level cache, so
// the steps combine freely at little cost. Plain loops are left to the compiler to vectorise.

#include <cstdint>

#include "base/half.h"
#include "kernels/gemm/kernels.h"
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

template <class V>
OPSMITH_INLINE void requantize(const Epilogue& e, const SumsRow& r) {
  auto* out = output_of<uint8_t>(e, r);
  const float* scales = e.column_scales + r.column;
  const int32_t zero = e.output_zero_point;
  const float low = e.min - static_cast<float>(zero);
  const float high = e.max - static_cast<float>(zero);
  if (e.requantization == Requantization::fp32) {
    simd::for_each_vector<V>(r.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto sum = V::convert(V::load_bits(reinterpret_cast<const uint32_t*>(r.sums) + i));
      const auto code = V::round(
          V::clamp(V::mul(sum, V::load(scales + i, rest...)), V::splat(low), V::splat(high)));
      V::template store_codes<8>(
          out, i, V::bit_and(V::add_bits(code, V::splat_bits(zero)), V::splat_bits(255)), rest...);
    });
    return;
  }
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

inline void correct_integers(const Epilogue& e, const SumsRow r) {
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

template <class V>
void finish(const Epilogue& given, const Rows& sums, int64_t first_row, int64_t first_column) {
  const Epilogue e = given;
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
        requantize<V>(e, r);
        break;
      default:
        finish_floats<V>(e, r);
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "base/unaligned.h"
#include "kernels/formats/store_row.h"
#include "kernels/serving/decoders.h"
#include "kernels/serving/row_codecs.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Which of 0 and -0 a vector minimum keeps depends on the vector's width, and shows in the bias.
/// This is the one that FBGEMM's eight lanes keep. The row must have a zero.
template <class Element>
float chosen_zero(const Element* row, int64_t width) {
  const int64_t whole = width / 8 * 8;
  for (int64_t lane = 0; lane < 8; ++lane) {
    for (int64_t i = whole - 8 + lane; i >= 0; i -= 8) {
      if (to_float(row[i]) == 0) return to_float(row[i]);
    }
  }
  for (row += whole; to_float(*row) != 0;) ++row;
  return to_float(*row);
}

template <class V, class Element>
OPSMITH_INLINE void find_range(const Element* row, int64_t width, float& least, float& greatest) {
  auto low = V::splat(__builtin_inff());
  auto high = V::splat(-__builtin_inff());
  simd::for_each_vector<V>(width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    auto values = V::load(row + i, rest...);
    ((values = V::first_from(values, rest, V::splat(to_float(row[0])))), ...);
    low = V::min(values, low);
    high = V::max(values, high);
  });
  least = V::least(low);
  greatest = V::greatest(high);
  if (least == 0) least = chosen_zero(row, width);
}

// Rows go in blocks, so that the chain of roundings and divisions from a row's range to its
// header runs for a vector of rows at once.
template <class V, int bits, class Element>
void encode_integer_rows(const Rows values, const CodedRows out, int64_t first, int64_t last) {
  constexpr int64_t block = simd::max_lanes;
  constexpr Float16 one{0x3c00};
  const auto top = V::splat(static_cast<float>((1 << bits) - 1));
  for (; first < last; first += block) {
    const int64_t count = last - first < block ? last - first : block;
    float low[block] = {}, high[block] = {}, inverse[block];
    Float16 biases[block], scales[block];
    for (int64_t r = 0; r < count; ++r) {
      find_range<V>(values.at<Element>(first + r), values.width, low[r], high[r]);
    }
    for (int64_t r = 0; r < count; r += V::lanes()) {
      V::store(biases + r, V::load(low + r));
      V::store(low + r, V::load(biases + r));
      V::store(scales + r, V::div(V::sub(V::load(high + r), V::load(low + r)), top));
      V::store(inverse + r, V::div(V::splat(1.0F), V::load(scales + r)));
    }
    for (int64_t r = 0; r < count; ++r) {
      constexpr float tiny = 0x1p-12F;
      if (out.round_tiny_scales_up && -tiny < low[r] && low[r] < high[r] && high[r] < tiny &&
          to_float(scales[r]) * ((1 << bits) - 1) < high[r] - low[r]) {
        ++scales[r].bits;
        inverse[r] = 1 / to_float(scales[r]);
      }
      const bool flat = (scales[r].bits & 0x7fff) == 0;
      std::byte* row = out.rows.at(first + r);
      write_unaligned(row + out.header_offset, RowHeader{flat ? one : scales[r], biases[r]});
      const auto bias = V::splat(low[r]);
      const auto factor = V::splat(flat ? 1.0F : inverse[r]);
      // This pass reads from the cache, so let memory work on the next block meanwhile.
      prefetch(values.at(first + r + block), values.width * sizeof(Element));
      store_row<V, bits>(values.at<Element>(first + r), values.width, row + out.data_offset,
                         [&](auto x) OPSMITH_INLINE_LAMBDA {
                           const auto scaled = V::mul(V::sub(x, bias), factor);
                           return V::round(V::min(V::max(scaled, V::splat(0.0F)), top));
                         });
    }
  }
}

/// A range passes over a NaN, which a loss scaler on the receiving rank would then never see.
template <class Element>
void mark_rows_that_are_not_finite(const Rows& values, const CodedRows& out, int64_t first,
                                   int64_t count) {
  constexpr float nan = __builtin_nanf("");
  for (int64_t r = first; r < first + count; ++r) {
    for (int64_t i = 0; i < values.width; ++i) {
      if (__builtin_isfinite(to_float(values.at<Element>(r)[i])) == 0)
        write_unaligned(out.rows.at(r) + out.header_offset, WideRowHeader{nan, nan});
    }
  }
}

template <class V>
void encode_wide_rows(const Rows& given, const CodedRows& coded, int64_t first, int64_t last) {
  // These are copies, so that stores to the rows cannot alias them.
  const Rows values = given;
  const CodedRows out = coded;
  with_float_type(values.dtype, [&]<class Element>(Element) {
    // The ranges of a few rows are found first, so that their chains of divisions overlap.
    constexpr int64_t block = 8;
    for (; first < last; first += block) {
      const int64_t count = last - first < block ? last - first : block;
      float low[block], factors[block];
      for (int64_t r = 0; r < count; ++r) {
        float high = 0;
        find_range<V>(values.at<Element>(first + r), values.width, low[r], high);
        write_unaligned(out.rows.at(first + r) + out.header_offset,
                        WideRowHeader{(high - low[r]) / 255, low[r]});
        factors[r] = 255 / (high - low[r] + 1e-8F);
      }
      auto zeros = V::splat(0.0F);
      for (int64_t r = 0; r < count; ++r) {
        const auto bias = V::splat(low[r]), factor = V::splat(factors[r]);
        prefetch(values.at(first + r + 4 * block), values.width * sizeof(Element));
        store_row<V, 8>(values.at<Element>(first + r), values.width, out.rows.at(first + r),
                        [&](auto x) OPSMITH_INLINE_LAMBDA {
                          zeros = V::add(zeros, V::sub(x, x));
                          const auto scaled = V::mul(V::sub(x, bias), factor);
                          return V::round(V::min(V::max(scaled, V::splat(0.0F)), V::splat(255.0F)));
                        });
      }
      if (V::sum(zeros) != 0) mark_rows_that_are_not_finite<Element>(values, out, first, count);
    }
  });
}

template <class V, class Element>
void encode_float_rows(const Rows values, const CodedRows out, int64_t first, int64_t last) {
  const Minifloat fp8 = fp8_format(out.type);
  for (int64_t r = first; r < last; ++r) {
    const Element* row = values.at<Element>(r);
    const auto convert = [&](auto* to) OPSMITH_INLINE_LAMBDA {
      simd::for_each_vector<V>(values.width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        V::store(to + i, V::load(row + i, rest...), rest...);
      });
    };
    if (out.type.format == RowFormat::float32) {
      convert(out.rows.at<float>(r));
    } else if (out.type.format == RowFormat::float16) {
      convert(out.rows.at<Float16>(r));
    } else {
      store_row<V, 8>(row, values.width, out.rows.at(r), [&](auto x) OPSMITH_INLINE_LAMBDA {
        return encode_minifloat<V>(fp8, x, out.fp8_limit);
      });
    }
  }
}

template <class V>
void encode_rows(const Rows& values, const CodedRows& out, int64_t first, int64_t last) {
  with_float_type(values.dtype, [&]<class Element>(Element) {
    const RowFormat format = out.type.format;
    const auto encode = format == RowFormat::int8   ? encode_integer_rows<V, 8, Element>
                        : format == RowFormat::int4 ? encode_integer_rows<V, 4, Element>
                        : format == RowFormat::int2 ? encode_integer_rows<V, 2, Element>
                                                    : encode_float_rows<V, Element>;
    encode(values, out, first, last);
  });
}

}  // namespace opsmith::OPSMITH_TARGET

#pragma once

// Finishing a block of sums that is in memory. Each step is a pass over a few rows, which stay in
// the first-level cache, so the steps combine in any order.

#include <cstdint>
#include <type_traits>

#include "base/half.h"
#include "kernels/gemm/fused_epilogue.h"
#include "simd/activations.h"

namespace opsmith::OPSMITH_TARGET {

/// Rows [first, last) of a block.
template <class V>
struct BlockPass {
  /// Calls `body(row, column, sum, rest...)` for each vector.
  OPSMITH_INLINE void visit(const auto& body) const {
    for (int64_t r = first; r < last; ++r) {
      simd::for_each_vector<V>(sums.width, [&](int64_t c, auto... rest) OPSMITH_INLINE_LAMBDA {
        body(r, c, V::load(sums.at<float>(r) + c), rest...);
      });
    }
  }
  /// Replaces each vector with `step(row, sum, at)`, where `at(array)` loads the array's columns.
  OPSMITH_INLINE void change(const auto& step) const {
    visit([&](int64_t r, int64_t c, auto sum, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto at = [&](const auto* by_column)
                          OPSMITH_INLINE_LAMBDA { return V::load(by_column + c, rest...); };
      V::store(sums.at<float>(r) + c, step(r, sum, at));
    });
  }
  /// The same for a step that reads no array by column, and so needs no partial vectors.
  OPSMITH_INLINE void change_whole(const auto& step) const {
    for (int64_t r = first; r < last; ++r) {
      for (int64_t c = 0; c < sums.width; c += V::lanes())
        V::store(sums.at<float>(r) + c, step(r, V::load(sums.at<float>(r) + c)));
    }
  }

  Rows sums;
  int64_t first;
  int64_t last;
};

/// The steps that are exact in int32. They wrap, since only the final sum has to fit.
template <class V>
OPSMITH_INLINE void apply_to_integers(const EpilogueStep step, const OperandSummaries known,
                                      const BlockPass<V> pass) {
  if (step.kind == StepKind::add_left_totals) {
    const auto factor = static_cast<uint32_t>(static_cast<int32_t>(step.factor[0]));
    return pass.change_whole([&](int64_t r, auto sum) OPSMITH_INLINE_LAMBDA {
      return V::as_float(
          V::add_bits(V::as_bits(sum), V::splat_bits(factor * known.left_totals[r])));
    });
  }
  const bool zeros = step.kind == StepKind::subtract_zero_points;
  const auto* columns = static_cast<const float*>(zeros ? known.column_sums : step.operand);
  pass.change([&](int64_t r, auto sum, auto at) OPSMITH_INLINE_LAMBDA {
    const auto factor = V::splat_bits(zeros ? -known.left_zero_points[r] : 1);
    return V::as_float(V::add_bits(V::as_bits(sum), V::mul_bits(factor, V::as_bits(at(columns)))));
  });
}

template <class V>
OPSMITH_INLINE void apply_to_floats(const EpilogueStep step, const SumsBlock block,
                                    const BlockPass<V> pass) {
  const OperandSummaries& known = block.summaries;
  const auto* columns = reinterpret_cast<const float*>(step.operand);
  const auto factor = static_cast<float>(step.factor[0]);
  switch (step.kind) {
    case StepKind::subtract_zero_points:
      return pass.change([&](int64_t r, auto sum, auto at) OPSMITH_INLINE_LAMBDA {
        return V::fma(V::convert(V::splat_bits(-known.left_zero_points[r])),
                      at(static_cast<const float*>(known.column_sums)), sum);
      });
    case StepKind::scale_by_left:
    case StepKind::scale:
    case StepKind::scale_rows:
      for (int64_t r = pass.first; r < pass.last; ++r) {
        const float scale =
            step.kind == StepKind::scale ? factor
            : step.kind == StepKind::scale_by_left
                ? known.left_scales[r]
                : with_float_type(step.dtype, [&]<class T>(T) OPSMITH_INLINE_LAMBDA {
                    return to_float(read_unaligned<T>(step.operand + r * step.row_stride));
                  });
        BlockPass<V>{pass.sums, r, r + 1}.change_whole(
            [&](int64_t, auto sum) OPSMITH_INLINE_LAMBDA { return V::mul(sum, V::splat(scale)); });
      }
      return;
    case StepKind::scale_columns:
      return pass.change([&](int64_t, auto sum, auto at)
                             OPSMITH_INLINE_LAMBDA { return V::mul(sum, at(columns)); });
    case StepKind::add_columns:
      return pass.change([&](int64_t, auto sum, auto at)
                             OPSMITH_INLINE_LAMBDA { return V::add(sum, at(columns)); });
    case StepKind::add_matrix:
      return with_float_type(step.dtype, [&]<class T>(T) OPSMITH_INLINE_LAMBDA {
        pass.change([&](int64_t r, auto sum, auto at) OPSMITH_INLINE_LAMBDA {
          return V::fma(V::splat(factor),
                        at(reinterpret_cast<const T*>(step.operand + r * step.row_stride)), sum);
        });
      });
    case StepKind::add_codes:
      // This is never one fused multiply-add, so that codes are the same on every level.
      return pass.visit([&](int64_t r, int64_t c, auto sum, auto... rest) OPSMITH_INLINE_LAMBDA {
        const uint32_t flip = step.dtype == DType::int8 ? 128 : 0;
        const auto codes = V::template load_codes<8>(
            reinterpret_cast<const uint8_t*>(step.operand + r * step.row_stride) + c, 0, rest...);
        const auto steps = V::sub_bits(V::bit_xor(codes, V::splat_bits(flip)),
                                       V::splat_bits(step.zero_point + flip));
        V::store(pass.sums.template at<float>(r) + c,
                 V::add(sum, V::mul(V::convert(steps), V::splat(factor))));
      });
    case StepKind::activate:
    case StepKind::gate:
      simd::with_activation<V>(step.activation, [&](auto function) OPSMITH_INLINE_LAMBDA {
        pass.change_whole([&](int64_t, auto sum) OPSMITH_INLINE_LAMBDA { return function(sum); });
      });
      if (step.kind == StepKind::activate) return;
      return pass.change([&](int64_t r, auto sum, auto at) OPSMITH_INLINE_LAMBDA {
        return V::mul(sum,
                      at(reinterpret_cast<const float*>(block.other_half + r * pass.sums.stride)));
      });
    case StepKind::clamp:
      return pass.change_whole([&](int64_t, auto sum) OPSMITH_INLINE_LAMBDA {
        return V::clamp(sum, V::splat(step.min), V::splat(step.max));
      });
    case StepKind::store:
      return with_float_type(block.out.dtype, [&]<class T>(T) OPSMITH_INLINE_LAMBDA {
        pass.visit([&](int64_t r, int64_t c, auto sum, auto... rest)
                       OPSMITH_INLINE_LAMBDA { V::store(block.out.at<T>(r) + c, sum, rest...); });
      });
    case StepKind::round_to_codes:
      return pass.visit([&](int64_t r, int64_t c, auto sum, auto... rest) OPSMITH_INLINE_LAMBDA {
        simd::store_some_low_bytes<V>(block.out.at(r) + c,
                                      V::add_bits(V::round(sum), V::splat_bits(step.zero_point)),
                                      rest...);
      });
    // These come before the sums are floats.
    case StepKind::add_left_totals:
    case StepKind::add_column_integers:
    case StepKind::to_floats:
    case StepKind::requantize_ties_up:
      return;
  }
}

/// These two steps are one pass, so that the stores drain while the activation is computed.
template <class V>
OPSMITH_INLINE void activate_and_store(Activation activation, const Rows out,
                                       const BlockPass<V> pass) {
  simd::with_activation<V>(activation, [&](auto function) OPSMITH_INLINE_LAMBDA {
    pass.visit([&](int64_t r, int64_t c, auto sum, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(out.at<float>(r) + c, function(sum), rest...);
    });
  });
}

/// `scale`, `add_matrix` or `store`, for float64, the complex types as pairs, and int32 as
/// unsigned, so that it wraps. The compiler vectorises these loops.
template <class T>
OPSMITH_INLINE void apply_plainly(const EpilogueStep step, T* __restrict sums, int64_t count,
                                  const T* __restrict operand, T* __restrict out) {
  if (step.kind == StepKind::store) {
    __builtin_memcpy(out, sums, count * sizeof(T));
    return;
  }
  const auto as_element = [](double value) OPSMITH_INLINE_LAMBDA {
    return std::is_integral_v<T> ? static_cast<T>(static_cast<int64_t>(value))
                                 : static_cast<T>(value);
  };
  const T real = as_element(step.factor[0]), imaginary = as_element(step.factor[1]);
  const auto for_each_scaled = [&](const T* from, const auto& use) OPSMITH_INLINE_LAMBDA {
    // A real factor is not multiplied as a complex one, which would turn an infinity into NaN.
    if (imaginary == 0) {
      for (int64_t i = 0; i < count; ++i) use(sums[i], real * from[i]);
    } else if constexpr (!std::is_integral_v<T>) {
      for (int64_t i = 0; i < count; i += 2) {
        const T x = from[i], y = from[i + 1];
        use(sums[i], real * x - imaginary * y);
        use(sums[i + 1], real * y + imaginary * x);
      }
    }
  };
  if (step.kind == StepKind::scale)
    return for_each_scaled(sums, [](T& sum, T value) OPSMITH_INLINE_LAMBDA { sum = value; });
  for_each_scaled(operand, [](T& sum, T value) OPSMITH_INLINE_LAMBDA { sum += value; });
}

OPSMITH_INLINE void requantize_ties_up(const EpilogueStep step, const int32_t* sums, int64_t count,
                                       uint8_t* out) {
  const auto* scales = reinterpret_cast<const float*>(step.operand);
  const auto least = static_cast<int64_t>(step.min);
  const auto greatest = static_cast<int64_t>(step.max);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t multiplier = (bits_of(scales[i]) & 0x7fffff) | 0x800000;
    const int64_t shift = 150 - (bits_of(scales[i]) >> 23);
    const int64_t code = (sums[i] * multiplier + (int64_t{1} << (shift - 1))) >> shift;
    const int64_t raised = code < least ? least : code;
    out[i] = static_cast<uint8_t>((raised > greatest ? greatest : raised) + step.zero_point);
  }
}

template <class V>
void finish(const EpilogueStep* steps, int64_t count, const SumsBlock& given) {
  const SumsBlock block = given;
  const int64_t together = 1024 / block.sums.width + 1;
  for (int64_t first = 0; first < block.sums.count; first += together) {
    const BlockPass<V> pass{
        block.sums, first,
        first + together < block.sums.count ? first + together : block.sums.count};
    const auto plainly = [&]<class T>(const EpilogueStep& step, T) OPSMITH_INLINE_LAMBDA {
      for (int64_t r = first; r < pass.last; ++r) {
        apply_plainly(step, block.sums.at<T>(r), block.sums.width,
                      reinterpret_cast<const T*>(step.operand + r * step.row_stride),
                      block.out.at<T>(r));
      }
    };
    DType dtype = block.sums.dtype;
    for (const EpilogueStep* step = steps; step != steps + count; ++step) {
      if (step->kind == StepKind::activate && step[1].kind == StepKind::store &&
          block.out.dtype == DType::float32) {
        activate_and_store<V>((step++)->activation, block.out, pass);
      } else if (dtype == DType::float32) {
        apply_to_floats<V>(*step, block, pass);
      } else if (dtype == DType::complex64) {
        plainly(*step, float{});
      } else if (dtype != DType::int32) {
        plainly(*step, double{});
      } else if (step->kind < StepKind::to_floats) {
        apply_to_integers<V>(*step, block.summaries, pass);
      } else if (step->kind == StepKind::to_floats) {
        pass.change_whole([](int64_t, auto sum)
                              OPSMITH_INLINE_LAMBDA { return V::convert(V::as_bits(sum)); });
        dtype = DType::float32;
      } else if (step->kind == StepKind::requantize_ties_up) {
        for (int64_t r = first; r < pass.last; ++r)
          requantize_ties_up(*step, block.sums.at<int32_t>(r), block.sums.width,
                             block.out.at<uint8_t>(r));
      } else {
        plainly(*step, uint32_t{});
      }
    }
  }
}

template <class V>
void finish_fused(const FusedEpilogue& epilogue, const Rows& given, int64_t row, int64_t column) {
  const Rows sums = given;
  const auto finish_in_tiles = [&]<int height, int most_vectors>() OPSMITH_INLINE_LAMBDA {
    for (int64_t first_row = 0; first_row < sums.count; first_row += height) {
      const TileRows rows{first_row, sums.count - 1};
      for_each_tile_across<V, height, most_vectors>(
          epilogue, {row + rows.first, row + rows.last}, column, sums.width,
          [&]<int... i>(auto finisher, int64_t first, std::integer_sequence<int, i...> numbers,
                        auto...) OPSMITH_INLINE_LAMBDA {
            constexpr int vectors = sizeof...(i) / height;
            const auto load = [&](int number) OPSMITH_INLINE_LAMBDA {
              return V::load(sums.at<float>(rows[number / vectors]) + first +
                             number % vectors * V::lanes());
            };
            if (sums.dtype == DType::int32)
              return finisher.integers(numbers, V::as_bits(load(i))...);
            finisher.floats(numbers, load(i)...);
          });
    }
  };
  // The narrow groups of a convolution spread the epilogue's branches over several rows instead.
  if (sums.width < 2 * V::lanes()) return finish_in_tiles.template operator()<4, 1>();
  finish_in_tiles.template operator()<1, 4>();
}

}  // namespace opsmith::OPSMITH_TARGET

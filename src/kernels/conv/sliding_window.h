#pragma once

// A 3 x 3 depthwise filter, whose weights stay in registers while the window slides along two rows
// of outputs. A column of inputs is loaded once, where the kernel for any filter loads it for each
// tap.

#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/conv/kernels.h"
#include "simd/bytes.h"
#include "simd/loops.h"
#include "simd/quads.h"

namespace opsmith::OPSMITH_TARGET {

/// The addresses of one vector of channels in a column of inputs. Outside the image they are that
/// of `padding`.
template <int stride>
class InputColumn {
 public:
  OPSMITH_INLINE InputColumn(const SlidingRows& rows, int64_t offset, const std::byte* padding)
      : column_(rows.first_column), width_(rows.width), padding_(padding) {
    simd::unrolled<stride + 3>([&](auto r) OPSMITH_INLINE_LAMBDA {
      const std::byte* row = rows.inputs[r];
      steps_[r] = row == nullptr ? 0 : rows.input_step;
      at_[r] = row == nullptr ? padding : row + offset + (column_ > 0 ? column_ : 0) * steps_[r];
    });
  }

  /// Calls `use(address)`, where `address(row)` is in the present column, and moves to the next.
  OPSMITH_INLINE void take(const auto& use) {
    if (!below(column_++, width_)) return use([&](int) OPSMITH_INLINE_LAMBDA { return padding_; });
    use([&](int row) OPSMITH_INLINE_LAMBDA { return at_[row]; });
    simd::unrolled<stride + 3>([&](auto r) OPSMITH_INLINE_LAMBDA { at_[r] += steps_[r]; });
  }

 private:
  const std::byte* at_[stride + 3];
  int64_t steps_[stride + 3];
  int64_t column_;
  int64_t width_;
  const std::byte* padding_;
};

/// Slides over one vector of channels, whose inputs are of type `In` and outputs of type `Out`.
/// `load(address)` gives a function `add(upper, lower, tap)`, which adds a column of inputs, times
/// column `tap` of the filter, to the sums of both rows. Sums begin as `start`, and
/// `write(address, sums)` finishes them.
template <class V, int stride, class In, class Out>
OPSMITH_INLINE void slide(const SlidingRows& rows, int64_t channel, const In* padding, auto start,
                          const auto& load, const auto& write) {
  InputColumn<stride> column(rows, channel * sizeof(In),
                             reinterpret_cast<const std::byte*>(padding));
  const auto with_next_column = [&](const auto& use) OPSMITH_INLINE_LAMBDA {
    column.take([&](const auto& address) OPSMITH_INLINE_LAMBDA { use(load(address)); });
  };
  // These are the sums of the next output, and with a stride of 1 those of the one after it.
  auto upper = start, lower = start, next_upper = start, next_lower = start;
  with_next_column([&](const auto& add) OPSMITH_INLINE_LAMBDA { add(upper, lower, 0); });
  if constexpr (stride == 1) {
    with_next_column([&](const auto& add) OPSMITH_INLINE_LAMBDA {
      add(upper, lower, 1);
      add(next_upper, next_lower, 0);
    });
  }
  // The vectors of channels take turns at prefetching, so that it goes through memory in order.
  constexpr int64_t new_bytes = sizeof(In) * 2 * stride * stride;
  int64_t ahead = new_bytes * rows.pixels * channel;
  std::byte* out = rows.epilogue.out + channel * sizeof(Out);
  for (int64_t left = rows.pixels; left > 0; --left, out += rows.epilogue.out_stride) {
    if (rows.upcoming != nullptr) {
      for (int64_t line = 0; line < new_bytes * V::lanes(); line += 64)
        __builtin_prefetch(rows.upcoming + ahead + line, 0, 2);
      ahead += new_bytes * V::lanes();
    }
    auto last_upper = start, last_lower = start;
    if constexpr (stride == 2)
      with_next_column([&](const auto& add) OPSMITH_INLINE_LAMBDA { add(upper, lower, 1); });
    with_next_column([&](const auto& add) OPSMITH_INLINE_LAMBDA {
      add(upper, lower, 2);
      if constexpr (stride == 1) add(next_upper, next_lower, 1);
      add(last_upper, last_lower, 0);
    });
    // The upper row goes last, so that it replaces a lower one that is to be dropped.
    write(out + rows.second_row, lower);
    write(out, upper);
    upper = stride == 1 ? next_upper : last_upper;
    lower = stride == 1 ? next_lower : last_lower;
    next_upper = last_upper;
    next_lower = last_lower;
  }
}

/// Adding minus zero changes nothing, not even the sign of a zero.
template <class V>
OPSMITH_INLINE auto bias_or_nothing(const FusedEpilogue& epilogue, int64_t channel, auto... rest) {
  return epilogue.bias != nullptr ? V::load(epilogue.bias + channel, rest...) : V::splat(-0.0F);
}

template <class V, int stride>
void slide_floats(const SlidingRows& given) {
  const SlidingRows rows = given;
  const FusedEpilogue& e = rows.epilogue;
  alignas(64) const float padding[simd::max_lanes] = {};
  const auto low = V::splat(e.clamps ? e.min : -__builtin_inff());
  const auto high = V::splat(e.clamps ? e.max : __builtin_inff());
  simd::for_each_vector<V>(rows.channels, [&](int64_t channel, auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto weight = [&](int tap) OPSMITH_INLINE_LAMBDA {
      return V::load(reinterpret_cast<const float*>(rows.weights + tap * rows.tap_step) + channel);
    };
    const auto top0 = weight(0), top1 = weight(1), top2 = weight(2);
    const auto middle0 = weight(3), middle1 = weight(4), middle2 = weight(5);
    const auto bottom0 = weight(6), bottom1 = weight(7), bottom2 = weight(8);
    const auto bias = bias_or_nothing<V>(e, channel, rest...);
    const auto load = [&](const auto& address) OPSMITH_INLINE_LAMBDA {
      const auto read = [&](int row) OPSMITH_INLINE_LAMBDA {
        return V::load(reinterpret_cast<const float*>(address(row)), rest...);
      };
      return [&, x0 = read(0), x1 = read(1), x2 = read(2), y0 = read(stride), y1 = read(stride + 1),
              y2 = read(stride + 2)](auto& upper, auto& lower, int tap) OPSMITH_INLINE_LAMBDA {
        const auto top = tap == 0 ? top0 : tap == 1 ? top1 : top2;
        const auto middle = tap == 0 ? middle0 : tap == 1 ? middle1 : middle2;
        const auto bottom = tap == 0 ? bottom0 : tap == 1 ? bottom1 : bottom2;
        upper = V::fma(x2, bottom, V::fma(x1, middle, V::fma(x0, top, upper)));
        lower = V::fma(y2, bottom, V::fma(y1, middle, V::fma(y0, top, lower)));
      };
    };
    slide<V, stride, float, float>(rows, channel, padding, V::splat(0.0F), load,
                                   [&](std::byte* to, auto sums) OPSMITH_INLINE_LAMBDA {
                                     V::store(reinterpret_cast<float*>(to),
                                              V::clamp(V::add(sums, bias), low, high), rest...);
                                   });
  });
}

template <class V>
void slide_over_floats(const SlidingRows& rows) {
  rows.stride == 1 ? slide_floats<V, 1>(rows) : slide_floats<V, 2>(rows);
}

/// A word holds the codes of one channel in four rows, so that one instruction takes a column of
/// the filter. With a stride of 1 both rows of outputs share it, and the lower one's weights are
/// moved up by a byte.
template <class V, int stride, bool gives_codes>
void slide_codes(const SlidingRows& given) {
  const SlidingRows rows = given;
  const FusedEpilogue& e = rows.epilogue;
  alignas(64) uint8_t padding[simd::max_lanes];
  __builtin_memset(padding, rows.zero_point, sizeof padding);
  const auto flip = V::splat_bits(simd::quad_flip<V> ^ (rows.is_signed ? 0x80808080 : 0));
  const auto zeros = V::bit_xor(V::splat_bits((rows.zero_point & 255) * 0x01010101U), flip);
  simd::for_each_vector<V>(rows.channels, [&](int64_t channel, auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto weights = [&](int tap) OPSMITH_INLINE_LAMBDA {
      return V::load_bits(reinterpret_cast<const uint32_t*>(rows.weights + tap * rows.tap_step) +
                          channel);
    };
    const auto upper0 = weights(0), upper1 = weights(1), upper2 = weights(2);
    constexpr int moved = stride == 1 ? 8 : 0;
    const auto lower0 = V::shift_left(upper0, moved), lower1 = V::shift_left(upper1, moved);
    const auto lower2 = V::shift_left(upper2, moved);
    const auto load = [&](const auto& address) OPSMITH_INLINE_LAMBDA {
      const auto byte = [&](int row, int place) OPSMITH_INLINE_LAMBDA {
        const auto* codes = reinterpret_cast<const uint8_t*>(address(row));
        const auto lanes = V::template load_codes<8>(codes, 0, rest...);
        return place == 0 ? lanes : V::shift_left(lanes, 8 * place);
      };
      const auto three_from = [&](int row) OPSMITH_INLINE_LAMBDA {
        return V::bit_or(V::bit_or(byte(row, 0), byte(row + 1, 1)), byte(row + 2, 2));
      };
      const auto x =
          V::bit_xor(stride == 1 ? V::bit_or(three_from(0), byte(3, 3)) : three_from(0), flip);
      auto y = x;
      if constexpr (stride == 2) y = V::bit_xor(three_from(2), flip);
      return [&, x, y](auto& upper, auto& lower, int tap) OPSMITH_INLINE_LAMBDA {
        upper = V::add_byte_quads(upper, x, tap == 0 ? upper0 : tap == 1 ? upper1 : upper2);
        lower = V::add_byte_quads(lower, y, tap == 0 ? lower0 : tap == 1 ? lower1 : lower2);
      };
    };
    // The sums start from the bias, less what a window of zero points would add to them.
    auto start = V::splat_bits(0);
    for (int tap = 0; tap < 3; ++tap) start = V::add_byte_quads(start, zeros, weights(tap));
    const auto* terms = reinterpret_cast<const float*>(e.integer_bias);
    start = V::sub_bits(
        terms == nullptr ? V::splat_bits(0) : V::as_bits(V::load(terms + channel, rest...)), start);
    if constexpr (gives_codes) {
      const auto scales = V::load(e.column_scales + channel, rest...);
      const auto bias = bias_or_nothing<V>(e, channel, rest...);
      slide<V, stride, uint8_t, uint8_t>(
          rows, channel, padding, start, load, [&](std::byte* to, auto sums) OPSMITH_INLINE_LAMBDA {
            const auto value = V::add(V::mul(V::convert(sums), scales), bias);
            const auto codes =
                V::add_bits(V::round(V::clamp(value, V::splat(e.min), V::splat(e.max))),
                            V::splat_bits(e.zero_point));
            sizeof...(rest) == 0 ? simd::store_low_bytes<V>(to, codes)
                                 : simd::store_some_low_bytes<V>(to, codes, rest...);
          });
    } else {
      slide<V, stride, uint8_t, int32_t>(
          rows, channel, padding, start, load, [&](std::byte* to, auto sums) OPSMITH_INLINE_LAMBDA {
            V::store(reinterpret_cast<float*>(to), V::as_float(sums), rest...);
          });
    }
  });
}

template <class V>
void slide_over_codes(const SlidingRows& rows) {
  if (rows.epilogue.gives_codes)
    return rows.stride == 1 ? slide_codes<V, 1, true>(rows) : slide_codes<V, 2, true>(rows);
  rows.stride == 1 ? slide_codes<V, 1, false>(rows) : slide_codes<V, 2, false>(rows);
}

}  // namespace opsmith::OPSMITH_TARGET

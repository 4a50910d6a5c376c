#pragma once

#include <cstdint>
#include <utility>

#include "kernels/conv/kernels.h"
#include "kernels/gemm/fused_epilogue.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// A tile jumps between pixels and rows in a way that the CPU's own prefetchers do not follow. So
/// it asks for what the tile below it will be the first to touch.
template <class V, int height, int vectors>
OPSMITH_INLINE void prefetch_next_row(const DepthwiseLine& line, const std::byte* const* pixels,
                                      TileRows rows, int64_t channel) {
  for (int64_t at = 4 * channel; at < 4 * (channel + vectors * V::lanes()); at += 64) {
    for (int64_t i = 0; i < line.upcoming_count; ++i) {
      simd::unrolled<height>([&](auto r) OPSMITH_INLINE_LAMBDA {
        __builtin_prefetch(pixels[r] + line.upcoming[i] + at, 0, 2);
      });
    }
    if (line.upcoming_out == nullptr) continue;
    simd::unrolled<height>([&](auto r) OPSMITH_INLINE_LAMBDA {
      __builtin_prefetch(line.upcoming_out + rows[r] * line.epilogue->out_stride + at, 0, 2);
    });
  }
}

/// `height` pixels from number `first` on, across the channels. They share each vector of weights.
template <class V, bool integers, int height, int most_vectors>
void depthwise_pixels(const DepthwiseLine& line, int64_t first) {
  static constexpr FusedEpilogue none{};
  const TileRows rows{first, line.pixels - 1};
  const std::byte* pixels[height];
  simd::unrolled<height>(
      [&](auto r) OPSMITH_INLINE_LAMBDA { pixels[r] = line.input + rows[r] * line.pixel_step; });
  const DepthwiseTap* const taps = line.taps;
  const DepthwiseTap* const taps_end = taps + line.tap_count;
  for_each_tile_across<V, height, most_vectors>(
      line.epilogue != nullptr ? *line.epilogue : none, rows, 0, line.channels,
      [&]<int... i>(auto finisher, int64_t channel, std::integer_sequence<int, i...> numbers,
                    auto... rest) OPSMITH_INLINE_LAMBDA {
        constexpr int vectors = sizeof...(i) / height;
        const auto add = [&](auto sum, const std::byte* input, const std::byte* weights,
                             int vector) OPSMITH_INLINE_LAMBDA {
          const auto x =
              V::load(reinterpret_cast<const float*>(input) + vector * V::lanes(), rest...);
          const auto w = V::load(reinterpret_cast<const float*>(weights) + vector * V::lanes());
          if constexpr (integers)
            return V::add_half_pairs(sum, V::as_bits(x), V::as_bits(w));
          else
            return V::fma(x, w, sum);
        };
        const auto store = [&](int number, auto sum) OPSMITH_INLINE_LAMBDA {
          auto* to =
              reinterpret_cast<float*>(line.sums + rows[number / vectors] * line.sums_stride);
          to += channel + number % vectors * V::lanes();
          if constexpr (integers)
            V::store(to, V::as_float(sum));
          else
            V::store(to, sum);
        };
        const auto zero = [](int) OPSMITH_INLINE_LAMBDA {
          if constexpr (integers)
            return V::splat_bits(0);
          else
            return V::splat(0.0F);
        };
        if constexpr (!integers) prefetch_next_row<V, height, vectors>(line, pixels, rows, channel);
        [&](auto... sums) OPSMITH_INLINE_LAMBDA {
          const std::byte* weights = line.weights + 4 * channel;
          for (const DepthwiseTap* tap = taps; tap != taps_end; ++tap) {
            const int64_t at = tap->input + 4 * channel;
            ((sums = add(sums, pixels[i / vectors] + at, weights + tap->weights, i % vectors)),
             ...);
          }
          if (line.epilogue == nullptr)
            (store(i, sums), ...);
          else if constexpr (integers)
            finisher.integers(numbers, sums...);
          else
            finisher.floats(numbers, sums...);
        }(zero(i)...);
      });
}

template <class V, bool integers>
void depthwise(const DepthwiseLine& line) {
  for (int64_t first = 0; first < line.pixels;) {
    const int64_t left = line.pixels - first;
    if (left <= 2) {
      depthwise_pixels<V, integers, 1, 4>(line, first++);
    } else if (left <= 4 || left == 7 || left == 8) {
      depthwise_pixels<V, integers, 4, 2>(line, first);
      first += 4;
    } else {
      depthwise_pixels<V, integers, 6, 2>(line, first);
      first += 6;
    }
  }
}

/// Words of two int16: the codes at `first` and at `second`, made unsigned by `flip`, less `zero`.
template <class V>
OPSMITH_INLINE auto centred_pairs(const uint8_t* first, const uint8_t* second, uint8_t flip,
                                  int32_t zero, auto... rest) {
  if constexpr (sizeof...(rest) == 0 && requires { V::centred_pairs(first, second, flip, zero); }) {
    return V::centred_pairs(first, second, flip, zero);
  } else {
    const auto pairs = V::bit_or(V::template load_codes<8>(first, 0, rest...),
                                 V::shift_left(V::template load_codes<8>(second, 0, rest...), 16));
    // With 2^15 added, neither half borrows from the other.
    const auto raised = V::add_bits(V::bit_xor(pairs, V::splat_bits(flip * 0x10001U)),
                                    V::splat_bits((0x8000 - zero) * 0x10001U));
    return V::bit_xor(raised, V::splat_bits(0x80008000));
  }
}

template <class V>
void pair_pixels(const PixelPairs& given) {
  const PixelPairs row = given;
  const auto* codes = reinterpret_cast<const uint8_t*>(row.codes);
  const uint8_t flip = row.is_signed ? 0x80 : 0;
  auto* to = reinterpret_cast<float*>(row.to);
  for (int64_t word = 0, pixel = row.first; word < row.words;
       ++word, pixel += row.step, to += row.channels) {
    // A pixel outside the image is read as its neighbour, and then masked to zero.
    const bool has_first = pixel >= 0, has_second = row.paired && pixel + 1 < row.pixels;
    const uint8_t* first = codes + (has_first ? pixel : 0) * row.pixel_step;
    const uint8_t* second = has_second ? codes + (pixel + 1) * row.pixel_step : first;
    const auto write = [&](const auto& masked) OPSMITH_INLINE_LAMBDA {
      simd::for_each_vector<V>(row.channels, [&](int64_t c, auto... rest) OPSMITH_INLINE_LAMBDA {
        V::store(to + c,
                 V::as_float(masked(centred_pairs<V>(first + c, second + c, flip,
                                                     row.zero_point + flip, rest...))),
                 rest...);
      });
    };
    if (has_first && has_second) {
      write([](auto pairs) OPSMITH_INLINE_LAMBDA { return pairs; });
    } else {
      write([&](auto pairs) OPSMITH_INLINE_LAMBDA {
        return V::bit_and(pairs, V::splat_bits(has_first ? 0xffff : 0xffff0000));
      });
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

#pragma once

// Moving numbers between lines in memory and the lanes of a buffer.

#include <cstdint>

#include "kernels/signal/fft/passes.h"

namespace opsmith::OPSMITH_TARGET {

/// Calls `body(first)` for runs of `width` that cover `count`. The last may overlap another.
OPSMITH_INLINE void cover(int64_t count, int64_t width, const auto& body) {
  for (int64_t i = 0; i < count; i += width) body(i + width <= count ? i : count - width);
}

template <class W, class T>
[[gnu::flatten]] void load_lanes(const LaneTask<T>& task, const Lines<const T>& given) {
  constexpr int64_t lanes = W::lanes;
  const Lines<const T> in = given;
  const int64_t length = task.fft->length, lines = task.lines, exchanged = task.inverse ? 1 : 0;
  T* const buffer = task.buffer;
  // Part p of number j is vector 2 j + p.
  const auto put = [&](int64_t vector, typename W::Vector a) {
    W::store(buffer + (vector ^ exchanged) * lanes, a);
  };
  if (lines == lanes && (in.stride == 2 || lanes == 1)) {
    for (int64_t j = 0; j < length; ++j) {
      const auto a = W::load(in.data + j * in.step), b = W::load(in.data + j * in.step + lanes);
      put(2 * j, W::template unzip<0>(a, b));
      put(2 * j + 1, W::template unzip<1>(a, b));
    }
  } else if (in.step == 2 && 2 * length >= lanes) {
    cover(2 * length, lanes, [&](int64_t first) {
      W::transpose(
          [&](int64_t l) { return W::load(in.data + (l < lines ? l : 0) * in.stride + first); },
          [&](int64_t i, auto column) { put(first + i, column); });
    });
  } else {
    for (int64_t vector = 0; vector < 2 * length; ++vector) {
      put(vector, typename W::Vector{});
      const T* from = in.data + vector / 2 * in.step + vector % 2;
      for (int64_t l = 0; l < lines; ++l)
        buffer[(vector ^ exchanged) * lanes + l] = from[l * in.stride];
    }
  }
}

template <class W, class T>
[[gnu::flatten]] void store_lanes(const LaneTask<T>& task, const Lines<T>& given) {
  constexpr int64_t lanes = W::lanes;
  const Lines<T> out = given;
  const int64_t length = task.fft->length, lines = task.lines, exchanged = task.inverse ? 1 : 0;
  const T* const buffer = task.buffer;
  const int32_t* const places = task.fft->places;
  const T scale = task.scale;
  const auto get = [&](int64_t k, int64_t part) {
    return W::load(buffer + (2 * int64_t{places[k]} + (part ^ exchanged)) * lanes) * scale;
  };
  if (lines == lanes && (out.stride == 2 || lanes == 1)) {
    for (int64_t k = 0; k < length; ++k) {
      const auto re = get(k, 0), im = get(k, 1);
      W::store(out.data + k * out.step, W::template zip<0>(re, im));
      W::store(out.data + k * out.step + lanes, W::template zip<1>(re, im));
    }
  } else if (out.step == 2 && 2 * length >= lanes) {
    cover(2 * length, lanes, [&](int64_t first) {
      W::transpose([&](int64_t i) { return get((first >> 1) + i / 2, i % 2); },
                   [&](int64_t l, auto line) {
                     if (l < lines) W::store(out.data + l * out.stride + first, line);
                   });
    });
  } else {
    for (int64_t k = 0; k < length; ++k) {
      const auto re = get(k, 0), im = get(k, 1);
      for (int64_t l = 0; l < lines; ++l) {
        out.data[l * out.stride + k * out.step] = re[l];
        out.data[l * out.stride + k * out.step + 1] = im[l];
      }
    }
  }
}

template <class W, class T>
[[gnu::flatten]] void exchange_lanes(const LaneTask<T>& task, const LaneExchange<T>& given) {
  using S = Split<W>;
  constexpr int64_t lanes = W::lanes;
  const LaneExchange<T> to = given;
  const int64_t length = task.fft->length;
  const int32_t* const places = task.fft->places;
  const T* const buffer = task.buffer;
  // A last square that is not whole overlaps the one before it.
  T* next = to.buffers;
  cover(length, lanes, [&](int64_t first) {
    typename W::Vector imaginary[lanes];
    const auto twiddled = [&](int64_t i) {
      const int64_t k = first + i;
      const S factor =
          S::load(to.by_lane + 2 * k * lanes).times(to.common[2 * k], to.common[2 * k + 1]);
      const S y = S::load(buffer + 2 * lanes * places[k]).times(factor.re, factor.im);
      imaginary[i] = y.im;
      return y.re;
    };
    W::transpose(twiddled, [&](int64_t l, auto re) { W::store(next + 2 * l * lanes, re); });
    W::transpose([&](int64_t i) { return imaginary[i]; },
                 [&](int64_t l, auto im) { W::store(next + (2 * l + 1) * lanes, im); });
    next += to.buffer_stride;
  });
}

}  // namespace opsmith::OPSMITH_TARGET

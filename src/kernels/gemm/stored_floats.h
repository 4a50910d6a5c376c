#pragma once

// Packed weights of any format, times float32.

#include <cstdint>
#include <utility>

#include "formats/table.h"
#include "kernels/gemm/panel.h"

namespace opsmith::OPSMITH_TARGET {

/// A format's decoder, or with `through_table` one that looks each 8-bit code up.
template <class V, class Format, bool through_table = false>
struct WeightDecoder {
  static constexpr int per_word = 32 / Format::traits.word_bits();
  static constexpr bool scaled = Format::traits.kind != FormatKind::floating;
  static constexpr float factor = Format::traits.unit;

  /// `words` are those of the stretch's `k`, in one vector of the panel.
  OPSMITH_INLINE static void decode(const StoredPanel& panel, int64_t k, int vector,
                                    const uint32_t* words, const auto& emit) {
    if constexpr (through_table) {
      simd::unrolled<4>([&](auto i) OPSMITH_INLINE_LAMBDA {
        const auto codes = V::shift_right(V::load_bits(words), 8 * i);
        emit(i, V::look_up(panel.table, V::bit_and(codes, V::splat_bits(255))));
      });
    } else if constexpr (Format::traits.has_planes()) {
      constexpr int bits = Format::traits.bits;
      const auto highs = load_highs<V, bits>(panel.highs, panel.first + k, vector);
      simd::unrolled<2>([&](auto which) OPSMITH_INLINE_LAMBDA {
        formats::emit_integers<V, 8>(
            formats::planar_codes_of<V, bits>(V::load_bits(words), highs, which),
            [&](int i, auto codes) OPSMITH_INLINE_LAMBDA {
              emit(4 * which + i, V::sub(codes, V::splat(float{1 << (bits - 1)})));
            });
      });
    } else {
      Format::template decode<V>(words, emit);
    }
  }
};

template <class V>
OPSMITH_INLINE void with_weight_decoder(const StoredPanel& panel, const auto& body) {
  if (panel.table != nullptr) return body(WeightDecoder<V, formats::Int8Format, true>{});
  formats::with_decoder(panel.packed_as, [&]<class Format>(Format) OPSMITH_INLINE_LAMBDA {
    body(WeightDecoder<V, Format>{});
  });
}

/// Calls `body(group, first, last)` for each group's part of the stretch, with k counted within it.
OPSMITH_INLINE void for_each_group(const StoredPanel& panel, const auto& body) {
  const int64_t size = panel.scales.group_size;
  int64_t group = panel.first / size;
  for (int64_t first = 0; first < panel.count; ++group) {
    const int64_t end = (group + 1) * size - panel.first;
    const int64_t last = end < panel.count ? end : panel.count;
    body(group, first, last);
    first = last;
  }
}

template <class V, class Decoder>
void expand_with(const StoredPanel panel, float* to) {
  for_each_group(panel, [&](int64_t group, int64_t first, int64_t last) OPSMITH_INLINE_LAMBDA {
    for (int vector = 0; vector < panel_vectors<V>; ++vector) {
      const auto scale =
          Decoder::scaled ? load_group<V>(panel.scales, false, group, vector) : V::splat(1.0F);
      const auto offset = load_offsets<V>(panel, group, vector);
      const uint32_t* words =
          panel.words + first / Decoder::per_word * panel_columns<V>() + vector * V::lanes();
      for (int64_t k = first; k < last; k += Decoder::per_word, words += panel_columns<V>()) {
        Decoder::decode(panel, k, vector, words, [&](int within, auto value) OPSMITH_INLINE_LAMBDA {
          if (Decoder::scaled)
            value = V::mul(V::fma(value, V::splat(Decoder::factor), offset), scale);
          V::store(to + (k + within) * panel_columns<V>() + vector * V::lanes(), value);
        });
      }
      if (!Decoder::scaled || !panel.scales.adds_offsets) continue;
      const auto added = load_group<V>(panel.scales, true, group, vector);
      for (int64_t k = first; k < last; ++k) {
        float* values = to + k * panel_columns<V>() + vector * V::lanes();
        V::store(values, V::add(V::load(values), added));
      }
    }
  });
}

template <class V>
void expand_floats(const StoredPanel& from, float* to) {
  with_weight_decoder<V>(from, [&]<class Decoder>(Decoder) { expand_with<V, Decoder>(from, to); });
}

// Even and odd k have sums of their own, or each would wait out the latency of a multiply-add.
// A group's offset multiplies the sum of its inputs once, and is not added to every code.
template <class V, class Decoder, int... vector>
void multiply_row_with(const StoredPanel panel, const float* left, float* totals,
                       std::integer_sequence<int, vector...> /*vectors*/) {
  const uint32_t* words = panel.words;
  const bool has_offsets = panel.scales.offsets != nullptr || panel.shift != 0;
  for_each_group(panel, [&](int64_t group, int64_t first, int64_t last) OPSMITH_INLINE_LAMBDA {
    auto inputs = V::splat(0.0F);
    if (Decoder::scaled && has_offsets) {
      simd::for_each_vector<V>(last - first, [&](int64_t k, auto... rest) OPSMITH_INLINE_LAMBDA {
        inputs = V::add(inputs, V::load(left + first + k, rest...));
      });
      inputs = V::splat(V::sum(inputs));
    }
    [&](auto... evens) OPSMITH_INLINE_LAMBDA {
      [&](auto... odds) OPSMITH_INLINE_LAMBDA {
        for (int64_t k = first; k < last; k += Decoder::per_word, words += panel_columns<V>()) {
          prefetch_stream<V>(words);
          const auto add = [&](int v, auto& even, auto& odd) OPSMITH_INLINE_LAMBDA {
            Decoder::decode(panel, k, v, words + v * V::lanes(),
                            [&](int within, auto value) OPSMITH_INLINE_LAMBDA {
                              auto& sum = within % 2 == 0 ? even : odd;
                              sum = V::fma(value, V::splat(left[k + within]), sum);
                            });
          };
          (add(vector, evens, odds), ...);
        }
        const auto finish = [&](int v, auto sum) OPSMITH_INLINE_LAMBDA {
          if (Decoder::scaled) {
            if (has_offsets) sum = V::fma(load_offsets<V>(panel, group, v), inputs, sum);
            sum = V::mul(V::mul(sum, V::splat(Decoder::factor)),
                         load_group<V>(panel.scales, false, group, v));
            if (panel.scales.adds_offsets)
              sum = V::fma(load_group<V>(panel.scales, true, group, v), inputs, sum);
          }
          V::store(totals + v * V::lanes(), V::add(V::load(totals + v * V::lanes()), sum));
        };
        (finish(vector, V::add(evens, odds)), ...);
      }((void(vector), V::splat(0.0F))...);
    }((void(vector), V::splat(0.0F))...);
  });
}

template <class V>
void multiply_float_row(const StoredPanel& right, const float* left, float* sums) {
  with_weight_decoder<V>(right, [&]<class Decoder>(Decoder) {
    multiply_row_with<V, Decoder>(right, left, sums,
                                  std::make_integer_sequence<int, panel_vectors<V>>{});
  });
}

}  // namespace opsmith::OPSMITH_TARGET

#include "simd/target.h"

#include "kernels/gemm/byte_matrices.h"
#include "kernels/gemm/indirect.h"
#include "kernels/gemm/panel.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V, Words words>
OPSMITH_INLINE auto add_step(auto sums, const std::byte* left, const uint32_t* right) {
  [[maybe_unused]] const auto* word = reinterpret_cast<const uint32_t*>(left);
  if constexpr (words == Words::floats) {
    return V::add_products(sums, simd::load_factor<V>(reinterpret_cast<const float*>(left)),
                           V::load(reinterpret_cast<const float*>(right)));
  } else if constexpr (words == Words::quads) {
    return V::add_byte_quads(sums, simd::load_factor<V>(word), V::load_bits(right));
  } else {
    return V::add_half_pairs(sums, V::load_bits(right), simd::load_factor<V>(word));
  }
}

// Sum number i is row i / vectors.
template <class V, Words words, int vectors, int... i>
OPSMITH_INLINE void multiply(const IndirectTile& tile, std::integer_sequence<int, i...> /*sums*/) {
  constexpr int rows = sizeof...(i) / vectors;
  using Matrices [[maybe_unused]] = ByteMatrices<V, rows, vectors>;
  const auto start = [&](int vector) OPSMITH_INLINE_LAMBDA {
    if constexpr (words == Words::floats)
      return V::splat(0.0F);
    else
      return V::load_bits(tile.start + vector * V::lanes());
  };
  const std::byte* left[rows];
  for (int r = 0; r < rows; ++r) left[r] = tile.left + tile.rows[r];
  const std::byte* ahead = tile.ahead;
  const int64_t ahead_step = tile.ahead_step;
  [&](auto... sums) OPSMITH_INLINE_LAMBDA {
    if constexpr (words == Words::quads && has_byte_matrices<V>) {
      Matrices matrices(sums...);
      for (const RowSegment* segment = tile.segments; segment != tile.segments_end; ++segment) {
        const uint32_t* right = tile.right + segment->right * panel_columns<V>();
        int64_t at = segment->left;
        const auto row = [&](int r) OPSMITH_INLINE_LAMBDA { return left[r] + at; };
        for (const int64_t end = at + 4 * (segment->steps & ~1); at != end; at += 8) {
          __builtin_prefetch(ahead, 0, 2);
          ahead += 2 * ahead_step;
          matrices.add_two_steps(row, right);
          right += 2 * panel_columns<V>();
        }
        if (segment->steps % 2 != 0) matrices.add_last_step(row, right);
      }
      matrices.finish(sums...);
    } else {
      for (const RowSegment* segment = tile.segments; segment != tile.segments_end; ++segment) {
        const uint32_t* right = tile.right + segment->right * panel_columns<V>();
        int64_t at = segment->left;
        const int64_t end = at + 4 * segment->steps;
        do {
          __builtin_prefetch(ahead, 0, 2);
          ahead += ahead_step;
          ((sums =
                add_step<V, words>(sums, left[i / vectors] + at, right + i % vectors * V::lanes())),
           ...);
          right += panel_columns<V>();
          at += 4;
        } while (at != end);
      }
    }
    float* to = tile.sums;
    const auto total = [&](int number) OPSMITH_INLINE_LAMBDA {
      return to + number / vectors * panel_columns<V>() + number % vectors * V::lanes();
    };
    if constexpr (words == Words::floats) {
      if (!tile.overwrite) ((sums = V::add(sums, V::load(total(i)))), ...);
      (V::store(total(i), sums), ...);
    } else {
      if (!tile.overwrite) ((sums = V::add_bits(sums, V::as_bits(V::load(total(i))))), ...);
      (V::store(total(i), V::as_float(sums)), ...);
    }
  }(start(i % vectors)...);
}

template <class V, Words words, int rows, int vectors>
void multiply(const IndirectTile& tile) {
  multiply<V, words, vectors>(tile, std::make_integer_sequence<int, rows * vectors>{});
}

/// Four codes from number `k` of the segment on, with the centre in place of those past its end.
template <class V>
OPSMITH_INLINE auto load_four(const CodeSegment& codes, int64_t k, int64_t column) {
  const uint32_t* word = codes.panel + ((codes.first + k) >> 2) * panel_columns<V>() + column;
  const int skipped = static_cast<int>(codes.first & 3);
  const int64_t left = codes.count - k;
  auto four = V::load_bits(word);
  if (skipped != 0) {
    four = V::shift_right(four, 8 * skipped);
    if (skipped + left > 4)
      four =
          V::bit_or(four, V::shift_left(V::load_bits(word + panel_columns<V>()), 32 - 8 * skipped));
  }
  if (left >= 4) return four;
  const uint32_t kept = (1U << (8 * left)) - 1;
  return V::bit_or(V::bit_and(four, V::splat_bits(kept)),
                   V::splat_bits(codes.centre * 0x01010101U & ~kept));
}

template <class V, int... vector>
OPSMITH_INLINE void expand_to_quads(const CodeSegment codes, uint32_t left_zero, uint32_t* to,
                                    uint32_t* start,
                                    std::integer_sequence<int, vector...> /*vectors*/) {
  const auto zeros = V::splat_bits(left_zero * 0x01010101U ^ simd::quad_flip<V>);
  [&](auto... excess) OPSMITH_INLINE_LAMBDA {
    for (int64_t k = 0; k < codes.count; k += 4, to += panel_columns<V>()) {
      const auto expand = [&](auto sums, int64_t column) OPSMITH_INLINE_LAMBDA {
        const auto centred = V::bit_xor(load_four<V>(codes, k, column), V::splat_bits(0x80808080));
        V::store_bits(to + column, centred);
        return V::add_byte_quads(sums, zeros, centred);
      };
      ((excess = expand(excess, vector * V::lanes())), ...);
    }
    (V::store_bits(start + vector * V::lanes(),
                   V::sub_bits(V::load_bits(start + vector * V::lanes()), excess)),
     ...);
  }((void(vector), V::splat_bits(0))...);
}

template <class V>
OPSMITH_INLINE void expand_to_halves(const CodeSegment codes, uint32_t* to) {
  // With 2^15 added, neither half borrows from the other.
  const auto shift = V::splat_bits((0x8000 - codes.centre) * 0x10001U);
  const auto first_two = [&](auto four) OPSMITH_INLINE_LAMBDA {
    const auto halves = V::bit_or(V::bit_and(four, V::splat_bits(0xff)),
                                  V::bit_and(V::shift_left(four, 8), V::splat_bits(0xff0000)));
    return V::bit_xor(V::add_bits(halves, shift), V::splat_bits(0x80008000));
  };
  for (int64_t k = 0; k < codes.count; k += 4, to += 2 * panel_columns<V>()) {
    for (int64_t column = 0; column < panel_columns<V>(); column += V::lanes()) {
      const auto four = load_four<V>(codes, k, column);
      V::store_bits(to + column, first_two(four));
      V::store_bits(to + panel_columns<V>() + column, first_two(V::shift_right(four, 16)));
    }
  }
}

template <class V>
void expand_codes(Words words, const CodeSegment& codes, uint32_t left_zero, uint32_t* to,
                  uint32_t* start) {
  if constexpr (simd::has_quads<V>) {
    if (words == Words::quads) {
      expand_to_quads<V>(codes, left_zero, to, start,
                         std::make_integer_sequence<int, panel_vectors<V>>{});
      if constexpr (has_byte_matrices<V>) pair_steps<V>(to, (codes.count + 3) / 4);
      return;
    }
  }
  expand_to_halves<V>(codes, to);
}

template <class V>
void expand_codes_to_floats(const CodeSegment& given, float* to) {
  const CodeSegment codes = given;
  for (int64_t k = 0; k < codes.count; ++k) {
    for (int64_t column = 0; column < panel_columns<V>(); column += V::lanes()) {
      const auto four = V::load_bits(codes.panel + (k >> 2) * panel_columns<V>() + column);
      const auto code =
          V::bit_and(V::shift_right(four, static_cast<int>(k & 3) * 8), V::splat_bits(255));
      V::store(to + k * panel_columns<V>() + column,
               V::convert(V::sub_bits(code, V::splat_bits(codes.centre))));
    }
  }
}

// Plain loops, which the compiler vectorises.
void arrange_codes(Words words, const uint8_t* __restrict from, int64_t count, uint8_t flip,
                   int32_t zero, std::byte* __restrict to) {
  const auto arrange = [&]<class T>(T* typed, int32_t less) OPSMITH_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; ++i) typed[i] = static_cast<T>((from[i] ^ flip) - less);
  };
  if (words == Words::quads)
    return arrange(reinterpret_cast<uint8_t*>(to), simd::quad_flip<Vector> & 0x80);
  if (words == Words::halves) return arrange(reinterpret_cast<int16_t*>(to), zero);
  arrange(reinterpret_cast<float*>(to), zero);
}

template <class V>
constexpr IndirectKernels table_of() {
  IndirectKernels table{
      {}, expand_codes<V>, expand_codes_to_floats<V>, arrange_codes, has_byte_matrices<V>};
  [&]<int... i>(std::integer_sequence<int, i...>) {
    constexpr int vectors = panel_vectors<V>;
    const auto fill = [&]<Words words>() {
      ((table.multiply[static_cast<int>(words)][i / vectors][i % vectors] =
            multiply<V, words, 2 * (i / vectors + 1), i % vectors + 1>),
       ...);
    };
    fill.template operator()<Words::floats>();
    fill.template operator()<Words::halves>();
    if constexpr (simd::has_quads<V>) fill.template operator()<Words::quads>();
  }(std::make_integer_sequence<int, most_tile_rows / 2 * panel_vectors<V>>{});
  return table;
}

}  // namespace

constinit const IndirectKernels indirect_kernels_table = table_of<Vector>();

}  // namespace opsmith::OPSMITH_TARGET

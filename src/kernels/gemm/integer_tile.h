#pragma once

// The integer microkernel, and the order in which it wants both operands.

#include <cstdint>
#include <utility>

#include "base/unaligned.h"
#include "kernels/gemm/byte_matrices.h"
#include "kernels/gemm/float_tile.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Twice each e2m1 value, plus 12.
inline constexpr uint8_t e2m1_codes[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};

/// How many steps one packed word feeds. With two, the first takes its even k and the second its
/// odd.
template <class V, Coding coding>
inline constexpr int steps_per_word = coding == Coding::int8 && simd::has_quads<V> ? 1 : 2;

template <class V, Coding coding>
OPSMITH_INLINE auto step_of_word(typename V::Bits word, int which) {
  if constexpr (steps_per_word<V, coding> == 1) {
    return V::bit_xor(word, V::splat_bits(simd::quad_flip<V>));
  } else if constexpr (coding == Coding::int8) {
    return V::bit_and(which == 0 ? word : V::shift_right(word, 8), V::splat_bits(0x00ff00ff));
  } else {
    const auto codes =
        V::bit_and(which == 0 ? word : V::shift_right(word, 4), V::splat_bits(0x0f0f0f0f));
    return coding == Coding::e2m1 ? V::look_up_bytes(e2m1_codes, codes) : codes;
  }
}

OPSMITH_INLINE void with_integer_coding(Coding coding, const auto& body) {
  if (coding == Coding::int8) return body.template operator()<Coding::int8>();
  if (coding == Coding::int4) return body.template operator()<Coding::int4>();
  body.template operator()<Coding::e2m1>();
}

template <class V, bool nibbles>
OPSMITH_INLINE auto add_products(typename V::Bits sums, typename V::Bits right, auto left) {
  if constexpr (simd::has_quads<V>) {
    return V::add_byte_quads(sums, right, left);
  } else if constexpr (nibbles) {
    return V::add_nibble_pairs(sums, right, left);
  } else {
    return V::add_half_pairs(sums, right, left);
  }
}

/// For each run: starts the sums, calls `add_run(first, last, sums...)`, and adds them to the
/// tile's.
template <class V, bool nibbles, int... i>
OPSMITH_INLINE void for_each_run(const Tile tile, std::integer_sequence<int, i...> /*sums*/,
                                 const auto& add_run) {
  constexpr int vectors = panel_vectors<V>;
  constexpr int rows = sizeof...(i) / vectors;
  const RunStart* starts = tile.starts;
  int64_t group = tile.first_group;
  int64_t runs_left = tile.runs_in_first_group;
  const auto total = [&](int row, int vector) OPSMITH_INLINE_LAMBDA {
    return reinterpret_cast<float*>(tile.sums + row * tile.sums_stride) + vector * V::lanes();
  };
  const auto widened = [](auto sum) OPSMITH_INLINE_LAMBDA {
    if (!nibbles || simd::has_quads<V>) return sum;
    return V::add_half_pairs(V::splat_bits(0), sum, V::splat_bits(0x10001));
  };
  for (int64_t first = 0; first < tile.steps;
       first += tile.run_steps, starts += tile.starts_stride) {
    [&](auto... sums) OPSMITH_INLINE_LAMBDA {
      add_run(first, first + tile.run_steps < tile.steps ? first + tile.run_steps : tile.steps,
              sums...);
      if (tile.scales.scales == nullptr) {
        (V::store(total(i / vectors, i % vectors),
                  V::as_float(V::add_bits(V::as_bits(V::load(total(i / vectors, i % vectors))),
                                          widened(sums)))),
         ...);
        return;
      }
      simd::unrolled<vectors>([&](auto vector) OPSMITH_INLINE_LAMBDA {
        const auto scale =
            V::mul(load_scales<V>(tile.scales.scales, tile.scales.dtype, group, vector),
                   V::splat(tile.factor));
        const auto add = [&](int row, auto value, auto factor) OPSMITH_INLINE_LAMBDA {
          V::store(total(row, vector), V::fma(value, factor, V::load(total(row, vector))));
        };
        ((i % vectors == vector ? add(i / vectors, V::convert(widened(sums)), scale) : void()),
         ...);
        if (tile.scales.offsets == nullptr) return;
        const auto shift =
            V::mul(load_scales<V>(tile.scales.offsets, tile.scales.dtype, group, vector), scale);
        for (int row = 0; row < rows; ++row) add(row, V::splat(starts[row].total), shift);
      });
    }(V::splat_bits(starts[i / vectors].sums)...);
    if (--runs_left == 0) {
      ++group;
      runs_left = tile.runs_per_group;
    }
  }
}

template <class V, bool nibbles, int... i>
OPSMITH_INLINE void multiply_integers(const Tile& tile, std::integer_sequence<int, i...> numbers) {
  constexpr int vectors = panel_vectors<V>;
  const std::byte* left = tile.left;
  const int64_t stride = tile.left_stride;
  const auto* right = reinterpret_cast<const uint32_t*>(tile.right);
  Ahead ahead(tile);
  if constexpr (has_byte_matrices<V>) {
    using Matrices = ByteMatrices<V, sizeof...(i) / vectors, vectors>;
    for_each_run<V, nibbles>(
        tile, numbers, [&](int64_t first, int64_t last, auto&... sums) OPSMITH_INLINE_LAMBDA {
          Matrices matrices(sums...);
          for_each_step<V>(first / 2, last / 2, ahead, [&](int64_t pair) OPSMITH_INLINE_LAMBDA {
            matrices.add_two_steps(
                [&](int row) OPSMITH_INLINE_LAMBDA { return left + row * stride + 8 * pair; },
                right + 2 * pair * panel_columns<V>());
          });
          matrices.finish(sums...);
        });
  } else {
    for_each_run<V, nibbles>(
        tile, numbers, [&](int64_t first, int64_t last, auto&... sums) OPSMITH_INLINE_LAMBDA {
          for_each_step<V>(first, last, ahead, [&](int64_t k) OPSMITH_INLINE_LAMBDA {
            ((sums = add_products<V, nibbles>(
                  sums, V::load_bits(right + (k * vectors + i % vectors) * V::lanes()),
                  simd::load_factor<V>(
                      reinterpret_cast<const uint32_t*>(left + i / vectors * stride) + k))),
             ...);
          });
        });
  }
}

template <class V, bool nibbles, int rows>
void multiply_integers(const Tile& tile) {
  multiply_integers<V, nibbles>(tile, std::make_integer_sequence<int, rows * panel_vectors<V>>{});
}

/// `tile.right` is the packed words.
template <class V, Coding coding, int... vector>
OPSMITH_INLINE void multiply_integer_row(const Tile& tile,
                                         std::integer_sequence<int, vector...> numbers) {
  constexpr bool nibbles = coding != Coding::int8;
  constexpr int per_word = steps_per_word<V, coding>;
  const std::byte* left = tile.left;
  const auto* words = reinterpret_cast<const uint32_t*>(tile.right);
  for_each_run<V, nibbles>(
      tile, numbers, [&](int64_t first, int64_t last, auto&... sums) OPSMITH_INLINE_LAMBDA {
        for (int64_t k = first; k < last; k += per_word, words += panel_columns<V>()) {
          prefetch_stream<V>(words);
          simd::unrolled<per_word>([&](auto which) OPSMITH_INLINE_LAMBDA {
            const auto bytes =
                simd::load_factor<V>(reinterpret_cast<const uint32_t*>(left) + k + which);
            ((sums = add_products<V, nibbles>(
                  sums, step_of_word<V, coding>(V::load_bits(words + vector * V::lanes()), which),
                  bytes)),
             ...);
          });
        }
      });
}

template <class V>
void multiply_integer_row(Coding coding, const Tile& tile) {
  with_integer_coding(coding, [&]<Coding known>() {
    multiply_integer_row<V, known>(tile, std::make_integer_sequence<int, panel_vectors<V>>{});
  });
}

template <class V>
void expand_integers(Coding coding, const uint32_t* words, int64_t count, uint32_t flip,
                     uint32_t* to) {
  with_integer_coding(coding, [=]<Coding known>() {
    constexpr int per_word = steps_per_word<V, known>;
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t column = 0; column < panel_columns<V>(); column += V::lanes()) {
        const auto word = V::bit_xor(V::load_bits(words + row * panel_columns<V>() + column),
                                     V::splat_bits(flip));
        simd::unrolled<per_word>([&](auto which) OPSMITH_INLINE_LAMBDA {
          V::store_bits(to + (row * per_word + which) * panel_columns<V>() + column,
                        step_of_word<V, known>(word, which));
        });
      }
    }
    if constexpr (has_byte_matrices<V>) pair_steps<V>(to, count * per_word);
  });
}

// Plain loops, which the compiler turns into shuffles.
template <class V>
void arrange_bytes(Coding coding, const int8_t* __restrict row, int64_t count, int64_t run,
                   int32_t centre, std::byte* __restrict to, RunStart* starts,
                   int64_t starts_stride) {
  auto* bytes = reinterpret_cast<int8_t*>(to);
  if (coding != Coding::int8) {
    for (int64_t k = 0; k < count; k += 8) {
      simd::unrolled<8>([&](auto j)
                            OPSMITH_INLINE_LAMBDA { bytes[k + j] = row[k + j % 4 * 2 + j / 4]; });
    }
  } else if (simd::has_quads<V>) {
    __builtin_memcpy(to, row, count);
  } else {
    auto* halves = reinterpret_cast<int16_t*>(to);
    for (int64_t k = 0; k < count; k += 4) {
      simd::unrolled<4>([&](auto j)
                            OPSMITH_INLINE_LAMBDA { halves[k + j] = row[k + j % 2 * 2 + j / 2]; });
    }
  }
  if (coding == Coding::int8 && simd::quad_flip<V> != 0) centre -= 128;
  const bool in_halves = coding != Coding::int8 && !simd::has_quads<V>;
  for (int64_t first = 0; first < count; first += run, starts += starts_stride) {
    const int64_t last = first + run < count ? first + run : count;
    if (in_halves) {
      // A lane's low half sums the first four of each eight k, and its high half the others.
      // Multiplying adds four bytes at once; they are made unsigned so that none borrows.
      uint64_t pairs = 0;
      for (int64_t k = first; k < last; k += 8) {
        const uint64_t eight = read_unaligned<uint64_t>(row + k) ^ 0x8080808080808080;
        pairs += (eight & 0x00ff00ff00ff00ff) + (eight >> 8 & 0x00ff00ff00ff00ff);
      }
      pairs *= 0x10001;
      const auto excess = static_cast<int32_t>(64 * (last - first));
      const int32_t low = static_cast<uint16_t>(pairs >> 16) - excess;
      const int32_t high = static_cast<uint16_t>(pairs >> 48) - excess;
      *starts = {(-centre * low & 0xffffU) | static_cast<uint32_t>(-centre * high) << 16,
                 static_cast<float>(low + high)};
    } else {
      int32_t total = 0;
      for (int64_t k = first; k < last; ++k) total += row[k];
      *starts = {static_cast<uint32_t>(-centre * total), static_cast<float>(total)};
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

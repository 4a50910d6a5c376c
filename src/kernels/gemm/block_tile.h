#pragma once

// The microkernel of a block product, in which both operands have a scale for each run of k.
//
// Unlike in tile.h, the weights are the unsigned operand. Narrow codes then need only a mask, so
// they are decoded in registers for any number of rows. What that adds to each code is taken off
// again by starting a run's sums from a multiple of the left row's own sum, which costs nothing.

#include <cstdint>
#include <utility>

#include "kernels/gemm/integer_operands.h"
#include "simd/math.h"
#include "simd/quads.h"

namespace opsmith::OPSMITH_TARGET {

/// The fastest way that the level has to multiply codes of so many bits by signed bytes exactly.
template <class V, int bits>
struct BlockStep {
  static constexpr bool quads = simd::has_quads<V>;
  /// A half sums 16 products of a run, each at most 15 * 127.
  static constexpr bool in_int16 =
      !quads && bits == 4 && (simd::has_small_quads<V> || simd::has_signed_byte_pairs<V>);
  static constexpr bool small_quads = !quads && !in_int16 && bits < 8 && simd::has_small_quads<V>;
  static constexpr bool halves = !quads && !in_int16 && !small_quads;
  static constexpr bool flips = bits == 8 && V::quads == simd::Quads::mixed;
  static constexpr int centre = bits < 8 || flips ? 1 << (bits - 1) : 0;
  /// How many steps eight k take. Each has one word of every left row.
  static constexpr int steps = halves ? 4 : 2;

  /// One step of a vector of the eight k whose words start at `words`.
  OPSMITH_INLINE static auto right(const uint32_t* words, const uint32_t* highs, int64_t k,
                                   int vector, int step) {
    const int which = halves ? step / 2 : step;
    auto codes =
        V::load_bits(words + (bits == 8 ? which : 0) * panel_columns<V>() + vector * V::lanes());
    if constexpr (flips) codes = V::bit_xor(codes, formats::every_byte<V>(0x80));
    if constexpr (bits == 4) codes = formats::nibbles_of<V>(codes, which);
    if constexpr (bits == 5 || bits == 6)
      codes =
          formats::planar_codes_of<V, bits>(codes, load_highs<V, bits>(highs, k, vector), which);
    return halves ? halves_of<V>(codes, step % 2) : codes;
  }

  OPSMITH_INLINE static auto add(auto sums, auto codes, auto left) {
    if constexpr (quads)
      return V::add_byte_quads(sums, codes, left);
    else if constexpr (in_int16)
      return V::add_nibble_pairs(sums, codes, left);
    else if constexpr (small_quads)
      return V::add_small_quads(sums, codes, left);
    else
      return V::add_half_pairs(sums, codes, left);
  }

  OPSMITH_INLINE static auto first_sums(const RunTerms& terms) {
    return V::splat_bits(in_int16 ? 0 : terms.start);
  }
  OPSMITH_INLINE static auto total(auto sums, const RunTerms& terms) {
    if constexpr (in_int16)
      return V::add_bits(simd::sum_half_pairs<V>(sums), V::splat_bits(terms.start));
    else
      return sums;
  }
};

/// A run's scales, and what its offsets add to each value.
template <class V>
struct RunScales {
  OPSMITH_INLINE void load(const PanelScales& panel, int64_t group) {
    const auto load_as = [&](const PanelScales& known) OPSMITH_INLINE_LAMBDA {
      simd::unrolled<panel_vectors<V>>([&](auto vector) OPSMITH_INLINE_LAMBDA {
        const auto scale = load_group<V>(known, false, group, vector);
        V::store(scales + vector * V::lanes(), scale);
        if (known.offsets == nullptr) return;
        const auto offset = load_group<V>(known, true, group, vector);
        V::store(added + vector * V::lanes(), known.adds_offsets ? offset : V::mul(offset, scale));
      });
    };
    // The usual case gets a copy in which every branch is decided.
    if (panel.dtype == DType::float16 && panel.offsets == nullptr)
      return load_as({panel.scales, nullptr, DType::float16, 0, false, nullptr, 0});
    load_as(panel);
  }

  alignas(64) float scales[panel_vectors<V> * simd::max_lanes];
  alignas(64) float added[panel_vectors<V> * simd::max_lanes];
};

/// Prefetches the panel's smaller arrays, at the distance in k that its codes are prefetched at.
template <class V, int bits>
OPSMITH_INLINE void prefetch_run(const StoredPanel& panel, int64_t k, int64_t group,
                                 int64_t group_bytes) {
  const auto prefetch_row = [](const void* array, int64_t offset, int64_t bytes)
                                OPSMITH_INLINE_LAMBDA {
                                  const char* row = static_cast<const char*>(array) + offset;
                                  for (int64_t line = 0; line < bytes; line += 64)
                                    __builtin_prefetch(row + stream_distance / 4 + line);
                                };
  prefetch_row(panel.scales.scales, group * group_bytes, group_bytes);
  if (panel.scales.offsets != nullptr)
    prefetch_row(panel.scales.offsets, group * group_bytes, group_bytes);
  if constexpr (bits == 5 || bits == 6) {
    prefetch_row(panel.highs, k * (bits - 4) / 8 * panel_columns<V>(),
                 (bits - 4) * 4 * panel_columns<V>());
  }
}

/// Sum number i is vector i % vectors of row i / vectors. The integer sums of a run fill the
/// registers, so the float32 ones stay in memory.
template <class V, int bits, int... i>
OPSMITH_INLINE void add_block_products(const BlockTile& tile,
                                       std::integer_sequence<int, i...> /*numbers*/) {
  using Step = BlockStep<V, bits>;
  constexpr int vectors = panel_vectors<V>;
  constexpr int64_t octet_words = (bits == 8 ? 2 : 1) * panel_columns<V>();
  const StoredPanel panel = tile.right;
  const uint32_t* words = panel.words;
  const std::byte* left = tile.left;
  const std::byte* ahead = tile.ahead;
  const RunTerms* terms = tile.terms;
  std::byte* const sums = tile.sums;
  const int64_t left_stride = tile.left_stride, sums_stride = tile.sums_stride;
  const int64_t ahead_step = tile.ahead_step, last = panel.first + panel.count;
  const int64_t group_bytes = panel_columns<V>() * (panel.scales.dtype == DType::float32 ? 4
                                                    : panel.scales.factors != nullptr    ? 1
                                                                                         : 2);
  int64_t group = panel.first / panel.scales.group_size;
  int64_t group_end = (group + 1) * panel.scales.group_size;
  RunScales<V> of_run;
  for (int64_t k = panel.first; k < last; terms += tile.terms_stride) {
    if (k == group_end) {
      ++group;
      group_end += panel.scales.group_size;
    }
    prefetch_run<V, bits>(panel, k, group, group_bytes);
    of_run.load(panel.scales, group);
    const int64_t end = k + tile.run < last ? k + tile.run : last;
    [&](auto... integers) OPSMITH_INLINE_LAMBDA {
      do {
        for (int64_t line = 0; line < 4 * octet_words; line += 64)
          __builtin_prefetch(ahead + line, 0, 2);
        simd::unrolled<Step::steps>([&](auto step) OPSMITH_INLINE_LAMBDA {
          ((integers = Step::add(integers, Step::right(words, panel.highs, k, i % vectors, step),
                                 simd::load_factor<V>(reinterpret_cast<const uint32_t*>(
                                     left + i / vectors * left_stride + 4 * step)))),
           ...);
        });
        ahead += ahead_step;
        words += octet_words;
        left += 4 * Step::steps;
      } while ((k += 8) < end);
      // Without this, the compiler would keep the scales in registers and spill the integers.
      asm volatile("" : : "r"(&of_run) : "memory");
      const auto add_run = [&](int number, auto exact, bool has_offsets) OPSMITH_INLINE_LAMBDA {
        const RunTerms& own = terms[number / vectors];
        const int64_t column = number % vectors * V::lanes();
        float* sum = reinterpret_cast<float*>(sums + number / vectors * sums_stride) + column;
        auto value = V::load(sum);
        if (has_offsets) value = V::fma(V::load(of_run.added + column), V::splat(own.total), value);
        V::store(sum, V::fma(V::mul(V::convert(Step::total(exact, own)),
                                    V::load(of_run.scales + column)),
                             V::splat(own.scale), value));
      };
      if (panel.scales.offsets != nullptr) {
        (add_run(i, integers, true), ...);
      } else {
        (add_run(i, integers, false), ...);
      }
    }(Step::first_sums(terms[i / vectors])...);
  }
}

template <class V, int bits, int rows>
void multiply_block_tile(const BlockTile& tile) {
  add_block_products<V, bits>(tile, std::make_integer_sequence<int, rows * panel_vectors<V>>{});
}

template <class V, int bits, class Rows>
struct BlockFunctions;
template <class V, int bits, int... r>
struct BlockFunctions<V, bits, std::integer_sequence<int, r...>> {
  static constexpr void (*by_rows[])(const BlockTile&) = {multiply_block_tile<V, bits, r + 1>...};
};

template <class V, int bits>
constexpr BlockKernel block_kernel() {
  using Step = BlockStep<V, bits>;
  // Beside the sums and a row of the panel, there are a left word, masks, and perhaps a product.
  constexpr int rows = V::registers < 32 ? 4 : bits == 4 || bits == 8 ? 6 : 5;
  return {Step::halves ? Words::halves : Words::signed_bytes, Step::centre, rows,
          BlockFunctions<V, bits, std::make_integer_sequence<int, rows>>::by_rows};
}

template <class V>
void quantize_blocks(const float* values, int64_t count, int64_t run, int32_t shift,
                     std::byte* codes, RunTerms* terms, int64_t terms_stride) {
  for (int64_t first = 0; first < count; first += input_block) {
    auto largest = V::splat(0.0F);
    for (int64_t k = first; k < first + input_block; k += V::lanes())
      largest = V::max(simd::abs<V>(V::load(values + k)), largest);
    const float size = V::greatest(largest), scale = size * (1.0F / 127);
    // The inverse of a smaller size could overflow.
    const auto factor = V::splat(size > 0x1p-120F ? 127 / size : 0);
    for (int64_t start = first; start < first + input_block; start += run, terms += terms_stride) {
      auto sums = V::splat(0.0F);
      for (int64_t k = start; k < start + run; k += V::lanes()) {
        const auto scaled = V::mul(V::load(values + k), factor);
        const auto rounded = V::round(scaled);
        simd::store_low_bytes<V>(codes + k, rounded);
        // The difference is NaN for a value that is not finite, and the scale passes that on.
        sums = V::add(sums, V::add(V::convert(rounded), V::sub(scaled, scaled)));
      }
      const float sum = V::sum(sums);
      *terms = __builtin_isnan(sum)
                   ? RunTerms{0, sum, sum}
                   : RunTerms{shift * static_cast<int32_t>(sum), scale, sum * scale};
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

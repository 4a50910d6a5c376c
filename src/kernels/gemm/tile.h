#pragma once

// The one matrix microkernel, for any tile size and any kind of step.
//
// A `Step` says how words are multiplied: `zero()`, `left(address)`, `right(address)` and
// `add(sums, left, right)`, with `words`, and `Sums`, which is the vector type that holds its sums
// in memory. The sums of a tile are a parameter pack, in which number i is row i / vectors, because
// scalable vectors cannot form an array.

#include <cstdint>
#include <utility>

#include "kernels/gemm/byte_matrices.h"
#include "kernels/gemm/fused_epilogue.h"
#include "kernels/gemm/microkernel.h"
#include "kernels/gemm/panel.h"

namespace opsmith::OPSMITH_TARGET {

template <class Step>
inline constexpr bool sums_integers = Step::words >= Words::halves;

/// The operands of one tile, and how far its prefetching has got.
template <class V, class Step, int height, int vectors>
struct TileOperands {
  static constexpr int64_t word = word_bytes(Step::words);

  OPSMITH_INLINE auto left_of(int number, int64_t step) const {
    return Step::left(left[number / vectors] + step * word);
  }
  OPSMITH_INLINE auto right_of(int number, int64_t step) const {
    return Step::right(right + (step * panel_vectors<V> + number % vectors) * 4 * vector_words());
  }

  template <int... i>
  OPSMITH_INLINE void add_step(int64_t step, std::integer_sequence<int, i...> /*numbers*/,
                               auto&... sums) const {
    ((sums = Step::add(sums, left_of(i, step), right_of(i, step))), ...);
  }

  /// Adds steps [begin, end). Between them it prefetches, at an even pace, which is what lets a few
  /// rows keep both memory and arithmetic busy.
  OPSMITH_INLINE void add_steps(int64_t begin, int64_t end, auto numbers, auto&... sums) {
    if constexpr (Step::pairs_steps) {
      ByteMatrices<V, height, vectors> matrices(sums...);
      for (int64_t step = begin; step < end; step += 2) {
        prefetch_right();
        matrices.add_two_steps(
            [&](int row) OPSMITH_INLINE_LAMBDA { return left[row] + step * word; },
            reinterpret_cast<const uint32_t*>(right) + step * panel_columns<V>());
      }
      matrices.finish(sums...);
    } else {
      int64_t step = begin;
      for (; step + 4 <= end; step += 4) {
        prefetch_right();
        prefetch_right();
        __builtin_prefetch(left[0] + left_ahead + step * word, 0, 2);
        simd::unrolled<4>([&](auto j)
                              OPSMITH_INLINE_LAMBDA { add_step(step + j, numbers, sums...); });
      }
      for (; step < end; ++step) add_step(step, numbers, sums...);
    }
  }

  /// The same for a short run of an even number of steps, whose sums are zero. A group of 32 has
  /// only eight steps, so it pays that the first one adds nothing.
  template <int... i>
  OPSMITH_INLINE void sum_run(int64_t begin, int64_t end, std::integer_sequence<int, i...> numbers,
                              auto&... sums) {
    if constexpr (Step::pairs_steps) {
      add_steps(begin, end, numbers, sums...);
    } else {
      prefetch_right();
      __builtin_prefetch(left[0] + left_ahead + begin * word, 0, 2);
      ((sums = Step::multiply(left_of(i, begin), right_of(i, begin))), ...);
      add_step(begin + 1, numbers, sums...);
      for (int64_t step = begin + 2; step < end; step += 2) {
        prefetch_right();
        add_step(step, numbers, sums...);
        add_step(step + 1, numbers, sums...);
      }
    }
  }

  const std::byte* left[height];
  const std::byte* right;
  const std::byte* ahead;
  int64_t ahead_step;
  int64_t left_ahead;

 private:
  OPSMITH_INLINE static constexpr int64_t vector_words() { return Step::Sums::lanes() * word / 4; }
  OPSMITH_INLINE void prefetch_right() {
    for (int64_t line = 0; line < panel_columns<V>() * 4; line += 64)
      __builtin_prefetch(ahead + line, 0, 2);
    ahead += ahead_step;
  }
};

/// Adds a tile's earlier sums, and then stores it or takes it through the epilogue.
template <class V, class Step, int vectors, bool scaled, int... i>
OPSMITH_INLINE void put_tile(const Tiles& tiles, TileRows rows,
                             std::integer_sequence<int, i...> numbers, auto... sums) {
  using Sums = typename Step::Sums;
  using Element = std::conditional_t<Step::words == Words::doubles, double, float>;
  constexpr bool integers = sums_integers<Step> && !scaled;
  const auto at = [&](const std::byte* base, int64_t stride, int number) OPSMITH_INLINE_LAMBDA {
    return reinterpret_cast<Element*>(const_cast<std::byte*>(base) +
                                      rows[number / vectors] * stride) +
           number % vectors * Sums::lanes();
  };
  if (tiles.earlier != nullptr) {
    const auto add = [&](auto sum, int number) OPSMITH_INLINE_LAMBDA {
      const auto earlier = Sums::load(at(tiles.earlier, tiles.earlier_stride, number));
      if constexpr (integers)
        return V::add_bits(sum, V::as_bits(earlier));
      else
        return Sums::add(sum, earlier);
    };
    ((sums = add(sums, i)), ...);
  }
  if constexpr (Step::words != Words::doubles) {
    if (tiles.epilogue != nullptr) {
      const TileFinisher<V, vectors> finisher{
          *tiles.epilogue, {tiles.row + rows.first, tiles.row + rows.last}, tiles.column};
      if constexpr (integers)
        return finisher.integers(numbers, sums...);
      else
        return finisher.floats(numbers, sums...);
    }
  }
  std::byte* const to = tiles.sums;
  const int64_t stride = tiles.sums_stride;
  if constexpr (integers)
    (V::store(at(to, stride, i), V::as_float(sums)), ...);
  else
    (Sums::store(at(to, stride, i), sums), ...);
}

/// The integer sums of a run fill the registers, so the float32 ones wait on the stack.
template <class V, class Step, int vectors, int... i>
OPSMITH_INLINE void multiply_scaled_tile(const Tiles& tiles, auto& operands, TileRows rows,
                                         std::integer_sequence<int, i...> numbers) {
  const auto of_run = [](const float* array, int number) OPSMITH_INLINE_LAMBDA {
    return V::load(array + number % vectors * V::lanes());
  };
  const int64_t steps = tiles.steps, run_steps = tiles.run_steps;
  alignas(64) float totals[sizeof...(i) * simd::max_lanes];
  [&](auto... sums) OPSMITH_INLINE_LAMBDA {
    if (const float* shifts = tiles.shifts) {
      for (int64_t run = 0; run * run_steps < steps; ++run, shifts += panel_columns<V>()) {
        ((sums = V::add_products(
              sums,
              simd::load_factor<V>(tiles.totals + rows[i / vectors] * tiles.totals_stride + run),
              of_run(shifts, i))),
         ...);
      }
    }
    (V::store(totals + i * V::lanes(), sums), ...);
  }((void(i), V::splat(0.0F))...);
  const float* scales = tiles.scales;
  for (int64_t first = 0; first < steps; first += run_steps, scales += panel_columns<V>()) {
    [&](auto... sums) OPSMITH_INLINE_LAMBDA {
      operands.sum_run(first, first + run_steps < steps ? first + run_steps : steps, numbers,
                       sums...);
      // Without this, the compiler would hold the totals in registers and spill the integers.
      asm volatile("" : : "r"(totals) : "memory");
      (V::store(totals + i * V::lanes(), V::fma(V::convert(Step::widened(sums)), of_run(scales, i),
                                                V::load(totals + i * V::lanes()))),
       ...);
    }((void(i), Step::zero())...);
  }
  put_tile<V, Step, vectors, true>(tiles, rows, numbers, V::load(totals + i * V::lanes())...);
}

template <class V, class Step, int height, int vectors, bool scaled>
void multiply_tiles(const Tiles& tiles) {
  TileOperands<V, Step, height, vectors> operands{
      {}, tiles.right, tiles.ahead, tiles.ahead_step, tiles.left_ahead};
  [&]<int... i>(std::integer_sequence<int, i...> numbers) OPSMITH_INLINE_LAMBDA {
    for (int64_t first = 0; first < tiles.rows; first += height) {
      const TileRows rows{first, tiles.rows - 1};
      simd::unrolled<height>([&](auto r) OPSMITH_INLINE_LAMBDA {
        operands.left[r] = tiles.left + rows[r] * tiles.left_stride;
      });
      if constexpr (scaled) {
        multiply_scaled_tile<V, Step, vectors>(tiles, operands, rows, numbers);
      } else {
        [&](auto... sums) OPSMITH_INLINE_LAMBDA {
          operands.add_steps(0, tiles.steps, numbers, sums...);
          put_tile<V, Step, vectors, false>(tiles, rows, numbers, sums...);
        }((void(i), Step::zero())...);
      }
    }
  }(std::make_integer_sequence<int, height * vectors>{});
}

/// The functions of a microkernel whose tiles are `height` rows by a panel. Besides that height it
/// has the even ones below, which waste at most one row.
template <class V, class Step, int height, bool scaled,
          class Rows = std::make_integer_sequence<int, height>,
          class Vectors = std::make_integer_sequence<int, panel_vectors<V>>>
struct TileFunctions;

template <class V, class Step, int height, bool scaled, int... r, int... v>
struct TileFunctions<V, Step, height, scaled, std::integer_sequence<int, r...>,
                     std::integer_sequence<int, v...>> {
  static constexpr TileFunction by_rows[] = {
      multiply_tiles<V, Step, ((r | 1) + 1 < height ? (r | 1) + 1 : height), panel_vectors<V>,
                     scaled>...};
  // Narrow tiles serve the groups of a convolution, which are never scaled or float64.
  static constexpr bool has_narrow = !scaled && Step::words != Words::doubles;
  static constexpr TileFunction by_vectors[] = {
      multiply_tiles<V, Step, height, (has_narrow ? v + 1 : panel_vectors<V>), scaled>...};
};

/// `spare_registers` is how many a step needs beside the sums and a row of the panel.
template <class V, class Step, bool scaled = false>
constexpr Microkernel microkernel() {
  constexpr int fitting = (V::registers - Step::spare_registers) / panel_vectors<V> - 1;
  constexpr int height = fitting < 6 ? fitting : 6;
  using Functions = TileFunctions<V, Step, height, scaled>;
  // With AVX-512 a panel's stretch of 256 steps outgrows the first-level cache, but at half the
  // length, reloading the sums cost a tenth of the speed.
  return {.words = Step::words,
          .sums_in_int16 = Step::sums_in_int16,
          .pairs_steps = Step::pairs_steps,
          .rows = height,
          .columns = panel_vectors<V> * Step::Sums::lanes(),
          .lanes = Step::Sums::lanes(),
          .stretch_steps = 256,
          .by_rows = Functions::by_rows,
          .by_vectors = Functions::has_narrow ? Functions::by_vectors : nullptr};
}

}  // namespace opsmith::OPSMITH_TARGET

#pragma once

// Stochastic rounding of 16-bit weights and optimizer state.

#include <cstdint>
#include <type_traits>

#include "base/inline.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/rounding_noise.h"
#include "kernels/random/philox.h"

namespace opsmith::OPSMITH_TARGET {

/// One row of weights or of state, read and written as floats.
template <class V, class Element>
struct StoredRow {
  Element* data;
  const uint8_t* noise;  ///< A random byte per column, or null to round to nearest.

  OPSMITH_INLINE auto load(int64_t column, auto... count) const {
    return V::load(data + column, count...);
  }
  OPSMITH_INLINE void store(typename V::Float value, int64_t column, auto... count) const {
    if constexpr (sizeof(Element) == 2) {
      if (noise != nullptr) {
        // A column's own byte leads and its neighbour's follows. Each draw is exactly uniform,
        // neighbours are correlated only in their low bits, and Philox does half the work.
        const auto noisy = add_rounding_noise<V, Element>(value, V::load_byte_pairs(noise, column));
        return V::store_toward_zero(data + column, noisy, count...);
      }
    }
    V::store(data + column, value, count...);
  }
};

/// The random bytes of a task's distinct rows, in order. Made a few rows at a time, which fills
/// the vectors when rows are narrow and still lets Philox run while later rows are being fetched.
template <class V>
class RoundingNoise {
 public:
  /// Each row gets the bytes of this many of the arrays that `NoisyArray` lists.
  RoundingNoise(const UpdateTask& task, int64_t arrays)
      : task_(task),
        blocks_(arrays * noise_blocks(task.table.weights.width)),
        runs_at_once_(blocks_ < 2 * V::lanes() ? 2 * V::lanes() / blocks_ : 1) {}

  /// Call for each run in turn.
  OPSMITH_INLINE const uint8_t* of_run(int64_t run) {
    if (run == made_until_) make_from(run);
    const uint8_t* noise = next_;
    next_ += 16 * blocks_;
    return noise;
  }

 private:
  [[gnu::noinline]] void make_from(int64_t run) {
    made_until_ = run + runs_at_once_ < task_.runs ? run + runs_at_once_ : task_.runs;
    const auto row_at = [occurrences = task_.occurrences, ends = task_.run_ends + run](int64_t i) {
      return occurrences.row(static_cast<int64_t>(ends[i]) - 1);
    };
    philox_subsequences<V>(task_.rounding_key, row_at, made_until_ - run, blocks_,
                           task_.scratch.random);
    next_ = reinterpret_cast<const uint8_t*>(task_.scratch.random);
  }

  const UpdateTask& task_;
  int64_t blocks_;
  int64_t runs_at_once_;
  int64_t made_until_ = 0;
  const uint8_t* next_ = nullptr;
};

}  // namespace opsmith::OPSMITH_TARGET

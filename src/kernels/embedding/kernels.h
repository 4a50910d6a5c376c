#pragma once

// What the embedding microkernels take. They trust their caller, and never allocate or throw.

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/index_array.h"
#include "base/inline.h"
#include "base/rows.h"
#include "kernels/dispatch.h"
#include "kernels/embedding/optimizers/rule.h"
#include "kernels/embedding/table_rows.h"
#include "kernels/random/philox.h"
#include "opsmith/embedding.h"

namespace opsmith {

/// Bags [first, last) of one feature.
struct Bags {
  IndexArray ids;
  IndexArray offsets;   ///< Null when each id is a bag of its own.
  const float* scales;  ///< One per id, or null.
  bool mean;
  int64_t first;
  int64_t last;

  OPSMITH_INLINE int64_t start(int64_t bag) const {
    return offsets.data != nullptr ? offsets[bag] : bag;
  }
  OPSMITH_INLINE float bag_scale(int64_t length) const {
    return mean && length > 0 ? 1.0F / static_cast<float>(length) : 1.0F;
  }
};

/// The occurrences of a table's rows in a step, sorted by row. A key is the row, above
/// `source_bits` bits that index `sources`.
struct Occurrences {
  const uint64_t* keys;
  int64_t count;
  const GradientSource* sources;
  int source_bits;
  DType dtype;
  float max_gradient;

  OPSMITH_INLINE bool clipped() const { return max_gradient != __builtin_inff(); }
  OPSMITH_INLINE int64_t row(int64_t i) const {
    return static_cast<int64_t>(keys[i] >> source_bits);
  }
  OPSMITH_INLINE const GradientSource& source(int64_t i) const {
    return sources[keys[i] & ((uint64_t{1} << source_bits) - 1)];
  }
};

/// One thread's working rows, for tables of up to some width.
struct RowScratch {
  float* values;
  uint32_t* random;

  OPSMITH_INLINE static int64_t words(int64_t width) {
    return round_up(width + 4 * (2 * philox_group_limit + 1), 16);
  }
};

struct UpdateTask {
  TrainedRows table;
  Occurrences occurrences;
  const uint64_t* run_ends;  ///< Where each distinct row's occurrences end.
  int64_t runs;
  const OptimizerStep* step;
  PhiloxKey rounding_key;
  RowScratch scratch;
};

/// Entries [first, last) of a list of rows, each with the Philox subsequence of its values. With no
/// lists, entry i is row i and has subsequence i.
struct FilledRows {
  int64_t first;
  int64_t last;
  const int32_t* rows = nullptr;
  const int64_t* subsequences = nullptr;

  OPSMITH_INLINE int64_t row(int64_t i) const { return rows != nullptr ? rows[i] : i; }
  OPSMITH_INLINE int64_t subsequence(int64_t i) const {
    return rows != nullptr ? subsequences[i] : i;
  }
};

struct EmbeddingKernels {
  /// Writes each bag's sum or mean to the next row of `out`.
  void (*pool)(const Rows& table, const Bags& bags, const Rows& out);
  /// For each id, writes to `out` the product of its row with its bag's row of `gradient`.
  void (*dot)(const Rows& table, const Bags& bags, const Rows& gradient, float max_gradient,
              RowScratch scratch, float* out);
  /// Writes the sum of all the occurrences' gradients to `out`.
  void (*sum_gradients)(const Occurrences& occurrences, int64_t width, float* out);
  /// Sums the gradient of each distinct row, and applies the optimizer to it.
  void (*update)(const UpdateTask& task);
  /// Fills rows with `low + range * u`, for u uniform on [0, 1).
  void (*fill_uniform)(const Rows& table, const FilledRows& filled, float low, float range,
                       PhiloxKey key, RowScratch scratch);
};

OPSMITH_DISPATCH(EmbeddingKernels, embedding_kernels)

}  // namespace opsmith

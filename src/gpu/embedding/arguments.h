#pragma once

#include <cstddef>
#include <cstdint>

#include "base/index_array.h"
#include "formats/minifloat.h"
#include "gpu/arguments.h"
#include "kernels/embedding/optimizers/rule.h"
#include "kernels/embedding/table_rows.h"
#include "kernels/random/philox.h"

namespace opsmith::gpu {

/// Writes the offsets as int64, repaired if they need it.
struct CheckOffsets {
  struct Progress {
    uint32_t arrivals;
    uint32_t broken;
  };

  IndexArray given;
  int64_t bags;
  int64_t id_count;
  int64_t* checked;
  Progress* progress;  ///< Zeros.
  BoundsCheck mode;
  FaultSink faults;
};

/// Consecutive bags of one feature.
struct BagSegment {
  int64_t first_bag;
  int64_t bags;
  int64_t first_sample;
  int64_t id_limit;
  /// The first bag's row of the output, or of its gradient. Without pooling, the first id's.
  std::byte* output;
  int64_t output_stride;
  int32_t feature;
  int32_t table;
};

struct Batch {
  IndexArray ids;
  int64_t id_count;
  const int64_t* offsets;  ///< Checked.
  const float* sample_weights;
  const BagSegment* segments;
  int64_t segment_count;
  DType output_dtype;
  Pooling pooling;
  BoundsCheck mode;
  bool allows_no_row;
  FaultSink faults;
};

enum class Encoding : uint8_t { float32, float16, bfloat16, int8, int4, int2, fp8 };

/// How many columns of a row one thread reads at a time.
OPSMITH_INLINE constexpr int columns_per_thread(Encoding encoding) {
  return encoding == Encoding::float32 || encoding == Encoding::int8 || encoding == Encoding::fp8
             ? 4
             : 8;
}

struct LookupTable {
  Rows rows;  ///< Its width counts values.
  IndexArray remapping;
  Minifloat fp8;
  Encoding encoding;
  /// Whether rows divide into aligned packets of `columns_per_thread`.
  bool whole_packets;
  uint8_t group_shift;  ///< 2 to this many threads share a bag.
};

struct Decay {
  const RowSteps* steps;  ///< One per table, or null for no decay.
  GlobalDecay settings;
};

/// How many rows a thread loads at once.
inline constexpr int rows_ahead = 4;

struct Lookup {
  Batch batch;
  const LookupTable* tables;
  int share_shift;  ///< A group takes 2 to this many bags, so that short ones fill `rows_ahead`.
};

/// Under global decay, the lookup reads `out` in place of the per-sample weights. That keeps a
/// float64 power, and its registers, out of the lookup.
struct DecayWeights {
  Batch batch;
  Decay decay;
  float* out;
};

/// The training kernels give each thread this many columns at a time.
inline constexpr int trained_columns = 4;

struct SampleWeightsGradient {
  Batch batch;
  const LookupTable* tables;
  Decay decay;
  IndexArray feature_flags;
  float max_gradient;
  int group_shift;
  float* out;
};

struct Initialize {
  Rows weights;
  float low;
  float range;
  PhiloxKey key;
};

struct TrainedTable {
  TrainedRows rows;
  int64_t first_row;  ///< Among the rows of all tables.
  PhiloxKey rounding_key;
};

/// Each id of a step is an occurrence. Its key is its row among those of all tables, above
/// `source_bits` bits that index `sources`. One that updates nothing has row `row_count`.
struct OccurrenceList {
  uint64_t* keys;
  GradientSource* sources;
  int64_t count;
  int source_bits;
  const TrainedTable* tables;
  int64_t table_count;
  int64_t row_count;
};

struct ListOccurrences {
  Batch batch;
  int64_t first_source;
  OccurrenceList list;
};

inline constexpr int digit_bits = 8;
inline constexpr int digit_values = 1 << digit_bits;
inline constexpr int sort_tile_keys = 8 * block_threads;

/// One pass of a stable radix sort.
struct SortPass {
  const uint64_t* from;
  uint64_t* to;
  int64_t count;
  int shift;
  uint32_t* tile_counts;   ///< [digit_values, tiles]
  uint32_t* digit_counts;  ///< [digit_values]
};

/// A popular row would keep one group busy long after the rest. So wherever this many sorted
/// occurrences, at a multiple of it, are of one row, another group sums them first.
inline constexpr int64_t stretch_length = 64;

struct Update {
  OccurrenceList list;  ///< Sorted.
  Rows stretch_sums;    ///< float32, a multiple of `trained_columns` wide.
  DType gradient_dtype;
  bool whole_packets;  ///< Of the gradients.
  int group_shift;
  OptimizerStep step;
  FaultSink faults;
};

}  // namespace opsmith::gpu

#pragma once

#include <cstddef>
#include <cstdint>

#include "base/index_array.h"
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
  IndexArray offsets;
  int64_t bag_count;
  const float* sample_weights;
  DType output_dtype;
  Pooling pooling;
  BoundsCheck mode;
  bool allows_no_row;
  FaultSink faults;
};

/// For the kernels that go from an id to its bag. Its offsets have passed `CheckOffsets`.
struct SegmentedBatch : Batch {
  const BagSegment* segments;
  int64_t segment_count;
};

/// Threads read and write rows by quads, which are this many neighbouring columns.
inline constexpr int quad_columns = 4;
/// Kernels count a row's columns, and a lookup's ids, in 32 bits.
inline constexpr int64_t most_columns = 1 << 24;
inline constexpr int64_t most_lookup_ids = INT32_MAX;
/// How many rows a thread loads at once.
inline constexpr int rows_ahead = 4;

enum class Encoding : uint8_t { float32, float16, bfloat16, int8, int4, int2, fp8 };

/// A thread takes more quads of a narrower encoding, so that as many bytes are on their way.
/// `whole` says that rows divide into aligned quads.
OPSMITH_INLINE constexpr int quads_per_thread(Encoding encoding, bool whole) {
  if (encoding == Encoding::float32 || !whole) return 1;
  return encoding == Encoding::float16 || encoding == Encoding::bfloat16 ? 2 : 4;
}

struct Fp8Range {
  const int32_t* stored_bias;  ///< If it is not null, it holds the bias.
  int bias;
  int mantissa_bits;
};

struct LookupTable {
  Rows rows;  ///< Its width counts values.
  IndexArray remapping;
  Fp8Range fp8;
};

inline constexpr int most_tile_bags = 1024;

struct LookupSegment {
  /// A tile has 2 to this many bags.
  OPSMITH_INLINE int tile_shift() const { return block_shift - group_shift + share_shift; }

  BagSegment bags;
  LookupTable table;
  uint32_t slices;      ///< How many times a group's columns it takes to cover a row.
  uint8_t group_shift;  ///< A group has 2 to this many threads.
  uint8_t share_shift;  ///< It takes 2 to this many bags.
};

/// A launch carries its segments, so that no earlier one has to bring them to the device.
struct Lookup {
  static constexpr size_t capacity = (most_argument_bytes - sizeof(Batch)) / sizeof(LookupSegment);

  Batch batch;  ///< Under `BoundsCheck::fatal`, its offsets may be any.
  LookupSegment segments[capacity];
  int64_t segment_count;
};

struct Decay {
  const RowSteps* steps;  ///< One per table, or null for no decay.
  GlobalDecay settings;
};

/// Under global decay, the lookup reads `out` in place of the per-sample weights. That keeps a
/// float64 power, and its registers, out of the lookup.
struct DecayWeights {
  SegmentedBatch batch;
  Decay decay;
  float* out;
};

struct SampleWeightsGradient {
  SegmentedBatch batch;
  const Rows* tables;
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
  TrainedTable* tables;
  int64_t table_count;
  int64_t row_count;
};

struct ListOccurrences {
  SegmentedBatch batch;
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
  Rows stretch_sums;    ///< float32, a multiple of `quad_columns` wide.
  DType gradient_dtype;
  bool whole_packets;  ///< Of the gradients.
  int group_shift;
  OptimizerStep* step;
  int64_t* refused_steps;  ///< Or null.
  FaultSink faults;
};

}  // namespace opsmith::gpu

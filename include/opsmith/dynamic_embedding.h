#pragma once

// Embedding tables whose ids are any int64. A map gives each id a row of its own, and the
// operators of embedding.h then read and train those rows:
//
//   const BatchRows rows = module.admit(context, batch, options, {.step = steps_taken});
//   batch.indices = rows.view();
//   options.bounds_check = BoundsCheck::ignore;  // Row -1 is an id that has none.
//   embedding_forward(context, module.tables(), batch, out, options);
//
// docs/dynamic.md gives the rules of admission and eviction. No result depends on the number of
// threads. Const calls may run at once; any other call needs the object and its tables to itself.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "opsmith/embedding.h"

namespace opsmith {

inline constexpr int64_t max_dynamic_rows = INT32_MAX;

enum class Eviction : uint8_t {
  lru,  ///< The row that has gone unused for longest.
  lfu,  ///< The row with the fewest uses. All counts halve after every 10 * max_rows uses.
};

struct DynamicTableOptions {
  std::string name;  ///< Distinct in a module. With the seed and the id, it decides a first value.
  int64_t width = 0;
  std::optional<int64_t> max_rows{};
  Eviction eviction = Eviction::lru;
  int64_t min_count = 1;  ///< An id gets a row once it has occurred this often.
  /// How many ids without a row are counted. Beyond that, those seen longest ago are forgotten.
  int64_t count_capacity = 1 << 20;
  std::optional<int64_t> expire_after{};  ///< A row is dropped once it has missed so many steps.
};

struct DynamicEmbeddingOptions {
  DType dtype = DType::float32;
  double init_range = 0.05;  ///< A new row is uniform within this of zero.
  uint64_t seed = 0;
  OptimizerKind optimizer = OptimizerKind::sgd;  ///< Decides which state each row has.
  DType state_dtype = DType::float32;            ///< Of the state that has a number per weight.
  bool row_steps = false;                        ///< Whether to keep that array too, as int64.
};

/// The row of each id of a batch, or -1 where it has none. For as long as a copy of what `admit`
/// returned exists, none of those rows is evicted or expires, so keep it until the update.
class BatchRows {
 public:
  ConstView view() const;  ///< int32 [N].

 private:
  friend class DynamicEmbedding;
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

struct AdmissionOptions {
  int64_t step = 0;  ///< How many optimizer steps have been taken. It must not decrease.
  ConstView uses{};  ///< Optional int32 [N], positive: how many occurrences each id stands for.
  /// These neither admit nor drop a row. They only note the step, so that rows in use do not
  /// expire.
  std::span<const int64_t> frozen_tables{};
};

struct DynamicTableStatistics {
  int64_t rows = 0;
  int64_t admissions = 0;
  int64_t evictions = 0;    ///< Rows dropped to make room.
  int64_t expirations = 0;  ///< Rows dropped for their age.
  int64_t waiting = 0;      ///< Ids that are being counted toward `min_count`.
  int64_t map_bytes = 0;    ///< What the table uses beyond its weights and optimizer state.
};

/// The scalars of a table's state.
struct DynamicTableCounters {
  int64_t lookups = 0;  ///< Calls of `admit`.
  int64_t admissions = 0;
  int64_t evictions = 0;
  int64_t expirations = 0;
  int64_t uses_since_halving = 0;
};

/// All of a table's state, as contiguous arrays. R, F and W are the `DynamicTableSizes`.
struct DynamicTableState {
  View ids;             ///< int64 [R], in the order of their rows.
  View scores;          ///< int64 [R]: each row's last lookup under lru, and its uses under lfu.
  View last_steps;      ///< int64 [R]: the `step` of each row's last use.
  EmbeddingTable rows;  ///< The R rows, and their optimizer state.
  View free_rows;     ///< int64 [F]: the gaps between the rows, of which the last is reused first.
  View waiting;       ///< int64 [W, 3]: an id without a row, its last lookup, and its count.
  View free_waiting;  ///< int64 [G]: the gaps between those.
  DynamicTableCounters counters{};
};

struct DynamicTableSizes {
  int64_t rows;
  int64_t free_rows;
  int64_t waiting;
  int64_t free_waiting;
};

class DynamicEmbedding {
 public:
  explicit DynamicEmbedding(std::span<const DynamicTableOptions> tables,
                            const DynamicEmbeddingOptions& options = {});
  DynamicEmbedding(DynamicEmbedding&&) noexcept;
  DynamicEmbedding& operator=(DynamicEmbedding&&) noexcept;
  ~DynamicEmbedding();

  /// Looks up a batch for training: it records the uses, gives new ids their rows, and drops rows
  /// as the options say. It throws, with nothing changed, if the batch is malformed or if its rows
  /// and those still held exceed `max_rows`. A table takes fewer than 2^32 - 1 calls and steps.
  BatchRows admit(const Context& context, const EmbeddingBatch& batch,
                  const EmbeddingOptions& options = {}, const AdmissionOptions& admission = {});

  /// Looks up a batch, and changes nothing. The result is right until the next `admit`.
  BatchRows find(const Context& context, const EmbeddingBatch& batch,
                 const EmbeddingOptions& options = {}) const;

  /// The rows and their optimizer state. `admit` may move them, so ask again after it.
  std::vector<EmbeddingTable> tables() const;

  DynamicTableStatistics statistics(int64_t table) const;

  /// The ids that have a row.
  std::vector<int64_t> ids(int64_t table) const;

  DynamicTableSizes state_sizes(int64_t table) const;
  /// Fills the arrays, which have the sizes above, and the counters.
  void save(const Context& context, int64_t table, DynamicTableState& state) const;
  /// Replaces a table, or throws and leaves it. No `BatchRows` may be held. Rows beyond `max_rows`
  /// stay until the next `admit`. The state is only read.
  void restore(const Context& context, int64_t table, const DynamicTableState& state);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Which of `shards` owns an id. It is the same in every release.
int64_t shard_of(int64_t id, int64_t shards);

/// A batch's distinct ids, sorted out for the shards that own them.
struct ShardedIds {
  std::vector<int64_t> counts;  ///< [tables * shards], table by table.
  std::vector<int64_t> ids;     ///< In that order, and then by first occurrence.
  std::vector<int32_t> uses;    ///< How often each occurs.
  /// For each id of the batch, its place among its table's `ids`, or -1 if it is in no bag.
  std::vector<int32_t> places;
};

ShardedIds shard_ids(const Context& context, std::span<const EmbeddingTable> tables,
                     const EmbeddingBatch& batch, int64_t shards,
                     const EmbeddingOptions& options = {});

}  // namespace opsmith

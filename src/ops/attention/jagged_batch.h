#pragma once

// A batch of jagged attention, checked, and its division into tasks.

#include <cstdint>
#include <memory_resource>
#include <vector>

#include "base/check.h"
#include "ops/attention/visibility.h"

namespace opsmith::ops::attention {

// A tile's size. Rounding and dropout depend on it, so it is the same on every machine. The first
// is a multiple of every microkernel's rows, and the second of its columns.
inline constexpr int64_t tile_queries = 96;
inline constexpr int64_t tile_keys = 128;
/// A task of the forward pass takes at most so many queries through each block of keys it packs.
inline constexpr int64_t most_forward_queries = 4 * tile_queries;

struct Sequence {
  Range keys;     ///< Among the batch's tokens.
  Range queries;  ///< Among the batch's queries. They belong to its last tokens.
  Visibility visibility;
  int64_t first_block;  ///< Among the batch's blocks of queries.

  int64_t token_of(int64_t query) const { return query + keys.count() - queries.count(); }
};

/// The tiles of some queries and keys of one head. Both count from the start of their sequence.
struct JaggedTask {
  const Sequence* sequence;
  int64_t head;
  Range queries;
  Range keys;
  int64_t pairs;  ///< About how many pairs of a query and a key it computes.
  // In a backward pass: which gradients it writes.
  bool of_queries = true;
  bool of_keys = true;
};

using TaskList = std::pmr::vector<JaggedTask>;

struct JaggedTasks {
  int workers;
  TaskList tasks;
};

/// The checks that need no offsets. Without `may_be_cached`, each token must have a query.
void check_jagged_shapes(const Check& check, const JaggedSequences& given, const HstuOptions& rule,
                         bool may_be_cached);

/// What is known of a forward pass from its shapes alone.
struct ForwardBounds {
  ForwardBounds(const Context& context, const JaggedSequences& given);

  int workers;
  int64_t tasks;  ///< It has at most so many.
  int64_t bytes;  ///< Its batch and its tasks take at most so much of their memory resource.
};

class JaggedBatch {
 public:
  JaggedBatch(const Check& check, const Context& context, const JaggedSequences& given,
              const HstuOptions& rule, bool may_be_cached,
              std::pmr::memory_resource* memory = std::pmr::get_default_resource());

  /// Whether any query of the block that starts at `first_query` sees any of these keys.
  bool sees(const Sequence& sequence, int64_t first_query, const Range& keys) const;

  JaggedTasks forward_tasks(const Context& context) const;
  /// The same for one head, from the longest task down.
  TaskList forward_tasks_of_a_head(int workers) const;
  JaggedTasks backward_tasks(const Context& context) const;

 private:
  friend struct ForwardBounds;
  struct QueryBlock {
    Range runs;    ///< It holds the runs of all its queries.
    Range tokens;  ///< Those of the queries themselves.
    int64_t pairs;
  };

  void add_blocks(const Sequence& sequence);
  const QueryBlock& block_at(const Sequence& sequence, int64_t first_query) const {
    return blocks_[sequence.first_block + first_query / tile_queries];
  }
  int64_t pairs_of(const Sequence& sequence) const;
  int workers_for_products(const Context& context, int64_t products) const;
  void cut_by_queries(const Sequence& sequence, int workers, TaskList& tasks) const;
  void cut_by_keys(const Sequence& sequence, TaskList& tasks) const;
  JaggedTasks for_each_head(int workers, const TaskList& tasks) const;

  int64_t heads_;
  int64_t widths_;  ///< Of a key and a value together.
  std::pmr::vector<Sequence> sequences_;
  std::pmr::vector<QueryBlock> blocks_;
  int64_t pairs_ = 0;  ///< Of one head.
};

}  // namespace opsmith::ops::attention

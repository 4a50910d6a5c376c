#pragma once

// A batch of jagged attention, checked, and its division into tasks.

#include <cstdint>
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

struct JaggedTasks {
  int workers;
  std::vector<JaggedTask> tasks;
};

class JaggedBatch {
 public:
  /// Without `may_be_cached`, each token must have a query.
  JaggedBatch(const Check& check, const Context& context, const JaggedSequences& given,
              const HstuOptions& rule, bool may_be_cached);

  /// Whether any query of the block that starts at `first_query` sees any of these keys.
  bool sees(const Sequence& sequence, int64_t first_query, const Range& keys) const;

  JaggedTasks forward_tasks(const Context& context) const;
  JaggedTasks backward_tasks(const Context& context) const;

 private:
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
  void cut_by_queries(const Sequence& sequence, int workers, std::vector<JaggedTask>& tasks) const;
  void cut_by_keys(const Sequence& sequence, std::vector<JaggedTask>& tasks) const;
  JaggedTasks for_each_head(int workers, std::vector<JaggedTask> tasks) const;

  int64_t heads_;
  int64_t widths_;  ///< Of a key and a value together.
  std::vector<Sequence> sequences_;
  std::vector<QueryBlock> blocks_;
  int64_t pairs_ = 0;  ///< Of one head.
};

}  // namespace opsmith::ops::attention

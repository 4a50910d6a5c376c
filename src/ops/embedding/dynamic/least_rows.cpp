#include "ops/embedding/dynamic/least_rows.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace opsmith::ops::embedding {

void LeastRows::reserve(int64_t rows) {
  for (GrowingArray<Bound>& level : levels_) {
    rows = divide_up(rows, fan_out);
    level.reserve(round_up(rows, fan_out));
  }
}

void LeastRows::lower(const IdRecord* records, int64_t row) {
  const uint64_t key = key_of(records[row]);
  for (const GrowingArray<Bound>& level : levels_) {
    row /= fan_out;
    if (level[row].get() <= key) return;
    level[row].set(key);
  }
}

// Lists, on each level, the first nodes whose bound is `key`. It goes by levels and not by depth,
// so that the nodes of a level can be prefetched.
void LeastRows::descend(int top, uint64_t key, int64_t most) {
  constexpr size_t lead = 8;
  visited_[top].assign(1, 0);
  for (int level = top - 1; level >= 0; --level) {
    const std::vector<int32_t>& parents = visited_[level + 1];
    std::vector<int32_t>& nodes = visited_[level];
    nodes.resize(std::min(most, std::ssize(parents) * fan_out) + fan_out);
    int64_t count = 0;
    for (size_t i = 0; i < parents.size() && count < most; ++i) {
      if (i + lead < parents.size())
        prefetch(&levels_[level][parents[i + lead] * fan_out], fan_out * sizeof(Bound));
      for (int64_t node = parents[i] * fan_out; node < (parents[i] + 1) * fan_out; ++node) {
        nodes[count] = static_cast<int32_t>(node);
        count += static_cast<int64_t>(levels_[level][node].get() <= key);
      }
    }
    nodes.resize(std::min(count, most));
  }
}

// Recomputes the visited nodes above the leaves.
void LeastRows::refresh(int top) {
  for (int level = 1; level <= top; ++level) {
    for (const int64_t node : visited_[level]) {
      uint64_t least = never;
      for (int64_t child = node * fan_out; child < (node + 1) * fan_out; ++child)
        least = std::min(least, levels_[level - 1][child].get());
      levels_[level][node].set(least);
    }
  }
}

void LeastRows::take(IdRecord* records, int64_t extent, int64_t count, uint64_t limit,
                     FunctionRef<bool(int32_t)> is_held, std::vector<int32_t>& taken) {
  constexpr size_t lead = 6;
  int top = 0;
  for (int64_t covered = fan_out; covered < extent; covered *= fan_out) ++top;
  std::vector<int32_t> held;
  while (count > 0 && extent > 0) {
    const uint64_t key = levels_[top][0].get();
    if (key > limit || key == never) break;
    descend(top, key, count);
    const std::vector<int32_t>& leaves = visited_[0];
    for (size_t i = 0; i < leaves.size() && count > 0; ++i) {
      if (i + lead < leaves.size())
        prefetch(records + leaves[i + lead] * fan_out, fan_out * sizeof(IdRecord));
      const int64_t first = leaves[i] * fan_out, rows = std::min(fan_out, extent - first);
      // Rows below the key are those that were passed over earlier in this call.
      uint64_t least = never;
      uint32_t equal = 0;
      for (int64_t r = 0; r < rows; ++r) {
        const uint64_t own = key_of(records[first + r]);
        least = std::min(least, own > key ? own : never);
        equal |= static_cast<uint32_t>(own == key) << r;
      }
      for (; equal != 0 && count > 0; equal &= equal - 1) {
        const auto row = static_cast<int32_t>(first + std::countr_zero(equal));
        if (is_held(row)) {
          held.push_back(row);
          continue;
        }
        taken.push_back(row);
        records[row].score = records[row].tiebreak = IdRecord::vacant;
        --count;
      }
      levels_[0][leaves[i]].set(equal != 0 ? key : least);
    }
    refresh(top);
  }
  for (const int32_t row : held) lower(records, row);
}

}  // namespace opsmith::ops::embedding

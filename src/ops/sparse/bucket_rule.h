#pragma once

// Which rank an id goes to, and what it is called there.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "base/check.h"
#include "opsmith/sparse.h"

namespace opsmith::ops::sparse {

/// Divides numbers below 2^31 with a multiplication and a shift (Granlund and Montgomery, 1994).
class Divisor {
 public:
  explicit Divisor(uint64_t value) : value_(value) {
    if (value >> 31 != 0) return;
    shift_ = 31 + static_cast<int>(std::bit_width(value - 1));
    multiplier_ = (uint64_t{1} << shift_) / value + 1;
  }
  uint64_t value() const { return value_; }
  uint64_t quotient(uint64_t x) const {
    return x >> 31 == 0 ? x * multiplier_ >> shift_ : x / value_;
  }

 private:
  uint64_t value_;
  uint64_t multiplier_ = 0;
  int shift_ = 0;
};

struct Placement {
  uint64_t rank;
  uint64_t id;
};

/// One feature's rule.
struct BucketRule {
  uint64_t ranks;
  uint64_t block_size;
  Divisor total_blocks;
  Divisor blocks_per_rank;
  Divisor ids_per_rank;
  uint64_t ids_in_blocks;
  std::vector<uint64_t> boundaries;
  bool keep_ids;

  /// Calls `body` with a function from an id to its Placement.
  template <class Body>
  void visit(const Body& body) const {
    if (!boundaries.empty()) return body([this](uint64_t id) { return by_boundaries(id); });
    body([limit = ids_in_blocks, share = ids_per_rank, this](uint64_t id) {
      if (id >= limit) return by_remainder(id);
      const uint64_t rank = share.quotient(id);
      return Placement{rank, id - rank * share.value()};
    });
  }

 private:
  Placement by_remainder(uint64_t id) const {
    const uint64_t round = total_blocks.quotient(id);
    return {blocks_per_rank.quotient(id - round * total_blocks.value()), round};
  }

  Placement by_boundaries(uint64_t id) const {
    const uint64_t blocks = total_blocks.value();
    const uint64_t key = block_size == 0 ? id % blocks * boundaries.back() / blocks : id;
    const uint64_t rank = std::ranges::upper_bound(boundaries, key) - boundaries.begin() - 1;
    if (rank >= ranks) return {id % ranks, id / ranks};
    return {rank, block_size == 0 ? id / blocks : id - boundaries[rank]};
  }
};

/// Checks `bucketing`, and returns the rule of each feature.
std::vector<BucketRule> bucket_rules(const Check& check, const Context& context,
                                     const Bucketing& bucketing);

}  // namespace opsmith::ops::sparse

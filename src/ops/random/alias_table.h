#pragma once

#include <cstdint>
#include <vector>

namespace opsmith::ops::random {

/// Walker's method: 64 bits choose a column, and then one of its two values.
class AliasTable {
 public:
  AliasTable() = default;
  /// Of the values from `first` on. The weights are finite, not negative, and not all zero.
  AliasTable(std::vector<double> weights, int32_t first);
  /// It leaves out tails whose probability is below 2^-64.
  static AliasTable poisson(double rate);

  int64_t largest() const { return first_ + std::ssize(columns_) - 1; }

  int32_t operator()(uint32_t low, uint32_t high) const {
    const uint64_t lower = uint64_t{low} * columns_.size(),
                   upper = uint64_t{high} * columns_.size() + (lower >> 32);
    const Column& column = columns_[upper >> 32];
    const uint64_t fraction = upper << 32 | (lower & 0xffffffff);
    const uint32_t own = 0 - static_cast<uint32_t>(fraction < column.threshold);
    return first_ + static_cast<int32_t>((upper >> 32 & own) | (column.alias & ~own));
  }

 private:
  struct Column {
    uint64_t threshold;
    uint32_t alias;
  };
  std::vector<Column> columns_;
  int32_t first_ = 0;
};

}  // namespace opsmith::ops::random

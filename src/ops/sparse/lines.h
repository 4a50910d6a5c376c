#pragma once

#include <array>
#include <span>
#include <vector>

#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "opsmith/jagged.h"

namespace opsmith::ops::sparse {

inline void check_levels(const Check& check, std::span<const ConstView> offsets) {
  check.that(!offsets.empty() && offsets.size() <= max_jagged_levels,
             "there must be 1 to {} levels of offsets, got {}", max_jagged_levels, offsets.size());
  for (const ConstView& level : offsets) {
    check.index_vector("each level of offsets", level);
    check.that(level.size(0) > 0, "a level of offsets must not be empty");
  }
}

/// Pairs the "lines" of the dense form, its runs along the last jagged axis, with rows of values.
class Lines {
 public:
  struct Rows {
    int64_t begin;
    int64_t end;
  };

  Lines(const Check& check, const Context& context, const ConstView& values,
        std::span<const ConstView> offsets, const ConstView& dense)
      : levels_(static_cast<int>(offsets.size())) {
    check_levels(check, offsets);
    check.that(values.rank() >= 1 && dense.rank() == values.rank() + levels_,
               "values of shape {} with {} levels do not match a dense shape of {}", values.shape(),
               levels_, dense.shape());
    extents_ = {offsets[0].size(0) - 1};
    for (int level = 0; level < levels_; ++level) {
      // With no values there is nothing to overrun, and the dense form is all padding.
      const int64_t rows = values.size(0) == 0 ? INT64_MAX : values.size(0);
      offsets_.push_back(
          checked_offsets(check, context, format_text("offsets[{}]", level), offsets[level],
                          level + 1 < levels_ ? offsets[level + 1].size(0) - 1 : rows));
      starts_[level] = offsets_.back().indices();
      count_ *= extents_[level];
      extents_.push_back(dense.size(level + 1));
    }
    check.shape("the dense tensor", dense, with_trailing(extents_, values));
    check.dtype("the dense tensor", dense, values.dtype());
  }

  int levels() const { return levels_; }
  int64_t count() const { return count_; }
  int64_t length() const { return extents_[levels_]; }

  /// The line's whole segment, which can be longer than the line. Empty if it has none.
  Rows rows(int64_t line) const {
    if (levels_ == 1) return {starts_[0][line], starts_[0][line + 1]};
    std::array<int64_t, max_jagged_levels> place{};
    for (int level = levels_ - 1; level > 0; --level) {
      place[level] = line % extents_[level];
      line /= extents_[level];
    }
    Rows range{starts_[0][line], starts_[0][line + 1]};
    for (int level = 1; level < levels_; ++level) {
      const int64_t segment = range.begin + place[level];
      if (segment >= range.end) return {0, 0};
      range = {starts_[level][segment], starts_[level][segment + 1]};
    }
    return range;
  }

 private:
  int levels_;
  Dims extents_;
  int64_t count_ = 1;
  std::vector<Contiguous> offsets_;
  std::array<IndexArray, max_jagged_levels> starts_;
};

}  // namespace opsmith::ops::sparse

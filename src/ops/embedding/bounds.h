#pragma once

// Finding, describing and repairing bad offsets and ids.

#include <cstdint>
#include <span>
#include <string>

#include "base/check.h"
#include "base/index_array.h"
#include "base/index_fault.h"
#include "opsmith/embedding.h"

namespace opsmith::ops::embedding {

/// Treats each violation as the mode says.
class Violations {
 public:
  Violations(const Check& check, BoundsCheck mode) : check_(check), mode_(mode) {}

  template <class... Values>
  void add(std::string_view pattern, const Values&... values) {
    if (mode_ == BoundsCheck::fatal) check_.fail(pattern, values...);
    if (mode_ == BoundsCheck::warning && report_.violations++ == 0) {
      report_.first = check_.message(pattern, values...);
    }
  }
  const BoundsReport& report() const { return report_; }

 private:
  Check check_;
  BoundsCheck mode_;
  BoundsReport report_;
};

/// Whether `bags` + 1 offsets ascend from zero or above to `id_count`.
bool offsets_valid(const Context& context, IndexArray offsets, int64_t bags, int64_t id_count);

/// Writes a valid version of the offsets to `repaired`.
void repair_offsets(IndexArray offsets, int64_t bags, int64_t id_count, Violations& violations,
                    int64_t* repaired);

/// Consecutive bags that read one table.
struct BagRange {
  int64_t first_bag;
  int64_t last_bag;
  int64_t rows;  ///< Or `any_id`.
};

/// Calls `found(range, bag, position)` for each id below `least_id` or past its table, in order.
/// `ranges` are consecutive and the offsets valid.
void find_bad_ids(const Context& context, IndexArray ids, IndexArray offsets,
                  std::span<const BagRange> ranges, int64_t least_id,
                  FunctionRef<void(int64_t, int64_t, int64_t)> found);

}  // namespace opsmith::ops::embedding

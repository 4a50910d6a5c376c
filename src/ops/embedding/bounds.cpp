#include "ops/embedding/bounds.h"

#include <algorithm>

#include "base/search.h"
#include "ops/common/index_scan.h"
#include "ops/embedding/tables.h"
#include "runtime/tasks.h"

namespace opsmith::ops::embedding {
namespace {

bool ids_valid(const Context& context, IndexArray ids, IndexArray offsets,
               std::span<const BagRange> ranges, int64_t least_id) {
  const int64_t first_id = offsets[ranges.front().first_bag];
  const int64_t count = offsets[ranges.back().last_bag] - first_id;
  return all_ranges(context, count, sizeof(int64_t), [&](int64_t begin, int64_t end) {
    begin += first_id;
    end += first_id;
    const auto range_end = [&](int64_t r) { return offsets[ranges[r].last_bag]; };
    for (int64_t r =
             first_position(0, std::ssize(ranges), [&](int64_t i) { return range_end(i) > begin; });
         begin < end; ++r) {
      const int64_t stop = std::min(end, range_end(r));
      if (ranges[r].rows != any_id && !all_within(ids, begin, stop, least_id, ranges[r].rows))
        return false;
      begin = stop;
    }
    return true;
  });
}

}  // namespace

bool offsets_valid(const Context& context, IndexArray offsets, int64_t bags, int64_t id_count) {
  return offsets[bags] == id_count && ascending(context, offsets, bags + 1);
}

void repair_offsets(IndexArray offsets, int64_t bags, int64_t id_count, Violations& violations,
                    int64_t* repaired) {
  if (offsets[bags] != id_count) {
    violations.add(pattern_of(IndexFault::last_offset), offsets[bags], id_count);
  }
  for (int64_t bag = 0; bag < bags; ++bag) repaired[bag] = offsets[bag];
  repaired[bags] = id_count;
  for (int64_t bag = 0; bag < bags; ++bag) {
    int64_t& start = repaired[bag];
    int64_t& end = repaired[bag + 1];
    if (0 <= start && start <= end && end <= id_count) continue;
    violations.add(pattern_of(IndexFault::offset_order), id_count, bag, start, end);
    start = std::clamp<int64_t>(start, 0, id_count);
    end = std::clamp(end, start, id_count);
  }
}

void find_bad_ids(const Context& context, IndexArray ids, IndexArray offsets,
                  std::span<const BagRange> ranges, int64_t least_id,
                  FunctionRef<void(int64_t, int64_t, int64_t)> found) {
  if (ranges.empty() || ids_valid(context, ids, offsets, ranges, least_id)) return;
  for (int64_t r = 0; r < std::ssize(ranges); ++r) {
    if (ranges[r].rows == any_id) continue;
    for (int64_t bag = ranges[r].first_bag; bag < ranges[r].last_bag; ++bag) {
      for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        if (ids[i] < least_id || ids[i] >= ranges[r].rows) found(r, bag, i);
      }
    }
  }
}

}  // namespace opsmith::ops::embedding

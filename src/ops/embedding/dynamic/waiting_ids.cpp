#include "ops/embedding/dynamic/waiting_ids.h"

#include <algorithm>

namespace opsmith::ops::embedding {

WaitingIds::Tally WaitingIds::tally(const DistinctIds& batch) const {
  Tally tally{std::vector<int32_t>(batch.ids.size(), -1), {batch.uses.begin(), batch.uses.end()}};
  if (map.size() == 0) return tally;
  map.find(batch.ids.data(), std::ssize(batch.ids), [&](int64_t i, int32_t row) {
    tally.rows[i] = row;
    if (row >= 0) tally.counts[i] += map.records()[row].tiebreak;
  });
  return tally;
}

void WaitingIds::record(const DistinctIds& batch, const Tally& tally, int64_t min_count,
                        uint32_t lookup) {
  std::vector<int32_t> admitted;
  std::vector<IdRecord> newcomers;
  for (size_t i = 0; i < batch.ids.size(); ++i) {
    const int32_t row = tally.rows[i];
    const IdRecord record{batch.ids[i], lookup, static_cast<uint32_t>(tally.counts[i])};
    if (tally.counts[i] >= min_count) {
      if (row >= 0) admitted.push_back(row);
    } else if (row >= 0) {
      map.records()[row] = record;
    } else {
      newcomers.push_back(record);
    }
  }
  map.erase(admitted);
  // This batch's own ids are never forgotten for its newcomers, which then go uncounted instead.
  map.drop_by_score(map.size() + std::ssize(newcomers) - capacity_, lookup,
                    [](int32_t) { return false; });
  newcomers.resize(std::clamp<int64_t>(capacity_ - map.size(), 0, std::ssize(newcomers)));
  map.reserve(map.size() + std::ssize(newcomers));
  map.insert(newcomers);
}

}  // namespace opsmith::ops::embedding

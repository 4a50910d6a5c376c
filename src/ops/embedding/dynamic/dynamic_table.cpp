#include "ops/embedding/dynamic/dynamic_table.h"

#include <algorithm>
#include <atomic>
#include <numeric>

namespace opsmith::ops::embedding {
namespace {

/// Which rows the held batches have. They are marked only if a row that recent is asked about,
/// which under lru happens only when nearly all the others have gone.
class HeldRows {
 public:
  HeldRows(std::span<const HeldBatch> batches, const IdMap& map, GrowingArray<uint64_t>& bits)
      : batches_(batches),
        map_(map),
        bits_(bits),
        first_step_(std::ranges::min(batches, {}, &HeldBatch::step).step) {
    bits.reserve(divide_up(map.extent(), 64));
  }
  HeldRows(const HeldRows&) = delete;
  HeldRows& operator=(const HeldRows&) = delete;
  ~HeldRows() {
    if (count_ >= 0) for_each_row([&](int32_t row) { bits_[row / 64] = 0; });
  }

  bool contains(int32_t row) {
    return map_.records()[row].tiebreak >= first_step_ && count() > 0 && is_marked(row);
  }

  int64_t count() {
    if (count_ >= 0) return count_;
    count_ = 0;
    for_each_row([&](int32_t row) {
      count_ += static_cast<int64_t>(!is_marked(row));
      bits_[row / 64] |= uint64_t{1} << row % 64;
    });
    return count_;
  }

 private:
  bool is_marked(int32_t row) const { return (bits_[row / 64] >> row % 64 & 1) != 0; }

  void for_each_row(const auto& body) const {
    for (const HeldBatch& batch : batches_) {
      for (const auto& [begin, end] : *batch.ranges) {
        for (int64_t i = begin; i < end; ++i) {
          if (batch.rows[i] >= 0) body(batch.rows[i]);
        }
      }
    }
  }

  std::span<const HeldBatch> batches_;
  const IdMap& map_;
  GrowingArray<uint64_t>& bits_;
  uint32_t first_step_;
  int64_t count_ = -1;
};

/// The ids of a lookup that have no row.
struct MissingIds {
  MissingIds(const TableLookup& lookup, int64_t count) : distinct(count), positions(count + 1) {
    size_t found = 0;
    for (const auto& [begin, end] : *lookup.ranges) {
      for (int64_t i = begin; i < end && count > 0; ++i) {
        positions[found] = static_cast<int32_t>(i);
        found += static_cast<size_t>(lookup.rows[i] < 0);
      }
    }
    positions.pop_back();
    numbers.reserve(count);
    for (const int32_t i : positions)
      numbers.push_back(distinct.add(lookup.ids[i], lookup.uses != nullptr ? lookup.uses[i] : 1));
  }

  DistinctIds distinct;
  std::vector<int32_t> positions;  ///< In the batch.
  std::vector<int32_t> numbers;    ///< Which of the distinct ids is at each position.
};

/// Threads that write to one record all write the same value.
void raise_to(uint32_t& field, uint32_t value) {
  const std::atomic_ref shared(field);
  if (shared.load(std::memory_order_relaxed) < value)
    shared.store(value, std::memory_order_relaxed);
}

void add_up_to(uint32_t& field, uint32_t amount, uint32_t limit) {
  const std::atomic_ref shared(field);
  uint32_t value = shared.load(std::memory_order_relaxed);
  while (value < limit && !shared.compare_exchange_weak(value, std::min(value + amount, limit),
                                                        std::memory_order_relaxed)) {
  }
}

int64_t find_rows(const IdMap& map, IndexArray ids, IdRange range, int32_t* rows, const auto& use) {
  int64_t missing = 0;
  IdRecord* records = map.records();
  ids.visit([&](const auto* typed) {
    map.find(typed + range.begin, range.end - range.begin, [&](int64_t i, int32_t row) {
      rows[range.begin + i] = row;
      if (row < 0) {
        ++missing;
      } else {
        use(records[row], range.begin + i);
      }
    });
  });
  return missing;
}

}  // namespace

DynamicTable::DynamicTable(const DynamicTableOptions& table, const DynamicEmbeddingOptions& options)
    : options_(table),
      map_(table.max_rows.has_value(), table.expire_after.has_value()),
      waiting_(table.count_capacity),
      storage_(table, options) {}

EmbeddingTable DynamicTable::view() const {
  EmbeddingTable table = storage_.view(map_.extent());
  table.name = options_.name;
  return table;
}

DynamicTableStatistics DynamicTable::statistics() const {
  const int64_t counting = options_.min_count > 1 ? waiting_.map.bytes() : 0;
  const int64_t marks = options_.max_rows || options_.expire_after ? map_.extent() / 8 : 0;
  return {map_.size(),           counters_.admissions, counters_.evictions,
          counters_.expirations, waiting_.map.size(),  map_.bytes() + counting + marks};
}

int64_t DynamicTable::find(IndexArray ids, IdRange range, int32_t* rows) const {
  return find_rows(map_, ids, range, rows, [](IdRecord&, int64_t) {});
}

int64_t DynamicTable::find_and_use(const TableLookup& lookup, IdRange range) const {
  const uint32_t step = lookup.step;
  if (counts_uses()) {
    return find_rows(map_, lookup.ids, range, lookup.rows,
                     [step, uses = lookup.uses](IdRecord& record, int64_t i) {
                       add_up_to(record.score, uses != nullptr ? uses[i] : 1, max_uses);
                       raise_to(record.tiebreak, step);
                     });
  }
  return find_rows(map_, lookup.ids, range, lookup.rows,
                   [step, now = next_lookup()](IdRecord& record, int64_t) {
                     raise_to(record.score, now);
                     raise_to(record.tiebreak, step);
                   });
}

void DynamicTable::find_and_keep(const TableLookup& lookup, IdRange range) const {
  find_rows(map_, lookup.ids, range, lookup.rows,
            [step = lookup.step](IdRecord& record, int64_t) { raise_to(record.tiebreak, step); });
}

void DynamicTable::check_room(const Check& check, const TableLookup& lookup) {
  check.that(next_lookup() != IdRecord::vacant, "table '{}' has had its limit of {} lookups",
             options_.name, counters_.lookups);
  int64_t most = options_.max_rows ? 0 : map_.size();
  for (const HeldBatch& batch : lookup.held) most += total_of(*batch.ranges);
  if (most <= max_rows()) return;

  int64_t missing = 0;
  for (const IdRange& range : *lookup.ranges) missing += find(lookup.ids, range, lookup.rows);
  const auto tally = waiting_.tally(MissingIds(lookup, missing).distinct);
  const int64_t newcomers = std::ranges::count_if(
      tally.counts, [&](int64_t count) { return count >= options_.min_count; });
  if (map_.size() + newcomers <= max_rows()) return;
  check.that(options_.max_rows.has_value(), "table '{}' cannot have more than {} rows",
             options_.name, max_dynamic_rows);
  const int64_t needed = HeldRows(lookup.held, map_, held_bits_).count() + newcomers;
  if (needed <= max_rows()) return;
  const int64_t own = HeldRows({lookup.held.data(), 1}, map_, held_bits_).count() + newcomers;
  check.that(own <= max_rows(), "the batch has {} distinct ids for table '{}', but max_rows is {}",
             own, options_.name, max_rows());
  check.fail(
      "the batch has {} distinct ids for table '{}', and earlier batches that await their backward "
      "pass or their step hold {} other rows, but max_rows is {}",
      own, options_.name, needed - own, max_rows());
}

void DynamicTable::make_room(const TableLookup& lookup, int64_t newcomers) {
  if (!options_.max_rows && !options_.expire_after) return;
  HeldRows held(lookup.held, map_, held_bits_);
  const auto is_held = [&](int32_t row) { return held.contains(row); };
  if (options_.expire_after && lookup.step > *options_.expire_after) {
    const auto oldest_kept = static_cast<uint32_t>(lookup.step - *options_.expire_after);
    counters_.expirations += map_.drop_by_tiebreak(oldest_kept, is_held);
  }
  counters_.evictions +=
      map_.drop_by_score(map_.size() + newcomers - max_rows(), IdRecord::vacant, is_held);
}

// The period is TinyLFU's (Einziger and others, 2017).
void DynamicTable::age(const TableLookup& lookup) {
  if (!counts_uses() || !options_.max_rows) return;
  for (const auto& [begin, end] : *lookup.ranges) {
    counters_.uses_since_halving +=
        lookup.uses == nullptr
            ? end - begin
            : std::accumulate(lookup.uses + begin, lookup.uses + end, int64_t{0});
  }
  if (counters_.uses_since_halving < 10 * max_rows()) return;
  map_.halve_scores();
  counters_.uses_since_halving = 0;
}

FreshRows DynamicTable::admit(const TableLookup& lookup, int64_t missing) {
  const MissingIds absent(lookup, missing);
  const WaitingIds::Tally tally = waiting_.tally(absent.distinct);
  FreshRows fresh;
  std::vector<IdRecord> newcomers;
  std::vector<int32_t> places(tally.counts.size(), -1);
  fresh.ids.reserve(places.size());
  newcomers.reserve(places.size());
  for (size_t i = 0; i < places.size(); ++i) {
    if (tally.counts[i] < options_.min_count) continue;
    places[i] = static_cast<int32_t>(newcomers.size());
    fresh.ids.push_back(absent.distinct.ids[i]);
    const auto uses = static_cast<uint32_t>(std::min<int64_t>(tally.counts[i], max_uses));
    newcomers.push_back({fresh.ids.back(), counts_uses() ? uses : next_lookup(), lookup.step});
  }
  const int64_t most_rows = std::min(map_.size() + std::ssize(newcomers), max_rows());
  storage_.reserve(most_rows);
  map_.reserve(most_rows);

  if (options_.min_count > 1 || waiting_.map.size() > 0)
    waiting_.record(absent.distinct, tally, options_.min_count, next_lookup());
  make_room(lookup, std::ssize(newcomers));
  fresh.rows = map_.insert(newcomers);
  for (size_t i = 0; i < absent.positions.size(); ++i) {
    const int32_t place = places[absent.numbers[i]];
    if (place >= 0) lookup.rows[absent.positions[i]] = fresh.rows[place];
  }
  counters_.admissions += std::ssize(newcomers);
  ++counters_.lookups;
  age(lookup);
  return fresh;
}

}  // namespace opsmith::ops::embedding

// Saving and restoring a dynamic table.

#include <algorithm>
#include <cstring>

#include "ops/common/bytes.h"
#include "ops/embedding/dynamic/dynamic_table.h"

namespace opsmith::ops::embedding {
namespace {

std::span<int64_t> numbers_of(const View& view) {
  return {view.as<int64_t>(), static_cast<size_t>(view.elements())};
}

}  // namespace

std::vector<int64_t> DynamicTable::ids() const {
  std::vector<int64_t> ids(map_.size());
  map_.for_each_row([&](int64_t i, int64_t row) { ids[i] = map_.records()[row].id; });
  return ids;
}

DynamicTableSizes DynamicTable::state_sizes() const {
  return {map_.size(), std::ssize(map_.free_rows()), waiting_.map.size(),
          std::ssize(waiting_.map.free_rows())};
}

void DynamicTable::check_state(const Check& check, const DynamicTableState& state,
                               const DynamicTableSizes& sizes) const {
  check.output("ids", state.ids, DType::int64, {sizes.rows});
  check.output("scores", state.scores, DType::int64, {sizes.rows});
  check.output("last_steps", state.last_steps, DType::int64, {sizes.rows});
  check.output("free_rows", state.free_rows, DType::int64, {sizes.free_rows});
  check.output("waiting", state.waiting, DType::int64, {sizes.waiting, 3});
  check.output("free_waiting", state.free_waiting, DType::int64, {sizes.free_waiting});
  const EmbeddingTable own = storage_.view(sizes.rows);
  for (size_t a = 0; a < table_arrays.size(); ++a) {
    const View& array = own.*table_arrays[a];
    if (array.present())
      check.output(table_array_names[a], state.rows.*table_arrays[a], array.dtype(), array.shape());
  }
}

// `packed` has no gaps for the free rows.
void DynamicTable::copy_rows(const Context& context, const EmbeddingTable& packed,
                             bool saving) const {
  std::vector<int64_t> ends(map_.free_rows().begin(), map_.free_rows().end());
  std::ranges::sort(ends);
  ends.push_back(map_.extent());
  const EmbeddingTable own = view();
  for (const auto array : table_arrays) {
    if (!(own.*array).present()) continue;
    const int64_t bytes = row_bytes(own.*array);
    for (int64_t gaps = 0, begin = 0; gaps < std::ssize(ends); begin = ends[gaps++] + 1) {
      for_each_share(context, ends[gaps] - begin, 2 * bytes, [&](int64_t first, int64_t last) {
        if (first == last) return;
        auto* ours = (own.*array).as<std::byte>() + (begin + first) * bytes;
        auto* theirs = (packed.*array).as<std::byte>() + (begin - gaps + first) * bytes;
        std::memcpy(saving ? theirs : ours, saving ? ours : theirs, (last - first) * bytes);
      });
    }
  }
}

void DynamicTable::save(const Check& check, const Context& context,
                        DynamicTableState& state) const {
  check_state(check, state, state_sizes());
  map_.for_each_row([&](int64_t i, int64_t row) {
    const IdRecord& record = map_.records()[row];
    state.ids.as<int64_t>()[i] = record.id;
    state.scores.as<int64_t>()[i] = record.score;
    state.last_steps.as<int64_t>()[i] = record.tiebreak;
  });
  waiting_.map.for_each_row([&](int64_t i, int64_t row) {
    const auto& [id, lookup, count] = waiting_.map.records()[row];
    std::ranges::copy(std::array<int64_t, 3>{id, lookup, count},
                      state.waiting.as<int64_t>() + 3 * i);
  });
  std::ranges::copy(map_.free_rows(), numbers_of(state.free_rows).begin());
  std::ranges::copy(waiting_.map.free_rows(), numbers_of(state.free_waiting).begin());
  copy_rows(context, state.rows, true);
  state.counters = counters_;
}

void DynamicTable::restore(const Check& check, const Context& context,
                           const DynamicTableState& state) {
  const DynamicTableSizes sizes{state.ids.elements(), state.free_rows.elements(),
                                state.waiting.elements() / 3, state.free_waiting.elements()};
  check_state(check, state, sizes);
  const auto within = [&](std::string_view name, int64_t value, int64_t greatest) {
    check.that(value >= 0 && value <= greatest, "{} must be from 0 to {}, got {}", name, greatest,
               value);
    return static_cast<uint32_t>(value);
  };
  counters_ = state.counters;
  within("the number of lookups", counters_.lookups, IdRecord::vacant - 1);
  for (const int64_t count : {counters_.admissions, counters_.evictions, counters_.expirations,
                              counters_.uses_since_halving}) {
    within("a counter", count, INT64_MAX / 2);
  }

  const int64_t top_score = counts_uses() ? max_uses : counters_.lookups;
  const auto record = [&](int64_t i) {
    return IdRecord{
        state.ids.as<int64_t>()[i],
        within("a row's score", state.scores.as<int64_t>()[i], top_score),
        within("a row's last step", state.last_steps.as<int64_t>()[i], IdRecord::vacant - 1)};
  };
  map_.restore(check, sizes.rows, record, numbers_of(state.free_rows));
  const auto waiting_record = [&](int64_t i) {
    const int64_t* fields = state.waiting.as<int64_t>() + 3 * i;
    return IdRecord{fields[0], within("a waiting id's last lookup", fields[1], counters_.lookups),
                    within("a waiting id's count", fields[2], INT32_MAX)};
  };
  waiting_.map.restore(check, sizes.waiting, waiting_record, numbers_of(state.free_waiting));
  storage_.reserve(map_.extent());
  copy_rows(context, state.rows, false);
}

}  // namespace opsmith::ops::embedding

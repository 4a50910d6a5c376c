#include "ops/serving/live/live_tables.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "runtime/give_way.h"

namespace opsmith::ops::serving {

LiveTables::LiveTables(BaseRows base) : base_(std::move(base)), overlays_(base_.views().size()) {}

// An evicted id needs a mark only if the base has a row to hide.
bool LiveTables::overlays(const Edits& edits, size_t i) const {
  const bool in_base = edits.base_rows[i] != no_row;
  return edits.rows[i] == nullptr ? in_base : !(in_base && base_.writable());
}

LiveTables::Edits LiveTables::prepare(const Context& context, int64_t table,
                                      const RowChanges& changes) {
  // Evictions come first, so that the new ids take over their slots.
  Edits edits{{changes.evicted.begin(), changes.evicted.end()}, {}, {}};
  edits.rows.resize(edits.ids.size());
  edits.ids.insert(edits.ids.end(), changes.ids.begin(), changes.ids.end());
  for (int64_t r = 0; r < changes.rows.count; ++r) edits.rows.push_back(changes.rows.at(r));
  const IdRun all{table, {edits.ids.data()}, 0, std::ssize(edits.ids)};
  edits.base_rows.resize(edits.ids.size());
  base_.find(context, {&all, 1}, edits.base_rows.data());

  int64_t added = 0;
  for (size_t i = 0; i < edits.ids.size(); ++i) added += overlays(edits, i) ? 1 : 0;
  if (added == 0) return edits;
  std::unique_ptr<Overlay>& overlay = overlays_[table];
  if (!overlay) {
    auto empty = std::make_unique<Overlay>(row_bytes(base_.views()[table]));
    const std::scoped_lock lock(lock_);
    overlay = std::move(empty);
  }
  overlay->find(all.ids, 0, all.end,
                [&](int64_t i, const std::byte*) { added -= overlays(edits, i) ? 1 : 0; });
  const int64_t needed = overlay->size() + added;
  Check("apply_delta")
      .that(needed < INT32_MAX, "table '{}' would have {} changed rows; save and open it again",
            base_.views()[table].name, needed);
  for (int64_t room = overlay->size(); room < needed;) {
    room = std::min(room + 4 * Overlay::block, needed);
    const std::scoped_lock lock(lock_);
    overlay->reserve(room);
  }
  overlay->touch(needed);
  return edits;
}

void LiveTables::commit(int64_t table, const Edits& edits, size_t begin, size_t end) {
  const Rows base = rows_of(base_.views()[table].rows);
  std::array<int64_t, Overlay::block> put, erased;
  std::array<const std::byte*, Overlay::block> put_rows;
  size_t put_count = 0, erased_count = 0;
  const auto overwrites = [&](size_t i) { return edits.rows[i] != nullptr && !overlays(edits, i); };
  // Lookups wait while the lock is held, so the rows are brought into the cache before that.
  for (size_t i = begin; i < end; ++i) {
    if (edits.rows[i] != nullptr) prefetch(edits.rows[i], base.width);
    if (overwrites(i)) prefetch(base.at(edits.base_rows[i]), base.width);
    if (overlays(edits, i)) {
      put_rows[put_count] = edits.rows[i];
      put[put_count++] = edits.ids[i];
    } else {
      erased[erased_count++] = edits.ids[i];
    }
  }
  const std::scoped_lock lock(lock_);
  for (size_t i = begin; i < end; ++i) {
    if (overwrites(i)) std::memcpy(base.at(edits.base_rows[i]), edits.rows[i], base.width);
  }
  if (!overlays_[table]) return;
  overlays_[table]->erase(std::span(erased).first(erased_count));
  overlays_[table]->put(std::span(put).first(put_count), put_rows.data());
}

void LiveTables::apply(const Context& context, std::span<const RowChanges> changes) {
  std::vector<Edits> all;
  for (const RowChanges& own : changes) {
    give_way();
    all.push_back(prepare(context, std::ssize(all), own));
  }
  // From here on requests see part of the delta, so the rest follows without giving way.
  for (int64_t table = 0; table < std::ssize(all); ++table) {
    const size_t count = all[table].ids.size();
    for (size_t first = 0; first < count; first += Overlay::block)
      commit(table, all[table], first, std::min<size_t>(first + Overlay::block, count));
  }
}

std::vector<int64_t> LiveTables::ids_of(int64_t table) const {
  std::vector<int64_t> ids = base_.ids_of(table);
  const auto& overlay = overlays_[table];
  if (!overlay) return ids;
  std::vector<bool> hidden(ids.size());
  overlay->find({ids.data()}, 0, std::ssize(ids),
                [&](int64_t i, const std::byte*) { hidden[i] = true; });
  size_t kept = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!hidden[i]) ids[kept++] = ids[i];
  }
  ids.resize(kept);
  overlay->for_each_id([&](int64_t id) { ids.push_back(id); });
  return ids;
}

void LiveTables::copy_rows(const Context& context, const IdRun& run, const Rows& out) const {
  base_.check_unchanged();
  std::vector<int64_t> addresses(run.end);
  const Buffer copies = base_.locate(context, {&run, 1}, addresses.data());
  read(run, addresses.data(), [&] {
    for (int64_t i = run.begin; i < run.end; ++i) {
      if (addresses[i] == no_row)
        std::memset(out.at(i - run.begin), 0, out.width);
      else
        std::memcpy(out.at(i - run.begin), reinterpret_cast<const void*>(addresses[i]), out.width);
    }
  });
}

}  // namespace opsmith::ops::serving

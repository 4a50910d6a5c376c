#include "ops/serving/store/row_source.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "base/search.h"
#include "ops/serving/tables.h"
#include "opsmith/sparse.h"
#include "runtime/tasks.h"

namespace opsmith::ops::serving {
namespace {

constexpr int64_t page = 4096;
constexpr int64_t longest_joined_read = 16 * page;
// In the scheduler's unit, bytes of memory touched: a system call, and a probe of the cache.
constexpr int64_t read_cost = 4 * page;
constexpr int64_t probe_cost = 8 * cache_line;

const Extent& extent_of(const StoredFile& file, int64_t array) {
  const StoredTable& table = file.contents().tables[array / 2];
  return array % 2 == 0 ? table.weight : table.remapping;
}

}  // namespace

/// A distinct row of a batch.
struct RowSource::Wanted {
  int64_t key;
  std::byte* copy;
  int32_t uses;
  int32_t array : 31;
  uint32_t found : 1;
};

/// One range of the file, and the misses [first, last) that it holds.
struct RowSource::Read {
  int64_t offset;
  int64_t bytes;
  int32_t first;
  int32_t last;
  bool done = false;
};

RowSource::RowSource(SharedFile file, Updates updates, int64_t cache_bytes)
    : file_(std::move(file)), updates_(std::move(updates)) {
  file_->file().expect_random_reads();
  int64_t key = 0;
  for (const StoredTable& table : file_->contents().tables) {
    arrays_.push_back(
        {key, table.weight.row_bytes, bytes_per_row(table.type.format, table.width), nullptr});
    key += table.weight.rows;
    arrays_.push_back({key, table.remapping.row_bytes, table.remapping.row_bytes, nullptr});
    key += table.remapping.rows;
    if (!table.has_raw_ids()) continue;
    IdSearch& search = arrays_.back().search;
    search.buckets = table.remapping.rows;
    file_->file().read(table.remapping.offset, &search.seed, sizeof search.seed);
  }
  make_caches(cache_bytes);
}

// Arrays with rows of one size share a cache. Sizes get equal parts of the budget, which is best
// when popularity falls as 1 / rank, and what a small one cannot use goes to the others.
void RowSource::make_caches(int64_t budget) {
  std::map<int64_t, int64_t> rows_by_size;
  for (int64_t a = 0; a < std::ssize(arrays_); ++a) {
    if (const Extent& extent = extent_of(*file_, a); extent.rows > 0)
      rows_by_size[extent.row_bytes] += extent.rows;
  }
  std::vector<std::pair<int64_t, int64_t>> sizes(rows_by_size.begin(), rows_by_size.end());
  std::ranges::sort(sizes, {},
                    [](const auto& size) { return HotRows::bytes_for(size.first, size.second); });
  std::map<int64_t, HotRows*> cache_by_size;
  caches_.reserve(sizes.size());
  for (const auto& [row_bytes, rows] : sizes) {
    const int64_t share = budget / (std::ssize(sizes) - std::ssize(caches_));
    cache_by_size[row_bytes] = &caches_.emplace_back(row_bytes, rows, share);
    budget -= caches_.back().bytes();
  }
  for (Array& array : arrays_) array.cache = cache_by_size[array.row_bytes];
}

int64_t RowSource::array_of(int64_t key) const {
  return first_position(0, std::ssize(arrays_),
                        [&](int64_t a) { return arrays_[a].first_key > key; }) -
         1;
}

Buffer RowSource::fetch(const Context& context, std::span<int64_t> keys) {
  std::vector<int32_t> order(keys.size());
  std::vector<Wanted> wanted;
  int64_t absent = 0;
  int64_t bytes = 0;
  {
    std::vector<int64_t> distinct(keys.size());
    std::vector<int32_t> uses(keys.size());
    distinct.resize(unique_indices(context, keys, distinct, uses, order));
    wanted.reserve(distinct.size());
    int32_t array = 0;
    for (int64_t i = 0; i < std::ssize(distinct); ++i) {
      while (array + 1 < std::ssize(arrays_) && arrays_[array + 1].first_key <= distinct[i])
        ++array;
      if (distinct[i] == no_row) {
        absent = uses[i];
      } else {
        wanted.push_back({distinct[i], nullptr, uses[i], array, false});
        bytes += arrays_[array].row_bytes;
      }
    }
  }
  Buffer copies(bytes);
  std::byte* next = copies.data();
  const int32_t* position = order.data() + absent;
  for (Wanted& row : wanted) {
    row.copy = std::exchange(next, next + arrays_[row.array].row_bytes);
    for (int32_t use = 0; use < row.uses; ++use) keys[*position++] = address_as_id(row.copy);
  }

  for_each_range(context, std::ssize(wanted), probe_cost, [&](int64_t begin, int64_t end) {
    copy_from_memory(std::span(wanted).subspan(begin, end - begin));
  });
  int64_t counts[2] = {};
  for (const Wanted& row : wanted) counts[row.found] += row.array % 2 == 0 ? row.uses : 0;
  misses_ += counts[0];
  hits_ += counts[1];
  std::erase_if(wanted, [](const Wanted& row) { return row.found; });
  // Only now: a save that has just cleared an update has put it in a new file.
  const SharedFile current = file();
  read_misses(context, *current, wanted);
  // Even with no misses: another lookup may just have filled the cache from a changed file.
  current->check_unchanged();
  return copies;
}

void RowSource::find_raw_ids(const Check& check, const Context& context, Tables tables,
                             std::vector<Sought> sought) {
  const auto search_of = [&](const Sought& each) { return arrays_[2 * each.table + 1].search; };
  // Until a search ends, the place for its row holds the bucket that it has come to.
  for (const Sought& each : sought) *each.row = search_of(each).home(each.id);
  std::vector<int64_t> buckets;
  for (int64_t tried = 1; !sought.empty(); ++tried) {
    buckets.clear();
    for (const Sought& each : sought) buckets.push_back(remapping_key(each.table, *each.row));
    const Buffer copies = fetch(context, buckets);
    size_t unsettled = 0;
    for (size_t i = 0; i < sought.size(); ++i) {
      const Sought each = sought[i];
      const auto row =
          read_unaligned<IdBucket>(reinterpret_cast<const void*>(buckets[i])).row_of(each.id);
      if (!row && tried < IdSearch::most_buckets) {
        *each.row = search_of(each).next(*each.row);
        sought[unsettled++] = each;
      } else {
        *each.row = checked_row(check, {tables, each.table}, tables[each.table].rows.size(0),
                                each.id, row.value_or(no_row));
      }
    }
    sought.resize(unsettled);
  }
}

void RowSource::copy_from_memory(std::span<Wanted> wanted) {
  constexpr int64_t distance = 12;
  const auto ahead = [&](int64_t i) -> const Wanted& {
    return wanted[std::min<int64_t>(i, std::ssize(wanted) - 1)];
  };
  const std::shared_lock lock(lock_);
  for (int64_t i = 0; i < std::ssize(wanted); ++i) {
    arrays_[ahead(i + 2 * distance).array].cache->prefetch_entries(ahead(i + 2 * distance).key);
    arrays_[ahead(i + distance).array].cache->prefetch_row(ahead(i + distance).key);
    Wanted& row = wanted[i];
    const Array& array = arrays_[row.array];
    if (const auto update = updates_.entries.find(row.key); update != updates_.entries.end()) {
      std::memcpy(row.copy, &updates_.bytes[update->second.offset], array.value_bytes);
      row.found = true;
    } else {
      row.found = array.cache->read(row.key, row.uses, row.copy);
    }
  }
}

// Misses within a page of each other are read as one.
std::vector<RowSource::Read> RowSource::plan_reads(const StoredFile& file,
                                                   std::span<const Wanted> misses) const {
  std::vector<Read> reads;
  reads.reserve(misses.size());
  for (int32_t i = 0; i < std::ssize(misses); ++i) {
    const Array& array = arrays_[misses[i].array];
    const int64_t offset = extent_of(file, misses[i].array).offset +
                           (misses[i].key - array.first_key) * array.row_bytes;
    if (i > 0 && misses[i - 1].array == misses[i].array) {
      Read& last = reads.back();
      const int64_t joined = offset + array.row_bytes - last.offset;
      if (offset - (last.offset + last.bytes) < page && joined <= longest_joined_read) {
        last = {last.offset, joined, last.first, i + 1};
        continue;
      }
    }
    reads.push_back({offset, array.row_bytes, i, i + 1});
  }
  return reads;
}

void RowSource::read_misses(const Context& context, const StoredFile& file,
                            std::span<const Wanted> misses) {
  std::vector<Read> reads = plan_reads(file, misses);
  reads_ += std::ssize(reads);
  // The first pass asks for every range, so that the disk has them all queued while the second
  // waits for one.
  for (const bool wait : {false, true}) {
    for_each_range(context, std::ssize(reads), read_cost, [&](int64_t begin, int64_t end) {
      const Buffer joined(longest_joined_read);
      for (Read& read : std::span(reads).subspan(begin, end - begin)) {
        const auto rows = misses.subspan(read.first, read.last - read.first);
        const Array& array = arrays_[rows[0].array];
        array.cache->prefetch_entries(rows[0].key);
        std::byte* to = rows.size() == 1 ? rows[0].copy : joined.data();
        if (wait) {
          file.file().read(read.offset, to, read.bytes);
        } else if (!file.file().read_if_in_memory(read.offset, to, read.bytes)) {
          file.file().request(read.offset, read.bytes);
          continue;
        }
        read.done = true;
        const std::shared_lock lock(lock_);
        for (const Wanted& row : rows) {
          if (rows.size() > 1)
            std::memcpy(row.copy, to + (row.key - rows[0].key) * array.row_bytes, array.row_bytes);
          if (&file == file_.get()) array.cache->insert(row.key, row.uses, row.copy);
        }
      }
    });
    std::erase_if(reads, [](const Read& read) { return read.done; });
  }
}

int64_t RowSource::update(int64_t table, std::span<const int64_t> keys, const NewRows& rows) {
  constexpr int64_t block = 4096;
  const int64_t bytes = arrays_[2 * table].value_bytes;
  const std::scoped_lock writer(writer_);
  for (int64_t first = 0; first < rows.count(); first += block) {
    const std::scoped_lock lock(lock_);
    for (int64_t i = first; i < std::min(first + block, rows.count()); ++i) {
      if (keys[i] == no_row) continue;
      auto& [entries, stored] = updates_;
      if (const auto known = entries.find(keys[i]); known != entries.end()) {
        std::memcpy(&stored[known->second.offset], rows.bytes(i), bytes);
      } else {
        stored.insert(stored.end(), rows.bytes(i), rows.bytes(i) + bytes);
        entries.emplace(keys[i], Updates::Entry{rows.id(i), std::ssize(stored) - bytes});
      }
    }
  }
  return rows.count() - std::ranges::count(keys, no_row);
}

SharedFile RowSource::file() const {
  const std::shared_lock lock(lock_);
  return file_;
}

std::pair<SharedFile, RowSource::Updates> RowSource::snapshot() const {
  const std::scoped_lock writer(writer_);
  file_->check_unchanged();
  return {file_, updates_};
}

std::pair<int64_t, int64_t> RowSource::row_of_key(int64_t key) const {
  const int64_t array = array_of(key);
  return {array / 2, key - arrays_[array].first_key};
}

/// The old file's rows with the updates over them. It lives while `writer_` is held.
class RowSource::Saving final : public SaveSource {
 public:
  explicit Saving(const RowSource& source) : source_(source), old_(source.file_) {
    changed_.reserve(source.updates_.entries.size());
    for (const auto& [key, update] : source.updates_.entries)
      changed_.emplace_back(key, &source.updates_.bytes[update.offset]);
    std::ranges::sort(changed_);
  }

  std::vector<Origin> origins(const Path& /*path*/) const override {
    std::vector<Origin> origins{Origin(old_)};
    if (source_.opened_) origins.push_back(*source_.opened_);
    return origins;
  }

  void fill(const Chunk& chunk, std::byte* to) const override {
    const int64_t a = 2 * chunk.table + chunk.remapping;
    const Array& array = source_.arrays_[a];
    const int64_t offset = extent_of(*old_, a).offset + chunk.first * array.row_bytes;
    const int64_t bytes = chunk.count * array.row_bytes;
    // Reading ahead is off for this file, so ask for the next chunk.
    old_->file().request(offset + bytes, bytes);
    old_->file().read(offset, to, bytes);
    old_->check_unchanged();
    const int64_t first_key = array.first_key + chunk.first;
    auto row = std::ranges::lower_bound(changed_, first_key, {}, &Changed::first);
    for (; row != changed_.end() && row->first < first_key + chunk.count; ++row) {
      std::memcpy(to + (row->first - first_key) * array.row_bytes, row->second, array.value_bytes);
    }
  }

  void saved(const SharedFile& file) override { saved_ = file; }
  const SharedFile& new_file() const { return saved_; }

 private:
  using Changed = std::pair<int64_t, const std::byte*>;

  const RowSource& source_;
  std::vector<Changed> changed_;
  SharedFile old_;
  SharedFile saved_;
};

void RowSource::save(const Path& path) {
  const std::scoped_lock writer(writer_);
  Saving saving(*this);
  serving::save(path, file_->contents(), saving);
  saving.new_file()->file().expect_random_reads();
  std::optional<Origin> opened = opened_.value_or(Origin(file_));
  opened->file = nullptr;
  if (saves_over(path, opened->path)) opened.reset();

  // In this order, lookups are right at every step: none can add the old file's rows to the
  // cache any more, and the updates hide the stale copies until those have been replaced.
  {
    const std::scoped_lock lock(lock_);
    file_ = saving.new_file();
    opened_ = std::move(opened);
  }
  for (const auto& [key, update] : updates_.entries) {
    const Array& array = arrays_[array_of(key)];
    const std::shared_lock lock(lock_);
    array.cache->refresh(key, &updates_.bytes[update.offset], array.value_bytes);
  }
  // They are freed after the lock is released.
  Updates saved;
  const std::scoped_lock lock(lock_);
  std::swap(updates_, saved);
}

DiskStatistics RowSource::statistics() const {
  DiskStatistics statistics{hits_, misses_, reads_};
  for (const HotRows& cache : caches_) statistics.cache_bytes += cache.bytes();
  const std::shared_lock lock(lock_);
  statistics.updated_rows = std::ssize(updates_.entries);
  return statistics;
}

}  // namespace opsmith::ops::serving

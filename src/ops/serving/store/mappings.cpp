#include "ops/serving/store/mappings.h"

#include <atomic>
#include <map>

#include "base/fork_guard.h"
#include "runtime/read_mostly_lock.h"

namespace opsmith::ops::serving {
namespace {

struct MappedFile {
  SharedFile file;
  SharedFile origin;
};

class MappedFiles {
 public:
  // It is never destroyed, because a mapping may outlive this file's static objects.
  static MappedFiles& all() {
    static auto* files = new MappedFiles;
    return *files;
  }

  ReadMostlyLock& lock() { return lock_; }

  void add(const void* start, const SharedFile& file) {
    const std::scoped_lock lock(lock_);
    by_end_[end_of(start, *file)] = {file, file};
  }

  void remove(const void* start, const StoredFile& file) {
    // Closing a deleted file frees its blocks, so that is left until the lock is released.
    decltype(by_end_)::node_type removed;
    const std::scoped_lock lock(lock_);
    removed = by_end_.extract(end_of(start, file));
  }

  // Neighbouring tables that map the same file share one visit. The caller holds the lock.
  template <class Visit>
  void for_each_behind(std::span<const QuantizedTable> tables, const Visit& visit) {
    const MappedFile* last = nullptr;
    for (const QuantizedTable& table : tables) {
      for (const void* data :
           {static_cast<const void*>(table.rows.data()), table.remapping.data()}) {
        MappedFile* found = behind(reinterpret_cast<uintptr_t>(data));
        if (found == nullptr || found == last) continue;
        visit(*found);
        last = found;
      }
    }
  }

 private:
  static uintptr_t end_of(const void* start, const StoredFile& file) {
    return reinterpret_cast<uintptr_t>(start) + file.stamp().size;
  }

  MappedFile* behind(uintptr_t address) {
    const auto next = by_end_.upper_bound(address);
    const bool inside =
        next != by_end_.end() && address >= next->first - next->second.file->stamp().size;
    return inside ? &next->second : nullptr;
  }

  ReadMostlyLock lock_;
  std::map<uintptr_t, MappedFile> by_end_;
  ForkGuard guard_ = hold_during_fork(lock_);
};

// Lookups in a process that maps nothing read only this.
std::atomic<int64_t> mapping_count = 0;

}  // namespace

Mapping map_file(const SharedFile& file) {
  file->check_unchanged();
  const Mapping pages = file->file().map(file->stamp().size);
  MappedFiles::all().add(pages.get(), file);
  ++mapping_count;
  return {pages.get(), [pages, file](std::byte* start) {
            MappedFiles::all().remove(start, *file);
            --mapping_count;
          }};
}

void check_mappings(std::span<const QuantizedTable> tables) {
  if (mapping_count == 0) return;
  const std::shared_lock lock(MappedFiles::all().lock());
  MappedFiles::all().for_each_behind(
      tables, [](const MappedFile& mapped) { mapped.file->check_unchanged(); });
}

std::vector<Origin> origins_of(std::span<const QuantizedTable> tables) {
  std::vector<Origin> origins;
  const std::shared_lock lock(MappedFiles::all().lock());
  MappedFiles::all().for_each_behind(
      tables, [&](const MappedFile& mapped) { origins.emplace_back(mapped.origin); });
  return origins;
}

void replace_origins(std::span<const QuantizedTable> tables, const SharedFile& saved) {
  for (const Origin& origin : origins_of(tables)) {
    if (!saves_over(saved->file().path(), origin.path)) continue;
    const std::scoped_lock lock(MappedFiles::all().lock());
    MappedFiles::all().for_each_behind(tables, [&](MappedFile& mapped) {
      if (mapped.origin == origin.file) mapped.origin = saved;
    });
  }
}

}  // namespace opsmith::ops::serving

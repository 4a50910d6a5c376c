#include "runtime/huge_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "opsmith/memory.h"

namespace opsmith {
namespace {

// Linux's MADV_HUGEPAGE and MADV_COLLAPSE. Only recent C libraries name the second.
enum class Advice : uint8_t { when_touched = 14, now = 25 };

void advise([[maybe_unused]] std::span<std::byte> pages, [[maybe_unused]] Advice advice) {
#ifdef __linux__
  if (!pages.empty()) madvise(pages.data(), pages.size(), static_cast<int>(advice));
#endif
}

std::span<std::byte> whole_huge_pages(void* data, int64_t bytes) {
  auto space = static_cast<size_t>(bytes);
  if (std::align(huge_page, huge_page, data, space) == nullptr) return {};
  return {static_cast<std::byte*>(data), space - space % size_t{huge_page}};
}

/// Whose memory lies behind this process's addresses, as /proc/self/pagemap tells it.
class PageMap {
 public:
  enum class Owner : uint8_t { nobody_known, this_process, others_too };

  PageMap() : descriptor_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}
  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;
  ~PageMap() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  /// The owner of the small pages in the huge page's worth of addresses from `start`.
  Owner owner(const std::byte* start) {
    const auto bytes = static_cast<ssize_t>(entries_.size() * sizeof(uint64_t));
    const auto position = static_cast<off_t>(reinterpret_cast<uintptr_t>(start) / huge_page);
    if (pread(descriptor_, entries_.data(), bytes, position * bytes) != bytes)
      return Owner::nobody_known;
    Owner found = Owner::nobody_known;
    for (const uint64_t entry : entries_) {
      if ((entry & (in_memory | swapped)) == 0) continue;
      if ((entry & (exclusive | file_or_shared)) != exclusive) return Owner::others_too;
      found = Owner::this_process;
    }
    return found;
  }

 private:
  static constexpr uint64_t exclusive = uint64_t{1} << 56;
  static constexpr uint64_t file_or_shared = uint64_t{1} << 61;
  static constexpr uint64_t swapped = uint64_t{1} << 62;
  static constexpr uint64_t in_memory = uint64_t{1} << 63;

  int descriptor_;
  std::vector<uint64_t> entries_ = std::vector<uint64_t>(huge_page / sysconf(_SC_PAGESIZE));
};

}  // namespace

void advise_huge_pages(void* data, int64_t bytes) {
  advise(whole_huge_pages(data, bytes), Advice::when_touched);
}

void move_to_huge_pages(void* data, int64_t bytes) {
  const std::span<std::byte> pages = whole_huge_pages(data, bytes);
  if (pages.empty()) return;
  PageMap map;
  for (size_t start = 0; start < pages.size(); start += huge_page) {
    // Moving a page that a fork left shared would give this process its own copy of it.
    const PageMap::Owner owner = map.owner(&pages[start]);
    if (owner == PageMap::Owner::others_too) continue;
    advise(pages.subspan(start, huge_page), Advice::when_touched);
    // Addresses that this process has not touched yet may still stand for shared memory.
    if (owner == PageMap::Owner::this_process) advise(pages.subspan(start, huge_page), Advice::now);
  }
}

}  // namespace opsmith

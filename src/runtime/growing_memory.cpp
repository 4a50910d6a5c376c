#include "runtime/growing_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/arithmetic.h"
#include "base/format.h"
#include "base/out_of_memory.h"
#include "opsmith/memory.h"
#include "runtime/huge_pages.h"

namespace opsmith {
namespace {

/// A multiple of every system's page size.
constexpr int64_t least_mapping = 64 << 10;

/// Null if there is no room. Huge pages move whole only between addresses that are aligned to them.
std::byte* map_aligned(int64_t bytes) {
  const int64_t slack = bytes < huge_page ? 0 : huge_page;
  if (!std::in_range<ptrdiff_t>(bytes + slack)) return nullptr;
  void* mapped = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapped);
  if (slack == 0) return start;
  const auto before = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % huge_page);
  if (before > 0) munmap(start, before);
  munmap(start + before + bytes, slack - before);
  return start + before;
}

/// Replaces the range at `to` with the pages at `from`, followed by fresh ones.
bool move_pages(std::byte* from, int64_t bytes, std::byte* to, [[maybe_unused]] int64_t new_bytes) {
#ifdef __linux__
  return mremap(from, bytes, new_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
#else
  std::memcpy(to, from, bytes);
  return munmap(from, bytes) == 0;
#endif
}

}  // namespace

GrowingMemory::~GrowingMemory() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

// The golden ratio spreads any number of consecutive leads evenly over a huge page.
int64_t GrowingMemory::next_lead() {
  static std::atomic<uint32_t> arrays = 0;
  const uint32_t fraction = ++arrays * 0x9e3779b9U;
  return int64_t{fraction} * huge_page >> 32;
}

// A table's arrays would all need their next huge page, and their next range, in the step that
// passes a power of two of rows. Under a hypervisor one such page took 6 ms, so they take turns.
void GrowingMemory::prepare(int64_t bytes) {
  const bool is_large = bytes >= 4 * huge_page;
  const int64_t end = is_large ? bytes + lead_ : bytes;
  if (end > bytes_) grow(end);
  ready_ = is_large ? round_up(end, huge_page) - lead_ : std::min(bytes_, 4 * huge_page);
  // Nothing has been written so far on, and so this changes no value.
  if (is_large) data_[end - 1] = std::byte{0};
}

void GrowingMemory::grow(int64_t bytes) {
  const int64_t wanted = std::max(bytes, 2 * bytes_);
  const int64_t size = round_up(wanted, wanted <= huge_page / 2 ? least_mapping : huge_page);
  std::byte* range = map_aligned(size);
  if (range != nullptr && data_ != nullptr && !move_pages(data_, bytes_, range, size)) {
    munmap(range, size);
    range = nullptr;
  }
  if (range == nullptr) throw OutOfMemory(format_text("cannot grow an array to {} bytes", size));
  data_ = range;
  bytes_ = size;
  advise_huge_pages(data_, bytes_);
}

}  // namespace opsmith

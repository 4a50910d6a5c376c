#include "opsmith/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "base/prefetch.h"

namespace opsmith {
namespace {

constexpr int64_t huge_page = int64_t{2} << 20;

// Linux's MADV_HUGEPAGE and MADV_COLLAPSE. Only recent C libraries name the second.
enum class Advice : uint8_t { when_touched = 14, now = 25 };

void advise([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes,
            [[maybe_unused]] Advice advice) {
#ifdef __linux__
  auto space = static_cast<size_t>(bytes);
  if (std::align(huge_page, huge_page, data, space) == nullptr) return;
  madvise(data, space / huge_page * huge_page, static_cast<int>(advice));
#endif
}

}  // namespace

void advise_huge_pages(void* data, int64_t bytes) { advise(data, bytes, Advice::when_touched); }

void move_to_huge_pages(void* data, int64_t bytes) {
  advise_huge_pages(data, bytes);
  advise(data, bytes, Advice::now);
}

Buffer::Buffer(int64_t bytes) : bytes_(bytes) {
  void* data = nullptr;
  const int64_t alignment = bytes >= huge_page ? huge_page : cache_line;
  if (!std::in_range<ptrdiff_t>(bytes) ||
      posix_memalign(&data, alignment, std::max<int64_t>(bytes, 1)) != 0)
    throw std::bad_alloc();
  data_.reset(data);
  advise_huge_pages(data, bytes);
}

}  // namespace opsmith

#include "base/huge_pages.h"

#include <sys/mman.h>

#include <memory>

#include "opsmith/memory.h"

namespace opsmith {
namespace {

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

}  // namespace opsmith

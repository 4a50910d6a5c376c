#include "opsmith/memory.h"

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "base/out_of_memory.h"
#include "base/prefetch.h"
#include "runtime/huge_pages.h"

namespace opsmith {

Buffer::Buffer(int64_t bytes) : bytes_(bytes) {
  void* data = nullptr;
  const int64_t alignment = bytes >= huge_page ? huge_page : cache_line;
  if (!std::in_range<ptrdiff_t>(bytes) ||
      posix_memalign(&data, alignment, std::max<int64_t>(bytes, 1)) != 0)
    throw OutOfMemory(format_text("cannot allocate {} bytes of working space", bytes));
  data_.reset(data);
  advise_huge_pages(data, bytes);
}

}  // namespace opsmith

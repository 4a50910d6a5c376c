#include "ops/common/digest.h"

#include <atomic>

#include "base/hash.h"
#include "base/unaligned.h"
#include "runtime/tasks.h"

namespace opsmith {

// A sum does not depend on how threads divide the words.
uint64_t digest_of(const Context& context, const void* data, int64_t bytes) {
  std::atomic<uint64_t> digest = 0;
  for_each_range(context, bytes / 8, 16, [&](int64_t first, int64_t last) {
    uint64_t sum = 0;
    for (int64_t i = first; i < last; ++i) {
      const auto word = read_unaligned<uint64_t>(static_cast<const char*>(data) + 8 * i);
      sum += mix64(word ^ i * 0x9e3779b97f4a7c15);
    }
    digest += sum;
  });
  return digest;
}

}  // namespace opsmith

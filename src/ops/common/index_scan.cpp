#include "ops/common/index_scan.h"

#include "runtime/tasks.h"

namespace opsmith {
namespace {

// The scans collect the sign bits of differences, because SSE2 cannot compare 64-bit integers.
uint64_t wrapping(int64_t value) { return static_cast<uint64_t>(value); }
bool sign_clear(uint64_t bits) { return bits >> 63 == 0; }

}  // namespace

bool all_within(IndexArray values, int64_t begin, int64_t end, int64_t low, int64_t limit) {
  return values.visit([&](const auto* typed) {
    uint64_t signs = 0;
    for (int64_t i = begin; i < end; ++i) {
      signs |= (wrapping(typed[i]) - wrapping(low)) | (wrapping(limit) - 1 - wrapping(typed[i]));
    }
    return sign_clear(signs);
  });
}

bool ascend(IndexArray values, int64_t begin, int64_t end) {
  return values.visit([&](const auto* typed) {
    uint64_t signs = 0;
    for (int64_t i = begin; i < end; ++i)
      signs |= wrapping(typed[i + 1]) | (wrapping(typed[i + 1]) - wrapping(typed[i]));
    return sign_clear(signs);
  });
}

bool ascending(const Context& context, IndexArray values, int64_t count) {
  if (count == 0) return true;
  return values[0] >= 0 &&
         all_ranges(context, count - 1, sizeof(int64_t),
                    [&](int64_t begin, int64_t end) { return ascend(values, begin, end); });
}

}  // namespace opsmith

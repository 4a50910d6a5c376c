#include "ops/common/fingerprint.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/hash.h"
#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "runtime/tasks.h"

namespace opsmith {

uint64_t fingerprint_of(const Context& context, std::span<const ConstView> arrays) {
  // Pieces of all the arrays make one job, since most of a model's are too small to share.
  constexpr uintptr_t piece_bytes = 128 << 10;
  std::vector<Extent> pieces;
  uint64_t layouts = 0;
  int64_t bytes = 0;
  for (const ConstView& array : arrays) {
    layouts = mix64(layouts ^ reinterpret_cast<uintptr_t>(array.data())) + size_t(array.dtype());
    for (int axis = 0; axis < array.rank(); ++axis)
      layouts = mix64(mix64(layouts ^ array.size(axis)) + array.stride(axis));
    if (array.elements() == 0) continue;
    const Extent whole = extent_of(array);
    bytes += static_cast<int64_t>(whole.end - whole.begin);
    for (uintptr_t begin = whole.begin; begin < whole.end; begin += piece_bytes)
      pieces.push_back({begin, std::min(begin + piece_bytes, whole.end)});
  }
  if (pieces.empty()) return layouts;

  // A sum does not depend on how threads divide the pieces.
  std::atomic<uint64_t> hash = layouts;
  const auto kernel = format_kernels(context.isa()).fingerprint;
  const int64_t count = std::ssize(pieces);
  for_each_range(context, count, bytes / count, [&](int64_t first, int64_t last) {
    uint64_t sum = 0;
    for (const auto [begin, end] : std::span(pieces).subspan(first, last - first)) {
      const auto* data = reinterpret_cast<const std::byte*>(begin);
      sum += mix64(kernel(data, static_cast<int64_t>(end - begin)) ^ begin);
    }
    hash += sum;
  });
  return hash;
}

}  // namespace opsmith

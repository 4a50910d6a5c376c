#include "ops/common/digest.h"

#include <atomic>
#include <bit>
#include <cstring>

#include "base/hash.h"
#include "base/unaligned.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;

// Each step can be undone, so a changed word cannot cancel by itself. Two chains hide half of a
// multiplication's latency, and the core overlaps neighbouring rows.
uint64_t hash_of_row(const std::byte* row, int64_t bytes) {
  const auto step = [](uint64_t state, uint64_t word) {
    return std::rotl(state + word * golden_ratio, 29) * 0xff51afd7ed558ccd;
  };
  uint64_t even = 1, odd = 2;
  for (; bytes >= 16; bytes -= 16, row += 16) {
    even = step(even, read_unaligned<uint64_t>(row));
    odd = step(odd, read_unaligned<uint64_t>(row + 8));
  }
  if (bytes > 0) {
    uint64_t last[2] = {};
    std::memcpy(last, row, bytes);
    even = step(even, last[0]);
    odd = step(odd, last[1]);
  }
  return mix64(mix64(even) + odd);
}

}  // namespace

void hash_rows(const Context& context, const Rows& rows, uint64_t* hashes) {
  const int64_t bytes = rows.width * size_of(rows.dtype);
  for_each_range(context, rows.count, 2 * bytes, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) hashes[r] = hash_of_row(rows.at(r), bytes);
  });
}

uint64_t digest_of_rows(const Context& context, const Rows& rows, int64_t first) {
  const int64_t bytes = rows.width * size_of(rows.dtype);
  std::atomic<uint64_t> digest = 0;
  for_each_range(context, rows.count, 2 * bytes, [&](int64_t begin, int64_t end) {
    uint64_t sum = 0;
    for (int64_t r = begin; r < end; ++r)
      sum += mix64(hash_of_row(rows.at(r), bytes) + (first + r) * golden_ratio);
    digest += sum;
  });
  return digest;
}

// A sum does not depend on how threads divide the words.
uint64_t digest_of(const Context& context, const void* data, int64_t bytes) {
  std::atomic<uint64_t> digest = 0;
  for_each_range(context, bytes / 8, 16, [&](int64_t first, int64_t last) {
    uint64_t sum = 0;
    for (int64_t i = first; i < last; ++i) {
      const auto word = read_unaligned<uint64_t>(static_cast<const char*>(data) + 8 * i);
      sum += mix64(word ^ i * golden_ratio);
    }
    digest += sum;
  });
  return digest;
}

}  // namespace opsmith

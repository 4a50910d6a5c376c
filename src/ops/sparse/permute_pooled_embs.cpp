#include <cstring>
#include <vector>

#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "opsmith/sparse.h"

namespace opsmith {

void permute_pooled_embs(const Context& context, ConstView pooled, ConstView block_offsets,
                         ConstView permute, View out) {
  const Check check("permute_pooled_embs");
  check.output("out", out, pooled.dtype(), pooled.shape());
  if (pooled.elements() == 0) return;
  check.that(pooled.rank() >= 2, "pooled_embs must be at least a 2-D tensor, got shape {}",
             pooled.shape());
  const int64_t columns = pooled.size(1);
  const Contiguous starts =
      checked_offsets(check, context, "offset_dim_list", block_offsets, columns);
  const int64_t blocks = starts.size(0) - 1;
  check.that(blocks > 0 && starts.indices()[0] == 0, "offset_dim_list must start a block at 0");
  const Contiguous order = checked_indices(check, context, "permute_list", permute, blocks);
  check.shape("permute_list", permute, {blocks});

  // Byte ranges of an input row, in output order. Blocks that stay neighbours move as one.
  struct Run {
    int64_t begin;
    int64_t end;
  };
  std::vector<Run> runs;
  std::vector<bool> used(blocks);
  const int64_t column_bytes = row_bytes(pooled, 2);
  for (int64_t i = 0; i < blocks; ++i) {
    const int64_t block = order.indices()[i];
    check.that(!used[block], "permute_list[{}] repeats {}", i, block);
    used[block] = true;
    const int64_t begin = starts.indices()[block] * column_bytes;
    const int64_t end =
        (block + 1 == blocks ? columns : starts.indices()[block + 1]) * column_bytes;
    if (runs.empty() || runs.back().end != begin) runs.push_back({begin, begin});
    runs.back().end = end;
  }

  const Contiguous input(context, pooled, 1);
  const int64_t bytes = columns * column_bytes;
  for_each_range(context, pooled.size(0), 2 * bytes, [&](int64_t first, int64_t last) {
    std::byte* to = out.as<std::byte>() + first * bytes;
    for (int64_t row = first; row < last; ++row) {
      const std::byte* from = input.as<std::byte>() + row * input.byte_stride(0);
      const std::byte* upcoming = row + 1 < last ? from + input.byte_stride(0) : from;
      for (const Run& run : runs) {
        // The reads jump about, so the next row is fetched in step with the writes, in order.
        const int64_t size = run.end - run.begin;
        for (int64_t i = 0; i < size; i += 64) __builtin_prefetch(upcoming + i, 0, 2);
        upcoming += size;
        std::memcpy(to, from + run.begin, size);
        to += size;
      }
    }
  });
}

}  // namespace opsmith

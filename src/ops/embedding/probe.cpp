#include "opsmith/probe.h"

#include <atomic>

#include "base/check.h"
#include "base/prefetch.h"
#include "ops/common/contiguous.h"
#include "ops/common/index_scan.h"
#include "runtime/tasks.h"

namespace opsmith {

int64_t probe_rows(const Context& context, ConstView table, ConstView ids) {
  const Check check("probe_rows");
  check.rank("table", table, 2);
  check.that(table.contiguous(), "table must be contiguous, got strides {}", table.strides());
  check.rank("ids", ids, 1);
  check.dtype("ids", ids, DType::int64);
  const Contiguous rows(context, ids);
  const int64_t row_bytes = table.size(1) * size_of(table.dtype());
  const int64_t distance = prefetch_distance(row_bytes);

  std::atomic<int64_t> total = 0;
  for_each_range(context, ids.size(0), row_bytes, [&](int64_t begin, int64_t end) {
    check.that(all_within(rows.indices(), begin, end, 0, table.size(0)),
               "an id is outside the table's {} rows", table.size(0));
    const auto* id = rows.as<int64_t>();
    const auto* bytes = table.as<uint8_t>();
    int64_t sum = 0;
    for (int64_t i = begin; i < end; ++i) {
      if (i + distance < end) prefetch(bytes + id[i + distance] * row_bytes, row_bytes);
      const uint8_t* row = bytes + id[i] * row_bytes;
      for (int64_t offset = 0; offset < row_bytes; offset += cache_line) sum += row[offset];
    }
    total += sum;
  });
  return total;
}

}  // namespace opsmith

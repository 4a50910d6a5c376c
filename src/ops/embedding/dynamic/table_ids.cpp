#include "ops/embedding/dynamic/table_ids.h"

#include <algorithm>
#include <bit>
#include <random>

#include "base/hash.h"
#include "ops/embedding/bounds.h"
#include "ops/embedding/layout.h"

namespace opsmith::ops::embedding {

TableIds::TableIds(const Check& check, const Context& context, const Shapes& tables,
                   const EmbeddingBatch& batch, const EmbeddingOptions& options)
    : ranges(tables.size()) {
  const Layout layout(check, tables, batch, options);
  const int64_t count = batch.indices.size(0), bags = batch.offsets.size(0) - 1;
  check.that(count <= INT32_MAX, "a batch must have fewer than 2^31 ids, got {}", count);
  const Contiguous given_offsets(context, batch.offsets);
  const IndexArray offsets = given_offsets.indices();
  if (!offsets_valid(context, offsets, bags, count)) {
    Violations fatal(check, BoundsCheck::fatal);
    std::vector<int64_t> unused(bags + 1);
    repair_offsets(offsets, bags, count, fatal, unused.data());
  }
  ids = Contiguous(context, batch.indices);
  first_id = offsets[0];
  for (const Segment& segment : layout.segments) {
    const IdRange range{offsets[segment.first_bag], offsets[segment.first_bag + segment.bags]};
    if (range.begin < range.end) ranges[segment.table].push_back(range);
  }
}

DistinctIds::DistinctIds(int64_t most) : slots_(std::bit_ceil<uint64_t>(3 * most), -1) {
  ids.reserve(most);
  uses.reserve(most);
}

int32_t DistinctIds::add(int64_t id, int64_t use_count) {
  static const uint64_t salt = std::random_device()();
  for (uint64_t place = mix64(static_cast<uint64_t>(id) ^ salt);; ++place) {
    int32_t& number = slots_[place & (slots_.size() - 1)];
    if (number < 0) {
      number = static_cast<int32_t>(ids.size());
      ids.push_back(id);
      uses.push_back(static_cast<int32_t>(use_count));
      return number;
    }
    if (ids[number] == id) {
      uses[number] = static_cast<int32_t>(std::min<int64_t>(uses[number] + use_count, INT32_MAX));
      return number;
    }
  }
}

}  // namespace opsmith::ops::embedding

// Dynamic tables on real threads. `make test-threads` runs this under ThreadSanitizer.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "../runtime/thread_context.h"
#include "opsmith/dynamic_embedding.h"

namespace opsmith {
namespace {

std::vector<int32_t> rows_of_each_step(const Context& context) {
  constexpr int64_t count = 40000;
  const std::array tables{DynamicTableOptions{"recent", 4, 3000},
                          DynamicTableOptions{"frequent", 4, 3000, Eviction::lfu, 2}};
  DynamicEmbedding module(tables);
  std::mt19937_64 random(1);
  std::vector<int64_t> ids(2 * count);
  const std::vector<int64_t> offsets{0, count, 2 * count};
  std::vector<int32_t> found;
  for (int64_t step = 0; step < 4; ++step) {
    // Each id occurs in every thread's share.
    std::ranges::generate(ids, [&] { return 1000 * step + random() % 2000; });
    const BatchRows rows = module.admit(context, {ids, offsets}, {}, {step});
    found.insert(found.end(), rows.view().as<int32_t>(), rows.view().as<int32_t>() + ids.size());
  }
  EXPECT_GT(module.statistics(1).evictions, 0);
  return found;
}

TEST(DynamicTables, ThreadsThatShareIdsGiveOneThreadsRows) {
  EXPECT_TRUE(rows_of_each_step(ThreadContext(4, Arrival::together)) ==
              rows_of_each_step(SerialContext()));
}

}  // namespace
}  // namespace opsmith

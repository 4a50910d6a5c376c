#include <atomic>

#include "ops/common/contiguous.h"
#include "ops/serving/cache/sets.h"
#include "opsmith/row_cache.h"
#include "runtime/tasks.h"

namespace opsmith {

void cache_lookup(const Context& context, ConstView linear_indices, ConstView residents,
                  int64_t invalid_index, View locations, View statistics) {
  const Check check("lxu_cache_lookup");
  check.index_vector("linear_cache_indices", linear_indices);
  check.output("the output", locations, DType::int32, linear_indices.shape());
  ops::serving::check_statistics(check, statistics);
  if (linear_indices.size(0) == 0) return;
  const ops::serving::Sets sets(check, residents);
  const Contiguous given(context, linear_indices);
  const IndexArray indices = given.indices();
  std::atomic<int64_t> misses = 0;
  for_each_range(context, given.size(0), cache_line + 8 * sets.ways(),
                 [&](int64_t begin, int64_t end) {
                   int64_t missed = 0;
                   sets.find(indices, begin, end, [&](int64_t i, int64_t location) {
                     const bool valid = indices[i] != invalid_index;
                     locations.as<int32_t>()[i] = valid ? static_cast<int32_t>(location) : -1;
                     missed += valid && location < 0;
                   });
                   misses += missed;
                 });
  ops::serving::add_to(statistics, ops::serving::lookup_misses, misses);
}

}  // namespace opsmith

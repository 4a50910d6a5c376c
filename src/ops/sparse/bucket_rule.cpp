#include "ops/sparse/bucket_rule.h"

#include "ops/common/checked_indices.h"

namespace opsmith::ops::sparse {
namespace {

uint64_t saturating_product(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

std::vector<uint64_t> read_boundaries(const Check& check, const Context& context,
                                      const ConstView& view, int64_t feature) {
  const std::string name = format_text("block_bucketize_pos[{}]", feature);
  const Contiguous checked = checked_offsets(check, context, name, view, INT64_MAX);
  check.that(checked.indices()[0] == 0, "{} must start at 0, got {}", name, checked.indices()[0]);
  return checked.indices().visit(
      [&](const auto* values) { return std::vector<uint64_t>(values, values + view.size(0)); });
}

}  // namespace

std::vector<BucketRule> bucket_rules(const Check& check, const Context& context,
                                     const Bucketing& bucketing) {
  const int64_t ranks = bucketing.ranks;
  check.that(ranks >= 1, "my_size must be > 0, got {}", ranks);
  check.that(ranks <= INT32_MAX, "my_size must be at most {}, got {}", INT32_MAX, ranks);
  check.index_vector("block_sizes", bucketing.block_sizes);
  const Contiguous sizes(context, bucketing.block_sizes);
  const int64_t features = sizes.size(0);
  const Contiguous totals(context, bucketing.total_blocks);
  if (totals.present()) {
    check.shape("total_num_blocks", totals, {features});
    check.index_dtype("total_num_blocks", totals);
  }
  const Contiguous keep(context, bucketing.keep_ids_per_feature);
  if (keep.present()) check.output("keep_orig_idx_per_feature", keep, DType::boolean, {features});
  const bool uniform = bucketing.boundaries.empty();
  check.that(uniform || std::ssize(bucketing.boundaries) == features,
             "block_bucketize_pos has {} entries for {} features", bucketing.boundaries.size(),
             features);

  std::vector<BucketRule> rules;
  rules.reserve(features);
  for (int64_t f = 0; f < features; ++f) {
    // TorchRec casts block sizes to the dtype of the ids, which can leave an int32 one negative.
    // Its products then wrap around as they do in FBGEMM, so that each id keeps its rank.
    const int64_t given = sizes.indices()[f];
    check.that(given >= 0 || sizes.dtype() == DType::int32,
               "block_sizes[{}] must not be negative, got {}", f, given);
    const auto ids_in = [given](uint64_t count) -> uint64_t {
      return given < 0 ? static_cast<uint32_t>(given * count) : saturating_product(given, count);
    };
    const int64_t blocks = totals.present() ? totals.indices()[f] : ranks;
    check.that(!uniform || blocks % ranks == 0,
               "total_num_blocks[{}] = {} must be a multiple of my_size ({})", f, blocks, ranks);
    check.that(blocks > 0, "total_num_blocks[{}] must be positive, got {}", f, blocks);
    const uint64_t per_rank = std::max<int64_t>(blocks / ranks, 1);
    rules.push_back({
        .ranks = static_cast<uint64_t>(ranks),
        .block_size = ids_in(1),
        .total_blocks = Divisor(blocks),
        .blocks_per_rank = Divisor(per_rank),
        .ids_per_rank = Divisor(std::max<uint64_t>(ids_in(per_rank), 1)),
        .ids_in_blocks = ids_in(blocks),
        .boundaries = uniform ? std::vector<uint64_t>()
                              : read_boundaries(check, context, bucketing.boundaries[f], f),
        .keep_ids = keep.present() ? keep.as<uint8_t>()[f] != 0 : bucketing.keep_ids,
    });
  }
  return rules;
}

}  // namespace opsmith::ops::sparse

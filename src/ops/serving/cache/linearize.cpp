#include "base/arithmetic.h"
#include "ops/common/checked_indices.h"
#include "ops/serving/feature_ranges.h"
#include "opsmith/row_cache.h"

namespace opsmith {
namespace {

class Linearizer {
 public:
  Linearizer(const Check& check, const Context& context, const ConstView& first_rows) {
    check.index_vector("cache_hash_size_cumsum", first_rows);
    check.that(first_rows.size(0) > 1,
               "cache_hash_size_cumsum must have an entry per feature, and one more");
    first_rows_ = Contiguous(context, first_rows);
    total_ = first_rows_.indices()[features()];
    check.that(total_ >= 0, "cache_hash_size_cumsum must end in the number of rows, got {}",
               total_);
  }

  int64_t features() const { return first_rows_.size(0) - 1; }
  int64_t total() const { return total_; }

  int64_t operator()(int64_t feature, int64_t id) const {
    const int64_t first = below(feature, features()) ? first_rows_.indices()[feature] : -1;
    if (first < 0 || id < 0) return total_;
    // An id past the end is no error here: FBGEMM's module checks and repairs its ids later.
    return id < total_ - first ? first + id : total_;
  }

 private:
  Contiguous first_rows_;
  int64_t total_;
};

}  // namespace

void linearize_cache_indices(const Context& context, ConstView first_rows, ConstView ids,
                             ConstView offsets, View out, ConstView feature_bag_offsets,
                             int64_t first_position) {
  const Check check("linearize_cache_indices");
  const Linearizer linear(check, context, first_rows);
  const int64_t features = linear.features();
  check.index_vector("indices", ids);
  check.output("out", out, DType::int64, ids.shape());
  check.that(first_position >= 0, "indices_base_offset must not be negative, got {}",
             first_position);
  const auto starts = checked_offsets(check, context, "offsets", offsets, INT64_MAX);
  const int64_t bags = offsets.size(0) - 1;
  Contiguous first_bags;
  if (feature_bag_offsets.present()) {
    check.shape("B_offsets", feature_bag_offsets, {features + 1});
    first_bags = checked_offsets(check, context, "B_offsets", feature_bag_offsets, bags);
  } else {
    check.that(bags % features == 0,
               "offsets must have features * batch size + 1 entries, got {} for {} features",
               bags + 1, features);
  }
  const Contiguous given(context, ids);
  ops::serving::for_each_feature_range(
      context, ids.size(0), 16, features,
      [&](int64_t f) {
        return starts.indices()[first_bags.present() ? first_bags.indices()[f]
                                                     : f * (bags / features)] -
               first_position;
      },
      [&](int64_t feature, int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          out.as<int64_t>()[i] = linear(feature, given.indices()[i]);
      });
}

void linearize_cache_indices_from_row_idx(const Context& context, ConstView first_rows,
                                          ConstView features, ConstView ids, View out) {
  const Check check("linearize_cache_indices_from_row_idx");
  const Linearizer linear(check, context, first_rows);
  check.index_vector("update_row_indices", ids);
  check.shape("update_table_indices", features, ids.shape());
  const auto numbers =
      checked_indices(check, context, "update_table_indices", features, linear.features());
  check.output("out", out, ids.dtype(), ids.shape());
  check.that(out.dtype() == DType::int64 || linear.total() <= INT32_MAX,
             "{} cached rows overflow int32", linear.total());
  const Contiguous given(context, ids);
  for_each_range(context, ids.size(0), 24, [&](int64_t begin, int64_t end) {
    with_index_type(out.dtype(), [&]<class Index>(Index) {
      for (int64_t i = begin; i < end; ++i) {
        out.as<Index>()[i] = static_cast<Index>(linear(numbers.indices()[i], given.indices()[i]));
      }
    });
  });
}

}  // namespace opsmith

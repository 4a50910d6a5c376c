#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/embedding/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/common/index_scan.h"
#include "ops/embedding/bounds.h"
#include "opsmith/embedding.h"

namespace opsmith {
namespace {

using ops::embedding::BagRange;

void set_element(const View& vector, int64_t i, int64_t value) {
  if (vector.dtype() == DType::int64) {
    vector.as<int64_t>()[i * vector.stride(0)] = value;
  } else {
    vector.as<int32_t>()[i * vector.stride(0)] = static_cast<int32_t>(value);
  }
}

std::vector<BagRange> feature_ranges(const Check& check, const Context& context,
                                     const ConstView& rows_per_feature, int64_t bags,
                                     const ConstView& feature_bag_offsets) {
  check.index_vector("rows_per_feature", rows_per_feature);
  const int64_t features = rows_per_feature.size(0);
  const Contiguous rows(context, rows_per_feature);
  const Contiguous starts(context, feature_bag_offsets);
  if (starts.present()) {
    check.shape("feature_bag_offsets", starts, {features + 1});
    check.index_dtype("feature_bag_offsets", starts);
    check.that(starts.indices()[0] == 0 &&
                   ops::embedding::offsets_valid(context, starts.indices(), features, bags),
               "feature_bag_offsets must ascend from 0 to the number of bags, {}", bags);
  } else {
    check.that(
        features == 0 ? bags == 0 : bags % features == 0,
        "offsets size {} is not equal to B ({}) * T ({}) + 1, for a batch size B and T features",
        bags + 1, bags / std::max<int64_t>(features, 1), features);
  }
  const auto start = [&](int64_t feature) {
    return starts.present() ? starts.indices()[feature] : bags / features * feature;
  };
  std::vector<BagRange> ranges(features);
  for (int64_t feature = 0; feature < features; ++feature) {
    ranges[feature] = {start(feature), start(feature + 1), rows.indices()[feature]};
    check.that(ranges[feature].rows >= 0, "rows_per_feature[{}] is negative: {}", feature,
               ranges[feature].rows);
  }
  return ranges;
}

}  // namespace

BoundsReport bounds_check_indices(const Context& context, ConstView rows_per_feature, View indices,
                                  View offsets, BoundsCheck mode, ConstView feature_bag_offsets) {
  const Check check("bounds_check_indices");
  check.index_vector("indices", indices);
  check.index_vector("offsets", offsets);
  if (offsets.size(0) == 0 && indices.size(0) == 0) return {};
  check.that(offsets.size(0) > 0, "offsets must not be empty: it ends with the number of ids");
  const int64_t bags = offsets.size(0) - 1;
  const int64_t id_count = indices.size(0);
  check.that(offsets.dtype() == DType::int64 || id_count <= std::numeric_limits<int32_t>::max(),
             "int32 offsets cannot address {} ids", id_count);
  const auto ranges = feature_ranges(check, context, rows_per_feature, bags, feature_bag_offsets);

  ops::embedding::Violations violations(check, mode);
  const Contiguous given_offsets(context, offsets);
  IndexArray valid_offsets = given_offsets.indices();
  std::vector<int64_t> repaired;
  if (!ops::embedding::offsets_valid(context, valid_offsets, bags, id_count)) {
    repaired.resize(bags + 1);
    ops::embedding::repair_offsets(valid_offsets, bags, id_count, violations, repaired.data());
    for (int64_t i = 0; i <= bags; ++i) set_element(offsets, i, repaired[i]);
    valid_offsets = {repaired.data()};
  }

  const Contiguous ids(context, indices);
  ops::embedding::find_bad_ids(
      context, ids.indices(), valid_offsets, ranges, no_row,
      [&](int64_t feature, int64_t bag, int64_t i) {
        violations.add("id {} at indices[{}] (feature {}, sample {}) is outside its {} rows",
                       ids.indices()[i], i, feature, bag - ranges[feature].first_bag,
                       ranges[feature].rows);
        set_element(indices, i, 0);
      });
  return violations.report();
}

}  // namespace opsmith

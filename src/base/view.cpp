#include "opsmith/view.h"

#include "base/check.h"

namespace opsmith {
namespace {

void check_rank(size_t rank) {
  Check("opsmith").that(rank <= max_rank, "an array can have at most {} dimensions, got {}",
                        max_rank, rank);
}

}  // namespace

Dims::Dims(std::span<const int64_t> values) : rank_(static_cast<int>(values.size())) {
  check_rank(values.size());
  for (int axis = 0; axis < rank_; ++axis) values_[axis] = values[axis];
}

void Dims::push_back(int64_t value) {
  check_rank(rank_ + 1);
  values_[rank_++] = value;
}

int64_t Dims::product() const {
  int64_t product = 1;
  for (const int64_t value : *this) product *= value;
  return product;
}

Dims Dims::contiguous_strides() const {
  Dims strides = *this;
  int64_t stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(values_[axis], 1);
  }
  return strides;
}

}  // namespace opsmith

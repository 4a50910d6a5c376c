#include "opsmith/view.h"

#include "base/check.h"

namespace opsmith {

Dims::Dims(std::span<const int64_t> values) {
  for (const int64_t value : values) push_back(value);
}

void Dims::push_back(int64_t value) {
  Check("opsmith").that(rank_ < max_rank, "an array can have at most {} dimensions", max_rank);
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

#include "ops/serving/store/format.h"

namespace opsmith::ops::serving {

std::vector<QuantizedTable> Contents::views(std::byte* mapping) const {
  const auto data = [&](const Extent& extent) {
    return mapping == nullptr ? nullptr : mapping + extent.offset;
  };
  std::vector<QuantizedTable> views;
  for (const auto& [name, width, type, automatic_range, weight, remapping] : tables) {
    const ConstView ids(data(remapping), remapping.row_bytes == 4 ? DType::int32 : DType::int64,
                        remapping.row_bytes == sizeof(IdBucket)
                            ? Dims{remapping.rows, IdBucket::words}
                            : Dims{remapping.rows});
    views.push_back({.rows = View(data(weight), DType::uint8, {weight.rows, weight.row_bytes}),
                     .width = width,
                     .type = type,
                     .remapping = remapping.row_bytes > 0 ? ids : ConstView(),
                     .name = name,
                     .automatic_range = automatic_range});
  }
  return views;
}

}  // namespace opsmith::ops::serving

#include "ops/serving/live/overlay.h"

#include <array>
#include <cstring>

namespace opsmith::ops::serving {

void Overlay::reserve(int64_t ids) {
  records_.reserve(ids);
  rows_.reserve(ids * row_bytes_);
  free_slots_.reserve(ids);
  index_.reserve(records_.data(), ids);
}

void Overlay::touch(int64_t ids) {
  if (ids <= slots_) return;
  std::memset(&records_[slots_], 0, (ids - slots_) * sizeof(embedding::IdRecord));
  std::memset(row_at(slots_), 0, (ids - slots_) * row_bytes_);
}

void Overlay::put(std::span<const int64_t> ids, const std::byte* const* rows) {
  std::array<int32_t, block> added;
  size_t count = 0;
  index_.find(records_.data(), ids.data(), std::ssize(ids), [&](int64_t i, int32_t slot) {
    if (slot < 0) {
      slot = free_count_ > 0 ? free_slots_[--free_count_] : static_cast<int32_t>(slots_++);
      added[count++] = slot;
    }
    records_[slot] = {ids[i], rows[i] != nullptr ? has_row : evicted, 0};
    if (rows[i] != nullptr) std::memcpy(row_at(slot), rows[i], row_bytes_);
  });
  index_.insert(records_.data(), std::span(added).first(count));
}

void Overlay::erase(std::span<const int64_t> ids) {
  if (size() == 0) return;
  const int64_t first = free_count_;
  index_.find(records_.data(), ids.data(), std::ssize(ids), [&](int64_t, int32_t slot) {
    if (slot < 0) return;
    records_[slot].score = vacant;
    free_slots_[free_count_++] = slot;
  });
  index_.erase(records_.data(), std::span(&free_slots_[first], free_count_ - first));
}

}  // namespace opsmith::ops::serving

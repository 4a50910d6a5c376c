#pragma once

// Arguments made from a fuzzer's bytes. Most are valid, so that calls get past their first checks.

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "opsmith/view.h"

namespace opsmith::fuzz {

class Arguments {
 public:
  explicit Arguments(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  int64_t below(int64_t limit) { return limit <= 0 ? 0 : next() % limit; }
  /// Now and then, something else.
  int64_t about(int64_t value) {
    if (next() != 255) return value;
    const int64_t wild[] = {value - 1, value + 1, -1,        -2,        0,         1 << 16,
                            INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, 1LL << 32, 1LL << 62};
    return wild[below(std::size(wild))];
  }

  /// Zeros, in an allocation of their own size. Now and then, an axis is off by one.
  View array(DType dtype, Dims shape) {
    if (next() == 255) {
      int64_t& size = shape[static_cast<int>(below(shape.rank()))];
      size += size > 0 && below(2) == 0 ? -1 : 1;
    }
    memory_.push_back(std::make_unique<std::byte[]>(shape.product() * size_of(dtype)));
    return {static_cast<void*>(memory_.back().get()), dtype, shape};
  }
  View floats(const Dims& shape) { return array(DType::float32, shape); }

  DType index_type() { return below(2) == 0 ? DType::int32 : DType::int64; }
  View integers(DType dtype, const Dims& shape, const auto& value) {
    const View view = array(dtype, shape);
    for (int64_t i = 0; i < view.elements(); ++i) {
      const int64_t entry = about(value(i));
      if (dtype == DType::int64)
        view.as<int64_t>()[i] = entry;
      else
        view.as<int32_t>()[i] = static_cast<int32_t>(entry);
    }
    return view;
  }
  View ids(const Dims& shape, int64_t limit) {
    return integers(index_type(), shape, [&](int64_t) { return below(limit); });
  }
  /// 0, step, 2 step...
  View steps(int64_t count, int64_t step) {
    return integers(index_type(), {count}, [&](int64_t i) { return i * step; });
  }
  /// They rise from 0 to `total`.
  View offsets(int64_t segments, int64_t total) {
    int64_t at = 0;
    return integers(index_type(), {segments + 1}, [&](int64_t i) {
      return at = i == 0 ? 0 : i >= segments ? total : at + below(total - at + 1);
    });
  }
  /// They sum to `total`.
  View lengths(int64_t segments, int64_t total) {
    return integers(index_type(), {segments}, [&](int64_t i) {
      const int64_t length = i + 1 >= segments ? total : below(total + 1);
      total -= length;
      return length;
    });
  }

 private:
  uint8_t next() { return at_ < bytes_.size() ? bytes_[at_++] : 0; }

  std::span<const uint8_t> bytes_;
  size_t at_ = 0;
  std::vector<std::unique_ptr<std::byte[]>> memory_;
};

/// Makes one call of an operator that takes indices. Returns its number, and whether it was
/// refused.
struct Outcome {
  int call;
  bool refused;
};
Outcome call_index_operator(std::span<const uint8_t> bytes);
int index_calls();

}  // namespace opsmith::fuzz

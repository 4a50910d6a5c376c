#include <algorithm>
#include <array>
#include <cstring>

#include "base/arithmetic.h"
#include "ops/common/bytes.h"
#include "ops/sparse/lines.h"
#include "opsmith/jagged.h"

namespace opsmith {
namespace {

/// A block of the padding value, to copy from.
class Padding {
 public:
  static constexpr int64_t block = 1024;
  static constexpr int64_t short_line = 512;
  static constexpr int64_t step = 16;

  explicit Padding(const ConstView& value) : zero_(!value.present()) {
    for (int64_t i = 0; !zero_ && i < block; i += value.bytes()) {
      std::memcpy(&bytes_[i], value.data(), value.bytes());
    }
  }

  void fill(std::byte* to, int64_t count) const {
    if (zero_) return void(std::memset(to, 0, count));
    for (int64_t i = 0; i < count; i += block) {
      std::memcpy(to + i, bytes_.data(), std::min(block, count - i));
    }
  }

  /// Writes `used` bytes of `from` and then padding, with no branch on `used`. It reads and writes
  /// `count` bytes, at most `short_line`, rounded up to `step`.
  void blend(std::byte* to, const std::byte* from, int64_t used, int64_t count) const {
    using Bytes = uint8_t __attribute__((vector_size(step)));
    const auto load = [](const void* address) {
      Bytes value;
      std::memcpy(&value, address, step);
      return value;
    };
    const Bytes padding = load(bytes_.data());
    for (int64_t i = 0; i < count; i += step) {
      const Bytes blended =
          padding ^ ((load(from + i) ^ padding) & load(&masks[short_line - used + i]));
      std::memcpy(to + i, &blended, step);
    }
  }

 private:
  static constexpr auto masks = [] {
    std::array<uint8_t, 2 * short_line> ones_then_zeros{};
    std::fill_n(ones_then_zeros.begin(), short_line, 0xff);
    return ones_then_zeros;
  }();

  bool zero_;
  std::array<std::byte, block> bytes_{};
};

}  // namespace

void jagged_to_padded_dense(const Context& context, ConstView values,
                            std::span<const ConstView> offsets, View dense, ConstView padding) {
  const Check check("jagged_to_padded_dense");
  const ops::sparse::Lines lines(check, context, values, offsets, dense);
  check.output("the dense tensor", dense, values.dtype(), dense.shape());
  check.that(!padding.present() || (padding.elements() == 1 && padding.dtype() == values.dtype()),
             "padding must be one element of the values' dtype");
  if (dense.elements() == 0) return;
  const Contiguous input(context, values);
  const Padding pad(padding);
  const int64_t bytes = row_bytes(values);
  const int64_t line_bytes = lines.length() * bytes;
  const int64_t blended_bytes = round_up(line_bytes, Padding::step);
  const int64_t value_bytes = values.bytes();

  for_each_range(context, lines.count(), 2 * line_bytes, [&](int64_t first, int64_t last) {
    std::byte* to = dense.as<std::byte>() + first * line_bytes;
    if (value_bytes == 0) return pad.fill(to, (last - first) * line_bytes);
    for (int64_t line = first; line < last; ++line, to += line_bytes) {
      const auto [begin, end] = lines.rows(line);
      const std::byte* from = input.as<std::byte>() + begin * bytes;
      const int64_t used = std::min((end - begin) * bytes, line_bytes);
      if (line_bytes <= Padding::short_line && (last - line) * line_bytes >= blended_bytes &&
          begin * bytes + blended_bytes <= value_bytes) {
        pad.blend(to, from, used, line_bytes);
      } else {
        std::memcpy(to, from, used);
        pad.fill(to + used, line_bytes - used);
      }
    }
  });
}

void dense_to_jagged(const Context& context, ConstView dense, std::span<const ConstView> offsets,
                     View values) {
  const Check check("dense_to_jagged");
  const ops::sparse::Lines lines(check, context, values, offsets, dense);
  check.output("values", values, dense.dtype(), values.shape());
  if (values.elements() == 0) return;
  const int64_t bytes = row_bytes(values);
  const int64_t count = lines.count();
  // With one level the lines cover all the segments, and each zeroes what it cuts off.
  const bool covered = offsets.size() == 1 && dense.elements() > 0;
  zero_bytes(context, values, 0, covered ? lines.rows(0).begin * bytes : values.bytes());
  if (covered) zero_bytes(context, values, lines.rows(count - 1).end * bytes, values.bytes());
  if (dense.elements() == 0) return;

  const Contiguous input(context, dense);
  const int64_t line_bytes = lines.length() * bytes;
  for_each_range(context, count, line_bytes + values.bytes() / count,
                 [&](int64_t first, int64_t last) {
                   const int64_t owned_end = covered ? lines.rows(last - 1).end : 0;
                   const std::byte* from = input.as<std::byte>() + first * line_bytes;
                   for (int64_t line = first; line < last; ++line, from += line_bytes) {
                     const auto [begin, end] = lines.rows(line);
                     std::byte* to = values.as<std::byte>() + begin * bytes;
                     const int64_t size = (end - begin) * bytes;
                     copy_piece(to, from, std::min(size, line_bytes),
                                std::min((owned_end - begin) * bytes, (count - line) * line_bytes));
                     if (size > line_bytes) std::memset(to + line_bytes, 0, size - line_bytes);
                   }
                 });
}

int64_t jagged_size(std::span<const ConstView> offsets) {
  ops::sparse::check_levels(Check("dense_to_jagged"), offsets);
  const ConstView& last = offsets.back();
  return IndexArray{last.data(), last.dtype() == DType::int64}[(last.size(0) - 1) * last.stride(0)];
}

}  // namespace opsmith

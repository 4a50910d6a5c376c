#include "ops/collective/wire.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/formats/float_vector.h"
#include "runtime/tasks.h"

namespace opsmith::ops::collective {
namespace {

/// Consecutive tiles of one row.
struct Stretch {
  int64_t row;
  int64_t column;  ///< Within the block.
  int64_t count;   ///< Of elements.
  int64_t tile;    ///< Counted from the first of those asked for.

  std::byte* in(const Rows& rows) const { return rows.at(row) + column * size_of(rows.dtype); }
};

void for_each_stretch(const Context& context, const Tiles& tiles, int64_t arrays,
                      FunctionRef<void(const Stretch&)> body) {
  if (tiles.first == tiles.last) return;
  const int64_t per_row = divide_up(tiles.width, tile_columns);
  for_each_range(context, tiles.last - tiles.first, arrays * 4 * tile_columns,
                 [&](int64_t begin, int64_t end) {
                   while (begin < end) {
                     const int64_t place = (tiles.first + begin) % per_row;
                     const int64_t length = std::min(end - begin, per_row - place);
                     const int64_t column = place * tile_columns;
                     body({(tiles.first + begin) / per_row, column,
                           std::min(length * tile_columns, tiles.width - column), begin});
                     begin += length;
                   }
                 });
}

Terms advanced(const Terms& terms, int64_t bytes) {
  return {terms.first + bytes, terms.stride, terms.count};
}

std::vector<float> checked_scales(const Check& check, const Context& context, std::string_view name,
                                  const ConstView& given, int64_t n) {
  const FloatVector floats(check, context, name, given, n);
  std::vector<float> scales(floats.data(), floats.data() + n);
  for (int64_t i = 0; i < n; ++i) {
    check.that(scales[i] > 0 && std::isfinite(scales[i]),
               "{}[{}] is {}, but must be positive and finite", name, i, scales[i]);
  }
  return scales;
}

}  // namespace

Wire::Wire(const Context& context, DType terms, DType sums)
    : context_(context), kernels_(collective_kernels(context.isa())), terms_(terms), sums_(sums) {}

Wire::Wire(const Check& check, const Context& context, const Compression& compression, int64_t n,
           DType sums)
    : Wire(context, DType::float32, sums) {
  format_ = compression.format;
  if (format_ == NumberFormat::int8) {
    partial_scales_ =
        checked_scales(check, context, "partial_scales", compression.partial_scales, n);
    sum_scales_ = checked_scales(check, context, "sum_scales", compression.sum_scales, n);
    return;
  }
  check.that(
      !compressed() || format_ == NumberFormat::fp8_e4m3 || format_ == NumberFormat::fp8_e5m2,
      "products travel as float32, int8, fp8_e4m3 or fp8_e5m2, got {}", name_of(format_));
  check.that(!compression.partial_scales.present() && !compression.sum_scales.present(),
             "only int8 compression takes scales, got {}", name_of(format_));
}

std::string Wire::description() const {
  if (format_ != NumberFormat::int8) return std::string(name_of(format_));
  const auto digest = [](const std::vector<float>& scales) {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(scales.data()), 4 * scales.size()});
  };
  return format_text("int8 with scales that hash to {} and {}", digest(partial_scales_),
                     digest(sum_scales_));
}

TileCoding Wire::coding_from(int64_t column) const {
  if (format_ != NumberFormat::int8) return {format_, nullptr, nullptr};
  return {format_, partial_scales_.data() + column, sum_scales_.data() + column};
}

void Wire::encode(const Tiles& tiles, const Rows& terms, std::byte* to) const {
  for_each_stretch(context_, tiles, 2, [&](const Stretch& s) {
    std::byte* target = to + s.tile * term_tile_bytes();
    if (compressed()) {
      kernels_.compress(coding_from(tiles.column + s.column),
                        reinterpret_cast<const float*>(s.in(terms)), s.count, target);
    } else {
      std::memcpy(target, s.in(terms), s.count * size_of(terms_));
    }
  });
}

void Wire::sum(const Tiles& tiles, const Terms& terms, std::byte* to) const {
  for_each_stretch(context_, tiles, terms.count + 1, [&](const Stretch& s) {
    const Terms here = advanced(terms, s.tile * term_tile_bytes());
    std::byte* target = to + s.tile * sum_tile_bytes();
    compressed()
        ? kernels_.sum_compressed(coding_from(tiles.column + s.column), here, s.count, target)
        : kernels_.sum(here, terms_, s.count, target, sums_);
  });
}

void Wire::decode(const Tiles& tiles, const std::byte* sums, const Rows& out) const {
  for_each_stretch(context_, tiles, 2, [&](const Stretch& s) {
    const std::byte* source = sums + s.tile * sum_tile_bytes();
    if (compressed()) {
      kernels_.expand(coding_from(tiles.column + s.column), source, s.count, s.in(out), sums_);
    } else {
      std::memcpy(s.in(out), source, s.count * size_of(sums_));
    }
  });
}

void Wire::sum_into(const Tiles& tiles, const Terms& terms, const Rows& out) const {
  for_each_stretch(context_, tiles, terms.count + 1, [&](const Stretch& s) {
    kernels_.sum(advanced(terms, s.tile * term_tile_bytes()), terms_, s.count, s.in(out), sums_);
  });
}

}  // namespace opsmith::ops::collective

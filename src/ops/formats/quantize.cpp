#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "base/half.h"
#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "ops/formats/dynamic.h"
#include "ops/formats/grid_search.h"
#include "ops/formats/scaled_matrix.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

struct Range {
  float low = 0;
  float high = 0;
};

/// The values, less the zero point, that a block's range is mapped to.
Range code_range(const ScaledMatrix& matrix) {
  const auto zero = static_cast<float>(matrix.zero_point);
  return {traits_of(matrix.format).lowest - zero, traits_of(matrix.format).highest - zero};
}

/// Stores `value`, and returns what was stored.
float store(const View& array, int64_t i, float value) {
  return with_float_type(
      array.dtype(), [&]<class T>(T) { return to_float(array.as<T>()[i] = from_float<T>(value)); });
}

/// code = value / scale + zero.
struct Mapping {
  float scale;
  float zero;
};

class BlockScaler {
 public:
  BlockScaler(const Check& check, const ScaledMatrix& out)
      : check_(check), out_(out), codes_(code_range(out)) {
    check.that(
        out.offsets.present() || (codes_.low < 0 && codes_.high > 0) || !out.scales.present(),
        "{} codes with a zero point of {} have only one sign, so they need offsets",
        name_of(out.format), out.zero_point);
  }

  /// Chooses and stores the block's scale and offset.
  Mapping operator()(int64_t block, const Range& values) const {
    const auto zero = static_cast<float>(out_.zero_point);
    const float largest = std::max(-values.low, values.high);
    if (out_.scales.dtype() == DType::uint8) {
      const int exponent =
          largest == 0 ? -127
                       : std::clamp(std::ilogb(largest) - std::ilogb(codes_.high), -127, 127);
      out_.scales.as<uint8_t>()[block] = exponent + 127;
      return {std::ldexp(1.0F, exponent), zero};
    }
    float ideal = largest / std::min(-codes_.low, codes_.high);
    if (out_.offsets.present()) {
      ideal = (values.high / 2 - values.low / 2) / ((codes_.high - codes_.low) / 2);
    } else if (traits_of(out_.format).scale_may_be_negative && out_.zero_point == 0) {
      ideal = (values.high > -values.low ? values.high : values.low) / codes_.low;
    }
    float scale = store(out_.scales, block, ideal);
    check_.that(std::isfinite(scale), "a block needs a scale of {}, which {} cannot hold", ideal,
                out_.scales.dtype());
    if (scale == 0) scale = store(out_.scales, block, 1);
    if (!out_.offsets.present()) return {scale, zero};
    // A whole number, so that zero stays exact.
    return {scale, zero - store(out_.offsets, block, std::rint(values.low / scale) - codes_.low)};
  }

  /// Replaces a block's `plain` mapping with the best that a search finds.
  Mapping improved(const FormatKernels& kernels, int64_t block, const Mapping& plain,
                   std::span<const float> values, const float* importance) const {
    const auto zero = static_cast<float>(out_.zero_point);
    const Grid grid =
        best_grid(kernels, {values.data(), importance, std::ssize(values), codes_.low, codes_.high},
                  {plain.scale, zero - plain.zero}, out_.offsets.present(), out_.scales.dtype());
    store(out_.scales, block, grid.scale);
    if (out_.offsets.present()) store(out_.offsets, block, grid.offset);
    return {grid.scale, zero - grid.offset};
  }

 private:
  Check check_;
  ScaledMatrix out_;
  Range codes_;
};

bool repays_search(const ScaledMatrix& out, const MatrixShape& shape) {
  return traits_of(out.format).is_integer() && is_kernel_float(out.scales.dtype()) &&
         out.scales.elements() > 0 && shape.block_rows == 1 && shape.columns > 0 &&
         (code_bits(out.format) < 8 || shape.block_columns <= 256);
}

void encode_matrix(const Context& context, const ConstView& values, const ScaledMatrix& out,
                   bool saturate, std::optional<ColumnImportance> weighting) {
  const Check check("quantize");
  const MatrixShape shape(check, "out", out);
  check.shape("values", values, {shape.rows, shape.columns});
  check.kernel_float("values", values);
  check.that(out.codes.contiguous() && out.scales.contiguous() && out.offsets.contiguous(),
             "the arrays of out must be contiguous");
  check_apart(check, {{"codes", out.codes}, {"scales", out.scales}, {"offsets", out.offsets}},
              {{"values", values}});
  const BlockScaler choose_mapping(check, out);
  const FormatKernels& kernels = format_kernels(context.isa());
  const Contiguous input(context, values, 1);
  const Rows rows = rows_of(input);
  const Rows codes = rows_of(out.codes);

  // Calls `body(row, floats)` for rows [first, last).
  const auto for_each_row = [&](int64_t first, int64_t last, const auto& body) {
    std::vector<float> floats(shape.columns);
    for (int64_t r = first; r < last; ++r) {
      kernels.convert(rows.at(r), rows.dtype, shape.columns, floats.data(), DType::float32);
      body(r, floats.data());
    }
  };
  const auto block_width = [&](int64_t block) {
    return std::min(shape.block_columns, shape.columns - block * shape.block_columns);
  };

  std::vector<Mapping> mappings(out.scales.elements());
  for_each_range(context, mappings.empty() ? 0 : shape.row_blocks,
                 8 * shape.block_rows * shape.columns, [&](int64_t first, int64_t last) {
                   std::vector<Range> ranges(shape.column_blocks);
                   for (int64_t row_block = first; row_block < last; ++row_block) {
                     std::ranges::fill(ranges, Range{});
                     for_each_row(
                         row_block * shape.block_rows,
                         std::min((row_block + 1) * shape.block_rows, shape.rows),
                         [&](int64_t r, const float* floats) {
                           for (int64_t b = 0; b < shape.column_blocks; ++b) {
                             kernels.widen_range(floats + b * shape.block_columns, DType::float32,
                                                 block_width(b), ranges[b].low, ranges[b].high);
                             check.that(!std::isnan(ranges[b].low),
                                        "row {} of the values has a NaN or an infinity", r);
                           }
                         });
                     for (int64_t b = 0; b < shape.column_blocks; ++b) {
                       mappings[row_block * shape.column_blocks + b] =
                           choose_mapping(row_block * shape.column_blocks + b, ranges[b]);
                     }
                   }
                 });

  const bool search = weighting && repays_search(out, shape);
  const auto importance = search && weighting == ColumnImportance::inverse_variance
                              ? inverse_variances(context, rows)
                              : std::vector<float>(search ? shape.columns : 0, 1);
  const int64_t row_cost = (search ? 256 : 16) * shape.columns;
  for_each_range(context, shape.rows, row_cost, [&](int64_t first, int64_t last) {
    for_each_row(first, last, [&](int64_t r, float* floats) {
      if (traits_of(out.format).is_float())
        return kernels.convert(floats, DType::float32, shape.columns, codes.at(r), codes.dtype);
      for (int64_t b = 0; b < shape.column_blocks; ++b) {
        const int64_t block = r / shape.block_rows * shape.column_blocks + b;
        const std::span group(floats + b * shape.block_columns, block_width(b));
        Mapping mapping =
            mappings.empty() ? Mapping{1, static_cast<float>(out.zero_point)} : mappings[block];
        if (search) {
          mapping = choose_mapping.improved(kernels, block, mapping, group,
                                            &importance[b * shape.block_columns]);
        }
        // Subtracted, because adding zero would lose the sign of a negative zero.
        const float shift = 0 - mapping.zero;
        for (float& value : group) value = value / mapping.scale - shift;
      }
      kernels.encode_values(floats, shape.columns, traits_of(out.format),
                            saturate || !mappings.empty(), codes.at(r));
    });
  });
}

}  // namespace

void quantize(const Context& context, ConstView values, const ScaledMatrix& out, bool saturate) {
  encode_matrix(context, values, out, saturate, std::nullopt);
}

void quantize_weights(const Context& context, ConstView values, const ScaledMatrix& out,
                      ColumnImportance importance) {
  encode_matrix(context, values, out, true, importance);
}

void quantize_rows_dynamically(const Context& context, ConstView values, View codes, View scales,
                               View zero_points) {
  const Check check("quantize_rows_dynamically");
  check.rank("values", values, 2);
  check.kernel_float("values", values);
  check.output("codes", codes, DType::int8, values.shape());
  check.output("scales", scales, DType::float32, {values.size(0)});
  check.output("zero_points", zero_points, DType::int32, {values.size(0)});
  check_apart(check, {{"codes", codes}, {"scales", scales}, {"zero_points", zero_points}},
              {{"values", values}});
  const Contiguous input(context, values, 1);
  for_each_range(context, values.size(0), 8 * values.size(1), [&](int64_t first, int64_t last) {
    for (int64_t r = first; r < last; ++r) {
      const DynamicQuantization chosen =
          quantize_row(format_kernels(context.isa()), rows_of(input).at(r), values.dtype(),
                       values.size(1), 0, rows_of(codes).at(r));
      scales.as<float>()[r] = chosen.scale;
      zero_points.as<int32_t>()[r] = chosen.zero_point;
    }
  });
}

void convert_qs16_to_qs8(const Context& context, ConstView values, float input_scale,
                         float output_scale, int64_t output_zero_point, View out) {
  const Check check("convert_qs16_to_qs8");
  check.dtype("values", values, DType::int16);
  check.output("out", out, DType::int8, values.shape());
  check_apart(check, {{"out", out}}, {{"values", values}});
  const float ratio = input_scale / output_scale;
  check.that(ratio >= 0x1p-16F && ratio <= 0x1p8F,
             "input_scale / output_scale must be in [2^-16, 2^8], got {}", ratio);
  check.that(output_zero_point >= -128 && output_zero_point <= 127,
             "output_zero_point must be an int8, got {}", output_zero_point);
  const Contiguous input(context, values);
  const int64_t multiplier = std::lrint(65536 * ratio);
  const int64_t shift = output_zero_point * 65536 + 32768;
  for_each_range(context, values.elements(), 16, [&](int64_t first, int64_t last) {
    std::transform(input.as<int16_t>() + first, input.as<int16_t>() + last,
                   out.as<int8_t>() + first, [=](int16_t value) {
                     return std::clamp<int64_t>((value * multiplier + shift) >> 16, -128, 127);
                   });
  });
}

}  // namespace opsmith

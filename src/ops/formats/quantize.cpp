#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "base/half.h"
#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "ops/formats/block_scaler.h"
#include "ops/formats/dynamic.h"
#include "ops/formats/grid_search.h"
#include "ops/formats/scaled_matrix.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

bool repays_search(const ScaledMatrix& out, const MatrixShape& shape) {
  return traits_of(out.format).is_integer() && is_kernel_float(out.scales.dtype()) &&
         out.scales.elements() > 0 && shape.block_rows == 1 && shape.columns > 0 &&
         (code_bits(out.format) < 8 || shape.block_columns <= 256);
}

void encode_matrix(const Context& context, const ConstView& values, const ScaledMatrix& out,
                   bool saturate, std::optional<ColumnImportance> weighting) {
  const Check check("quantize");
  const MatrixShape shape = check_quantizing(check, values, out);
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

  std::vector<CodeMapping> mappings(out.scales.elements());
  for_each_range(context, mappings.empty() ? 0 : shape.row_blocks,
                 8 * shape.block_rows * shape.columns, [&](int64_t first, int64_t last) {
                   std::vector<ValueRange> ranges(shape.column_blocks);
                   for (int64_t row_block = first; row_block < last; ++row_block) {
                     std::ranges::fill(ranges, ValueRange{});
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
        CodeMapping mapping =
            mappings.empty() ? CodeMapping{1, static_cast<float>(out.zero_point)} : mappings[block];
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
    const FormatKernels& kernels = format_kernels(context.isa());
    const Rows from = rows_of(input);
    measure_rows(kernels, from.at(first), from.stride, from.dtype, last - first, from.width,
                 [&](int64_t number, const DynamicQuantization& chosen) {
                   const int64_t r = first + number;
                   kernels.encode_bytes(from.at(r), from.dtype, from.width, chosen, 0,
                                        rows_of(codes).at(r));
                   scales.as<float>()[r] = chosen.scale;
                   zero_points.as<int32_t>()[r] = chosen.zero_point;
                 });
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

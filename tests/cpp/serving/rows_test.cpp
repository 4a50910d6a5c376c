#include <algorithm>

#include "support/quantized_rows.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(QuantizeRows);

std::vector<uint8_t> plain_integer_row(std::span<const double> values, int bits) {
  const auto [least, greatest] = std::ranges::minmax(values);
  const auto top = static_cast<float>((1 << bits) - 1);
  const auto bias = from_float<Float16>(static_cast<float>(least));
  auto scale = from_float<Float16>((static_cast<float>(greatest) - to_float(bias)) / top);
  const float range = static_cast<float>(greatest) - to_float(bias);
  const bool is_tiny = to_float(bias) > -0x1p-12 && greatest < 0x1p-12;
  if (is_tiny && range > 0 && to_float(scale) * top < range) ++scale.bits;
  if (to_float(scale) == 0) scale = from_float<Float16>(1);
  std::vector<uint8_t> row(4 + (values.size() * bits + 7) / 8);
  write_unaligned(&row[0], scale);
  write_unaligned(&row[2], bias);
  for (size_t i = 0; i < values.size(); ++i) {
    const float scaled = (static_cast<float>(values[i]) - to_float(bias)) * (1 / to_float(scale));
    row[4 + i * bits / 8] |= static_cast<int>(std::clamp(std::rint(scaled), 0.0F, top))
                             << (i * bits % 8);
  }
  return row;
}

TEST_P(QuantizeRows, MatchesThePlainFormulaAndDecodesToTheNearest) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const RowType type = random_row_type(random);
    const int64_t rows = size > 100 ? size / 30 : size;
    const int64_t width = random.integer(1, 70);
    const Array values =
        random.uniform(random.float_dtype(), {rows, width}, random.pick({-0.2, 0.19999}), 0.2);
    const Array bytes(DType::uint8, Dims{rows, bytes_per_row(type.format, width)});
    quantize_rows(context, values, type, bytes);
    const Array restored(DType::float32, values.shape());
    dequantize_rows(context, bytes, type, restored);

    const auto given = values.values();
    for (int64_t r = 0; r < rows; ++r) {
      const uint8_t* row = bytes.as<uint8_t>() + r * bytes.size(1);
      const int bits = code_bits(type.format);
      if (bits > 0) {
        ASSERT_EQ(std::vector(row, row + bytes.size(1)),
                  plain_integer_row({&given[r * width], static_cast<size_t>(width)}, bits));
      }
      for (int64_t i = 0; i < width; ++i) {
        const double value = decoded(row, type, i);
        ASSERT_EQ(restored.get(r * width + i), static_cast<float>(value));
        // Half of the spacing at 0.2, for the float formats.
        const double error =
            type.format == RowFormat::fp8 ? 0x1p-11 * (1 << type.fp8_exponent_bits) : 0x1p-14;
        if (bits == 0) {
          ASSERT_NEAR(value, given[r * width + i], error);
        }
      }
    }
  });
}

TEST_P(QuantizeRows, TinyRowsKeepTheirRange) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t) {
    const RowType type{random.pick({RowFormat::int8, RowFormat::int4, RowFormat::int2})};
    const int64_t width = random.integer(1, 70);
    const double peak = random.pick({1e-7, 1e-6, 1e-5, 2e-4});
    const Array values = random.uniform(DType::float32, {1, width}, -peak, peak);
    const Array bytes(DType::uint8, Dims{1, bytes_per_row(type.format, width)});
    quantize_rows(context, values, type, bytes);
    const int bits = code_bits(type.format);
    const uint8_t* row = bytes.as<uint8_t>();
    ASSERT_EQ(std::vector(row, row + bytes.size(1)), plain_integer_row(values.values(), bits));
    for (int64_t i = 0; i < width; ++i)
      ASSERT_NEAR(decoded(row, type, i), values.get(i), peak / ((1 << bits) - 1) + 0x1p-23);
  });
}

TEST_P(QuantizeRows, TheSignOfAZeroBiasDoesNotDependOnTheLevel) {
  std::vector<float> values(35, 1);
  values[3] = values[17] = values[34] = 0;
  values[25] = -0.0F;
  const Array bytes(DType::uint8, Dims{1, 39});
  quantize_rows(context_, {values.data(), {1, 35}}, {RowFormat::int8}, bytes);
  EXPECT_EQ(bytes.get(3), 0x80);
}

}  // namespace
}  // namespace opsmith::test

#include "opsmith/serving.h"
#include "sizes/sizes.h"
#include "support/quantized_rows.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(LookupSizes);

/// Three bags from a table of three rows. The last row, which ends at the guard, is in two of them.
struct Bags {
  std::vector<int64_t> ids{2, 0, 2, 2}, offsets{0, 3, 3, 4};
  EmbeddingBatch batch() const { return {ids, offsets}; }

  /// `value(row, column)` reads the table.
  std::vector<double> sums(int64_t width, const auto& value) const {
    std::vector<double> all(3 * width);
    for (int64_t d = 0; d < width; ++d) {
      all[d] = 2 * value(2, d) + value(0, d);
      all[2 * width + d] = value(2, d);
    }
    return all;
  }
};

// A row is summed in tiles of eight vectors, and its last vector overlaps the one before.
std::set<int64_t> lookup_widths(Isa isa) {
  return sizes(1, 9 * lanes_of(isa) + 1, {16 * lanes_of(isa)});
}

TEST_P(LookupSizes, ForwardAndUpdate) {
  const Bags bags;
  Random random(1);
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    Outputs out(dtype, 3 * *lookup_widths(GetParam()).rbegin());
    for (const int64_t width : lookup_widths(GetParam())) {
      SCOPED_TRACE(testing::Message() << width << " of " << name_of(dtype));
      const Array weights = whole_numbers(random, dtype, {3, width}, 9),
                  gradient = whole_numbers(random, dtype, {3, width}, 9);
      const EmbeddingTable table{weights};
      embedding_forward(context_, {&table, 1}, bags.batch(), out.next(weights.shape()));
      auto exact = weights.values();
      ASSERT_TRUE(
          out.holds(bags.sums(width, [&](int64_t r, int64_t d) { return exact[r * width + d]; })));

      const BatchGradient pass{bags.batch(), gradient};
      embedding_update(context_, {&pass, 1}, {&table, 1}, {.learning_rate = 1});
      for (int64_t d = 0; d < width; ++d) {
        exact[d] -= gradient.get(d);
        exact[2 * width + d] -= 2 * gradient.get(d) + gradient.get(2 * width + d);
      }
      ASSERT_HOLDS(weights, exact);
    }
  }
}

TEST_P(LookupSizes, QuantizedTables) {
  const Bags bags;
  Random random(2);
  Outputs out(DType::float32, 3 * *lookup_widths(GetParam()).rbegin());
  for (const int64_t width : lookup_widths(GetParam())) {
    const Array values = random.uniform(DType::float32, {3, width});
    for (int format = 0; format <= static_cast<int>(RowFormat::fp8); ++format) {
      const RowType type{static_cast<RowFormat>(format)};
      const Array rows(DType::uint8, Dims{3, bytes_per_row(type.format, width)});
      quantize_rows(context_, values, type, rows);
      const QuantizedTable table{rows, width, type};
      quantized_embedding_forward(context_, {&table, 1}, bags.batch(), out.next(values.shape()));
      const auto value = [&](int64_t r, int64_t d) {
        return decoded(rows.as<uint8_t>() + r * rows.size(1), type, d);
      };
      ASSERT_TRUE(out.holds(bags.sums(width, value), 2e-6)) << width << " of " << name_of(type);
    }
  }
}

}  // namespace
}  // namespace opsmith::test

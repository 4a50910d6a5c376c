#include <algorithm>
#include <vector>

#include "base/arithmetic.h"
#include "base/check.h"
#include "opsmith/serving.h"

namespace opsmith {
namespace {

// FBGEMM's numbers, where 0 is DEVICE.
enum Placement : uint8_t { elsewhere, managed, managed_caching, host };

RowFormat format_of(const Check& check, int64_t feature, int sparse_type) {
  constexpr RowFormat first_five[] = {RowFormat::float32, RowFormat::float16, RowFormat::int8,
                                      RowFormat::int4, RowFormat::int2};
  constexpr int fp8 = 6;
  check.that(sparse_type < 5 || sparse_type == fp8,
             "weights_tys[{}] is {}, which is not FP32, FP16, INT8, INT4, INT2 or FP8", feature,
             sparse_type);
  return sparse_type == fp8 ? RowFormat::fp8 : first_five[sparse_type];
}

int64_t entry(const ConstView& vector, int64_t i) {
  i *= vector.stride(0);
  return vector.dtype() == DType::int64 ? vector.as<int64_t>()[i] : vector.as<int32_t>()[i];
}

// A feature whose placement is `elsewhere` gets a table with no rows.
std::vector<QuantizedTable> unpack(const Check& check, const PackedTables& packed,
                                   std::span<const Placement> placements) {
  const int64_t features = std::ssize(placements);
  check.shape("weights_offsets", packed.starts, {features});
  check.index_dtype("weights_offsets", packed.starts);
  check.shape("weights_tys", packed.types, {features});
  check.dtype("weights_tys", packed.types, DType::uint8);
  check.shape("D_offsets", packed.width_sums, {features + 1});
  check.dtype("D_offsets", packed.width_sums, DType::int32);
  check.that(packed.row_alignment > 0 && packed.row_alignment <= INT32_MAX,
             "row_alignment must be positive, got {}", packed.row_alignment);

  // Within each buffer, a table ends where the next one starts.
  std::vector<std::pair<bool, int64_t>> starts;
  starts.reserve(features);
  for (int64_t f = 0; f < features; ++f) {
    if (placements[f] != elsewhere)
      starts.emplace_back(placements[f] == host, entry(packed.starts, f));
  }
  std::ranges::sort(starts);

  std::vector<QuantizedTable> tables(features);
  for (int64_t f = 0; f < features; ++f) {
    const Placement placement = placements[f];
    const bool on_host = placement == host;
    const View& buffer = on_host ? packed.host_weights : packed.managed_weights;
    check.that(buffer.dtype() == DType::uint8 && buffer.contiguous(),
               "the weights must be contiguous uint8, got {} with strides {}", buffer.dtype(),
               buffer.strides());
    const int64_t size = buffer.elements();
    const int64_t start = placement == elsewhere ? size : entry(packed.starts, f);
    check.that(start >= 0 && start <= size,
               "weights_offsets[{}] is {}, but the weights have {} bytes", f, start, size);
    const auto next = std::ranges::upper_bound(starts, std::pair{on_host, start});
    const int64_t end =
        next != starts.end() && next->first == on_host ? std::min(next->second, size) : size;

    QuantizedTable& table = tables[f];
    table.width = entry(packed.width_sums, f + 1) - entry(packed.width_sums, f);
    check.that(table.width > 0, "D_offsets must ascend, but gives feature {} a width of {}", f,
               table.width);
    table.type = {format_of(check, f, packed.types.as<uint8_t>()[f * packed.types.stride(0)]),
                  packed.fp8_exponent_bits, packed.fp8_exponent_bias};
    const int64_t stride =
        round_up(bytes_per_row(table.type.format, table.width), packed.row_alignment);
    table.rows = View(buffer.as<uint8_t>() + start, {(end - start) / stride, stride});
    table.cached = placement == managed_caching;
  }
  return tables;
}

}  // namespace

std::vector<QuantizedTable> unpack_tables(const PackedTables& packed, ConstView placements) {
  const Check check("quantized tables");
  check.index_vector("weights_placements", placements);
  std::vector<Placement> known(placements.size(0));
  for (int64_t f = 0; f < std::ssize(known); ++f) {
    const int64_t placement = entry(placements, f);
    check.that(placement >= managed && placement <= host,
               "weights_placements[{}] is {}; on the CPU it must be MANAGED (1), MANAGED_CACHING "
               "(2) or HOST (3)",
               f, placement);
    known[f] = static_cast<Placement>(placement);
  }
  return unpack(check, packed, known);
}

std::vector<QuantizedTable> unpack_cached_tables(const PackedTables& packed, ConstView first_rows) {
  const Check check("cached tables");
  check.index_vector("cache_hash_size_cumsum", first_rows);
  std::vector<Placement> known;
  for (int64_t f = 0; f + 1 < first_rows.size(0); ++f)
    known.push_back(entry(first_rows, f) < 0 ? elsewhere : managed_caching);
  return unpack(check, packed, known);
}

}  // namespace opsmith

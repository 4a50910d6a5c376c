#include "base/check.h"
#include "kernels/serving/row_format.h"
#include "ops/serving/rows.h"
#include "opsmith/serving.h"

namespace opsmith {
namespace {

constexpr int64_t record_version = 1;

}  // namespace

FormatRecord format_record(const RowType& type, int64_t width) {
  if (type.format == RowFormat::float32) return {record_version, width, 32, 8, 127};
  if (type.format == RowFormat::float16) return {record_version, width, 16, 5, 15};
  if (type.format == RowFormat::fp8)
    return {record_version, width, 8, type.fp8_exponent_bits, type.fp8_exponent_bias};
  return {record_version, width, bits_per_value(type.format), 0, 0};
}

RowType row_type_of(const FormatRecord& record) {
  const Check check("opsmith");
  const auto [version, width, bits, exponent_bits, bias] = record;
  check.that(version <= record_version,
             "a table's format has version {}, and this release reads up to {}: upgrade opsmith",
             version, record_version);
  using enum RowFormat;
  for (const RowFormat format : {float32, float16, int8, int4, int2, fp8}) {
    const RowType type = format == fp8 ? RowType{fp8, exponent_bits, bias} : RowType{format};
    if (format_record(type, width) != record) continue;
    check_row_type(check, type);
    return type;
  }
  check.fail("{} is not the format of a table", Dims(record));
}

}  // namespace opsmith

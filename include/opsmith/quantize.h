#pragma once

// Embedding rows in FBGEMM's n-bit formats.

#include <cstdint>
#include <string>
#include <string_view>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// The integer formats hold unsigned codes, earlier ones in a byte's lower bits, and a header of
/// a float16 scale and bias. A value is scale * code + bias. The others have no header.
enum class RowFormat : uint8_t { float32, float16, int8, int4, int2, fp8 };

std::string_view name_of(RowFormat format);

/// The size of a row of `width` values, header included.
int64_t bytes_per_row(RowFormat format, int64_t width);

struct RowType {
  RowFormat format = RowFormat::int8;
  /// An fp8 code is a sign, from 1 to 7 exponent bits, and the rest mantissa. It has subnormals,
  /// but no infinity or NaN. The bias is from 1 to 126.
  int64_t fp8_exponent_bits = 4;
  int64_t fp8_exponent_bias = 7;

  bool operator==(const RowType&) const = default;
};

/// A format's name, except that fp8 with 5 exponent bits and a bias of 15 is "fp8_e5b15".
std::string name_of(const RowType& type);
/// The reverse. "fp8" alone has the defaults.
RowType parse_row_type(std::string_view name);

/// Lookups read rows whose header is first. FBGEMM's `FusedNBitRowwise` operators put it last.
enum class HeaderPlace : uint8_t { first, last };

struct QuantizeRowsOptions {
  HeaderPlace header = HeaderPlace::first;
  /// Refuse NaN, infinity and, unless the format is float32 or fp8, magnitudes above 65504.
  /// Without this pass, a row with such a value gets unspecified bytes.
  bool check_values = true;
  /// An integer row whose magnitudes are all below 2^-12 has a scale with few bits, or none.
  /// Rounding it up keeps the row's range. FBGEMM rounds to nearest, which clips or flattens it.
  bool round_tiny_scales_up = true;
};

/// Encodes `values` [rows, width], float32, float16 or bfloat16, to nearest. fp8 saturates.
/// `out` is uint8 [rows, bytes_per_row], with contiguous rows. The bytes are the same on every
/// instruction set, and apart from tiny rows are those of FBGEMM's quantizers.
void quantize_rows(const Context& context, ConstView values, const RowType& type, View out,
                   const QuantizeRowsOptions& options = {});

/// The reverse. `out` [rows, width] has contiguous rows. `rows` may end in padding.
void dequantize_rows(const Context& context, ConstView rows, const RowType& type, View out,
                     HeaderPlace header = HeaderPlace::first);

// The formats in which FBGEMM sends pooled embeddings between ranks. The encoders give its bytes,
// on every instruction set, and write contiguous outputs.

/// `values` [rows, width] to uint8 [rows, width + 8]: codes, and then a float32 scale and bias.
/// A row with a value that is not finite decodes to NaNs.
void quantize_fused_8bit(const Context& context, ConstView values, View out);
void dequantize_fused_8bit(const Context& context, ConstView rows, View out,
                           HeaderPlace header = HeaderPlace::last);

/// From float32 of any shape. It rounds ties away from zero, and keeps a NaN.
void quantize_bfloat16(const Context& context, ConstView values, View out);
void dequantize_bfloat16(const Context& context, ConstView values, View out);

/// Codes like those of fp8 rows.
struct Hfp8Format {
  int64_t exponent_bits = 4;
  int64_t exponent_bias = 15;
};

/// To uint8 of the same shape. Greater magnitudes, and NaN, become `limit` or the format's
/// greatest.
void quantize_hfp8(const Context& context, ConstView values, const Hfp8Format& format, float limit,
                   View out);
/// To float32.
void dequantize_hfp8(const Context& context, ConstView codes, const Hfp8Format& format, View out);

}  // namespace opsmith

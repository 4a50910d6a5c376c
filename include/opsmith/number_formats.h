#pragma once

// Matrices of low-precision codes with scales. docs/gemm.md describes each format.

#include <cstdint>
#include <string_view>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// Codes of fewer than 8 bits are packed from the low bits of a row's first byte upward, so of two
/// 4-bit codes the earlier is in the low half. int4, int5 and int6 are two's complement.
enum class NumberFormat : uint8_t {
  float32,
  float16,
  bfloat16,
  int8,
  uint8,
  int4,
  uint4,
  fp8_e4m3,  ///< e4m3fn: NaN, but no infinity.
  fp8_e5m2,
  hifloat8,
  fp4_e2m1,
  int7,  ///< int8 whose codes stay within 63. Its products are faster on x86 without VNNI.
  int5,
  int6,
};

std::string_view name_of(NumberFormat format);
/// Throws unless `name` is one of the enumerators.
NumberFormat parse_number_format(std::string_view name);
int64_t code_bits(NumberFormat format);

/// The value at (r, c) is (code - zero_point + offset) * scale, with the offset and the scale of
/// block (r / block_rows, c / block_columns).
template <class Void>
struct BasicScaledMatrix {
  /// [rows, columns] of the format's own type, or for at most 8 bits [rows, bytes] of any 1-byte
  /// type.
  BasicView<Void> codes;
  NumberFormat format = NumberFormat::float32;
  int64_t columns = 0;  ///< Needed only if a row's last byte has room for another code.
  /// Optional, for at most 8 bits: one per block, float32, float16, bfloat16, or uint8 for e8m0.
  BasicView<Void> scales{};
  BasicView<Void> offsets{};  ///< Optional, for the integer formats: like `scales`.
  int64_t block_rows = 1;     ///< For both, zero means all.
  int64_t block_columns = 0;
  int64_t zero_point = 0;  ///< A code of an integer format.

  // The rest describes matrices that were quantized elsewhere, such as those of GGUF files.

  bool adds_offsets = false;  ///< Then a value is (code - zero_point) * scale + offset.
  /// With these, scales and offsets are int8, and blocks have one row. For each `factor_columns`
  /// of a row, which are a power of two of blocks, it has the float16 that their scales are to be
  /// multiplied by, and then one for their offsets if there are any.
  BasicView<Void> factors{};
  int64_t factor_columns = 0;

  operator BasicScaledMatrix<const void>() const
    requires(!std::is_const_v<Void>)
  {
    return {codes,         format,     columns,      scales,  offsets,       block_rows,
            block_columns, zero_point, adds_offsets, factors, factor_columns};
  }
};
using ScaledMatrix = BasicScaledMatrix<void>;
using ConstScaledMatrix = BasicScaledMatrix<const void>;

/// Chooses each block's scale, and its offset if `out` has those, and encodes `values` [rows,
/// columns] to nearest. Values must be finite. The arrays of `out` are contiguous.
/// - e8m0 scales follow OCP MX: 2^(floor(log2 of the largest magnitude) - the largest exponent).
/// - With offsets, a block's range, widened to hold zero, spans the codes.
/// - Without, its largest magnitude gets the largest code. Below 8 bits that is the lowest, so a
///   scale may be negative. In hifloat8 it is 15, above which that format loses precision.
/// Without scales, values are only rounded, may be anything, and overflow as `saturate` says:
/// to the largest finite value, or else to infinity, or NaN in e4m3. Integers and e2m1 saturate.
void quantize(const Context& context, ConstView values, const ScaledMatrix& out,
              bool saturate = true);

/// How much the error in each column of a layer's weights counts.
enum class ColumnImportance : uint8_t {
  /// This suits convolutions, where a column of small weights usually reads a channel that is dead.
  equal,
  /// This suits transformers, which learn small or steady weights for their largest inputs.
  inverse_variance,
};

/// `quantize` for a layer's weights [outputs, inputs]. It searches for the scale and offset of each
/// block, to lessen the error of the layer's output. It may clip extreme values, and an offset may
/// be a fraction, but a weight of zero stays zero. The result is the same on every instruction set.
/// The search covers integer formats with float scales, in blocks of one row. It leaves out 8-bit
/// blocks of more than 256 weights, where it would gain nothing.
void quantize_weights(const Context& context, ConstView values, const ScaledMatrix& out,
                      ColumnImportance importance);

/// `quantize_weights` for a layer whose inputs have been sampled. It rounds one column after
/// another, and has the later ones make up for each error, as GPTQ does (Frantar and others, 2022).
/// - `order`, int64 [inputs], has the columns in the order that they are rounded.
/// - `feedback`, float32 [inputs, inputs], is the upper Cholesky factor of the inverse of the mean
///   of x * x^T over the samples x, with its rows and columns in that order.
/// `out` is an integer format with float scales, in blocks of one row.
void quantize_with_feedback(const Context& context, ConstView values, ConstView order,
                            ConstView feedback, const ScaledMatrix& out);

/// `quantize` for the filters [outputs, taps * channels] of a convolution that multiplies integers.
/// `out` is int8 or int7, with a float32 scale for each row and no offsets.
/// - Neighbouring pixels are alike, and activations share a mean. So a few weights are rounded the
///   other way, until the errors of each channel's taps, and of each row, add up to about zero.
/// - Unless there is one channel, int8 scales are just large enough that two neighbouring codes add
///   up to at most 128, which makes the product as fast as int7's.
void quantize_filters(const Context& context, ConstView values, int64_t taps,
                      const ScaledMatrix& out);
/// Whether `out` is described as that needs.
bool suits_quantize_filters(const ConstScaledMatrix& out);

/// `out` [rows, columns] is float32, float16 or bfloat16, with contiguous rows.
void dequantize(const Context& context, const ConstScaledMatrix& matrix, View out);

/// XNNPACK's dynamic quantization, as `linear` applies it. Row r of `values` becomes
/// (codes[r] - zero_points[r]) * scales[r], in int8, int32 and float32. A row that is not finite
/// gets a scale of NaN.
void quantize_rows_dynamically(const Context& context, ConstView values, View codes, View scales,
                               View zero_points);

/// int16 with a zero point of 0 to int8. `input_scale / output_scale` is in [2^-16, 2^8].
void convert_qs16_to_qs8(const Context& context, ConstView values, float input_scale,
                         float output_scale, int64_t output_zero_point, View out);

}  // namespace opsmith

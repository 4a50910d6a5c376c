#pragma once

// Linear layers: out[m, n] = the sum over k of x[m, k] * weights[n, k], and what follows, fused.
// No result depends on the number of threads. Integer results are the same on every level.

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>

#include "opsmith/activation.h"
#include "opsmith/number_formats.h"
#include "opsmith/plan.h"
#include "opsmith/scaled_view.h"

namespace opsmith {

namespace ops::gemm {
struct Layer;
}

/// Packed weights are bytes in a layout that is private to one instruction set and one release.
/// They take little more room than the codes. Store what `unpack_weights` gives, never them.
/// Along k, a block of scales covers all the codes or a multiple of 8. It is a multiple of 16 for
/// 5 or 6 bits, and for a matrix that adds its offsets or has factors.
int64_t packed_weights_bytes(Isa isa, const ConstScaledMatrix& weights);
/// Packed weights begin with this many bytes, which differ if the weights do.
inline constexpr int64_t packed_header_bytes = 64;
/// `weights` is [n, k], and `packed` is contiguous uint8 of that size.
void pack_weights(const Context& context, const ConstScaledMatrix& weights, View packed);
/// Gives back the same bits. `out` is described as the weights were, and its arrays are contiguous.
void unpack_weights(const Context& context, ConstView packed, const ScaledMatrix& out);

/// Row i of `out` [rows, k] becomes the values of row `rows[i]` of the weights, so that one packed
/// matrix can be both a token embedding and an output layer. `rows` is int32 or int64, and `out` is
/// float32, float16 or bfloat16 with contiguous rows.
void gather_weights(const Context& context, ConstView packed, ConstView rows, View out);

/// Says which of a layer's arrays are int8 or uint8 codes instead of floats, and what they stand
/// for. The layer's other options keep their meaning in real numbers.
struct CodedArrays {
  /// It needs 8-bit weights with no offsets and at most a scale per row. If `out` is codes too,
  /// a float bias may be rounded to the units of the int32 sums.
  std::optional<Quantization> x{};
  std::optional<Quantization> residual{};
  std::optional<Quantization> out{};
};

struct LinearOptions {
  /// [n]. Floats are added to the scaled sums. int32, for integer products, is added before.
  ConstView bias{};
  ConstView residual{};  ///< Floats shaped like `out`, which it may be.
  float min = -std::numeric_limits<float>::infinity();  ///< The clamp comes last. NaN passes it.
  float max = std::numeric_limits<float>::infinity();
  /// Quantizes float rows of `x` to int8 first, for weights that take integers (see `linear`).
  bool quantize_input = false;
  /// Floats [n], [m] and [n]. Before a float `bias`, the product becomes
  /// (product + inner_bias[n]) * row_scales[m] * column_scales[n].
  ConstView inner_bias{};
  ConstView row_scales{};
  ConstView column_scales{};
  /// It follows the bias and the residual, and comes before the clamp.
  Activation activation = Activation::none;
  /// Makes `out` [m, n / 2]: the activation of the first half of the outputs, times the second
  /// half, as in SwiGLU. The residual is then added to that product.
  bool gated = false;
  CodedArrays coded{};  ///< It needs packed weights, and excludes `inner_bias` and the scales.
  /// With `quantize_input`, each 32 columns of a row get a scale of their own and no zero point, so
  /// that one large value costs the others no precision. The weights are of an integer format, in
  /// blocks of a multiple of 16. Those that `pack_weights` takes only in such blocks always do
  /// this.
  bool scales_by_block = false;
};

/// `x` is [m, k] in any format, and `out` [m, n] is float32, float16 or bfloat16 with contiguous
/// rows. Sums are float32, except in an integer product: weights whose values are small
/// integers (an integer format, or fp4), times `x` that is quantized here, or is int8 or uint8 with
/// at most a scale per row. Those are exact in int32 within each block of the weights.
void linear(const Context& context, const ConstScaledMatrix& x, ConstView packed_weights, View out,
            const LinearOptions& options = {});

struct SlicedLinearOptions {
  int64_t first_row = 0;  ///< Of the weights.
  /// int32 or int64, ascending. The rows of `x` before `group_ends[0]` take the first slice, those
  /// up to `group_ends[1]` the next, and so on. Rows past the last end give zeros. Without it, all
  /// rows take the first slice.
  ConstView group_ends{};
  ConstView bias{};             ///< Floats [n], which every slice adds.
  bool quantize_input = false;  ///< These two are as in `LinearOptions`.
  bool scales_by_block = false;
};

/// `linear` of floats `x` [m, k] with slices of the weights, such as the experts of a mixture. Each
/// has n rows, where `out` is [m, n], and they follow one another from `first_row` on.
void linear_sliced(const Context& context, ConstView x, ConstView packed_weights, View out,
                   const SlicedLinearOptions& options);

/// `linear` for weights [n, k] that change too often to be packed. Both are floats, or both int8.
void linear_unpacked(const Context& context, ConstView x, ConstView weights, View out,
                     const LinearOptions& options = {});

/// How an int32 sum is scaled to 8 bits. XNNPACK has both; they differ by at most 1.
enum class Requantization : uint8_t {
  fp32,   ///< In float32, with ties to even.
  rndnu,  ///< In 64-bit integers, with ties upward.
};

struct StaticQuantization {
  float input_scale = 1;
  int64_t input_zero_point = 0;
  float output_scale = 1;
  int64_t output_zero_point = 0;
  int64_t min = -128;  ///< Both are also clamped to the output's type.
  int64_t max = 255;
  Requantization requantization = Requantization::fp32;
};

/// A layer from 8 bits to 8 bits. `x` and `out` are each int8 or uint8, and `bias` is optional
/// [n]: int32 in the sums' units, or float32, which is rounded to them. The weights are integers,
/// with no offsets and at most a scale per row. Each input_scale * weight scale / output_scale must
/// be in [2^-32, 256).
void linear_static(const Context& context, ConstView x, ConstView packed_weights, ConstView bias,
                   View out, const StaticQuantization& quantization);

/// `linear` or `linear_static`, prepared to be planned and run many times: see plan.h. It borrows
/// the packed weights, which must outlive it and its plans, and copies everything else.
class PreparedLinear {
 public:
  /// The options have no residual, which `plan` takes, and no row scales.
  PreparedLinear(const Context& context, ConstView packed_weights,
                 const LinearOptions& options = {});
  PreparedLinear(const Context& context, ConstView packed_weights, ConstView bias,
                 const StaticQuantization& quantization);

  /// For floats, or 8-bit codes with no scales. Inputs: x, residual. Output: out.
  Plan plan(const Context& context, ConstView x, ConstView out, ConstView residual = {}) const;
  /// Inputs: x's codes, residual, x's scales, x's offsets. Output: out.
  Plan plan(const Context& context, const ConstScaledMatrix& x, ConstView out,
            ConstView residual = {}) const;

 private:
  std::shared_ptr<const ops::gemm::Layer> layer_;
};

}  // namespace opsmith

#include "opsmith/linear.h"

#include <algorithm>
#include <vector>

#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/byte_left.h"
#include "ops/gemm/epilogues.h"
#include "ops/gemm/layers.h"
#include "ops/gemm/packed_weights.h"
#include "ops/gemm/strided.h"

namespace opsmith {
namespace ops::gemm {
namespace {

/// Codes of 8 or 4 bits, for a float product.
class DecodedLeft final : public Left {
 public:
  DecodedLeft(const ScaledRows& matrix, int64_t depth) : matrix_(matrix), depth_(depth) {}

  void pack(int64_t first_row, int64_t count, const LeftRows& to) const override {
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t first = 0; first < depth_; first += stretch_steps) {
        auto* values = reinterpret_cast<float*>(to.from_row(r).data +
                                                first / stretch_steps * to.stretch_stride);
        const int64_t given = std::min(stretch_steps, matrix_.columns - first);
        matrix_.decode(first_row + r, first, given, values);
        std::fill(values + given, values + std::min(stretch_steps, depth_ - first), 0.0F);
      }
    }
  }

 private:
  const ScaledRows& matrix_;
  int64_t depth_;
};

void check_depth(const Check& check, int64_t x_columns, int64_t k) {
  check.that(x_columns == k, "x has {} columns, but the weights have {}", x_columns, k);
}

/// Float `rows` are quantized into the two arrays, which otherwise describe them.
void multiply_integers(const Context& context, const Rows& rows, PackedWeights& weights,
                       Epilogue epilogue, float* scales, int32_t* zero_points,
                       Pieces* pieces = nullptr) {
  weights.use_integers();
  epilogue.row_scales = scales;
  epilogue.row_zero_points = zero_points;
  epilogue.column_sums = weights.column_sums();
  const Product product = integer_product(gemm_kernels(context.isa()), weights.coding, rows.count,
                                          weights.n, weights.k, weights.group_size);
  multiply(
      context, product,
      ByteLeft(context.isa(), rows, product, weights.coding, weights.centre(), scales, zero_points),
      weights, epilogue, pieces);
}

}  // namespace

void Layer::apply_packed(const ConstScaledMatrix& x, const ConstView& packed_weights) const {
  apply_packed(x, PackedWeights(check, context.isa(), packed_weights));
}

void Layer::apply_packed(const ConstScaledMatrix& x, PackedWeights weights) const {
  const ScaledRows input(check, context, "x", x);
  check_depth(check, input.columns, weights.k);
  const bool floats = is_float_format(x.format);
  check.that(!options.quantize_input || (floats && weights.takes_integers()),
             "only floats can be quantized, and only for integer or e2m1 weights; got {} and {}",
             name_of(x.format), name_of(weights.format));
  const bool bytes = (x.format == NumberFormat::int8 || x.format == NumberFormat::uint8) &&
                     input.column_blocks <= 1 && !x.offsets.present();
  const bool integers = options.quantize_input || (bytes && weights.takes_integers());
  LinearEpilogue epilogue(check, context, {input.rows, weights.n}, out, options,
                          integers && !weights.sums_floats());

  const GemmKernels& kernels = gemm_kernels(context.isa());
  if (!integers) {
    const Product product{Arithmetic::float32, input.rows, weights.n, weights.depth};
    const Rows rows = input.codes();
    const Block block{rows.data,   rows.count,          rows.width,
                      rows.stride, size_of(rows.dtype), rows.dtype};
    if (floats)
      return multiply(context, product, StridedLeft(kernels, block, weights.depth), weights,
                      epilogue, pieces);
    return multiply(context, product, DecodedLeft(input, weights.depth), weights, epilogue, pieces);
  }
  std::vector<float> scales(input.rows, 1);
  std::vector<int32_t> zero_points(
      input.rows, static_cast<int32_t>(x.zero_point) - (x.format == NumberFormat::uint8 ? 128 : 0));
  for (int64_t r = 0; r < input.rows && input.scales().elements() > 0; ++r) {
    scales[r] = scale_value(input.scales().as<std::byte>(), x.scales.dtype(), r / input.block_rows);
  }
  Rows rows = input.codes();
  if (bytes) rows.dtype = x.format == NumberFormat::uint8 ? DType::uint8 : DType::int8;
  if (!weights.sums_floats()) epilogue.column_scales = weights.column_scales();
  multiply_integers(context, rows, weights, epilogue, scales.data(), zero_points.data(), pieces);
}

void Layer::apply_unpacked(const ConstView& x, const ConstView& weights) const {
  const bool integers = x.dtype() == DType::int8 && weights.dtype() == DType::int8;
  for (const auto& [name, view] : {std::pair{"x", &x}, {"weights", &weights}}) {
    check.rank(name, *view, 2);
    if (!integers) check.kernel_float(name, *view);
  }
  check_depth(check, x.size(1), weights.size(1));
  check.that(!options.quantize_input, "quantize_input needs packed integer weights");
  const LinearEpilogue epilogue(check, context, {x.size(0), weights.size(0)}, out, options,
                                integers);
  const ConstView columns = transposed(weights);
  if (integers) {
    check.that(x.size(1) <= INT32_MAX / (128 * 128),
               "a sum of {} products could overflow int32; pack the weights", x.size(1));
    return multiply_bytes(context, x, columns, epilogue, pieces);
  }
  const GemmKernels& kernels = gemm_kernels(context.isa());
  const Block left = block_of(x);
  const Block right = block_of(columns);
  multiply(context, float_product(left, right), StridedLeft(kernels, left, left.columns),
           StridedRight(kernels, right), epilogue, pieces);
}

}  // namespace ops::gemm

void linear(const Context& context, const ConstScaledMatrix& x, ConstView packed_weights, View out,
            const LinearOptions& options) {
  ops::gemm::Layer{Check("linear"), context, out, options}.apply_packed(x, packed_weights);
}

void linear_unpacked(const Context& context, ConstView x, ConstView weights, View out,
                     const LinearOptions& options) {
  ops::gemm::Layer{Check("linear"), context, out, options}.apply_unpacked(x, weights);
}

void linear_static(const Context& context, ConstView x, ConstView packed_weights, ConstView bias,
                   View out, const StaticQuantization& quantization) {
  const Check check("linear_static");
  ops::gemm::PackedWeights weights(check, context.isa(), packed_weights);
  check.rank("x", x, 2);
  ops::gemm::check_depth(check, x.size(1), weights.k);
  check.shape("out", out, {x.size(0), weights.n});
  const ops::gemm::StaticEpilogue epilogue(check, context, x.dtype(), weights, bias, out,
                                           quantization);
  const Contiguous input(context, x, 1);
  std::vector<int32_t> zero_points(x.size(0), static_cast<int32_t>(quantization.input_zero_point) -
                                                  (x.dtype() == DType::uint8 ? 128 : 0));
  ops::gemm::multiply_integers(context, rows_of(input), weights, epilogue, nullptr,
                               zero_points.data());
}

}  // namespace opsmith

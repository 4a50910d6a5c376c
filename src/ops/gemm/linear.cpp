#include "opsmith/linear.h"

#include <utility>

#include "base/loop_nest.h"
#include "ops/common/planned_copies.h"
#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/layer.h"
#include "ops/gemm/packed_product.h"
#include "ops/gemm/unpacked.h"

namespace opsmith {
namespace ops::gemm {
namespace {

struct InputArrays {
  Array codes, scales, offsets;
};

/// Codes of at most 8 bits, as float32 rows.
class DecodedSource final : public RowSource {
 public:
  DecodedSource(const MatrixShape& shape, const ConstScaledMatrix& matrix,
                const InputArrays& arrays, int64_t first_row)
      : RowSource(DType::float32, shape.columns),
        shape_(shape),
        format_(matrix.format),
        zero_point_(matrix.zero_point),
        arrays_(arrays),
        first_row_(first_row) {}

  Block fetch(const Frame& frame, const LeftBlock& block, std::byte* buffer,
              int64_t stride) const override {
    const ConstScaledMatrix matrix{.codes = frame.view(arrays_.codes),
                                   .format = format_,
                                   .scales = frame.view(arrays_.scales),
                                   .offsets = frame.view(arrays_.offsets),
                                   .zero_point = zero_point_};
    const ScaledRows rows(shape_, matrix);
    for (int64_t r = 0; r < block.rows; ++r)
      rows.decode(first_row_ + block.first_row + r, 0, width,
                  reinterpret_cast<float*>(buffer + r * stride));
    return {buffer, block.rows, width, stride, 4, dtype};
  }

 private:
  MatrixShape shape_;
  NumberFormat format_;
  int64_t zero_point_;
  InputArrays arrays_;
  int64_t first_row_;
};

void check_depth(const Check& check, int64_t x_columns, int64_t k) {
  check.that(x_columns == k, "x has {} columns, but the weights have {}", x_columns, k);
}

LayerArrays checked_arrays(Planner& planner, const Layer& layer, const LayerCall& call,
                           const LayerArrays& given, bool integer_sums) {
  const Check check = planner.check();
  const Dims shape{call.first_row ? call.out.size(0) : call.x.codes.size(0),
                   layer.finishing->columns()};
  check.shape("out", call.out, shape);
  layer.finishing->check_types(check, call.x.codes.dtype(), call.out, call.residual, integer_sums);
  check.contiguous_rows("out", call.out);
  check.writable("out", call.out);
  if (call.residual.present()) check.shape("residual", call.residual, shape);
  if (call.row_scales.present()) {
    check.shape("row_scales", call.row_scales, {shape[0]});
    check.kernel_float("row_scales", call.row_scales);
    check.that(!layer.finishing->input_zero_point(), "coded arrays exclude row_scales");
  }
  return {given.out, contiguous_input(planner, given.residual, 1), given.row_scales};
}

void add_packed_layer(Planner& planner, const Layer& layer, const PackedWeights& weights,
                      const LayerCall& call, InputArrays x, const LayerArrays& given) {
  const Check check = planner.check();
  const MatrixShape shape(check, "x", call.x);
  check_depth(check, shape.columns, weights.k);
  check.that(!has_foreign_scales(call.x), "x can neither add its offsets nor have factors");
  const FormatTraits& format = traits_of(call.x.format);
  check.that(!layer.quantize_input || (format.is_float() && weights.takes_integers()),
             "only floats can be quantized, and only for weights whose values are small integers; "
             "got {} and {}",
             format.name, name_of(weights.format));
  const bool bytes =
      format.is_integer() && format.bits == 8 && shape.column_blocks <= 1 && !x.offsets.present();
  const bool by_block = layer.quantize_input && (layer.scales_by_block || weights.needs_blocks());
  check.that(!by_block || weights.takes_blocks(),
             "scales_by_block needs integer weights in blocks of a multiple of 16, got {} in {}",
             name_of(weights.format), weights.group_size);
  const bool integers =
      layer.quantize_input || (bytes && weights.takes_integers() && !weights.needs_blocks());
  const std::optional<int32_t> fixed_zero_point = layer.finishing->input_zero_point();
  check.that(!fixed_zero_point || (bytes && !x.scales.present() && call.x.zero_point == 0),
             "x must be int8 or uint8 with no scales or zero point of its own, got {}",
             format.name);
  const LayerArrays arrays =
      checked_arrays(planner, layer, call, given, integers && !by_block && !weights.sums_floats());
  if (arrays.out.elements() == 0) return;

  if (integers || !format.is_float()) {
    x = {contiguous_input(planner, x.codes, 1), contiguous_input(planner, x.scales),
         contiguous_input(planner, x.offsets)};
  }
  const int64_t first_row = call.first_row.value_or(0);
  std::shared_ptr<const RowSource> source;
  if (format.is_float()) {
    source = std::make_shared<MatrixSource>(x.codes, first_row);
  } else if (integers) {
    const ConstView codes(nullptr, format.is_unsigned() ? DType::uint8 : DType::int8,
                          x.codes.shape(), x.codes.strides());
    source =
        std::make_shared<MatrixSource>(Array(x.codes.place, codes), first_row, shape.block_rows);
  } else {
    source = std::make_shared<DecodedSource>(shape, call.x, x, first_row);
  }
  const auto zero_point = fixed_zero_point.value_or(static_cast<int32_t>(call.x.zero_point));
  (by_block ? add_block_product : add_packed_product)(
      planner,
      {.weights = weights,
       .source = std::move(source),
       .integers = integers,
       .meaning = {.zero_point = zero_point, .scales = x.scales},
       .rows = arrays.out.size(0),
       .columns = arrays.out.size(1),
       .first_column = layer.first_output},
      *layer.finishing, arrays);
}

void add_unpacked_layer(Planner& planner, const Layer& layer, const LayerCall& call, const Array& x,
                        const LayerArrays& given) {
  const Check check = planner.check();
  const ConstView& weights = layer.unpacked;
  const bool integers = x.dtype() == DType::int8 && weights.dtype() == DType::int8;
  check.rank("x", x, 2);
  if (!integers) {
    check.kernel_float("x", x);
    check.kernel_float("weights", weights);
  }
  check_depth(check, x.size(1), weights.size(1));
  check.that(!layer.quantize_input, "quantize_input needs packed integer weights");
  check.that(!integers || x.size(1) <= INT32_MAX / (128 * 128),
             "a sum of {} products could overflow int32; pack the weights", x.size(1));
  const LayerArrays arrays = checked_arrays(planner, layer, call, given, integers);
  if (arrays.out.elements() == 0) return;
  std::vector<PlannedStep> steps;
  layer.finishing->append_steps(planner, {.integers = integers}, arrays, steps);
  add_unpacked_product(planner,
                       {.a = x,
                        .b = transposed(Array::fixed(weights)),
                        .first_row = call.first_row.value_or(0),
                        .rows = arrays.out.size(0),
                        .columns = arrays.out.size(1)},
                       std::move(steps), StepOperand::matrix(arrays.out));
}

/// Floats or plain 8-bit codes, as a matrix of their own format.
ConstScaledMatrix plain_matrix(const ConstView& x) { return {x, format_of(x.dtype())}; }

void run_layer(Planner& planner, const Layer& layer, const LayerCall& call) {
  add_layer(planner, layer, call);
  planner.run_once();
}

}  // namespace

Layer::Layer(const Check& check, const Context& context, const ConstView& given,
             const LinearOptions& options, Lifetime lifetime, bool may_be_unpacked, int64_t first,
             std::optional<int64_t> outputs)
    : quantize_input(options.quantize_input), scales_by_block(options.scales_by_block) {
  check.that(quantize_input || !scales_by_block, "scales_by_block needs quantize_input");
  if (may_be_unpacked && given.rank() != 1) {
    check.rank("weights", given, 2);
    outputs = outputs.value_or(given.size(0));
    unpacked = sliced(given, 0, first, first + *outputs);
  } else {
    outputs = outputs.value_or(packed.emplace(check, context.isa(), given).n);
    first_output = first;
  }
  finishing = std::make_shared<Finishing>(check, context, *outputs, options, lifetime,
                                          packed ? &*packed : nullptr);
}

Layer::Layer(const Check& check, const Context& context, const ConstView& given,
             const ConstView& bias, const StaticQuantization& quantization)
    : packed(std::in_place, check, context.isa(), given),
      finishing(std::make_shared<Finishing>(check, context, *packed, bias, quantization)) {}

void add_layer(Planner& planner, const Layer& layer, const LayerCall& call) {
  InputArrays x;
  LayerArrays arrays{planner.output(call.out)};
  x.codes = planner.input(call.x.codes);
  arrays.residual = planner.input(call.residual);
  x.scales = planner.input(call.x.scales);
  x.offsets = planner.input(call.x.offsets);
  arrays.row_scales = planner.input(call.row_scales);
  if (layer.packed) return add_packed_layer(planner, layer, *layer.packed, call, x, arrays);
  add_unpacked_layer(planner, layer, call, x.codes, arrays);
}

}  // namespace ops::gemm

using ops::gemm::Layer;
using ops::gemm::Lifetime;

void linear(const Context& context, const ConstScaledMatrix& x, ConstView packed_weights, View out,
            const LinearOptions& options) {
  Planner planner(context, "linear");
  ops::gemm::run_layer(planner,
                       Layer(planner.check(), context, packed_weights, options, Lifetime::one_call),
                       {x, out, options.residual, options.row_scales});
}

void linear_unpacked(const Context& context, ConstView x, ConstView weights, View out,
                     const LinearOptions& options) {
  Planner planner(context, "linear");
  planner.check().rank("weights", weights, 2);
  ops::gemm::run_layer(planner,
                       Layer(planner.check(), context, weights, options, Lifetime::one_call, true),
                       {{x}, out, options.residual, options.row_scales});
}

void linear_static(const Context& context, ConstView x, ConstView packed_weights, ConstView bias,
                   View out, const StaticQuantization& quantization) {
  Planner planner(context, "linear_static");
  planner.check().code("x", x.dtype(), "input_zero_point", quantization.input_zero_point);
  ops::gemm::run_layer(planner, Layer(planner.check(), context, packed_weights, bias, quantization),
                       {ops::gemm::plain_matrix(x), out});
}

PreparedLinear::PreparedLinear(const Context& context, ConstView packed_weights,
                               const LinearOptions& options) {
  const Check check("linear");
  check.that(!options.residual.present(),
             "a residual changes from run to run, so it is given to plan");
  check.that(!options.row_scales.present(), "a prepared layer takes no row_scales");
  layer_ = std::make_shared<Layer>(check, context, packed_weights, options, Lifetime::kept);
}

PreparedLinear::PreparedLinear(const Context& context, ConstView packed_weights, ConstView bias,
                               const StaticQuantization& quantization)
    : layer_(std::make_shared<Layer>(Check("linear_static"), context, packed_weights, bias,
                                     quantization)) {}

Plan PreparedLinear::plan(const Context& context, const ConstScaledMatrix& x, ConstView out,
                          ConstView residual) const {
  Planner planner(context, layer_->finishing->quantization() ? "linear_static" : "linear");
  layer_->packed.value().check_level(planner.check(), context.isa());
  ops::gemm::add_layer(planner, *layer_, {x, out, residual});
  return planner.plan();
}

Plan PreparedLinear::plan(const Context& context, ConstView x, ConstView out,
                          ConstView residual) const {
  const Check check("linear");
  if (const auto& quantization = layer_->finishing->quantization()) {
    Check("linear_static").code("x", x.dtype(), "input_zero_point", quantization->input_zero_point);
  } else if (!is_code(x.dtype())) {
    check.kernel_float("x", x);
  }
  return plan(context, ops::gemm::plain_matrix(x), out, residual);
}

}  // namespace opsmith

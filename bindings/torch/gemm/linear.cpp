// Linear layers, and their packed weights.

#include "opsmith/linear.h"

#include "base/arithmetic.h"
#include "bridge.h"
#include "formats/scaled_matrix.h"
#include "formats/table.h"
#include "gemm/layer_call.h"
#include "kept_plans.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

Tensor packed(const Tensor& codes, const OptionalTensor& scales, const OptionalTensor& offsets,
              const std::string& format, const Ints& layout) {
  const ConstScaledMatrix weights = matrix_of(codes, scales, offsets, format, layout);
  Tensor out = new_tensor({packed_weights_bytes(torch_context().isa(), weights)}, ScalarType::Byte);
  pack_weights(torch_context(), weights, mutable_view_of(out));
  return out;
}

void unpack_into(const Tensor& weights, const Tensor& codes, const OptionalTensor& scales,
                 const OptionalTensor& offsets, const std::string& format, const Ints& layout) {
  unpack_weights(torch_context(), view_of(weights),
                 mutable_matrix_of(codes, scales, offsets, format, layout));
}

Tensor gathered(const Tensor& weights, const Tensor& rows, int64_t columns, ScalarType dtype) {
  const Check check("gather_weights");
  check.index_vector("rows", view_of(rows));
  check.that(below(columns, 2 * weights.numel()), "the packed weights cannot have {} columns",
             columns);
  Tensor out = new_tensor({rows.size(0), columns}, dtype);
  gather_weights(torch_context(), view_of(weights), view_of(rows), mutable_view_of(out));
  return out;
}

Tensor apply_packed(const Tensor& x, const Tensor& weights, int64_t out_features,
                    const OptionalTensor& bias, bool quantize_input, const OptionalTensor& residual,
                    std::optional<double> min, std::optional<double> max,
                    std::optional<ScalarType> out_dtype, const OptionalName& activation, bool gated,
                    const OptionalTensor& plans) {
  LayerCall call(x, gated ? out_features / 2 : out_features, out_dtype);
  const ConstView rows = call.x();
  Check("linear").kernel_float("x", rows);
  LinearOptions options = call.options(bias, residual, min, max, activation, gated);
  options.quantize_input = quantize_input;
  const LayerArguments arguments{
      view_of(weights),
      options.bias,
      PlanKey(options.min, options.max, quantize_input, options.activation, gated),
      rows,
      call.out(),
      options.residual};
  const auto prepare = [&] {
    LinearOptions constant = options;
    constant.residual = {};
    return PreparedLinear(torch_context(), arguments.packed, constant);
  };
  if (!run_kept_plan(plans, arguments, prepare))
    linear(torch_context(), {rows, format_of(rows.dtype())}, arguments.packed, arguments.out,
           options);
  return call.result();
}

Tensor apply_slices(const Tensor& x, const Tensor& weights, int64_t out_features,
                    const OptionalTensor& bias, bool quantize_input, int64_t first_row,
                    const OptionalTensor& group_ends) {
  Check("linear_sliced").kernel_float("x", view_of(x));
  LayerCall call(x, out_features, std::nullopt);
  linear_sliced(torch_context(), call.x(), view_of(weights), call.out(),
                {first_row, view_of(group_ends), view_of(bias), quantize_input});
  return call.result();
}

Tensor apply_to_codes(const Tensor& codes, const OptionalTensor& scales,
                      const OptionalTensor& offsets, const std::string& format, const Ints& layout,
                      const Tensor& weights, int64_t out_features, const OptionalTensor& bias,
                      const OptionalTensor& residual, std::optional<double> min,
                      std::optional<double> max, ScalarType out_dtype,
                      const OptionalName& activation, bool gated) {
  LayerCall call(codes, gated ? out_features / 2 : out_features, out_dtype);
  linear(torch_context(), matrix_of(codes, scales, offsets, format, layout), view_of(weights),
         call.out(), call.options(bias, residual, min, max, activation, gated));
  return call.result();
}

Tensor apply_unpacked(const Tensor& x, const Tensor& weights, const OptionalTensor& bias,
                      const OptionalTensor& residual, std::optional<double> min,
                      std::optional<double> max, std::optional<ScalarType> out_dtype,
                      const OptionalName& activation, bool gated) {
  Check("linear").rank("weights", view_of(weights), 2);
  LayerCall call(x, weights.size(0) / (gated ? 2 : 1), out_dtype);
  linear_unpacked(torch_context(), call.x(), view_of(weights), call.out(),
                  call.options(bias, residual, min, max, activation, gated));
  return call.result();
}

Tensor apply_static(const Tensor& x, const Tensor& weights, int64_t out_features,
                    const OptionalTensor& bias, double input_scale, int64_t input_zero_point,
                    double output_scale, int64_t output_zero_point, int64_t min, int64_t max,
                    const std::string& requantization, const OptionalTensor& plans) {
  const auto rounding =
      choose<Requantization>(Check("linear_static"), "requantization", requantization,
                             {{"fp32", Requantization::fp32}, {"rndnu", Requantization::rndnu}});
  LayerCall call(x, out_features, std::nullopt);
  const StaticQuantization quantization{static_cast<float>(input_scale),
                                        input_zero_point,
                                        static_cast<float>(output_scale),
                                        output_zero_point,
                                        min,
                                        max,
                                        rounding};
  const LayerArguments arguments{view_of(weights), view_of(bias), PlanKey(quantization),
                                 call.x(),         call.out(),    {}};
  const auto prepare = [&] {
    return PreparedLinear(torch_context(), arguments.packed, arguments.bias, quantization);
  };
  if (!run_kept_plan(plans, arguments, prepare))
    linear_static(torch_context(), arguments.x, arguments.packed, arguments.bias, arguments.out,
                  quantization);
  return call.result();
}

const Family linear_family{
    bind<packed>("pack_weights(Tensor codes, Tensor? scales, Tensor? offsets, str format, SymInt[] "
                 "layout) -> Tensor"),
    bind<unpack_into>("unpack_weights_into(Tensor packed, Tensor(a!) codes, Tensor(b!)? scales, "
                      "Tensor(c!)? offsets, str format, SymInt[] layout) -> ()"),
    bind<gathered>(
        "gather_weights(Tensor packed, Tensor rows, int columns, ScalarType dtype) -> Tensor"),
    bind<apply_slices>(
        "linear_sliced(Tensor x, Tensor packed, int out_features, Tensor? bias=None, bool "
        "quantize_input=False, SymInt first_row=0, Tensor? group_ends=None) -> Tensor"),
    bind<apply_packed>("linear(Tensor x, Tensor packed, int out_features, Tensor? bias=None, bool "
                       "quantize_input=False, Tensor? residual=None, float? min=None, float? "
                       "max=None, ScalarType? out_dtype=None, str? activation=None, bool "
                       "gated=False, Tensor? plans=None) -> Tensor"),
    bind<apply_to_codes>(
        "linear_of_codes(Tensor codes, Tensor? scales, Tensor? offsets, str format, SymInt[] "
        "layout, Tensor packed, int out_features, Tensor? bias, Tensor? residual, float? min, "
        "float? max, ScalarType out_dtype, str? activation=None, bool gated=False) -> Tensor"),
    bind<apply_unpacked>(
        "linear_unpacked(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, float? "
        "min=None, float? max=None, ScalarType? out_dtype=None, str? activation=None, bool "
        "gated=False) -> Tensor"),
    bind<apply_static>(
        "linear_static(Tensor x, Tensor packed, int out_features, Tensor? bias, float input_scale, "
        "int input_zero_point, float output_scale, int output_zero_point, int min=-128, int "
        "max=255, str requantization='fp32', Tensor? plans=None) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings

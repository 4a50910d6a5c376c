// Encoding and decoding matrices of low-precision codes.

#include <tuple>

#include "bridge.h"
#include "formats/scaled_matrix.h"
#include "formats/table.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

/// `taps` is not zero for the filters of a convolution that multiplies integers.
void quantize_into(const Tensor& values, const Tensor& codes, const OptionalTensor& scales,
                   const OptionalTensor& offsets, const std::string& format, const Ints& layout,
                   bool saturate, const std::optional<std::string>& importance, int64_t taps) {
  const ScaledMatrix out = mutable_matrix_of(codes, scales, offsets, format, layout);
  if (taps != 0 && suits_quantize_filters(out))
    return quantize_filters(torch_context(), view_of(values), taps, out);
  if (!importance) return quantize(torch_context(), view_of(values), out, saturate);
  quantize_weights(
      torch_context(), view_of(values), out,
      choose<ColumnImportance>(Check("quantize"), "importance", *importance,
                               {{"equal", ColumnImportance::equal},
                                {"inverse_variance", ColumnImportance::inverse_variance}}));
}

void quantize_with_feedback_into(const Tensor& values, const Tensor& order, const Tensor& feedback,
                                 const Tensor& codes, const OptionalTensor& scales,
                                 const OptionalTensor& offsets, const std::string& format,
                                 const Ints& layout) {
  quantize_with_feedback(torch_context(), view_of(values), view_of(order), view_of(feedback),
                         mutable_matrix_of(codes, scales, offsets, format, layout));
}

Tensor dequantized(const Tensor& codes, const OptionalTensor& scales, const OptionalTensor& offsets,
                   const std::string& format, const Ints& layout, ScalarType dtype) {
  const ConstScaledMatrix matrix = matrix_of(codes, scales, offsets, format, layout);
  const Check check("dequantize");
  check.rank("codes", matrix.codes, 2);
  check.that(matrix.columns >= 0 && matrix.columns <= 2 * codes.size(1),
             "codes of shape {} cannot hold {} columns", matrix.codes.shape(), matrix.columns);
  Tensor out = new_tensor({codes.size(0), matrix.columns}, dtype);
  dequantize(torch_context(), matrix, mutable_view_of(out));
  return out;
}

std::tuple<Tensor, Tensor, Tensor> quantized_rows(const Tensor& values) {
  const ConstView view = view_of(values);
  Check("quantize_rows_dynamically").rank("values", view, 2);
  Tensor codes = new_tensor(view.shape(), ScalarType::Char);
  Tensor scales = new_tensor({view.size(0)}, ScalarType::Float);
  Tensor zero_points = new_tensor({view.size(0)}, ScalarType::Int);
  quantize_rows_dynamically(torch_context(), view, mutable_view_of(codes), mutable_view_of(scales),
                            mutable_view_of(zero_points));
  return {codes, scales, zero_points};
}

Tensor narrowed(const Tensor& values, double input_scale, double output_scale,
                int64_t output_zero_point) {
  Tensor out = new_tensor(view_of(values).shape(), ScalarType::Char);
  convert_qs16_to_qs8(torch_context(), view_of(values), static_cast<float>(input_scale),
                      static_cast<float>(output_scale), output_zero_point, mutable_view_of(out));
  return out;
}

using Names = std::vector<std::string>;

/// The columns of the table of formats, as python/opsmith/_number_formats.py reads them.
auto number_formats() {
  std::tuple<Names, Names, Ints, Names, Names, Names, std::vector<double>, std::vector<double>,
             Ints>
      table;
  for (const FormatTraits& format : all_formats()) {
    const char* kind = format.is_float()     ? "floating"
                       : format.is_integer() ? "integer"
                                             : "minifloat";
    auto& [names, kinds, bits, held_as, own_types, mx_names, lowest, highest, takes_integers] =
        table;
    names.emplace_back(format.name);
    kinds.emplace_back(kind);
    bits.push_back(format.bits);
    held_as.emplace_back(format.held_as);
    own_types.emplace_back(format.own_type);
    mx_names.emplace_back(format.mx_name);
    lowest.push_back(format.lowest);
    highest.push_back(format.highest);
    takes_integers.push_back(format.largest_integer > 0);
  }
  return table;
}

const Family formats_family{
    bind<quantize_into>(
        "quantize_into(Tensor values, Tensor(a!) codes, Tensor(b!)? scales, Tensor(c!)? offsets, "
        "str format, SymInt[] layout, bool saturate=True, str? importance=None, int taps=0) -> ()"),
    bind<quantize_with_feedback_into>(
        "_quantize_with_feedback(Tensor values, Tensor order, Tensor feedback, Tensor(a!) codes, "
        "Tensor(b!)? scales, Tensor(c!)? offsets, str format, SymInt[] layout) -> ()"),
    bind<dequantized>("dequantize(Tensor codes, Tensor? scales, Tensor? offsets, str format, "
                      "SymInt[] layout, ScalarType dtype) -> Tensor"),
    bind<quantized_rows>("quantize_rows_dynamically(Tensor values) -> (Tensor, Tensor, Tensor)"),
    bind<narrowed>("convert_qs16_to_qs8(Tensor values, float input_scale, float output_scale, int "
                   "output_zero_point) -> Tensor"),
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_number_formats() -> (str[], str[], int[], str[], str[], str[], float[], float[], int[])");
}
STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_number_formats", TORCH_BOX(&number_formats));
}

}  // namespace opsmith::bindings

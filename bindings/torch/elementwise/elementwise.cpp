// Operators that work element by element or along axes, and those that move elements.

#include <algorithm>
#include <tuple>

#include "ops/elementwise/operands.h"
#include "options.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

/// A result of the inputs' broadcast shape, laid out like the first input that fills it.
Tensor new_result(const Check& check, std::initializer_list<ConstView> inputs, const Tensor& like,
                  std::optional<ScalarType> dtype = {}) {
  Dims shape = std::ranges::max(inputs, {}, &ConstView::rank).shape();
  for (const ConstView& input : inputs) {
    for (int axis = 0, at = shape.rank() - input.rank(); axis < input.rank(); ++axis, ++at) {
      if (shape[at] == 1) shape[at] = input.size(axis);
      check.that(input.size(axis) == 1 || input.size(axis) == shape[at],
                 "shapes {} and {} do not broadcast", input.shape(), shape);
    }
  }
  for (const ConstView& input : inputs) {
    if (input.shape() == shape && std::ranges::count(input.strides(), 0) == 0)
      return new_tensor(shape, memory_order(input), like, dtype);
  }
  return dtype ? new_tensor(shape, *dtype) : new_tensor(shape, like);
}

Unary unary_named(const Check& check, std::string_view name) {
  using enum Unary;
  return choose<Unary>(check, "function", name,
                       {{"abs", abs},
                        {"neg", neg},
                        {"square", square},
                        {"sqrt", sqrt},
                        {"rsqrt", rsqrt},
                        {"clamp", clamp},
                        {"relu", relu},
                        {"leaky_relu", leaky_relu},
                        {"elu", elu},
                        {"hardsigmoid", hardsigmoid},
                        {"hardswish", hardswish},
                        {"sigmoid", sigmoid},
                        {"silu", silu},
                        {"tanh", tanh},
                        {"round", round},
                        {"trunc", trunc},
                        {"ceil", ceil},
                        {"floor", floor},
                        {"gelu", gelu},
                        {"gelu_tanh", gelu_tanh},
                        {"exp", exp},
                        {"log", log},
                        {"erf", erf}});
}

Binary binary_named(const Check& check, std::string_view name) {
  using enum Binary;
  return choose<Binary>(check, "function", name,
                        {{"add", add},
                         {"sub", sub},
                         {"mul", mul},
                         {"div", div},
                         {"minimum", minimum},
                         {"maximum", maximum},
                         {"squared_difference", squared_difference},
                         {"prelu", prelu},
                         {"pow", pow}});
}

Tensor apply_unary(const Tensor& x, const std::string& function, double alpha,
                   std::optional<double> min, std::optional<double> max,
                   const OptionalFloats& quantization) {
  const Check check("unary");
  const Quantizations scales(check, quantization, 2);
  const ConstView input = view_of(x);
  Tensor out = new_result(check, {input}, x);
  unary(torch_context(), unary_named(check, function), {input, scales[0]},
        {mutable_view_of(out), scales[1]}, {clamp_of(min, max), static_cast<float>(alpha)});
  return out;
}

Tensor apply_binary(const Tensor& a, const Tensor& b, const std::string& function,
                    std::optional<double> min, std::optional<double> max,
                    const OptionalFloats& quantization) {
  const Check check("binary");
  const Quantizations scales(check, quantization, 3);
  const ConstView left = view_of(a), right = view_of(b);
  Tensor out = new_result(check, {left, right}, left.rank() == 0 && right.rank() > 0 ? b : a);
  binary(torch_context(), binary_named(check, function), {left, scales[0]}, {right, scales[1]},
         {mutable_view_of(out), scales[2]}, clamp_of(min, max));
  return out;
}

// Each argument costs time, even at its default.
Tensor apply_plain_unary(const Tensor& x, const std::string& function) {
  return apply_unary(x, function, 1, {}, {}, {});
}
Tensor apply_plain_binary(const Tensor& a, const Tensor& b, const std::string& function) {
  return apply_binary(a, b, function, {}, {}, {});
}

Tensor apply_with_number(const Tensor& x, double number, const std::string& function, bool reverse,
                         std::optional<double> min, std::optional<double> max,
                         const OptionalFloats& quantization) {
  const Check check("binary");
  const Quantizations scales(check, quantization, 2);
  const auto value = static_cast<float>(number);
  const ConstScaledView input(view_of(x), scales[0]), other(ConstView(&value, {}));
  Tensor out = new_result(check, {input}, x);
  binary(torch_context(), binary_named(check, function), reverse ? other : input,
         reverse ? input : other, {mutable_view_of(out), scales[1]}, clamp_of(min, max));
  return out;
}

Tensor apply_multiply_add(const Tensor& x, const Tensor& scale, const Tensor& bias,
                          std::optional<double> min, std::optional<double> max) {
  const ConstView input = view_of(x), factors = view_of(scale), terms = view_of(bias);
  Tensor out = new_result(Check("multiply_add"), {input, factors, terms}, x);
  multiply_add(torch_context(), input, factors, terms, mutable_view_of(out), clamp_of(min, max));
  return out;
}

Tensor apply_complex_multiply(const Tensor& a, const Tensor& b) {
  const ConstView left = view_of(a), right = view_of(b);
  Tensor out = new_result(Check("complex_multiply"), {left, right}, a);
  complex_multiply(torch_context(), left, right, mutable_view_of(out));
  return out;
}

Tensor converted(const Tensor& x, ScalarType dtype, const OptionalFloats& quantization) {
  const Check check("convert");
  const Quantizations scales(check, quantization, 2);
  const ConstView input = view_of(x);
  Tensor out = new_result(check, {input}, x, dtype);
  convert(torch_context(), {input, scales[0]}, {mutable_view_of(out), scales[1]});
  return out;
}

Tensor looked_up(const Tensor& x, const Tensor& table) {
  const ConstView input = view_of(x);
  Tensor out = new_result(Check("look_up"), {input}, table);
  look_up(torch_context(), input, view_of(table), mutable_view_of(out));
  return out;
}

/// A reduction's result, and its view with the rank of `x`.
std::pair<Tensor, View> new_reduced(const Check& check, const Tensor& x, const Dims& shape,
                                    const Ints& axes, bool keep_axes) {
  unsigned reduced = 0;
  for (const int64_t given : axes) {
    const unsigned axis = 1U << ops::elementwise::checked_axis(check, given, shape.rank());
    check.that((reduced & axis) == 0, "axis {} is named twice", given);
    reduced |= axis;
  }
  Dims kept, whole;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const bool stays = (reduced >> axis & 1) == 0;
    whole.push_back(stays ? shape[axis] : 1);
    if (stays || keep_axes) kept.push_back(whole[axis]);
  }
  Tensor out = new_tensor(kept, x);
  const View view = mutable_view_of(out);
  return {out, {view.data(), view.dtype(), whole}};
}

Tensor reduced(const Tensor& x, const std::string& reduction, const Ints& axes, bool keep_axes,
               const OptionalFloats& quantization) {
  using enum Reduction;
  const Check check("reduce");
  const Quantizations scales(check, quantization, 2);
  const ConstView input = view_of(x);
  const auto [out, view] = new_reduced(check, x, input.shape(), axes, keep_axes);
  reduce(torch_context(),
         choose<Reduction>(check, "reduction", reduction,
                           {{"sum", sum}, {"mean", mean}, {"min", min}, {"max", max}}),
         {input, scales[0]}, {view, scales[1]});
  return out;
}

std::tuple<Tensor, Tensor> reduced_range(const Tensor& x, const Ints& axes, bool keep_axes) {
  const Check check("reduce_range");
  const ConstView input = view_of(x);
  const auto min = new_reduced(check, x, input.shape(), axes, keep_axes);
  const auto max = new_reduced(check, x, input.shape(), axes, keep_axes);
  reduce_range(torch_context(), input, min.second, max.second);
  return {min.first, max.first};
}

Tensor apply_softmax(const Tensor& x, int64_t axis, const OptionalFloats& quantization) {
  const Check check("softmax");
  const Quantizations scales(check, quantization, 2);
  const ConstView input = view_of(x);
  Tensor out = new_result(check, {input}, x);
  softmax(torch_context(), {input, scales[0]}, {mutable_view_of(out), scales[1]},
          ops::elementwise::checked_axis(check, axis, input.rank()));
  return out;
}

/// The second result is x + residual, or empty if there is none.
std::tuple<Tensor, Tensor> normalized(const Tensor& x, const std::string& kind,
                                      const OptionalTensor& weight, const OptionalTensor& bias,
                                      const OptionalTensor& residual, double epsilon,
                                      int64_t groups) {
  const Check check("normalize");
  const auto norm = choose<Norm>(
      check, "kind", kind, {{"layer", Norm::layer}, {"rms", Norm::rms}, {"group", Norm::group}});
  const ConstView input = view_of(x);
  if (residual) check.shape("residual", view_of(residual), input.shape());
  Tensor out = new_result(check, {input}, x);
  Tensor sum = residual ? new_result(check, {input}, x) : new_tensor({0}, x);
  // PyTorch has a group norm's channels second, and the core has them last.
  Dims order;
  for (int axis = 0; axis < input.rank(); ++axis)
    order.push_back(norm != Norm::group || axis == 0 ? axis
                    : axis + 1 < input.rank()        ? axis + 1
                                                     : 1);
  normalize(torch_context(), norm, permuted(input, order), permuted(mutable_view_of(out), order),
            {view_of(weight), view_of(bias), permuted(view_of(residual), order),
             residual ? permuted(mutable_view_of(sum), order) : View(), static_cast<float>(epsilon),
             groups});
  return {out, sum};
}

Tensor gathered_along(const Tensor& x, int64_t given_axis, const Tensor& indices) {
  const Check check("gather");
  const ConstView input = view_of(x), where = view_of(indices);
  const int axis = ops::elementwise::checked_axis(check, given_axis, input.rank());
  check.rank("indices", where, input.rank());
  Dims shape = where.shape();
  for (int other = 0; other < input.rank(); ++other) {
    if (other != axis && shape[other] == 1) shape[other] = input.size(other);
  }
  Tensor out = new_tensor(shape, x);
  gather(torch_context(), input, axis, where, mutable_view_of(out));
  return out;
}

void copy_into(const Tensor& x, const Tensor& out) {
  Check("copy").that(same_dtype(x, out), "x and out must have one dtype");
  copy(torch_context(), view_of(x), mutable_view_of(out));
}

Tensor shuffled(const Tensor& x, const std::string& name, int64_t factor) {
  using enum Shuffle;
  const Check check("shuffle");
  const auto kind = choose<Shuffle>(check, "kind", name,
                                    {{"channels", channels},
                                     {"depth_to_space", depth_to_space},
                                     {"space_to_depth", space_to_depth}});
  const ConstView images = image_of(check, "x", view_of(x));
  Tensor out = new_image(shuffled_shape(kind, images.shape(), factor), x, is_channels_last(images));
  shuffle(torch_context(), kind, images, factor, image_of(check, "out", mutable_view_of(out)));
  return out;
}

Tensor padded(const Tensor& x, const Ints& before, const Ints& after, const Tensor& value) {
  const Check check("pad");
  const ConstView input = view_of(x);
  check.that(std::ssize(before) == input.rank() && std::ssize(after) == input.rank(),
             "before and after must have an entry for each of {} axes", input.rank());
  check.that(same_dtype(x, value), "x and value must have one dtype");
  Dims shape = input.shape();
  for (int axis = 0; axis < input.rank(); ++axis) {
    check.that(std::min(before[axis], after[axis]) >= 0 &&
                   std::max(before[axis], after[axis]) < int64_t{1} << 48,
               "axis {} cannot be padded by {} and {}", axis, before[axis], after[axis]);
    shape[axis] += before[axis] + after[axis];
  }
  Tensor out = new_tensor(shape, memory_order(input), x, {});
  pad(torch_context(), input, Dims(before), view_of(value), mutable_view_of(out));
  return out;
}

const Family elementwise_family{
    bind<apply_unary>(
        "unary(Tensor x, str function, float alpha=1, float? min=None, float? max=None, "
        "float[]? quantization=None) -> Tensor"),
    bind<apply_binary>("binary(Tensor a, Tensor b, str function, float? min=None, float? max=None, "
                       "float[]? quantization=None) -> Tensor"),
    bind<apply_plain_unary>("unary_plain(Tensor x, str function) -> Tensor"),
    bind<apply_plain_binary>("binary_plain(Tensor a, Tensor b, str function) -> Tensor"),
    bind<apply_with_number>(
        "binary_with_number(Tensor x, float number, str function, bool reverse=False, "
        "float? min=None, float? max=None, float[]? quantization=None) -> Tensor"),
    bind<apply_multiply_add>("multiply_add(Tensor x, Tensor scale, Tensor bias, float? min=None, "
                             "float? max=None) -> Tensor"),
    bind<apply_complex_multiply>("complex_multiply(Tensor a, Tensor b) -> Tensor"),
    bind<converted>("convert(Tensor x, ScalarType dtype, float[]? quantization=None) -> Tensor"),
    bind<looked_up>("look_up(Tensor x, Tensor table) -> Tensor"),
    bind<reduced>("reduce(Tensor x, str reduction, int[] axes, bool keep_axes=False, float[]? "
                  "quantization=None) -> Tensor"),
    bind<reduced_range>(
        "reduce_range(Tensor x, int[] axes, bool keep_axes=False) -> (Tensor, Tensor)"),
    bind<apply_softmax>("softmax(Tensor x, int axis=-1, float[]? quantization=None) -> Tensor"),
    bind<normalized>(
        "normalize(Tensor x, str kind, Tensor? weight, Tensor? bias, Tensor? residual, "
        "float epsilon, int groups=1) -> (Tensor, Tensor)"),
    bind<gathered_along>("gather(Tensor x, int axis, Tensor indices) -> Tensor"),
    bind<copy_into>("copy_into(Tensor x, Tensor(a!) out) -> ()"),
    bind<shuffled>("shuffle(Tensor x, str kind, int factor) -> Tensor"),
    bind<padded>("pad(Tensor x, SymInt[] before, SymInt[] after, Tensor value) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings

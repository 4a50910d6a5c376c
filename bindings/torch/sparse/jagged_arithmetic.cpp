// Arithmetic on jagged tensors. Names and arguments are FBGEMM's.

#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "bridge.h"
#include "opsmith/jagged.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

/// Gives tensors of several float types the one that holds them all. Autocast leaves such mixtures.
void promote_floats(std::initializer_list<Tensor*> tensors) {
  const auto differs = [&](const Tensor* tensor) {
    return !same_dtype(*tensor, **tensors.begin());
  };
  const auto is_float = [](const Tensor* tensor) {
    return is_kernel_float(view_of(*tensor).dtype());
  };
  if (std::ranges::none_of(tensors, differs) || !std::ranges::all_of(tensors, is_float)) return;
  for (Tensor* tensor : tensors) *tensor = torch::stable::to(*tensor, ScalarType::Float);
}

/// A dense operand whose rows have one element stands for one as wide as the values.
ConstView widened(const Tensor& dense, const ConstView& values) {
  const ConstView view = view_of(dense);
  const int last = view.rank() - 1;
  if (values.rank() != 2 || last < 0 || view.size(last) != 1) return view;
  Dims shape = view.shape(), strides = view.strides();
  shape[last] = values.size(1);
  strides[last] = 0;
  return {view.data(), view.dtype(), shape, strides};
}

Tensor with_dense(Tensor values, const Tensors& offsets, Tensor dense, OptionalTensor second,
                  bool multiplies) {
  promote_floats({&values, &dense, second ? &*second : &dense});
  const ConstView input = view_of(values);
  Tensor out = new_tensor(input.shape(), values);
  if (multiplies) {
    jagged_dense_mul(torch_context(), input, views_of(offsets), widened(dense, input),
                     mutable_view_of(out));
  } else {
    jagged_dense_add(torch_context(), input, views_of(offsets), widened(dense, input),
                     mutable_view_of(out), second ? widened(*second, input) : ConstView());
  }
  return out;
}

Tensor add_dense(const Tensor& values, const Tensors& offsets, const Tensor& dense) {
  return with_dense(values, offsets, dense, std::nullopt, false);
}

Tensor add_two_dense(const Tensor& values, const Tensors& offsets, const Tensor& first,
                     const Tensor& second) {
  return with_dense(values, offsets, first, second, false);
}

Tensor multiply_by_dense(const Tensor& values, const Tensors& offsets, const Tensor& dense) {
  return with_dense(values, offsets, dense, std::nullopt, true);
}

std::tuple<Tensor, Tensor> multiply_by_dense_backward(const Tensor& gradient,
                                                      const Tensors& offsets, const Tensor& dense,
                                                      const Tensor& values) {
  Tensor incoming = gradient, factors = values, other = dense;
  promote_floats({&incoming, &factors, &other});
  const Tensor values_gradient = multiply_by_dense(incoming, offsets, other);
  const Tensor dense_gradient = new_tensor(widened(other, view_of(factors)).shape(), other);
  jagged_jagged_mul_to_dense(torch_context(), view_of(incoming), view_of(factors),
                             views_of(offsets), mutable_view_of(dense_gradient));
  return {values_gradient, dense_gradient};
}

/// The size of an axis for an output's shape. The operator refuses a tensor that lacks the axis.
int64_t size_or_zero(const Tensor& tensor, int64_t axis) {
  return axis < tensor.dim() ? tensor.size(axis) : 0;
}

int64_t segments_in(const Tensor& offsets) { return std::max<int64_t>(offsets.numel() - 1, 0); }

Tensor weigh_segments(const Tensor& weights, const Tensor& values, const Tensor& offsets) {
  const int64_t rows = size_or_zero(weights, 0), segments = segments_in(offsets);
  const int64_t heads = segments > 0 ? std::max<int64_t>(rows / segments, 1) : 1;
  Tensor out = new_tensor({rows, size_or_zero(values, 1) / heads}, values);
  dense_vec_jagged_mul(torch_context(), view_of(weights), view_of(values), view_of(offsets),
                       mutable_view_of(out));
  return out;
}

std::tuple<Tensor, Tensor> weigh_segments_backward(const Tensor& gradient, const Tensor& weights,
                                                   const Tensor& values, const Tensor& offsets) {
  const Tensor of_weights = new_tensor(view_of(weights).shape(), values);
  const Tensor of_values = new_tensor(view_of(values).shape(), values);
  dense_vec_jagged_mul_backward(torch_context(), view_of(gradient), view_of(weights),
                                view_of(values), view_of(offsets), mutable_view_of(of_weights),
                                mutable_view_of(of_values));
  return {of_weights, of_values};
}

Tensor times_dense(const Tensor& values, const Tensor& offsets, const Tensor& dense,
                   int64_t max_length) {
  Tensor out = new_tensor({size_or_zero(values, 0), size_or_zero(dense, 2)}, values);
  jagged_dense_bmm(torch_context(), view_of(values), view_of(offsets), view_of(dense), max_length,
                   mutable_view_of(out));
  return out;
}

Tensor times_jagged(const Tensor& left, const Tensor& right, const Tensor& offsets,
                    int64_t max_length) {
  Tensor out =
      new_tensor({segments_in(offsets), size_or_zero(left, 1), size_or_zero(right, 1)}, left);
  jagged_jagged_bmm(torch_context(), view_of(left), view_of(right), view_of(offsets), max_length,
                    mutable_view_of(out));
  return out;
}

Tensor segment_softmax(const Tensor& values, const Tensor& offsets, int64_t max_length) {
  Tensor out = new_tensor(view_of(values).shape(), values);
  jagged_softmax(torch_context(), view_of(values), view_of(offsets), max_length,
                 mutable_view_of(out));
  return out;
}

Tensor segment_softmax_backward(const Tensor& gradient, const Tensor& output, const Tensor& offsets,
                                int64_t max_length) {
  Tensor out = new_tensor(view_of(output).shape(), output);
  jagged_softmax_backward(torch_context(), view_of(gradient), view_of(output), view_of(offsets),
                          max_length, mutable_view_of(out));
  return out;
}

const Family jagged_arithmetic_family{
    bind<add_dense>("jagged_dense_elementwise_add_jagged_output(Tensor x_values, Tensor[] "
                    "x_offsets, Tensor y) -> Tensor"),
    bind<add_two_dense>("jagged_dense_dense_elementwise_add_jagged_output(Tensor x_values, "
                        "Tensor[] x_offsets, Tensor y_0, Tensor y_1) -> Tensor"),
    bind<multiply_by_dense>(
        "jagged_dense_elementwise_mul(Tensor x_values, Tensor[] x_offsets, Tensor y) -> Tensor"),
    bind<multiply_by_dense_backward>(
        "jagged_dense_elementwise_mul_backward(Tensor grad_output, Tensor[] x_offsets, Tensor y, "
        "Tensor x_values) -> (Tensor, Tensor)"),
    bind<weigh_segments>(
        "batched_dense_vec_jagged_2d_mul(Tensor v, Tensor a_values, Tensor a_offsets) -> Tensor"),
    bind<weigh_segments_backward>(
        "batched_dense_vec_jagged_2d_mul_backward(Tensor grad_output, Tensor v, Tensor a_values, "
        "Tensor a_offsets) -> (Tensor, Tensor)"),
    bind<times_dense>(
        "jagged_dense_bmm(Tensor x_values, Tensor x_offsets, Tensor y, int max_L) -> Tensor"),
    bind<times_jagged>("jagged_jagged_bmm(Tensor x_values, Tensor y_values, Tensor x_offsets, int "
                       "max_L) -> Tensor"),
    bind<segment_softmax>("jagged_softmax(Tensor values, Tensor x_offsets, int max_L) -> Tensor"),
    bind<segment_softmax_backward>("jagged_softmax_backward(Tensor grad_output, Tensor output, "
                                   "Tensor x_offsets, int max_L) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings

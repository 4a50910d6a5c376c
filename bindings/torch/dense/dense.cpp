#include "opsmith/dense.h"

#include <tuple>

#include "gemm/layer_call.h"
#include "options.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

Tensor new_like(const Tensor& like) { return new_tensor(view_of(like).shape(), like); }

Tensor interacted(const Tensor& dense, const Tensor& sparse, const Ints& order,
                  std::optional<ScalarType> dtype) {
  const Check check("dot_interaction");
  const InteractionFeatures features{view_of(dense), view_of(sparse), order};
  check.that(dense.dim() == 2 && sparse.dim() == 3 && dense.size(0) == sparse.size(0) &&
                 dense.size(1) == sparse.size(2) && sparse.size(1) < int64_t{1} << 30,
             "dense must be [samples, width] and sparse [samples, features, width], got shapes {} "
             "and {}",
             features.dense.shape(), features.sparse.shape());
  const Dims shape{dense.size(0), dense.size(1) + sparse.size(1) * (sparse.size(1) + 1) / 2};
  Tensor out = dtype ? new_tensor(shape, *dtype) : new_tensor(shape, dense);
  dot_interaction(torch_context(), features, mutable_view_of(out));
  return out;
}

std::tuple<Tensor, Tensor> interaction_gradients(const Tensor& gradient, const Tensor& dense,
                                                 const Tensor& sparse, const Ints& order) {
  const Tensor of_dense = new_like(dense), of_sparse = new_like(sparse);
  dot_interaction_backward(torch_context(), {view_of(dense), view_of(sparse), order},
                           view_of(gradient), mutable_view_of(of_dense),
                           mutable_view_of(of_sparse));
  return {of_dense, of_sparse};
}

DenseActivation dense_activation(const Check& check, const OptionalName& name) {
  using enum DenseActivation;
  return name ? choose<DenseActivation>(check, "activation", *name,
                                        {{"relu", relu}, {"sigmoid", sigmoid}, {"tanh", tanh}})
              : none;
}

ConstView layer_rows(const Check& check, std::string_view name, const OptionalTensor& tensor,
                     Contiguous& copy) {
  const ConstView given = view_of(tensor);
  check.that(!given.present() || given.rank() > 0, "{} needs at least one axis", name);
  return as_rows(given, copy);
}

Tensor through_dense_layer(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                           const OptionalName& activation, std::optional<ScalarType> dtype) {
  const Check check("dense_layer");
  check.rank("weight", view_of(weight), 2);
  Contiguous copy;
  const ConstView rows = layer_rows(check, "x", x, copy);
  Dims shape = view_of(x).shape();
  shape[shape.rank() - 1] = weight.size(0);
  Tensor out = dtype ? new_tensor(shape, *dtype) : new_tensor(shape, x);
  dense_layer(torch_context(), rows,
              {view_of(weight), view_of(bias), dense_activation(check, activation)},
              as_matrix(mutable_view_of(out)));
  return out;
}

/// A gradient that is not wanted has no elements. The bias is given only if its own is.
std::tuple<Tensor, Tensor, Tensor> dense_layer_gradients(
    const Tensor& gradient, const OptionalTensor& out, const Tensor& x, const Tensor& weight,
    const OptionalTensor& bias, const OptionalName& activation, bool of_x, bool of_weight) {
  const Check check("dense_layer_backward");
  DenseGradients views;
  const auto result = [](bool wanted, const Tensor& like, View& view) {
    Tensor tensor = wanted ? new_like(like) : new_tensor({0}, like);
    if (wanted) view = mutable_view_of(tensor);
    return tensor;
  };
  std::tuple results{result(of_x, x, views.x), result(of_weight, weight, views.weight),
                     result(bias.has_value(), bias.value_or(weight), views.bias)};
  Contiguous copies[3];
  const ConstView rows = layer_rows(check, "x", x, copies[0]);
  dense_layer_backward(
      torch_context(), rows, {view_of(weight), {}, dense_activation(check, activation)},
      layer_rows(check, "out", out, copies[1]), layer_rows(check, "gradient", gradient, copies[2]),
      {as_matrix(views.x), views.weight, views.bias});
  return results;
}

/// In a layer of full rank, `hidden` has no columns.
std::tuple<Tensor, Tensor, Tensor> crossed(const Tensor& first, const Tensor& x,
                                           const OptionalTensor& down, const Tensor& up,
                                           const Tensor& bias) {
  const Check check("cross_layer");
  check.rank("x", view_of(x), 2);
  check.rank("up", view_of(up), 2);
  const Tensor out = new_like(x), factors = new_like(x);
  const Tensor hidden = new_tensor({x.size(0), down ? up.size(1) : 0}, x);
  cross_layer(torch_context(), view_of(first), view_of(x),
              {view_of(down), view_of(up), view_of(bias)},
              {mutable_view_of(out), mutable_view_of(hidden), mutable_view_of(factors)});
  return {out, hidden, factors};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> cross_gradients(
    const Tensor& gradient, const Tensor& hidden, const Tensor& factors, const Tensor& first,
    const Tensor& x, const OptionalTensor& down, const Tensor& up, const Tensor& bias) {
  const Tensor of_first = new_like(first), of_x = new_like(x);
  const Tensor of_down = down ? new_like(*down) : new_tensor({0}, up);
  const Tensor of_up = new_like(up), of_bias = new_like(bias);
  cross_layer_backward(torch_context(), view_of(first), view_of(x),
                       {view_of(down), view_of(up), view_of(bias)}, view_of(hidden),
                       view_of(factors), view_of(gradient),
                       {mutable_view_of(of_first), mutable_view_of(of_x), mutable_view_of(of_down),
                        mutable_view_of(of_up), mutable_view_of(of_bias)});
  return {of_first, of_x, of_down, of_up, of_bias};
}

const Family dense_family{
    bind<interacted>("dot_interaction(Tensor dense, Tensor sparse, int[] order=[], "
                     "ScalarType? out_dtype=None) -> Tensor"),
    bind<interaction_gradients>("dot_interaction_backward(Tensor gradient, Tensor dense, "
                                "Tensor sparse, int[] order) -> (Tensor, Tensor)"),
    bind<through_dense_layer>("dense_layer(Tensor x, Tensor weight, Tensor? bias=None, "
                              "str? activation=None, ScalarType? out_dtype=None) -> Tensor"),
    bind<dense_layer_gradients>(
        "dense_layer_backward(Tensor gradient, Tensor? out, Tensor x, Tensor weight, Tensor? bias, "
        "str? activation, bool of_x, bool of_weight) -> (Tensor, Tensor, Tensor)"),
    bind<crossed>("cross_layer(Tensor first, Tensor x, Tensor? down, Tensor up, Tensor bias) -> "
                  "(Tensor, Tensor, Tensor)"),
    bind<cross_gradients>(
        "cross_layer_backward(Tensor gradient, Tensor hidden, Tensor factors, Tensor first, "
        "Tensor x, Tensor? down, Tensor up, Tensor bias) -> (Tensor, Tensor, Tensor, Tensor, "
        "Tensor)"),
};

}  // namespace
}  // namespace opsmith::bindings

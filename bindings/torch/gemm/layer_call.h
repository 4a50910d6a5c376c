#pragma once

#include "bridge.h"
#include "ops/common/contiguous.h"
#include "opsmith/linear.h"
#include "options.h"

namespace opsmith::bindings {

/// A contiguous array, with its leading axes taken together as rows.
template <class Void>
BasicView<Void> as_matrix(const BasicView<Void>& view) {
  if (view.rank() == 2 || !view.present()) return view;
  const int last = view.rank() - 1;
  return {view.data(),
          view.dtype(),
          {Dims(std::span(view.shape().begin(), last)).product(), view.size(last)}};
}

/// The same for an input, which goes to `copy` if it is neither a matrix nor contiguous.
inline ConstView as_rows(const ConstView& view, Contiguous& copy) {
  if (view.rank() == 2) return view;
  copy = Contiguous(torch_context(), view);
  return as_matrix<const void>(copy);
}

/// A layer's input and output, whose leading axes are taken together as rows.
class LayerCall {
 public:
  LayerCall(const Tensor& x, int64_t out_features, std::optional<ScalarType> dtype)
      : given_(view_of(x)) {
    const Check check("linear");
    check.that(given_.rank() >= 1 && out_features >= 0, "x of shape {} cannot give {} features",
               given_.shape(), out_features);
    shape_ = given_.shape();
    shape_[shape_.rank() - 1] = out_features;
    out_ = dtype ? new_tensor(shape_, *dtype) : new_tensor(shape_, x);
  }

  ConstView x() { return as_rows(given_, x_); }
  const Tensor& result() const { return *out_; }
  View out() const { return as_matrix(mutable_view_of(*out_)); }

  LinearOptions options(const OptionalTensor& bias, const OptionalTensor& residual,
                        std::optional<double> min, std::optional<double> max,
                        const OptionalName& activation, bool gated) {
    if (residual) Check("linear").shape("residual", view_of(residual), shape_);
    const Clamp clamp = clamp_of(min, max);
    return {.bias = view_of(bias),
            .residual = residual ? as_rows(view_of(residual), residual_) : ConstView(),
            .min = clamp.min,
            .max = clamp.max,
            .activation = activation_named(activation),
            .gated = gated};
  }

 private:
  ConstView given_;
  Dims shape_;
  std::optional<Tensor> out_;
  Contiguous x_, residual_;
};

}  // namespace opsmith::bindings

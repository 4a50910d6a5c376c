#pragma once

// The dense layers of a recommender, forward and backward, with weights that change in every step.
//
// Arrays are float32, float16 or bfloat16, in any mixture unless a function says otherwise, and
// sums are float32. Inputs have any strides. An output has a contiguous last axis, overlaps no
// other array, and is overwritten. No result depends on the number of threads.

#include <cstdint>
#include <span>

#include "opsmith/plan.h"
#include "opsmith/view.h"

namespace opsmith {

/// What DLRM's interaction takes the dot products of.
struct InteractionFeatures {
  ConstView dense;   ///< [samples, width]. It is feature 0.
  ConstView sparse;  ///< [samples, features, width].
  /// If it is not empty, it is a permutation, and feature f + 1 is `sparse[:, order[f]]`.
  std::span<const int64_t> order{};
};

/// A row of `out` is a sample's dense feature, and then the product of each two features i < j, by
/// i and then by j. That makes width + features * (features + 1) / 2 columns.
void dot_interaction(const Context& context, const InteractionFeatures& features, View out);

/// See plan.h. Inputs: dense, sparse. Output: out.
Plan plan_dot_interaction(const Context& context, const InteractionFeatures& features, View out);

/// `gradient` is that of `out`. The other two have their features' shapes and order.
void dot_interaction_backward(const Context& context, const InteractionFeatures& features,
                              ConstView gradient, View dense_gradient, View sparse_gradient);

/// The activations whose slope follows from their result, so that a layer need keep nothing else.
enum class DenseActivation : uint8_t { none, relu, sigmoid, tanh };

struct DenseLayer {
  ConstView weight;  ///< [n, k].
  ConstView bias{};  ///< [n]. A backward pass does not read it.
  DenseActivation activation = DenseActivation::none;
};

/// Those that are absent are not computed.
struct DenseGradients {
  View x{};
  View weight{};
  View bias{};
};

/// out [m, n] = activation(x [m, k] * weight^T + bias).
void dense_layer(const Context& context, ConstView x, const DenseLayer& layer, View out);

/// `out` is the forward pass's result, which only an activation needs, and `gradient` has its type.
void dense_layer_backward(const Context& context, ConstView x, const DenseLayer& layer,
                          ConstView out, ConstView gradient, const DenseGradients& gradients);

/// A layer of a deep and cross network (DCN V2): first * (x * down^T * up^T + bias) + x.
struct CrossLayer {
  ConstView down;  ///< [rank, n], or absent in a layer of full rank.
  ConstView up;    ///< [n, rank], or else [n, n].
  ConstView bias;  ///< [n].
};

/// `hidden` [m, rank] is x * down^T, and is absent if `down` is. `factors` [m, n] is what `first`
/// is multiplied by. The backward pass needs both.
struct CrossResults {
  View out;
  View hidden;
  View factors;
};

/// `first` [m, n] is the input of the network's first layer, and `x` that of this one. They and the
/// results have one type.
void cross_layer(const Context& context, ConstView first, ConstView x, const CrossLayer& layer,
                 const CrossResults& results);

/// `down` is absent in a layer of full rank. `first` has its input's type.
struct CrossGradients {
  View first, x, down, up, bias;
};

/// `gradient` is that of `out`, and has its type.
void cross_layer_backward(const Context& context, ConstView first, ConstView x,
                          const CrossLayer& layer, ConstView hidden, ConstView factors,
                          ConstView gradient, const CrossGradients& gradients);

}  // namespace opsmith

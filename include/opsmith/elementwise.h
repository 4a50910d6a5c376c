#pragma once

// What goes between a network's products. Arithmetic is float32, rounded once to the output, and
// docs/elementwise.md gives each approximation's error. Unless a function says otherwise, its
// operands are floats of one type, or else all are 8-bit codes. Any strides work. No result depends
// on the number of threads, and no 8-bit one on the instruction set.

#include <cstdint>
#include <limits>
#include <span>

#include "opsmith/plan.h"
#include "opsmith/scaled_view.h"

namespace opsmith {

// Element by element. Inputs broadcast to the shape of `out`, which may be one of them, but must
// not overlap them otherwise.

enum class Unary : uint8_t {
  abs,
  neg,
  square,
  sqrt,
  rsqrt,
  clamp,
  relu,
  leaky_relu,
  elu,
  hardsigmoid,
  hardswish,
  sigmoid,
  silu,
  tanh,
  round,  ///< Ties go to even.
  trunc,
  ceil,
  floor,
  gelu,       ///< By the error function.
  gelu_tanh,  ///< By its approximation with tanh.
  exp,
  log,
  erf,
};

/// A NaN passes it.
struct Clamp {
  float min = -std::numeric_limits<float>::infinity();
  float max = std::numeric_limits<float>::infinity();

  bool operator==(const Clamp&) const = default;
};

struct UnaryOptions {
  Clamp clamp{};    ///< For `clamp`.
  float alpha = 1;  ///< The factor below zero, for `leaky_relu` and `elu`.
};

void unary(const Context& context, Unary function, ConstScaledView x, ScaledView out,
           const UnaryOptions& options = {});

enum class Binary : uint8_t {
  add,
  sub,
  mul,
  div,
  minimum,  ///< Both give NaN if either operand is.
  maximum,
  squared_difference,
  prelu,  ///< a, or a * b where a is negative.
  pow,
};

/// An operand of one element may be of any of the types.
void binary(const Context& context, Binary function, ConstScaledView a, ConstScaledView b,
            ScaledView out, Clamp clamp = {});

/// x * scale + bias, such as a batch norm with one of each per channel.
void multiply_add(const Context& context, ConstScaledView x, ConstScaledView scale,
                  ConstScaledView bias, ScaledView out, Clamp clamp = {});

/// The last axis of each operand is a real and an imaginary part. For floats.
void complex_multiply(const Context& context, ConstView a, ConstView b, View out);

/// Between any two of the types, and between quantizations.
void convert(const Context& context, ConstScaledView x, ScaledView out);

/// out = table[x's byte]. All three have one-byte elements, and `table` has 256.
void look_up(const Context& context, ConstView x, ConstView table, View out);

// Along axes. A negative axis counts from the end.

enum class Reduction : uint8_t { sum, mean, min, max };

/// Reduces the axes along which `out`, of the same rank, has size 1. A NaN wins. The minimum and
/// the maximum of nothing are errors. A global average pool is a mean.
void reduce(const Context& context, Reduction reduction, ConstScaledView x, ScaledView out);
/// Both, in one pass over memory.
void reduce_range(const Context& context, ConstScaledView x, ScaledView min, ScaledView max);

/// `out` may be `x`. 8-bit codes go through a table of exponentials.
void softmax(const Context& context, ConstScaledView x, ScaledView out, int axis = -1);

enum class Norm : uint8_t {
  layer,  ///< Gives each row of the last axis a mean of 0 and a variance of 1.
  rms,    ///< Divides each row by the root of its mean square.
  /// For [batch, ..., channels]. It is a layer norm over each image's pixels and a group of its
  /// channels together.
  group,
};

struct NormOptions {
  ConstView weight{};  ///< Floats of any type, one for each entry of the last axis.
  ConstView bias{};
  ConstView residual{};  ///< Like `x`, to which it is added first.
  View sum{};            ///< It gets x + residual, which a transformer's next block adds to.
  float epsilon = 1e-5F;
  int64_t groups = 1;
};

/// For floats. `out` and `sum` may each be `x` or the residual.
void normalize(const Context& context, Norm kind, ConstView x, View out,
               const NormOptions& options = {});

// Moving elements of any type. An output must not overlap an input.

/// `x` broadcasts, so one element fills `out`. A slice is a copy from a view.
void copy(const Context& context, ConstView x, View out);

/// Axis i of `out` is axis `order[i]` of `x`.
void transpose(const Context& context, ConstView x, std::span<const int64_t> order, View out);

/// In the order of PyTorch's `channel_shuffle`, `pixel_shuffle` and `pixel_unshuffle`.
enum class Shuffle : uint8_t { channels, depth_to_space, space_to_depth };

/// For images [batch, height, width, channels]. `factor` is the groups, or the side of a block.
Dims shuffled_shape(Shuffle kind, const Dims& images, int64_t factor);
void shuffle(const Context& context, Shuffle kind, ConstView x, int64_t factor, View out);

/// out[i, j, k] = x[i, indices[i, j, k], k], for an axis of 1. All three have one rank, and
/// `indices` and the other axes of `x` broadcast to `out`, so indices [n, 1] pick n rows of a
/// matrix. They are int32 or int64, and all are checked before anything is written.
void gather(const Context& context, ConstView x, int axis, ConstView indices, View out);

/// Puts `x` at position `before` in `out`, and the one element of `value` everywhere else.
void pad(const Context& context, ConstView x, const Dims& before, ConstView value, View out);

// These plan the operators of the same names: see plan.h. A run's inputs are the views that are
// read, in the order of the arguments, and its output is `out`. A planned copy between views with
// other strides is also a transposition, a slice, or a part of a concatenation.

Plan plan_unary(const Context& context, Unary function, ConstScaledView x, ScaledView out,
                const UnaryOptions& options = {});
Plan plan_binary(const Context& context, Binary function, ConstScaledView a, ConstScaledView b,
                 ScaledView out, Clamp clamp = {});
Plan plan_multiply_add(const Context& context, ConstScaledView x, ConstScaledView scale,
                       ConstScaledView bias, ScaledView out, Clamp clamp = {});
Plan plan_convert(const Context& context, ConstScaledView x, ScaledView out);
Plan plan_reduce(const Context& context, Reduction reduction, ConstScaledView x, ScaledView out);
Plan plan_softmax(const Context& context, ConstScaledView x, ScaledView out, int axis = -1);
/// Inputs: x, residual, weight, bias. Outputs: out, sum.
Plan plan_normalize(const Context& context, Norm kind, ConstView x, View out,
                    const NormOptions& options = {});
Plan plan_gather(const Context& context, ConstView x, int axis, ConstView indices, View out);
Plan plan_copy(const Context& context, ConstView x, View out);

}  // namespace opsmith

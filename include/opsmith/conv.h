#pragma once

// Convolution, pooling and resizing. Images are [batch, height, width, channels]. Any strides work,
// so channels-first memory is a view with its axes permuted; contiguous ones need no copy.
// An output must not overlap an input. No result depends on the number of threads.

#include <array>
#include <cstdint>
#include <limits>
#include <memory>

#include "opsmith/linear.h"
#include "opsmith/scaled_view.h"

namespace opsmith {

namespace ops::conv {
struct Layer;
}

/// Each pair is for height, then width. No entry may exceed 65536.
struct Window {
  std::array<int64_t, 2> size{1, 1};
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 2> dilation{1, 1};
  std::array<int64_t, 2> padding_before{0, 0};
  std::array<int64_t, 2> padding_after{0, 0};

  bool operator==(const Window&) const = default;
};

struct Convolution {
  Window window{};
  int64_t groups = 1;
  /// Then input pixel i adds tap t of its filter to output pixel i * stride + t * dilation -
  /// padding_before, and padding crops the output.
  bool transposed = false;
  std::array<int64_t, 2> output_padding{0, 0};  ///< More pixels at the end, if transposed.
};

/// Throws if the filter is larger than the padded image.
Dims convolution_shape(const Dims& x, int64_t out_channels, const Convolution& convolution);

struct ConvolutionOptions {
  ConstView bias{};      ///< Floats [out channels].
  ConstView residual{};  ///< Floats shaped like `out`, which it may be.
  float min = -std::numeric_limits<float>::infinity();  ///< The clamp comes last. NaN passes it.
  float max = std::numeric_limits<float>::infinity();
  /// Quantizes each image to int8 first. The weights must then suit `convolve_static`.
  bool quantize_input = false;
  Activation activation = Activation::none;  ///< After the bias and the residual, before the clamp.
  /// Lets a float32 3x3 layer use Winograd's algorithm where that is faster. docs/conv.md gives its
  /// error, which is relative to the largest values among an output's neighbours.
  bool winograd = true;
  CodedArrays coded{};
};

/// `x` and `out` are float32, float16 or bfloat16, and sums are float32. The weights are what
/// `pack_weights` makes, in any format, of the filters [out channels, height, width, channels in a
/// group] taken as one row each. Sequences [batch, length, channels] are convolved as images of
/// height 1.
void convolve(const Context& context, ConstView x, ConstView packed_weights, View out,
              const Convolution& convolution, const ConvolutionOptions& options = {});

/// From 8 bits to 8 bits, as `linear_static`, for int8 or uint8 weights. Padding is the real zero.
void convolve_static(const Context& context, ConstView x, ConstView packed_weights, ConstView bias,
                     View out, const Convolution& convolution,
                     const StaticQuantization& quantization);

/// `convolve` or `convolve_static`, prepared to be planned and run many times: see plan.h. It
/// borrows the packed weights, which must outlive it and its plans, and copies everything else.
class PreparedConvolution {
 public:
  /// The options have no residual, which `plan` takes.
  PreparedConvolution(const Context& context, ConstView packed_weights,
                      const Convolution& convolution, const ConvolutionOptions& options = {});
  PreparedConvolution(const Context& context, ConstView packed_weights, ConstView bias,
                      const Convolution& convolution, const StaticQuantization& quantization);

  /// Inputs: x, residual. Output: out.
  Plan plan(const Context& context, ConstView x, ConstView out, ConstView residual = {}) const;

 private:
  std::shared_ptr<const ops::conv::Layer> layer_;
};

/// The weights of a 1x1 convolution that are not zero. Output channel n has entries
/// [offsets[n], offsets[n + 1]).
struct SparseFilters {
  ConstView offsets;   ///< int32 or int64.
  ConstView channels;  ///< The input channel of each entry. int32 needs no copy.
  ConstView values;    ///< Floats.
};

/// It is the channels-first views of `x` and `out` that need no copy here. Of the options, it takes
/// the bias and the clamp.
void convolve_sparse(const Context& context, ConstView x, const SparseFilters& filters, View out,
                     const ConvolutionOptions& options = {});

struct PoolOptions {
  Window window{};  ///< Padding is less than the window's extent.
  /// Adds a last window that overhangs the padding, if it starts before the image ends.
  bool ceil_mode = false;
  bool count_padding = true;  ///< In an average's divisor.
};

Dims pooling_shape(const Dims& x, const PoolOptions& pooling);

// In the next four, `x` and `out` are floats of one type, or else both are 8-bit codes.

/// A NaN wins.
void max_pool(const Context& context, ConstScaledView x, ScaledView out,
              const PoolOptions& pooling);
/// Also writes row * width + column of each window's first maximum, or last NaN, as int32.
void argmax_pool(const Context& context, ConstScaledView x, ScaledView out, View indices,
                 const PoolOptions& pooling);
void average_pool(const Context& context, ConstScaledView x, ScaledView out,
                  const PoolOptions& pooling);
/// To the size of `out`. Pixels are samples at their centres; `align_corners` makes the first and
/// the last of them coincide.
void resize_bilinear(const Context& context, ConstScaledView x, ScaledView out,
                     bool align_corners = false);

/// These plan the operators of the same names: see plan.h. Input: x. Output: out.
Plan plan_max_pool(const Context& context, ConstScaledView x, ScaledView out,
                   const PoolOptions& pooling);
Plan plan_average_pool(const Context& context, ConstScaledView x, ScaledView out,
                       const PoolOptions& pooling);
Plan plan_resize_bilinear(const Context& context, ConstScaledView x, ScaledView out,
                          bool align_corners = false);

/// Zeroes `out`, then puts each element of `x`, of any type, at its index, which is int32 or int64.
/// Of two with one index, the later stays.
void unpool(const Context& context, ConstView x, ConstView indices, View out);

}  // namespace opsmith

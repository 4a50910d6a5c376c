#include "opsmith/jagged.h"

#include <torch/csrc/stable/ops.h>

#include <bit>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "base/half.h"
#include "base/index_array.h"
#include "bridge.h"
#include "ops/common/bytes.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

// One element of `like`'s dtype, or nothing for zero. PyTorch converts, because only it knows
// every dtype.
OptionalTensor padding_like(const Check& check, const Tensor& like, double value) {
  if (std::bit_cast<uint64_t>(value) == 0) return std::nullopt;
  Tensor padding = new_tensor({1}, like);
  const View view = mutable_view_of(padding);
  if (is_kernel_float(view.dtype())) {
    // A mask such as -1e9 becomes infinite in float16, where PyTorch's fill would refuse it.
    with_float_type(view.dtype(),
                    [&]<class T>(T) { *view.as<T>() = from_float<T>(static_cast<float>(value)); });
  } else if (is_index(view.dtype()) &&
             (std::isinf(value) || (view.dtype() == DType::int64 && value == 0x1p63))) {
    // The extreme integers are natural paddings, and a double rounds the largest out of range.
    with_index_type(view.dtype(), [&]<class T>(T) {
      *view.as<T>() = value < 0 ? std::numeric_limits<T>::min() : std::numeric_limits<T>::max();
    });
  } else {
    check.that(aoti_torch_aten_fill__Scalar(padding.get(), value) == 0,
               "padding_value, {}, does not fit in {}", value, view.dtype());
  }
  return padding;
}

Tensor to_dense(const Tensor& values, const Tensors& offsets, const Ints& max_lengths,
                double padding_value) {
  const Check check("jagged_to_padded_dense");
  check.that(!offsets.empty() && offsets.size() <= max_jagged_levels &&
                 max_lengths.size() == offsets.size(),
             "there must be 1 to {} levels, each with offsets and a maximum; got {} and {}",
             max_jagged_levels, offsets.size(), max_lengths.size());
  Dims shape{std::max<int64_t>(offsets[0].numel() - 1, 0)};
  for (const int64_t length : max_lengths) {
    check.that(length >= 0, "max_lengths must not be negative, got {}", length);
    shape.push_back(length);
  }
  const ConstView input = view_of(values);
  Tensor out = new_tensor(with_trailing(shape, input), values);
  const OptionalTensor padding = padding_like(check, values, padding_value);
  jagged_to_padded_dense(torch_context(), input, views_of(offsets), mutable_view_of(out),
                         view_of(padding));
  return out;
}

Tensor to_jagged(const Tensor& dense, const Tensors& offsets, std::optional<int64_t> total_length) {
  const auto levels = views_of(offsets);
  const int64_t rows = total_length.value_or(jagged_size(levels));
  if (rows < 0) {
    // This type arrives in Python as a ValueError, which is what FBGEMM raises.
    throw std::invalid_argument(Check("dense_to_jagged")
                                    .message("total_L must be >= 0, but got {}{}", rows,
                                             total_length ? "" : " from the last offset"));
  }
  const ConstView input = view_of(dense);
  Tensor out = new_tensor(with_trailing({rows}, input, static_cast<int>(levels.size()) + 1), dense);
  dense_to_jagged(torch_context(), input, levels, mutable_view_of(out));
  return out;
}

Tensor to_dense_backward(const Tensor& gradient, const Tensors& offsets, int64_t total_length) {
  Check("jagged_to_padded_dense_backward")
      .that(total_length >= 0, "total_L must be >= 0, but got {}", total_length);
  return to_jagged(gradient, offsets, total_length);
}

const Family jagged_family{
    bind<to_dense>("jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, "
                   "float padding_value=0.) -> Tensor"),
    bind<to_dense_backward>("jagged_to_padded_dense_backward(Tensor grad_output, Tensor[] offsets, "
                            "SymInt total_L) -> Tensor"),
    bind<to_jagged>(
        "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings

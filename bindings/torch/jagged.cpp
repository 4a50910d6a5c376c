#include "opsmith/jagged.h"

#include <torch/csrc/stable/ops.h>

#include <bit>

#include "base/bytes.h"
#include "bridge.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

// One element of `like`'s dtype, or nothing for zero. PyTorch converts, because only it knows
// every dtype.
OptionalTensor padding_like(const Check& check, const Tensor& like, double value) {
  if (std::bit_cast<uint64_t>(value) == 0) return std::nullopt;
  Tensor padding = new_tensor({1}, like);
  const View view = mutable_view_of(padding);
  // The largest int64 is a natural padding, and a double rounds it up, out of range.
  if (view.dtype() == DType::int64 && value == 0x1p63) {
    *view.as<int64_t>() = INT64_MAX;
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
  Check("dense_to_jagged")
      .that(rows >= 0, "the number of values must not be negative, got {}", rows);
  const ConstView input = view_of(dense);
  Tensor out = new_tensor(with_trailing({rows}, input, static_cast<int>(levels.size()) + 1), dense);
  dense_to_jagged(torch_context(), input, levels, mutable_view_of(out));
  return out;
}

Tensor to_dense_backward(const Tensor& gradient, const Tensors& offsets, int64_t total_length) {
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

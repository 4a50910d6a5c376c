// Operators that reorder or select data. Names and arguments are FBGEMM's, where it has them.

#include <algorithm>
#include <tuple>

#include "bridge.h"
#include "flat.h"
#include "ops/common/bytes.h"
#include "opsmith/sparse.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

using Permuted = std::tuple<Tensor, Tensor, OptionalTensor>;

const Check permuting("permute_sparse_data");

// Flat lengths as rows of `stride`.
ConstView as_rows(const ConstView& flat, int64_t rows, int64_t stride) {
  return {flat.data(), flat.dtype(), {rows, stride}, {stride * flat.stride(0), flat.stride(0)}};
}

// `segments` is `lengths` with one row or entry per segment. `flat` flattens the new lengths.
Permuted permute_segments(const ConstView& permute, const Tensor& lengths,
                          const ConstView& segments, bool flat, const Tensor& values,
                          const OptionalTensor& weights, std::optional<int64_t> size) {
  const Context& context = torch_context();
  const ConstView input = view_of(values);
  permuting.that(input.rank() > 0, "values must have at least one dimension");
  const SegmentPermutation permutation(context, permute, segments,
                                       std::max(input.size(0), input.elements()));
  const int64_t rows = size.value_or(permutation.output_size());
  permuting.that(rows >= permutation.output_size(),
                 "the given sum of the output's lengths is {}, but they add up to {}", rows,
                 permutation.output_size());
  const auto moved = [&](const Tensor& tensor, const ConstView& given) {
    // The lengths count rows, unless they add up to the number of elements, as FBGEMM's do.
    const bool by_element = given.rank() > 1 && given.size(0) < given.elements() &&
                            given.elements() == permutation.sum_of_lengths();
    const Flat elements(by_element ? given : ConstView());
    const ConstView& view = by_element ? elements : given;
    Tensor out = new_tensor(with_trailing({rows}, view), tensor);
    permutation.move(context, view, mutable_view_of(out));
    return out;
  };
  const Dims shape = with_trailing(permute.shape(), segments);
  const Tensor new_lengths = new_tensor(flat ? Dims{shape.product()} : shape, lengths);
  const View written = mutable_view_of(new_lengths);
  permutation.move_lengths(context, {written.data(), written.dtype(), shape});
  const ConstView weight_view = view_of(weights);
  return {new_lengths, moved(values, input),
          weight_view.present() ? moved(*weights, weight_view) : OptionalTensor()};
}

Permuted permute_entries(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                         const OptionalTensor& weights, std::optional<int64_t> size) {
  return permute_segments(Flat(permute), lengths, Flat(lengths), true, values, weights, size);
}

Permuted permute_rows(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                      const OptionalTensor& weights, std::optional<int64_t> size) {
  const ConstView rows = view_of(lengths);
  permuting.rank("lengths", rows, 2);
  return permute_segments(Flat(permute), lengths, rows, false, values, weights, size);
}

Permuted permute_flat_rows(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                           int64_t stride, const OptionalTensor& weights,
                           std::optional<int64_t> size) {
  const Flat flat(lengths);
  permuting.that(stride > 0 ? flat.size(0) % stride == 0 : stride == 0 && flat.size(0) == 0,
                 "lengths has {} entries, which is no multiple of stride, {}", flat.size(0),
                 stride);
  // An empty batch does not say how many features it has, so any entry of permute will do.
  const Flat order(stride > 0 ? view_of(permute) : ConstView(nullptr, DType::int32, {0}));
  return permute_segments(order, lengths,
                          as_rows(flat, stride > 0 ? flat.size(0) / stride : 0, stride), true,
                          values, weights, size);
}

Tensor permute_backward(const Tensor& gradient, const Tensor& permute, const Tensor& lengths,
                        int64_t input_size) {
  const Flat order(permute);
  const SegmentPermutation permutation(torch_context(), order, view_of(lengths), input_size);
  const ConstView incoming = view_of(gradient);
  Tensor out = new_tensor(with_trailing({input_size}, incoming), gradient);
  permutation.move_back(torch_context(), incoming, mutable_view_of(out));
  return out;
}

Tensor samples_to_permute(const Tensor& lengths, const Tensor& offsets, const Tensor& indices,
                          int64_t batch_size) {
  const int64_t keys = batch_size > 0 ? lengths.numel() / batch_size : 0;
  Tensor out = new_tensor({keys * indices.numel()}, ScalarType::Long);
  select_samples(torch_context(), view_of(lengths), view_of(offsets), view_of(indices), batch_size,
                 mutable_view_of(out));
  return out;
}

Tensors select_from_keys(const Tensor& values, const Tensor& lengths, const Tensor& offsets,
                         const Tensor& indices, int64_t batch_size, const OptionalTensor& weights,
                         std::optional<int64_t> size) {
  auto [new_lengths, new_values, new_weights] = permute_entries(
      samples_to_permute(lengths, offsets, indices, batch_size), lengths, values, weights, size);
  if (new_weights) return {new_values, new_lengths, *new_weights};
  return {new_values, new_lengths};
}

// The inverse lists follow from the others, and callers that need no gradient leave them empty.
Tensor permute_pooled(const Tensor& pooled, const Tensor& offsets, const Tensor& permute,
                      const Tensor& /*inverse_offsets*/, const Tensor& /*inverse_permute*/) {
  const ConstView input = view_of(pooled);
  Tensor out = new_tensor(input.shape(), pooled);
  permute_pooled_embs(torch_context(), input, Flat(offsets), Flat(permute), mutable_view_of(out));
  return out;
}

// Output i has rows[i] rows.
Tensors run_group(void (*run)(const Context&, std::span<const RowSelection>), const Tensors& inputs,
                  const Tensors& indices, const Ints& rows) {
  Check("group_index_select_dim0")
      .that(inputs.size() == indices.size() && inputs.size() == rows.size(),
            "the lists must be equally long, but have {}, {} and {} entries", inputs.size(),
            indices.size(), rows.size());
  Tensors outputs;
  std::vector<RowSelection> selections;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ConstView input = view_of(inputs[i]);
    outputs.push_back(new_tensor(with_trailing({rows[i]}, input), inputs[i]));
    // Like index_select, it takes a single index as a list of one.
    const ConstView given = view_of(indices[i]);
    const ConstView list = given.rank() == 0 ? ConstView(given.data(), given.dtype(), {1}) : given;
    selections.push_back({input, list, mutable_view_of(outputs.back())});
  }
  run(torch_context(), selections);
  return outputs;
}

Tensors select_rows(const Tensors& inputs, const Tensors& indices) {
  Ints rows;
  for (const Tensor& selected : indices) rows.push_back(selected.numel());
  return run_group(group_index_select, inputs, indices, rows);
}

Tensors select_rows_backward(const Tensors& gradients, const Tensors& indices, const Ints& rows) {
  return run_group(group_index_select_backward, gradients, indices, rows);
}

const Family permute_family{
    bind<permute_entries>(
        "permute_1D_sparse_data(Tensor permute, Tensor lengths, Tensor values, Tensor? "
        "weights=None, SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"),
    bind<permute_rows>(
        "permute_2D_sparse_data(Tensor permute, Tensor lengths, Tensor values, Tensor? "
        "weights=None, SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"),
    bind<permute_flat_rows>("permute_2D_sparse_data_input1D(Tensor permute, Tensor lengths, Tensor "
                            "values, SymInt stride, Tensor? weights=None, SymInt? "
                            "permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"),
    bind<permute_backward>("permute_sparse_data_backward(Tensor gradient, Tensor permute, Tensor "
                           "lengths, SymInt input_size) -> Tensor"),
    bind<samples_to_permute>("select_dim1_to_permute(Tensor lengths, Tensor offsets, Tensor "
                             "indices, SymInt batch_size) -> Tensor"),
    bind<select_from_keys>("keyed_jagged_index_select_dim1(Tensor values, Tensor lengths, Tensor "
                           "offsets, Tensor indices, SymInt batch_size, Tensor? weights=None, "
                           "SymInt? selected_lengths_sum=None) -> Tensor[]"),
    bind<permute_pooled>(
        "permute_pooled_embs(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, "
        "Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor"),
    bind<select_rows>(
        "group_index_select_dim0(Tensor[] input_group, Tensor[] indices_group) -> Tensor[]"),
    bind<select_rows_backward>("group_index_select_dim0_backward(Tensor[] gradients, Tensor[] "
                               "indices_group, SymInt[] input_rows) -> Tensor[]"),
};

}  // namespace
}  // namespace opsmith::bindings

// Operators that regroup a batch's features, rows or ads. Names and arguments are FBGEMM's.

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "bridge.h"
#include "flat.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "opsmith/sparse.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

// The two lists of shapes follow from the tensors, and a move's last number from the other moves.
Tensors regroup_either_way(const Tensors& pooled, const Tensor& permutes,
                           const Tensor& /*in_shapes*/, const Tensor& /*out_shapes*/,
                           const Ints& widths, bool reverse) {
  const Check check("permute_multi_embedding");
  check.that(!pooled.empty() && pooled[0].dim() == 2, "pooled_embs must be a list of matrices");
  const Contiguous table(torch_context(), view_of(permutes));
  check.index_dtype("permutes", table);
  check.that(table.rank() == 2 && table.size(1) == 6, "permutes must have shape [moves, 6], got {}",
             table.shape());
  std::vector<ColumnMove> moves;
  for (int64_t start = 0; start < table.elements(); start += 6) {
    const auto at = [&](int64_t i) { return table.indices()[start + i]; };
    moves.push_back(reverse ? ColumnMove{at(1), at(3), at(0), at(2), at(4)}
                            : ColumnMove{at(0), at(2), at(1), at(3), at(4)});
  }
  Tensors outputs;
  std::vector<View> written;
  for (const int64_t width : widths) {
    check.that(width >= 0, "out_lengths must not be negative, got {}", width);
    written.push_back(
        mutable_view_of(outputs.emplace_back(new_tensor({pooled[0].size(0), width}, pooled[0]))));
  }
  regroup_columns(torch_context(), views_of(pooled), moves, written, reverse);
  return outputs;
}

Tensors regroup(const Tensors& pooled, const Tensor& permutes, const Tensor& in_shapes,
                const Tensor& out_shapes, const Ints& widths) {
  return regroup_either_way(pooled, permutes, in_shapes, out_shapes, widths, false);
}

// An export cannot take in a constant tensor that it first meets while decomposing an operator.
Tensor table_of_moves(const Ints& numbers) {
  Check("table_of_moves").that(numbers.size() % 6 == 0, "each move must have 6 numbers");
  Tensor table = new_tensor({std::ssize(numbers) / 6, 6}, DType::int64);
  std::ranges::copy(numbers, mutable_view_of(table).as<int64_t>());
  return table;
}

template <bool backward>
Tensor select_from_batch(const Tensor& given, const Tensor& indices, const Ints& counts,
                         const Ints& rows, const Ints& columns, bool interleaved) {
  const BatchSelection selection{view_of(indices), counts, rows, columns, interleaved};
  const auto [input_size, output_size] = selection.sizes();
  Tensor out = new_tensor({backward ? input_size : output_size}, given);
  (backward ? batch_index_select_backward : batch_index_select)(torch_context(), view_of(given),
                                                                selection, mutable_view_of(out));
  return out;
}

Tensors select_segments(const Tensor& values, const Tensor& lengths, const Tensor& indices,
                        std::optional<int64_t> size) {
  const Check check("jagged_index_select");
  // FBGEMM sums the lengths with PyTorch, which widens short integers.
  const bool is_short = view_of(lengths).dtype() == DType::int16;
  const Tensor wide = is_short ? torch::stable::to(lengths, ScalarType::Int) : lengths;
  const ConstView input = view_of(values), segments = view_of(wide), chosen = view_of(indices);
  check.that(input.rank() >= 1, "values must have at least one dimension");
  check.index_vector("lengths", segments);
  checked_indices(check, torch_context(), "indices", chosen, segments.size(0));
  const SegmentPermutation permutation(torch_context(), chosen, segments, input.size(0));
  const int64_t rows = size.value_or(permutation.output_size());
  check.that(rows >= permutation.output_size(),
             "num_dense_output_rows is {}, but the segments have {} rows", rows,
             permutation.output_size());
  Tensors outputs{new_tensor(with_trailing({rows}, input), values),
                  new_tensor(chosen.shape(), wide)};
  permutation.move(torch_context(), input, mutable_view_of(outputs[0]));
  permutation.move_lengths(torch_context(), mutable_view_of(outputs[1]));
  if (is_short) outputs[1] = torch::stable::to(outputs[1], ScalarType::Short);
  return outputs;
}

Tensor reorder_lengths(const Tensor& lengths, const Tensor& request_offsets, int64_t ads,
                       bool broadcast, int64_t max_batch_size) {
  const Check check("reorder_batched_ad_lengths");
  const Flat requests(request_offsets);
  const int64_t bags = broadcast ? requests.size(0) - 1 : ads,
                room = max_batch_size > 0 ? max_batch_size : ads;
  const int64_t features = bags > 0 ? lengths.numel() / bags : 0;
  int64_t size = 0;
  check.that(ads >= 0 && !__builtin_mul_overflow(features, room, &size), "{} is no number of ads",
             room);
  // As in FBGEMM, lengths that are only moved keep their shape.
  const bool moved = !broadcast && max_batch_size <= 0 && size == lengths.numel();
  Tensor out = new_tensor(moved ? view_of(lengths).shape() : Dims{size}, lengths);
  const View written = mutable_view_of(out);
  reorder_ad_lengths(torch_context(), Flat(lengths), {requests, ads, broadcast},
                     {written.data(), written.dtype(), {features, room}});
  return out;
}

Tensor reorder_ids(const Tensor& offsets, const Tensor& ids, const Tensor& reordered_offsets,
                   const Tensor& request_offsets, int64_t ads, bool broadcast, int64_t size) {
  Check("reorder_batched_ad_indices")
      .that(!broadcast || size >= 0, "broadcasting needs num_indices_after_broadcast, got {}",
            size);
  Tensor out = new_tensor(broadcast ? Dims{size} : view_of(ids).shape(), ids);
  reorder_ad_indices(torch_context(), Flat(offsets), Flat(ids), Flat(reordered_offsets),
                     {Flat(request_offsets), ads, broadcast}, flat_output(out));
  return out;
}

const Family regroup_family{
    bind<regroup>("permute_multi_embedding(Tensor[] pooled_embs, Tensor permutes, Tensor "
                  "in_shapes, Tensor out_shapes, SymInt[] out_lengths) -> Tensor[]"),
    bind<regroup_either_way>(
        "permute_multi_embedding_function(Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, "
        "Tensor out_shapes, SymInt[] out_lengths, bool reverse=False) -> Tensor[]"),
    bind<select_from_batch<false>>("batch_index_select_dim0(Tensor inputs, Tensor indices, "
                                   "SymInt[] input_num_indices, SymInt[] input_rows, SymInt[] "
                                   "input_columns, bool permute_output_dim_0_1=False) -> Tensor"),
    bind<select_from_batch<true>>(
        "batch_index_select_dim0_backward(Tensor gradient, Tensor indices, SymInt[] "
        "input_num_indices, SymInt[] input_rows, SymInt[] input_columns, bool "
        "permute_output_dim_0_1=False) -> Tensor"),
    bind<select_segments>("jagged_index_select(Tensor values, Tensor lengths, Tensor indices, int? "
                          "num_dense_output_rows=None) -> Tensor[]"),
    bind<reorder_lengths>(
        "reorder_batched_ad_lengths(Tensor cat_ad_lengths, Tensor batch_offsets, SymInt "
        "num_ads_in_batch, bool broadcast_lengths=False, SymInt max_batch_size=0) -> Tensor"),
    bind<reorder_ids>(
        "reorder_batched_ad_indices(Tensor cat_ad_offsets, Tensor cat_ad_indices, Tensor "
        "reordered_cat_ad_offsets, Tensor batch_offsets, SymInt num_ads_in_batch, bool "
        "broadcast_indices=False, SymInt num_indices_after_broadcast=-1) -> Tensor"),
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) { m.def("_table_of_moves(int[] numbers) -> Tensor"); }

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_table_of_moves", TORCH_BOX(&table_of_moves));
}

}  // namespace opsmith::bindings

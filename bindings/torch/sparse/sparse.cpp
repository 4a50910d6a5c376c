// Scans, index arithmetic, bucketing and deduplication. Names and arguments are FBGEMM's, so that
// its users find them.

#include "opsmith/sparse.h"

#include <tuple>

#include "bridge.h"
#include "flat.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

template <Scan scan>
Tensor cumsum(const Tensor& input) {
  const ConstView values = view_of(input);
  Dims shape = values.shape();
  if (scan == Scan::complete && shape.rank() > 0) ++shape[shape.rank() - 1];
  Tensor out = new_tensor(shape, input);
  cumulative_sum(torch_context(), values, scan, mutable_view_of(out));
  return out;
}

Tensor segment_sum(int64_t batch_size, const Tensor& segments, const Tensor& values) {
  Tensor out = new_tensor({std::max<int64_t>(segments.numel() - 1, 0)}, values);
  segment_sum_csr(torch_context(), batch_size, Flat(segments), view_of(values),
                  mutable_view_of(out));
  return out;
}

Tensor positions_in_segments(const Tensor& offsets, int64_t range_size) {
  Check("offsets_range")
      .that(range_size >= 0, "range_size must not be negative, got {}", range_size);
  Tensor out = new_tensor({range_size}, offsets);
  offsets_range(torch_context(), view_of(offsets), mutable_view_of(out));
  return out;
}

Tensor inverse(const Tensor& permute) {
  Tensor out = new_tensor(view_of(permute).shape(), permute);
  invert_permute(torch_context(), Flat(permute), flat_output(out));
  return out;
}

Tensor expand_permute(const Tensor& permute, const Tensor& input_offset,
                      const Tensor& output_offset, int64_t output_size) {
  Check("expand_into_jagged_permute")
      .that(output_size >= 0, "output_size must not be negative, got {}", output_size);
  Tensor out = new_tensor({output_size}, input_offset);
  expand_into_jagged_permute(torch_context(), Flat(permute), Flat(input_offset),
                             Flat(output_offset), mutable_view_of(out));
  return out;
}

std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>
bucketize_for_inference(const Tensor& lengths, const Tensor& indices, bool bucketize_pos,
                        bool sequence, const Tensor& block_sizes, int64_t my_size,
                        const OptionalTensor& weights, const OptionalTensor& batch_size_per_feature,
                        int64_t /*max_B*/, const std::optional<Tensors>& block_bucketize_pos,
                        bool return_bucket_mapping, bool keep_orig_idx,
                        const OptionalTensor& total_num_blocks,
                        const OptionalTensor& keep_orig_idx_per_feature) {
  int64_t bags = 0;
  const Check check("block_bucketize_sparse_features");
  check.that(my_size > 0, "my_size must be > 0, got {}", my_size);
  check.that(!__builtin_mul_overflow(my_size, lengths.numel(), &bags),
             "my_size must be a number of ranks, got {}", my_size);
  const ConstView ids = view_of(indices);
  const ConstView weight_view = view_of(weights);
  const auto per_id = [&](bool wanted, const Dims& shape) {
    return wanted ? new_tensor(shape, indices) : OptionalTensor();
  };
  const Tensor new_lengths = new_tensor({bags}, lengths);
  const Tensor new_ids = new_tensor(ids.shape(), indices);
  const auto new_weights =
      weight_view.present() ? new_tensor(weight_view.shape(), *weights) : OptionalTensor();
  const auto positions = per_id(bucketize_pos, ids.shape());
  const auto destinations = per_id(sequence, {ids.elements()});
  const auto ranks = per_id(return_bucket_mapping, {ids.elements()});

  const int64_t features = block_sizes.numel();
  std::vector<Flat> lists;
  for (const Tensor& list : block_bucketize_pos.value_or(Tensors())) {
    if (std::ssize(lists) < features) lists.emplace_back(list);
  }
  const std::vector<ConstView> boundaries(lists.begin(), lists.end());
  const Flat sizes(block_sizes), batch_sizes(batch_size_per_feature), totals(total_num_blocks),
      keep(keep_orig_idx_per_feature);
  // Weights are a list like the ids, or else have a row for each id.
  const bool listed = weight_view.elements() == ids.elements();
  const Flat listed_weights(listed ? weight_view : ConstView());
  block_bucketize(torch_context(), view_of(lengths), Flat(ids),
                  listed ? listed_weights : weight_view,
                  {my_size, sizes, batch_sizes.first(features), totals.first(features), boundaries,
                   keep_orig_idx, keep.first(features)},
                  {mutable_view_of(new_lengths), flat_output(new_ids),
                   listed ? flat_output(new_weights) : mutable_view_of(new_weights),
                   flat_output(positions), flat_output(destinations), flat_output(ranks)});
  return {new_lengths, new_ids, new_weights, positions, destinations, ranks};
}

std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor> bucketize(
    const Tensor& lengths, const Tensor& indices, bool bucketize_pos, bool sequence,
    const Tensor& block_sizes, int64_t my_size, const OptionalTensor& weights,
    const OptionalTensor& batch_size_per_feature, int64_t max_B,
    const std::optional<Tensors>& block_bucketize_pos, bool keep_orig_idx,
    const OptionalTensor& total_num_blocks, const OptionalTensor& keep_orig_idx_per_feature) {
  auto [new_lengths, new_ids, new_weights, positions, destinations, unused] =
      bucketize_for_inference(lengths, indices, bucketize_pos, sequence, block_sizes, my_size,
                              weights, batch_size_per_feature, max_B, block_bucketize_pos, false,
                              keep_orig_idx, total_num_blocks, keep_orig_idx_per_feature);
  return {new_lengths, new_ids, new_weights, positions, destinations};
}

// The sort finds the ids' range itself, so `max_indices` is not needed.
std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> unique_with_order(
    const Tensor& linear_indices, int64_t /*max_indices*/, bool compute_count, bool compute_order) {
  const ConstView ids = view_of(linear_indices);
  const auto per_id = [&](bool wanted) {
    return wanted ? new_tensor(ids.shape(), ScalarType::Int) : OptionalTensor();
  };
  const Tensor unique = new_tensor(ids.shape(), linear_indices);
  const Tensor distinct = new_tensor({1}, ScalarType::Int);
  const auto counts = per_id(compute_count);
  const auto order = per_id(compute_order);
  *mutable_view_of(distinct).as<int32_t>() =
      static_cast<int32_t>(unique_indices(torch_context(), ids, mutable_view_of(unique),
                                          mutable_view_of(counts), mutable_view_of(order)));
  return {unique, distinct, counts, order};
}

std::tuple<Tensor, Tensor, OptionalTensor> unique(const Tensor& linear_indices, int64_t max_indices,
                                                  bool compute_count) {
  auto [values, distinct, counts, unused] =
      unique_with_order(linear_indices, max_indices, compute_count, false);
  return {values, distinct, counts};
}

const Family sparse_family{
    bind<cumsum<Scan::complete>>("asynchronous_complete_cumsum(Tensor t_in) -> Tensor"),
    bind<cumsum<Scan::inclusive>>("asynchronous_inclusive_cumsum(Tensor t_in) -> Tensor"),
    bind<cumsum<Scan::exclusive>>("asynchronous_exclusive_cumsum(Tensor t_in) -> Tensor"),
    bind<segment_sum>(
        "segment_sum_csr(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor"),
    bind<positions_in_segments>("offsets_range(Tensor offsets, SymInt range_size) -> Tensor"),
    bind<inverse>("invert_permute(Tensor permute) -> Tensor"),
    bind<expand_permute>("expand_into_jagged_permute(Tensor permute, Tensor input_offset, Tensor "
                         "output_offset, SymInt output_size) -> Tensor"),
    bind<bucketize>(
        "block_bucketize_sparse_features(Tensor lengths, Tensor indices, bool bucketize_pos, bool "
        "sequence, Tensor block_sizes, SymInt my_size, Tensor? weights=None, Tensor? "
        "batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, bool "
        "keep_orig_idx=False, Tensor? total_num_blocks=None, Tensor? "
        "keep_orig_idx_per_feature=None) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)"),
    bind<bucketize_for_inference>(
        "block_bucketize_sparse_features_inference(Tensor lengths, Tensor indices, bool "
        "bucketize_pos, bool sequence, Tensor block_sizes, SymInt my_size, Tensor? weights=None, "
        "Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, "
        "bool return_bucket_mapping=False, bool keep_orig_idx=False, Tensor? "
        "total_num_blocks=None, Tensor? keep_orig_idx_per_feature=None) -> (Tensor, Tensor, "
        "Tensor?, Tensor?, Tensor?, Tensor?)"),
    bind<unique>("get_unique_indices(Tensor linear_indices, int max_indices, bool compute_count) "
                 "-> (Tensor, Tensor, Tensor?)"),
    bind<unique_with_order>(
        "get_unique_indices_with_inverse(Tensor linear_indices, int max_indices, bool "
        "compute_count, bool compute_inverse_indices=False) -> (Tensor, Tensor, Tensor?, Tensor?)"),
};

}  // namespace
}  // namespace opsmith::bindings

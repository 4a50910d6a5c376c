// Which of FBGEMM's operators run our kernels with no Python in between. The plug-in's two hosts
// read this list: python/opsmith/fbgemm/, and include/opsmith/fbgemm_plugin.h in a libtorch server.

#include <array>
#include <tuple>

#include "flat.h"
#include "lookup_arguments.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

struct Loan {
  const char* theirs;
  const char* ours = theirs;
};

constexpr Loan loans[] = {
    {"asynchronous_complete_cumsum"},
    {"asynchronous_inclusive_cumsum"},
    {"asynchronous_exclusive_cumsum"},
    {"offsets_range"},
    {"segment_sum_csr"},
    {"invert_permute"},
    {"expand_into_jagged_permute"},
    {"permute_1D_sparse_data"},
    {"permute_2D_sparse_data"},
    {"permute_2D_sparse_data_input1D"},
    {"permute_sparse_data", "permute_2D_sparse_data"},
    {"permute_pooled_embs"},
    {"permute_pooled_embs_split", "permute_pooled_embs"},
    {"permute_pooled_embs_auto_grad", "permute_pooled_embs"},
    {"permute_pooled_embs_auto_grad_split", "permute_pooled_embs"},
    {"block_bucketize_sparse_features"},
    {"block_bucketize_sparse_features_inference"},
    {"jagged_to_padded_dense_forward", "jagged_to_padded_dense"},
    {"jagged_to_padded_dense_backward"},
    {"dense_to_jagged_forward", "dense_to_jagged"},
    {"keyed_jagged_index_select_dim1"},
    // FBGEMM's own autograd functions call these inner operators.
    {"jagged_dense_dense_elementwise_add_jagged_output_forward",
     "jagged_dense_dense_elementwise_add_jagged_output"},
    {"jagged_dense_elementwise_mul_forward", "jagged_dense_elementwise_mul"},
    {"batched_dense_vec_jagged_2d_mul_forward", "batched_dense_vec_jagged_2d_mul"},
    {"jagged_dense_bmm_forward", "jagged_dense_bmm"},
    {"jagged_jagged_bmm_forward", "jagged_jagged_bmm"},
    {"jagged_softmax_forward", "jagged_softmax"},
    {"jagged_dense_elementwise_mul_backward"},
    {"batched_dense_vec_jagged_2d_mul_backward"},
    {"jagged_softmax_backward"},
    {"permute_multi_embedding"},
    {"permute_multi_embedding_function"},
    {"batch_index_select_dim0"},
    {"jagged_index_select"},
    {"reorder_batched_ad_lengths"},
    {"reorder_batched_ad_indices"},
    {"jagged_unique_indices"},
    {"reset_weight_momentum"},
    {"get_unique_indices"},
    {"get_unique_indices_with_inverse"},
    {"int_nbit_split_embedding_codegen_lookup_function"},
    {"FloatToFusedNBitRowwiseQuantizedSBHalf", "float_or_half_to_fused_nbit_rowwise"},
    {"HalfToFusedNBitRowwiseQuantizedSBHalf", "float_or_half_to_fused_nbit_rowwise"},
    {"FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", "float_or_half_to_fused_nbit_rowwise"},
    {"FusedNBitRowwiseQuantizedSBHalfToFloat", "fused_nbit_rowwise_to_float"},
    {"FusedNBitRowwiseQuantizedSBHalfToHalf", "fused_nbit_rowwise_to_half"},
    {"FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", "fused_nbit_rowwise_to_float_or_half"},
    {"FloatToFused8BitRowwiseQuantized", "float_or_half_to_fused_8bit_rowwise"},
    {"HalfToFused8BitRowwiseQuantized", "float_or_half_to_fused_8bit_rowwise"},
    {"FloatOrHalfToFused8BitRowwiseQuantized", "float_or_half_to_fused_8bit_rowwise"},
    {"Fused8BitRowwiseQuantizedToFloat", "fused_8bit_rowwise_to_float"},
    {"Fused8BitRowwiseQuantizedToHalf", "fused_8bit_rowwise_to_half"},
    {"Fused8BitRowwiseQuantizedToBfloat16", "fused_8bit_rowwise_to_bfloat16"},
    {"Fused8BitRowwiseQuantizedToFloatOrHalf", "fused_8bit_rowwise_to_float_or_half"},
    {"FloatToBfloat16Quantized", "float_to_bfloat16_quantized"},
    {"Bfloat16QuantizedToFloat", "bfloat16_quantized_to_float"},
    {"FloatToHFP8Quantized", "float_to_hfp8_quantized"},
    {"HFP8QuantizedToFloat", "hfp8_quantized_to_float"},
    {"pruned_array_lookup"},
    {"pruned_array_lookup_from_row_idx"},
    {"pruned_hashmap_lookup"},
    {"pruned_hashmap_insert"},
    {"emb_inplace_update"},
    {"init_address_lookup"},
    {"linearize_cache_indices"},
    {"linearize_cache_indices_from_row_idx"},
    {"lru_cache_populate_byte"},
    {"lfu_cache_populate_byte"},
    {"direct_mapped_lru_cache_populate_byte"},
    {"lxu_cache_lookup"},
    {"direct_mapped_lxu_cache_lookup"},
    {"bounds_check_indices", "_fbgemm_bounds_check"},
};

std::tuple<std::vector<std::string>, std::vector<std::string>> fbgemm_loans() {
  std::vector<std::string> theirs, ours;
  for (const Loan& loan : loans) {
    theirs.emplace_back(loan.theirs);
    ours.emplace_back(loan.ours);
  }
  return {theirs, ours};
}

// FBGEMM's modules call this before each lookup, and it writes only if it repairs something. So it
// has no kernel that advances versions, and asks the plug-in's host to do that when it must.
void fbgemm_bounds_check(const Tensor& rows, const Tensor& indices, const Tensor& offsets,
                         int64_t mode, const Tensor& warning, const OptionalTensor& weights,
                         const OptionalTensor& bag_offsets, int64_t /*max_B*/,
                         const OptionalTensor& /*b_t_map*/, int64_t /*info_B_num_bits*/,
                         int64_t /*info_B_mask*/, int64_t /*version*/, bool /*prefetch_pipeline*/) {
  const Check check("bounds_check_indices");
  const ConstView factors = view_of(weights);
  check.that(factors.elements() == 0 || factors.size(0) == indices.numel(),
             "weights size {} is not equal to indices size {}", factors.size(0), indices.numel());
  check.that(mode >= 0 && mode <= 2,
             "bounds_check_mode must be FATAL (0), WARNING (1) or IGNORE (2), got {}", mode);
  const auto chosen = static_cast<BoundsCheck>(mode);
  const View counter = chosen == BoundsCheck::warning ? mutable_view_of(warning) : View();
  if (counter.present()) {
    check.dtype("warning", counter, DType::int64);
    check.that(counter.elements() > 0, "warning must have an element, to count violations in");
  }
  const Tensor starts = as_offsets(offsets);
  const BoundsReport report = bounds_check_indices(
      torch_context(), view_of(rows), mutable_view_of(indices), mutable_view_of(starts),
      chosen == BoundsCheck::fatal ? chosen : BoundsCheck::warning, view_of(bag_offsets));
  if (counter.present()) *counter.as<int64_t>() = report.violations;
  if (report.violations == 0) return;
  std::array stack{box(Tensors{indices, starts})};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("opsmith::_note_writes", "", stack.data(), TORCH_ABI_VERSION));
  if (counter.present()) warn_of(report);
}

const Family plugin_family{
    bind<fbgemm_bounds_check>(
        "_fbgemm_bounds_check(Tensor rows_per_table, Tensor(a!) indices, Tensor(b!) offsets, int "
        "bounds_check_mode, Tensor(c!) warning, Tensor(d!)? weights=None, Tensor? B_offsets=None, "
        "SymInt max_B=-1, Tensor? b_t_map=None, int info_B_num_bits=-1, int info_B_mask=-1, int "
        "bounds_check_version=1, bool prefetch_pipeline=False) -> ()"),
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_fbgemm_loans() -> (str[], str[])");
  // The stable ABI can do neither of these, so the host supplies their kernels.
  m.def("_note_writes(Tensor[] tensors) -> ()");
  m.def("_empty_int4(int rows, int columns) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_fbgemm_loans", TORCH_BOX(&fbgemm_loans));
}

}  // namespace opsmith::bindings

// What TorchRec's managed collisions call. Names and arguments are FBGEMM's.

#include <chrono>
#include <tuple>

#include "bridge.h"
#include "ops/common/checked_indices.h"
#include "opsmith/collision_hash.h"
#include "opsmith/embedding.h"
#include "opsmith/sparse.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

Tensor copy_of(const ConstView& values) {
  Tensor out = new_tensor(values.shape(), values.dtype());
  copy_elements(torch_context(), values, mutable_view_of(out));
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> unique_bags(const Tensor& table_starts,
                                                       const Tensor& groups, const Tensor& offsets,
                                                       const Tensor& ids) {
  const int64_t bags = std::max<int64_t>(offsets.numel() - 1, 0);
  const Tensor lengths = new_tensor({bags}, offsets), new_offsets = new_tensor({bags + 1}, offsets);
  const Tensor padded = new_tensor({ids.numel()}, ids),
               inverse = new_tensor({ids.numel()}, ScalarType::Long);
  const View unique = mutable_view_of(padded);
  const int64_t count = jagged_unique_indices(
      torch_context(), view_of(table_starts), view_of(groups), view_of(offsets), view_of(ids),
      {mutable_view_of(lengths), unique, mutable_view_of(inverse)});
  cumulative_sum(torch_context(), view_of(lengths), Scan::complete, mutable_view_of(new_offsets));
  return {lengths, new_offsets, copy_of({unique.data(), unique.dtype(), {count}}), inverse};
}

/// FBGEMM keeps each slot's numbers in the first column of a matrix.
View first_column(const Check& check, std::string_view name, const View& matrix) {
  if (!matrix.present()) return {};
  check.that(matrix.rank() == 2 && matrix.size(1) > 0, "{} must have shape [slots, 1], got {}",
             name, matrix.shape());
  return {matrix.data(), matrix.dtype(), {matrix.size(0)}, {matrix.stride(0)}};
}

std::tuple<Tensor, Tensor> hash_into_slots(
    const Tensor& ids, const Tensor& identities, int64_t max_probe, bool circular_probe,
    int64_t exp_hours, bool readonly, const OptionalTensor& local_sizes,
    const OptionalTensor& offsets, const OptionalTensor& metadata, bool /*output_on_uvm*/,
    bool disable_fallback, bool hashed_identity, const OptionalTensor& input_metadata,
    int64_t threshold, int64_t policy, int64_t opt_in_prob, int64_t reserved_slots,
    const OptionalTensor& opt_in_rands, const OptionalTensor& runtime_meta) {
  const Check check("zero_collision_hash");
  check.that(circular_probe, "circular_probe must be true");
  check.that(!hashed_identity, "_modulo_identity_DPRECATED must be false");
  check.that(policy == 0 || policy == 1, "eviction_policy must be 0 or 1, got {}", policy);
  check.that(opt_in_prob == -1 ? reserved_slots == -1
                               : opt_in_prob > 0 && opt_in_prob <= 100 && reserved_slots > 0,
             "opt_in_prob must be from 1 to 100 with num_reserved_slots above 0, or both -1; got "
             "{} and {}",
             opt_in_prob, reserved_slots);
  // As in FBGEMM, offsets mean nothing without sizes.
  const HashProbing probing{max_probe, view_of(local_sizes),
                            local_sizes ? view_of(offsets) : ConstView(),
                            std::max<int64_t>(reserved_slots, 0), !disable_fallback};
  const Tensor out = new_tensor({ids.numel()}, ScalarType::Long);
  if (readonly) {
    collision_hash_find(torch_context(), view_of(ids),
                        first_column(check, "identities", borrowed_view_of(identities)),
                        mutable_view_of(out), probing);
    return {out, new_tensor({0}, ScalarType::Long)};
  }

  const bool scored = view_of(input_metadata).present();
  check.that(scored == (threshold != -1) && !(scored && exp_hours > 0),
             "input_metadata and eviction_threshold go together, and not with exp_hours");
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const auto hour = static_cast<int32_t>(std::chrono::floor<std::chrono::hours>(now).count());
  if (exp_hours > 0) threshold = hour - exp_hours;
  const View scores = first_column(check, "metadata", mutable_view_of(metadata));
  check.that(scores.present() == (threshold > 0 || policy > 0),
             "metadata must be given if, and only if, the eviction settings allow evictions");
  const std::vector<int64_t> evicted = collision_hash_insert(
      torch_context(), view_of(ids),
      {first_column(check, "identities", mutable_view_of(identities)), scores,
       first_column(check, "runtime_meta", mutable_view_of(runtime_meta))},
      mutable_view_of(out), probing,
      {threshold, policy == 1, view_of(input_metadata), hour, view_of(opt_in_rands), opt_in_prob});
  return {out, copy_of(evicted)};
}

/// The tables' rows, which lie end to end in one buffer for each placement.
class PlacedBuffers {
 public:
  PlacedBuffers(const Check& check, std::string_view name, const Tensor& device,
                const Tensor& managed, const Tensor& placements, const Tensor& starts,
                int64_t features)
      : check_(check),
        name_(name),
        buffers_{mutable_view_of(device), mutable_view_of(managed)},
        placements_(checked_indices(check, torch_context(), format_text("{}_placements", name),
                                    view_of(placements), 4)),
        starts_(checked_indices(check, torch_context(), format_text("{}_offsets", name),
                                view_of(starts), INT64_MAX)) {
    check.that(placements_.size(0) >= features && starts_.size(0) >= features,
               "{} need a placement and an offset for each of the {} features", name, features);
  }

  /// A feature's table runs up to the next one in its buffer.
  View table(int64_t feature, int64_t width) const {
    const View& buffer = buffers_[side(feature)];
    check_.output(name_, buffer, buffer.dtype(), {buffer.elements()});
    const int64_t start = std::min(starts_.indices()[feature], buffer.size(0));
    int64_t end = buffer.size(0);
    for (int64_t other = 0; other < std::min(starts_.size(0), placements_.size(0)); ++other) {
      if (side(other) == side(feature) && starts_.indices()[other] > start)
        end = std::min(end, starts_.indices()[other]);
    }
    return {buffer.as<std::byte>() + start * size_of(buffer.dtype()),
            buffer.dtype(),
            {(end - start) / width, width}};
  }

 private:
  /// Placements 1 and 2 are managed memory. The host's, 3, counts as the device's here.
  int side(int64_t feature) const {
    return static_cast<int>(placements_.indices()[feature] % 3 != 0);
  }

  Check check_;
  std::string_view name_;
  std::array<View, 2> buffers_;
  Contiguous placements_, starts_;
};

void reset_rows(const Tensor& dev_weights, const Tensor& uvm_weights, const Tensor& /*cache*/,
                const Tensor& weights_placements, const Tensor& weights_offsets,
                const Tensor& dev_sums, const Tensor& uvm_sums, const Tensor& sums_placements,
                const Tensor& sums_offsets, const Tensor& columns_before, const Tensor& rows,
                const Tensor& row_offsets, const Tensor& features, const Tensor& lists,
                const Tensor& /*cache_starts*/, const Tensor& /*cache_state*/,
                int64_t cached_rows) {
  const Check check("reset_weight_momentum");
  const Context& context = torch_context();
  check.that(cached_rows <= 0,
             "a table that trains on the CPU has no cache, but total_cache_hash_size is {}",
             cached_rows);
  const Contiguous columns =
      checked_offsets(check, context, "D_offsets", view_of(columns_before), INT64_MAX);
  const int64_t count = columns.size(0) - 1;
  const PlacedBuffers weights(check, "weights", dev_weights, uvm_weights, weights_placements,
                              weights_offsets, count);
  const PlacedBuffers sums(check, "momentum1", dev_sums, uvm_sums, sums_placements, sums_offsets,
                           count);
  const Contiguous all_rows(context, view_of(rows));
  check.index_vector("pruned_indices", all_rows);
  const Contiguous ends = checked_offsets(check, context, "pruned_indices_offsets",
                                          view_of(row_offsets), all_rows.size(0));
  const Contiguous chosen =
      checked_indices(check, context, "logical_table_ids", view_of(features), count);
  const Contiguous sources =
      checked_indices(check, context, "buffer_ids", view_of(lists), ends.size(0) - 1);
  check.shape("buffer_ids", sources, chosen.shape());

  std::vector<EmbeddingTable> tables;
  std::vector<ConstView> listed;
  for (int64_t i = 0; i < chosen.size(0); ++i) {
    const int64_t feature = chosen.indices()[i], list = sources.indices()[i];
    const int64_t width = columns.indices()[feature + 1] - columns.indices()[feature];
    check.that(width > 0, "feature {} has no columns", feature);
    tables.push_back({weights.table(feature, width), sums.table(feature, 1)});
    const int64_t begin = ends.indices()[list];
    listed.emplace_back(all_rows.indices().address(begin), all_rows.dtype(),
                        Dims{ends.indices()[list + 1] - begin});
  }
  embedding_reset_rows(context, tables, listed);
}

const Family raw_ids_family{
    bind<unique_bags>("jagged_unique_indices(Tensor hash_size_cumsum, Tensor hash_size_offsets, "
                      "Tensor offsets, Tensor indices) -> (Tensor, Tensor, Tensor, Tensor)"),
    bind<hash_into_slots>(
        "zero_collision_hash(Tensor input, Tensor(a!) identities, int max_probe, bool "
        "circular_probe=False, int exp_hours=-1, bool readonly=False, Tensor? local_sizes=None, "
        "Tensor? offsets=None, Tensor(b!)? metadata=None, bool output_on_uvm=False, bool "
        "disable_fallback=False, bool _modulo_identity_DPRECATED=False, Tensor? "
        "input_metadata=None, int eviction_threshold=-1, int eviction_policy=0, int "
        "opt_in_prob=-1, int num_reserved_slots=-1, Tensor? opt_in_rands=None, Tensor(c!)? "
        "runtime_meta=None) -> (Tensor, Tensor)"),
    bind<reset_rows>(
        "reset_weight_momentum(Tensor(a!) dev_weights, Tensor(b!) uvm_weights, Tensor "
        "lxu_cache_weights, Tensor weights_placements, Tensor weights_offsets, Tensor(c!) "
        "momentum1_dev, Tensor(d!) momentum1_uvm, Tensor momentum1_placements, Tensor "
        "momentum1_offsets, Tensor D_offsets, Tensor pruned_indices, Tensor "
        "pruned_indices_offsets, Tensor logical_table_ids, Tensor buffer_ids, Tensor "
        "cache_hash_size_cumsum, Tensor lxu_cache_state, int total_cache_hash_size) -> ()"),
};

}  // namespace
}  // namespace opsmith::bindings

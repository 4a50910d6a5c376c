// The row cache. Names and arguments are FBGEMM's.

#include "opsmith/row_cache.h"

#include <algorithm>

#include "bridge.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

Tensor linearize(const Tensor& first_rows, const Tensor& ids, const Tensor& offsets,
                 const OptionalTensor& bag_offsets, int64_t /*max_B*/, int64_t first_position) {
  Tensor out = new_tensor(view_of(ids).shape(), ScalarType::Long);
  linearize_cache_indices(torch_context(), view_of(first_rows), view_of(ids), view_of(offsets),
                          mutable_view_of(out), view_of(bag_offsets), first_position);
  return out;
}

Tensor linearize_rows(const Tensor& first_rows, const Tensor& features, const Tensor& ids) {
  Tensor out = new_tensor(view_of(ids).shape(), ids);
  linearize_cache_indices_from_row_idx(torch_context(), view_of(first_rows), view_of(features),
                                       view_of(ids), mutable_view_of(out));
  return out;
}

View statistics_of(bool gather, const OptionalTensor& statistics) {
  Check("opsmith").that(!gather || statistics, "gather_cache_stats needs uvm_cache_stats");
  return gather ? mutable_view_of(statistics) : View();
}

std::vector<QuantizedTable> cached_tables(const Tensor& weights, const Tensor& first_rows,
                                          const Tensor& starts, const Tensor& types,
                                          const Tensor& width_sums, int64_t row_alignment) {
  return unpack_cached_tables({{},
                               borrowed_view_of(weights),
                               view_of(starts),
                               view_of(types),
                               view_of(width_sums),
                               row_alignment},
                              view_of(first_rows));
}

void populate_lru(const Tensor& weights, const Tensor& first_rows, int64_t total,
                  const Tensor& feature_of_row, const Tensor& starts, const Tensor& types,
                  const Tensor& width_sums, const Tensor& indices, const Tensor& residents,
                  const Tensor& rows, int64_t time, const Tensor& last_used, int64_t row_alignment,
                  bool gather, const OptionalTensor& statistics) {
  const auto tables = cached_tables(weights, first_rows, starts, types, width_sums, row_alignment);
  lru_cache_populate(
      torch_context(), {tables, view_of(first_rows), total, view_of(feature_of_row)},
      view_of(indices), time,
      {mutable_view_of(residents), mutable_view_of(rows), statistics_of(gather, statistics)},
      mutable_view_of(last_used));
}

void populate_lfu(const Tensor& weights, const Tensor& first_rows, int64_t total,
                  const Tensor& feature_of_row, const Tensor& starts, const Tensor& types,
                  const Tensor& width_sums, const Tensor& indices, const Tensor& residents,
                  const Tensor& rows, const Tensor& use_counts, int64_t row_alignment) {
  const auto tables = cached_tables(weights, first_rows, starts, types, width_sums, row_alignment);
  lfu_cache_populate(torch_context(), {tables, view_of(first_rows), total, view_of(feature_of_row)},
                     view_of(indices), {mutable_view_of(residents), mutable_view_of(rows)},
                     mutable_view_of(use_counts));
}

void populate_direct(const Tensor& weights, const Tensor& first_rows, int64_t total,
                     const Tensor& feature_of_row, const Tensor& starts, const Tensor& types,
                     const Tensor& width_sums, const Tensor& indices, const Tensor& residents,
                     const Tensor& rows, int64_t time, const Tensor& last_used,
                     const Tensor& last_missed, int64_t row_alignment, bool gather,
                     const OptionalTensor& statistics) {
  const auto tables = cached_tables(weights, first_rows, starts, types, width_sums, row_alignment);
  direct_mapped_cache_populate(
      torch_context(), {tables, view_of(first_rows), total, view_of(feature_of_row)},
      view_of(indices), time,
      {mutable_view_of(residents), mutable_view_of(rows), statistics_of(gather, statistics)},
      mutable_view_of(last_used), mutable_view_of(last_missed));
}

Tensor find_in_cache(const Tensor& linear_indices, const Tensor& residents, int64_t invalid_index,
                     bool gather, const OptionalTensor& statistics, const OptionalTensor& leading,
                     const OptionalTensor& output) {
  const Check check("lxu_cache_lookup");
  ConstView indices = view_of(linear_indices);
  check.index_vector("linear_cache_indices", indices);
  Tensor out = output ? *output : new_tensor(indices.shape(), ScalarType::Int);
  View locations = mutable_view_of(out);
  check.output("lxu_cache_locations_output", locations, DType::int32, indices.shape());
  if (leading) {
    check.that(!gather, "statistics cannot be gathered with num_uniq_cache_indices");
    const int64_t count = scalar_of<int32_t>(check, "num_uniq_cache_indices", *leading);
    check.that(count >= 0 && count <= indices.size(0),
               "num_uniq_cache_indices is {}, but there are {} indices", count, indices.size(0));
    if (!output) std::fill_n(locations.as<int32_t>() + count, indices.size(0) - count, -1);
    indices = {indices.data(), indices.dtype(), {count}, indices.strides()};
    locations = {locations.as<int32_t>(), {count}};
  }
  cache_lookup(torch_context(), indices, view_of(residents), invalid_index, locations,
               statistics_of(gather, statistics));
  return out;
}

Tensor lookup_direct(const Tensor& linear_indices, const Tensor& residents, int64_t invalid_index,
                     bool gather, const OptionalTensor& statistics) {
  const ConstView state = view_of(residents);
  Check("direct_mapped_lxu_cache_lookup")
      .that(state.rank() == 2 && state.size(1) == 1,
            "lxu_cache_state must have shape [sets, 1], got {}", state.shape());
  return find_in_cache(linear_indices, residents, invalid_index, gather, statistics, std::nullopt,
                       std::nullopt);
}

const Family row_cache_family{
    bind<linearize>(
        "linearize_cache_indices(Tensor cache_hash_size_cumsum, Tensor indices, Tensor offsets, "
        "Tensor? B_offsets=None, int max_B=-1, int indices_base_offset=0) -> Tensor"),
    bind<linearize_rows>("linearize_cache_indices_from_row_idx(Tensor cache_hash_size_cumsum, "
                         "Tensor update_table_indices, Tensor update_row_indices) -> Tensor"),
    bind<populate_lru>(
        "lru_cache_populate_byte(Tensor weights, Tensor hash_size_cumsum, int "
        "total_cache_hash_size, Tensor cache_index_table_map, Tensor weights_offsets, Tensor "
        "weights_tys, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, "
        "Tensor(b!) lxu_cache_weights, int time_stamp, Tensor(c!) lru_state, int row_alignment=16, "
        "bool gather_cache_stats=False, Tensor(d!)? uvm_cache_stats=None) -> ()"),
    bind<populate_lfu>(
        "lfu_cache_populate_byte(Tensor weights, Tensor cache_hash_size_cumsum, int "
        "total_cache_hash_size, Tensor cache_index_table_map, Tensor weights_offsets, Tensor "
        "weights_tys, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, "
        "Tensor(b!) lxu_cache_weights, Tensor(c!) lfu_state, int row_alignment=16) -> ()"),
    bind<populate_direct>(
        "direct_mapped_lru_cache_populate_byte(Tensor weights, Tensor hash_size_cumsum, int "
        "total_cache_hash_size, Tensor cache_index_table_map, Tensor weights_offsets, Tensor "
        "weights_tys, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, "
        "Tensor(b!) lxu_cache_weights, int time_stamp, Tensor(c!) lru_state, Tensor(d!) "
        "lxu_cache_miss_timestamp, int row_alignment=16, bool gather_cache_stats=False, "
        "Tensor(e!)? uvm_cache_stats=None) -> ()"),
    bind<find_in_cache>("lxu_cache_lookup(Tensor linear_cache_indices, Tensor lxu_cache_state, int "
                        "invalid_index=-1, bool gather_cache_stats=False, Tensor(a!)? "
                        "uvm_cache_stats=None, Tensor? num_uniq_cache_indices=None, Tensor(b!)? "
                        "lxu_cache_locations_output=None) -> Tensor"),
    bind<lookup_direct>("direct_mapped_lxu_cache_lookup(Tensor linear_cache_indices, Tensor "
                        "lxu_cache_state, int invalid_index=-1, bool gather_cache_stats=False, "
                        "Tensor(a!)? uvm_cache_stats=None) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings

// Pruning. Names and arguments are FBGEMM's.

#include "opsmith/pruning.h"

#include "bridge.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

template <auto lookup>
Tensor rows_of_ids(const Tensor& ids, const Tensor& owners, const Tensor& map,
                   const Tensor& starts) {
  Tensor out = new_tensor(view_of(ids).shape(), ids);
  lookup(torch_context(), view_of(ids), view_of(owners), view_of(map), view_of(starts),
         mutable_view_of(out));
  return out;
}

void insert(const Tensor& ids, const Tensor& rows, const Tensor& offsets, const Tensor& slots,
            const Tensor& starts) {
  pruned_hashmap_insert(torch_context(), view_of(ids), view_of(rows), view_of(offsets),
                        mutable_view_of(slots), view_of(starts));
}

void init_addresses(const Tensor& addresses, const Tensor& starts, const Tensor& sizes) {
  init_address_lookup(torch_context(), view_of(starts), view_of(sizes), mutable_view_of(addresses));
}

const Family pruning_family{
    bind<rows_of_ids<pruned_array_lookup>>(
        "pruned_array_lookup(Tensor indices, Tensor offsets, Tensor index_remappings, Tensor "
        "index_remappings_offsets) -> Tensor"),
    bind<rows_of_ids<pruned_array_lookup_from_row_idx>>(
        "pruned_array_lookup_from_row_idx(Tensor update_row_indices, Tensor update_table_indices, "
        "Tensor index_remappings, Tensor index_remappings_offsets) -> Tensor"),
    bind<rows_of_ids<pruned_hashmap_lookup>>(
        "pruned_hashmap_lookup(Tensor indices, Tensor offsets, Tensor hash_table, Tensor "
        "hash_table_offsets) -> Tensor"),
    bind<insert>("pruned_hashmap_insert(Tensor indices, Tensor dense_indices, Tensor offsets, "
                 "Tensor(a!) hash_table, Tensor hash_table_offsets) -> ()"),
    bind<init_addresses>("init_address_lookup(Tensor(a!) address_lookups, Tensor buffer_offsets, "
                         "Tensor emb_sizes) -> ()"),
};

}  // namespace
}  // namespace opsmith::bindings

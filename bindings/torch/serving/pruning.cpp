// Pruning. Names and arguments are FBGEMM's.

#include "opsmith/pruning.h"

#include "bridge.h"
#include "flat.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

Tensor rows_in_array(const Tensor& ids, const Tensor& offsets, const Tensor& remappings,
                     const Tensor& starts) {
  Tensor out = new_tensor(view_of(ids).shape(), ids);
  pruned_array_lookup(torch_context(), Flat(ids), Flat(offsets), Flat(remappings), Flat(starts),
                      flat_output(out));
  return out;
}

Tensor rows_of_updates(const Tensor& ids, const Tensor& tables, const Tensor& remappings,
                       const Tensor& starts) {
  Tensor out = new_tensor(view_of(ids).shape(), ids);
  pruned_array_lookup_from_row_idx(torch_context(), Flat(ids), Flat(tables).first(ids.numel()),
                                   Flat(remappings), Flat(starts), flat_output(out));
  return out;
}

Tensor rows_in_hashmap(const Tensor& ids, const Tensor& offsets, const Tensor& slots,
                       const Tensor& starts) {
  Tensor out = new_tensor(view_of(ids).shape(), ids);
  pruned_hashmap_lookup(torch_context(), Flat(ids), Flat(offsets), view_of(slots), Flat(starts),
                        flat_output(out));
  return out;
}

void insert(const Tensor& ids, const Tensor& rows, const Tensor& offsets, const Tensor& slots,
            const Tensor& starts) {
  pruned_hashmap_insert(torch_context(), Flat(ids), Flat(rows).first(ids.numel()), Flat(offsets),
                        mutable_view_of(slots), Flat(starts));
}

void init_addresses(const Tensor& addresses, const Tensor& starts, const Tensor& sizes) {
  init_address_lookup(torch_context(), view_of(starts), view_of(sizes), mutable_view_of(addresses));
}

const Family pruning_family{
    bind<rows_in_array>(
        "pruned_array_lookup(Tensor indices, Tensor offsets, Tensor index_remappings, Tensor "
        "index_remappings_offsets) -> Tensor"),
    bind<rows_of_updates>(
        "pruned_array_lookup_from_row_idx(Tensor update_row_indices, Tensor update_table_indices, "
        "Tensor index_remappings, Tensor index_remappings_offsets) -> Tensor"),
    bind<rows_in_hashmap>(
        "pruned_hashmap_lookup(Tensor indices, Tensor offsets, Tensor hash_table, Tensor "
        "hash_table_offsets) -> Tensor"),
    bind<insert>("pruned_hashmap_insert(Tensor indices, Tensor dense_indices, Tensor offsets, "
                 "Tensor(a!) hash_table, Tensor hash_table_offsets) -> ()"),
    bind<init_addresses>("init_address_lookup(Tensor(a!) address_lookups, Tensor buffer_offsets, "
                         "Tensor emb_sizes) -> ()"),
};

}  // namespace
}  // namespace opsmith::bindings

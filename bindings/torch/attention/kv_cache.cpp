#include "opsmith/kv_cache.h"

#include "bridge.h"
#include "placement.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

template <class On>
void copy_in_all(const Tensors& key_caches, const Tensors& value_caches, const Tensor& mapping) {
  const On on(Check("copy_blocks"), key_caches, value_caches, mapping);
  std::vector<View> caches;
  for (const Tensors* list : {&key_caches, &value_caches}) {
    for (const Tensor& cache : *list) caches.push_back(mutable_view_of(cache));
  }
  copy_blocks(on.executor(), caches, view_of(mapping));
}

template <class On>
void copy_in_pair(const Tensor& key_cache, const Tensor& value_cache, const Tensor& sources,
                  const Tensor& destinations, const Tensor& cum_sum) {
  const On on(Check("block_copy"), key_cache, value_cache, sources, destinations, cum_sum);
  block_copy(on.executor(), mutable_view_of(key_cache), mutable_view_of(value_cache),
             view_of(sources), view_of(destinations), view_of(cum_sum));
}

void write_tokens(const Tensor& keys, const Tensor& values, const Tensor& key_cache,
                  const Tensor& value_cache, const Tensor& slot_mapping) {
  // The core knows the 8-bit floats only by their size.
  for (const auto& [given, cache] : {std::pair{&keys, &key_cache}, {&values, &value_cache}}) {
    Check("write_kv_cache")
        .that(view_of(*given).dtype() != view_of(*cache).dtype() || same_dtype(*given, *cache),
              "keys and values must have the dtype of their cache");
  }
  write_kv_cache(torch_context(), view_of(keys), view_of(values), mutable_view_of(key_cache),
                 mutable_view_of(value_cache), view_of(slot_mapping));
}

Tensor attend(const Tensor& query, const Tensor& key_cache, const Tensor& value_cache,
              const Tensor& block_tables, const Tensor& lengths, std::optional<double> scale) {
  const Check check("paged_attention");
  check.rank("query", view_of(query), 3);
  check.rank("value_cache", view_of(value_cache), 4);
  Tensor out = new_tensor({query.size(0), query.size(1), value_cache.size(3)}, query);
  paged_attention(torch_context(), view_of(query), view_of(key_cache), view_of(value_cache),
                  view_of(block_tables), view_of(lengths), mutable_view_of(out), scale);
  return out;
}

// Layers may share a cache, and so may keys and values. Its blocks are then copied twice.
const Family kv_cache_family{
    bind<copy_in_all<OnCpu>, copy_in_all<OnGpu>>(
        "copy_blocks(Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, "
        "Tensor block_mapping) -> ()",
        {"key_caches", "value_caches"}),
    bind<copy_in_pair<OnCpu>, copy_in_pair<OnGpu>>(
        "block_copy(Tensor(a!) key_cache, Tensor(b!) value_cache, "
        "Tensor src_block_indices, Tensor dst_block_indices, Tensor cum_sum) -> ()",
        {"value_cache"}),
    bind<write_tokens>("write_kv_cache(Tensor keys, Tensor values, Tensor(a!) key_cache, "
                       "Tensor(b!) value_cache, Tensor slot_mapping) -> ()"),
    bind<attend>("paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, "
                 "Tensor block_tables, Tensor lengths, float? scale=None) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings

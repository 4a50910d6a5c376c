#include <cstring>

#include "base/arithmetic.h"
#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "ops/attention/caches.h"
#include "ops/common/contiguous.h"
#include "opsmith/kv_cache.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

void check_tokens(const Check& check, std::string_view name, const ConstView& given,
                  const ConstView& cache, int64_t tokens) {
  check.shape(name, given, {tokens, cache.size(2), cache.size(3)});
  check.writable("a cache", cache);
  if (is_kernel_float(cache.dtype())) return check.kernel_float(name, given);
  check.dtype(name, given, cache.dtype());
}

void write_token(Isa isa, const ConstView& given, int64_t token, const View& cache, int64_t slot) {
  const std::byte* from = given.as<std::byte>() + token * given.byte_stride(0);
  std::byte* to = cache.as<std::byte>() + slot / cache.size(1) * cache.byte_stride(0) +
                  slot % cache.size(1) * cache.byte_stride(1);
  const int64_t width = cache.size(3);
  for (int64_t head = 0; head < cache.size(2) && width > 0;
       ++head, from += given.byte_stride(1), to += cache.byte_stride(2)) {
    if (given.dtype() == cache.dtype()) {
      std::memcpy(to, from, width * size_of(cache.dtype()));
    } else {
      format_kernels(isa).convert(from, given.dtype(), width, to, cache.dtype());
    }
  }
}

}  // namespace

void write_kv_cache(const Context& context, ConstView keys, ConstView values, View key_cache,
                    View value_cache, ConstView slot_mapping) {
  const Check check("write_kv_cache");
  ops::attention::check_caches(check, key_cache, value_cache);
  check.index_vector("slot_mapping", slot_mapping);
  const int64_t tokens = slot_mapping.size(0);
  check_tokens(check, "keys", keys, key_cache, tokens);
  check_tokens(check, "values", values, value_cache, tokens);
  check_apart(check, {{"key_cache", key_cache}, {"value_cache", value_cache}},
              {{"keys", keys}, {"values", values}, {"slot_mapping", slot_mapping}});
  const Contiguous mapping(context, slot_mapping);
  const IndexArray slots = mapping.indices();
  const int64_t room = key_cache.size(0) * key_cache.size(1);
  ops::attention::Destinations destinations;
  for (int64_t t = 0; t < tokens; ++t) {
    if (slots[t] == -1) continue;
    check.that(below(slots[t], room), "slot_mapping[{}] is {}, but there are {} slots", t, slots[t],
               room);
    destinations.add(slots[t], t);
  }
  destinations.check_distinct(check, "slot");

  const Contiguous key_rows(context, keys, 2);
  const Contiguous value_rows(context, values, 2);
  const int64_t cost = 2 * (keys.bytes() + values.bytes()) / std::max<int64_t>(tokens, 1);
  for_each_range(context, tokens, cost, [&](int64_t first, int64_t last) {
    for (int64_t t = first; t < last; ++t) {
      if (slots[t] == -1) continue;
      write_token(context.isa(), key_rows, t, key_cache, slots[t]);
      write_token(context.isa(), value_rows, t, value_cache, slots[t]);
    }
  });
}

}  // namespace opsmith

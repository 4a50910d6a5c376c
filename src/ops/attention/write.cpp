#include <array>
#include <cstring>

#include "base/arithmetic.h"
#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "ops/attention/caches.h"
#include "ops/common/planned_copies.h"
#include "opsmith/kv_cache.h"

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

void add_write(Planner& planner, const ConstView& keys, const ConstView& values,
               const View& key_cache, const View& value_cache, const ConstView& slot_mapping) {
  using ops::attention::Destinations;
  const Check check = planner.check();
  ops::attention::check_caches(check, key_cache, value_cache);
  check.index_vector("slot_mapping", slot_mapping);
  const int64_t tokens = slot_mapping.size(0);
  check_tokens(check, "keys", keys, key_cache, tokens);
  check_tokens(check, "values", values, value_cache, tokens);
  const std::array given{contiguous_input(planner, planner.input(keys), 2),
                         contiguous_input(planner, planner.input(values), 2)};
  const std::array caches{planner.output(key_cache), planner.output(value_cache)};
  const Array mapping = contiguous_input(planner, planner.input(slot_mapping));

  const int64_t room = key_cache.size(0) * key_cache.size(1);
  planner.add_phase(
      1, 1, tokens * static_cast<int64_t>(sizeof(Destinations::Entry)), [=](const Task& task) {
        const IndexArray slots = indices_of(task.frame, mapping);
        Destinations destinations(reinterpret_cast<Destinations::Entry*>(task.scratch));
        for (int64_t t = 0; t < tokens; ++t) {
          if (slots[t] == -1) continue;
          check.that(below(slots[t], room), "slot_mapping[{}] is {}, but there are {} slots", t,
                     slots[t], room);
          destinations.add(slots[t], t);
        }
        destinations.check_distinct(check, "slot");
      });
  const int64_t cost = 2 * (keys.bytes() + values.bytes()) / std::max<int64_t>(tokens, 1);
  planner.add_ranges(
      tokens, cost, 0, [=, isa = planner.isa()](const Task& task, int64_t first, int64_t last) {
        const IndexArray slots = indices_of(task.frame, mapping);
        for (size_t i = 0; i < caches.size(); ++i) {
          const View from = task.frame.view(given[i]), to = task.frame.view(caches[i]);
          for (int64_t t = first; t < last; ++t) {
            if (slots[t] != -1) write_token(isa, from, t, to, slots[t]);
          }
        }
      });
}

}  // namespace

void write_kv_cache(const Context& context, ConstView keys, ConstView values, View key_cache,
                    View value_cache, ConstView slot_mapping) {
  run_once(context, "write_kv_cache", [&](Planner& planner) {
    add_write(planner, keys, values, key_cache, value_cache, slot_mapping);
    check_apart(planner.check(), {{"key_cache", key_cache}, {"value_cache", value_cache}},
                {{"keys", keys}, {"values", values}, {"slot_mapping", slot_mapping}});
  });
}

Plan plan_write_kv_cache(const Context& context, ConstView keys, ConstView values, View key_cache,
                         View value_cache, ConstView slot_mapping) {
  return plan_of(context, "write_kv_cache", [&](Planner& planner) {
    add_write(planner, keys, values, key_cache, value_cache, slot_mapping);
  });
}

}  // namespace opsmith

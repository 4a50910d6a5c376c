#pragma once

// FBGEMM's multi-probe hash from raw ids to the slots of a table of fixed size.

#include <cstdint>
#include <vector>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// One entry per slot, any distance apart. Only `identities` is needed.
struct HashSlots {
  /// int32 or int64: the id in each slot, or -1. An int32 slot keeps an int64 id modulo 2^31 - 1.
  View identities;
  View scores{};  ///< int32. With them, ids can be evicted.
  View counts{};  ///< int64: how often the slot's id has been looked up for insertion.
};

struct HashProbing {
  int64_t max_probe = 128;
  /// Optional, for each id: how many slots its bucket has, and where those start.
  ConstView bucket_sizes{};
  ConstView bucket_starts{};
  /// Each bucket's last slots, which hold no id, and are shared by those that find none.
  int64_t reserved_slots = 0;
  bool fallback = true;  ///< An id that finds no slot gets one by its hash, or else -1.
};

struct HashInsertion {
  /// Of the slots within reach whose score is below this, a new id may take one.
  int64_t eviction_threshold = 0;
  /// It then takes the lowest score, and only if none is empty. Otherwise it takes the first.
  bool evict_lowest = false;
  ConstView scores{};  ///< int32, for each id. If absent, all have `score`.
  int32_t score = 0;
  /// Optional, for each id. A new id whose draw is not below the limit gets a reserved slot.
  ConstView draws{};
  int64_t draw_limit = 100;
};

/// Writes each id's slot to `out`, int64.
void collision_hash_find(const Context& context, ConstView ids, ConstView identities, View out,
                         const HashProbing& probing = {});

/// The same, but new ids take slots, one after another in the order of `ids`. Returns the slots
/// whose ids were evicted, distinct and ascending.
std::vector<int64_t> collision_hash_insert(const Context& context, ConstView ids,
                                           const HashSlots& slots, View out,
                                           const HashProbing& probing = {},
                                           const HashInsertion& insertion = {});

}  // namespace opsmith

#include "opsmith/collision_hash.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "base/check.h"
#include "base/hash.h"
#include "base/prefetch.h"
#include "ops/common/contiguous.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

constexpr int64_t empty_slot = -1;

/// The two halves of MurmurHash3's 128 bits, exclusive-ored, for the id and eight zero bytes.
/// Stored tables are laid out by it.
uint64_t slot_hash(int64_t id) {
  const uint64_t block =
      std::rotl(static_cast<uint64_t>(id) * 0x87c37b91114253d5, 31) * 0x4cf5ad432745937f;
  uint64_t first = std::rotl(block, 27) * 5 + 0x52dce729;
  uint64_t second = (first * 5 + 0x38495ab5) ^ 16;
  first = (first ^ 16) + second;
  second = mix64(second + first);
  first = mix64(first) + second;
  return first ^ (second + first);
}

/// A view of one number for each slot.
template <class T>
struct PerSlot {
  explicit PerSlot(const ConstView& view)
      : data(const_cast<T*>(view.as<T>())), stride(view.present() ? view.stride(0) : 0) {}
  T& operator[](int64_t slot) const { return data[slot * stride]; }

  T* data;
  int64_t stride;
};

Contiguous for_each_id(const Check& check, const Context& context, std::string_view name,
                       const ConstView& view, const ConstView& ids) {
  if (!view.present()) return {};
  check.index_dtype(name, view);
  check.shape(name, view, ids.shape());
  return {context, view};
}

/// The slots that one id may take.
struct Reach {
  /// The first slot in the order of probing for which `test` holds, or -1.
  int64_t first(const auto& test) const {
    for (int64_t i = 0, slot = home; i < probes; ++i) {
      if (test(slot)) return slot;
      if (++slot == end) slot = begin;
    }
    return -1;
  }

  int64_t begin, end, home, probes;
  int64_t shared;  ///< Where it goes if it gets none of them.
};

class Prober {
 public:
  Prober(const Check& check, const Context& context, const ConstView& ids,
         const ConstView& identities, const View& out, const HashProbing& probing)
      : probing_(probing) {
    check.index_vector("input", ids);
    check.index_vector("identities", identities);
    check.output("out", out, DType::int64, ids.shape());
    check.that(probing.reserved_slots >= 0, "num_reserved_slots must not be negative, got {}",
               probing.reserved_slots);
    ids_ = Contiguous(context, ids);
    sizes_ = for_each_id(check, context, "local_sizes", probing.bucket_sizes, ids);
    starts_ = for_each_id(check, context, "offsets", probing.bucket_starts, ids);
    slots_ = identities.size(0);
    narrows_ = ids.dtype() == DType::int64 && identities.dtype() == DType::int32;
    for (int64_t i = 0; i < ids.size(0); ++i) {
      check.that(below(start(i), slots_) && size(i) <= slots_ - start(i) &&
                     size(i) > probing.reserved_slots,
                 "id {} has a bucket of {} slots from slot {}, with {} reserved, in a table of {}",
                 i, size(i), start(i), probing.reserved_slots, slots_);
    }
  }

  int64_t identity(int64_t i) const {
    return narrows_ ? ids_.indices()[i] % INT32_MAX : ids_.indices()[i];
  }

  Reach reach(int64_t i) const {
    const uint64_t hash = slot_hash(ids_.indices()[i]);
    const int64_t reserved = probing_.reserved_slots, open = size(i) - reserved, begin = start(i);
    const int64_t home = begin + static_cast<int64_t>(hash % open);
    return {begin, begin + open, home, std::min(probing_.max_probe, open),
            reserved > 0 ? begin + open + static_cast<int64_t>(hash % reserved) : home};
  }

  /// Calls `body(i, reach)` for the ids of a range, having prefetched their first slots.
  template <class T>
  void for_each(int64_t first, int64_t last, PerSlot<T> identities, const auto& body) const {
    constexpr int64_t lead = 16;
    Reach reaches[lead] = {};
    for (int64_t turn = first; turn < last + lead; ++turn) {
      Reach& entry = reaches[turn % lead];
      if (turn >= first + lead) body(turn - lead, entry);
      if (turn >= last) continue;
      entry = reach(turn);
      __builtin_prefetch(&identities[entry.home]);
    }
  }

  int64_t without_a_slot(const Reach& reach) const { return probing_.fallback ? reach.shared : -1; }

 private:
  int64_t size(int64_t i) const { return sizes_.present() ? sizes_.indices()[i] : slots_; }
  int64_t start(int64_t i) const { return starts_.present() ? starts_.indices()[i] : 0; }

  HashProbing probing_;
  Contiguous ids_, sizes_, starts_;
  int64_t slots_;
  bool narrows_;
};

void check_per_slot(const Check& check, std::string_view name, const View& view, DType dtype,
                    const View& identities) {
  if (!view.present()) return;
  check.dtype(name, view, dtype);
  check.shape(name, view, identities.shape());
  check.writable(name, view);
}

}  // namespace

void collision_hash_find(const Context& context, ConstView ids, ConstView identities, View out,
                         const HashProbing& probing) {
  const Prober prober(Check("zero_collision_hash"), context, ids, identities, out, probing);
  with_index_type(identities.dtype(), [&]<class T>(T) {
    const PerSlot<T> held(identities);
    for_each_range(context, ids.size(0), 4 * cache_line, [&](int64_t first, int64_t last) {
      prober.for_each(first, last, held, [&](int64_t i, const Reach& reach) {
        // As in FBGEMM, an empty slot does not end the search.
        const int64_t slot =
            reach.first([&, id = prober.identity(i)](int64_t s) { return held[s] == id; });
        out.as<int64_t>()[i] = slot >= 0 ? slot : prober.without_a_slot(reach);
      });
    });
  });
}

std::vector<int64_t> collision_hash_insert(const Context& context, ConstView ids,
                                           const HashSlots& slots, View out,
                                           const HashProbing& probing,
                                           const HashInsertion& insertion) {
  const Check check("zero_collision_hash");
  const Prober prober(check, context, ids, slots.identities, out, probing);
  check.writable("identities", slots.identities);
  check_per_slot(check, "metadata", slots.scores, DType::int32, slots.identities);
  check_per_slot(check, "runtime_meta", slots.counts, DType::int64, slots.identities);
  const Contiguous given_scores =
      for_each_id(check, context, "input_metadata", insertion.scores, ids);
  const Contiguous draws = for_each_id(check, context, "opt_in_rands", insertion.draws, ids);
  check.that(!draws.present() || probing.reserved_slots > 0, "opt_in_rands need reserved slots");
  const PerSlot<int32_t> scores(slots.scores);
  const PerSlot<int64_t> counts(slots.counts);
  const bool evicts = slots.scores.present();

  // The slot of an id that has none: `vacant`, the first empty one within reach, or an expired one.
  const auto choose = [&](const Reach& reach, int64_t vacant) {
    if (!evicts || (insertion.evict_lowest && vacant >= 0)) return vacant;
    if (!insertion.evict_lowest)
      return reach.first(
          [&](int64_t s) { return s == vacant || scores[s] < insertion.eviction_threshold; });
    int64_t lowest = -1;
    reach.first([&](int64_t s) {
      if (scores[s] < (lowest < 0 ? insertion.eviction_threshold : scores[lowest])) lowest = s;
      return false;
    });
    return lowest;
  };

  std::vector<int64_t> evicted;
  evicted.reserve(evicts ? ids.size(0) : 0);
  with_index_type(slots.identities.dtype(), [&]<class T>(T) {
    const PerSlot<T> held(slots.identities);
    prober.for_each(0, ids.size(0), held, [&](int64_t i, const Reach& reach) {
      const int64_t id = prober.identity(i);
      int64_t slot = reach.first([&](int64_t s) { return held[s] == id || held[s] == empty_slot; });
      const bool known = slot >= 0 && held[slot] != empty_slot;
      const bool declined = !known && draws.present() && draws.indices()[i] >= insertion.draw_limit;
      if (!known) slot = declined ? reach.shared : choose(reach, slot);
      out.as<int64_t>()[i] = slot >= 0 ? slot : prober.without_a_slot(reach);
      if (slot < 0) return;
      if (evicts) {
        const auto score = static_cast<int32_t>(given_scores.present() ? given_scores.indices()[i]
                                                                       : insertion.score);
        scores[slot] = insertion.evict_lowest ? score : std::max(scores[slot], score);
      }
      if (declined) return;
      const bool replaces = !known && held[slot] != empty_slot;
      if (replaces) evicted.push_back(slot);
      if (counts.data != nullptr) counts[slot] = known ? counts[slot] + 1 : 1;
      held[slot] = static_cast<T>(id);
    });
  });
  std::ranges::sort(evicted);
  evicted.erase(std::ranges::unique(evicted).begin(), evicted.end());
  return evicted;
}

}  // namespace opsmith

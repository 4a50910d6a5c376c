#pragma once

// A hash index from ids to rows. It stores only a row and a byte of the hash, and leaves the id in
// the row's record, which a lookup has to visit anyway to note the use.
//
// It grows by linear hashing: the buckets come in segments, and every 1229 new ids split one
// segment in two. So no insertion pays for more than one segment, and the index always takes 13.3
// bytes for each row. Within a segment an id that finds its bucket full goes to the next one. A
// bucket counts the ids that have passed it, so erasing leaves no tombstones.

#include <bit>
#include <cstdint>
#include <span>

#include "base/hash.h"
#include "base/prefetch.h"
#include "base/unaligned.h"
#include "runtime/growing_memory.h"

namespace opsmith::ops::embedding {

/// What a map knows of a row. Rows are evicted in the order of `score`, and then of `tiebreak`.
struct IdRecord {
  static constexpr uint32_t vacant = UINT32_MAX;  ///< Both numbers of a row that has no id.

  int64_t id;
  uint32_t score;
  uint32_t tiebreak;
};

class IdIndex {
 public:
  IdIndex();

  /// Makes room for `count` ids in all. The other calls need that to have been done.
  void reserve(const IdRecord* records, int64_t count);
  /// These take rows whose records hold their ids.
  void insert(const IdRecord* records, std::span<const int32_t> rows);
  void erase(const IdRecord* records, std::span<const int32_t> rows);

  /// Calls `found(i, row)` for each of the ids in turn, with -1 if it has no row.
  template <class Id, class Found>
  void find(const IdRecord* records, const Id* ids, int64_t count, const Found& found) const;

  int64_t bytes() const { return segments_ * segment_buckets * int64_t{sizeof(Bucket)}; }

 private:
  static constexpr int bucket_slots = 12;
  static constexpr int64_t segment_buckets = 256;

  struct alignas(cache_line) Bucket {
    /// A bit for each slot that has this tag.
    uint64_t matches(uint8_t tag) const {
      constexpr uint64_t ones = 0x0101010101010101, lows = 0x7f * ones;
      const auto equal = [&](uint64_t eight_tags) {
        const uint64_t difference = eight_tags ^ (tag * ones);
        return ~(((difference & lows) + lows) | difference | lows);
      };
      return equal(read_unaligned<uint64_t>(tags)) >> 7 |
             (equal(read_unaligned<uint32_t>(tags + 8)) & 0xffffffff) >> 3;
    }
    /// The slot of the lowest bit. With no bit, it is some slot.
    static int slot_of(uint64_t matches) {
      const int bit = std::countr_zero(matches | uint64_t{1} << 56);
      return bit / 8 + (bit & 4) * 2;
    }

    uint8_t tags[bucket_slots];  ///< Zero for an empty slot.
    uint32_t passed;             ///< How many ids found this bucket full, and lie beyond it.
    int32_t rows[bucket_slots];
  };

  /// Where the search for an id starts.
  struct Home {
    uint32_t bucket;
    uint8_t tag;
  };

  /// All that locating an id reads, as a value that a loop can keep in registers.
  struct Locator {
    Home operator()(int64_t id) const {
      const uint64_t hash = mix64(static_cast<uint64_t>(id) ^ salt);
      // The upper half of the segments exists only as far as the lower half has been split.
      const uint64_t segment = hash & (bucket_mask * 2 + 1);
      const uint64_t absent = -static_cast<uint64_t>(segment >= buckets);
      const auto tag = static_cast<uint8_t>(hash >> 56);
      return {static_cast<uint32_t>(segment & ~(absent & (bucket_mask + 1))),
              static_cast<uint8_t>(tag + static_cast<int>(tag == 0))};
    }

    uint64_t salt;
    uint64_t buckets;
    uint64_t bucket_mask;  ///< One less than the greatest power of two within `buckets`.
  };

  Locator locator() const {
    const auto buckets = static_cast<uint64_t>(segments_ * segment_buckets);
    return {salt_, buckets, std::bit_floor(buckets) - 1};
  }
  static uint32_t next_bucket(uint32_t bucket) {
    return (bucket & ~(segment_buckets - 1)) | ((bucket + 1) & (segment_buckets - 1));
  }
  int32_t search(const IdRecord* records, int64_t id, Home home) const;
  void place(Home home, int32_t row);
  void split(const IdRecord* records);
  template <class Body>
  void for_each_home(const IdRecord* records, std::span<const int32_t> rows, const Body& body);

  GrowingArray<Bucket> buckets_;
  int64_t segments_ = 1;
  /// Drawn at random, so that nobody can choose ids that collide. No result depends on it.
  uint64_t salt_;
};

// An id costs two cache misses, of which the second depends on the first. So three ids are in
// progress at each turn: one's bucket is prefetched, another's record, and a third is compared.
template <class Id, class Found>
void IdIndex::find(const IdRecord* records, const Id* ids, int64_t count,
                   const Found& found) const {
  constexpr int64_t lead = 32, ring = 4 * lead;
  Home homes[ring];
  int32_t guesses[ring];
  const Locator locate = locator();
  const Bucket* buckets = buckets_.data();
  for (int64_t turn = 0; turn < count + 2 * lead; ++turn) {
    if (turn < count) {
      const Home home = homes[turn & (ring - 1)] = locate(ids[turn]);
      __builtin_prefetch(buckets + home.bucket);
    }
    if (const int64_t i = turn - lead; i >= 0 && i < count) {
      const Home home = homes[i & (ring - 1)];
      const Bucket& bucket = buckets[home.bucket];
      const uint64_t matches = bucket.matches(home.tag);
      const int32_t row = bucket.rows[Bucket::slot_of(matches)];
      guesses[i & (ring - 1)] = matches != 0 ? row : -1;
      __builtin_prefetch(records + (matches != 0 ? row : 0));
    }
    if (const int64_t i = turn - 2 * lead; i >= 0) {
      const int32_t guess = guesses[i & (ring - 1)];
      const bool right = guess >= 0 && records[guess].id == ids[i];
      found(i, right ? guess : search(records, ids[i], homes[i & (ring - 1)]));
    }
  }
}

}  // namespace opsmith::ops::embedding

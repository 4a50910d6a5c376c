#include "ops/embedding/dynamic/id_index.h"

#include <algorithm>
#include <array>
#include <random>

#include "base/arithmetic.h"

namespace opsmith::ops::embedding {
namespace {

/// A segment that is next to be split holds twice this, which fills 80% of its slots. Filling all
/// of them would take a deviation of twelve sigmas.
constexpr int64_t ids_per_segment = 1229;

}  // namespace

IdIndex::IdIndex() {
  std::random_device entropy;
  salt_ = std::uniform_int_distribution<uint64_t>()(entropy);
  buckets_.reserve(segment_buckets);
}

int32_t IdIndex::search(const IdRecord* records, int64_t id, Home home) const {
  for (uint32_t number = home.bucket;;) {
    const Bucket& bucket = buckets_[number];
    for (uint64_t matches = bucket.matches(home.tag); matches != 0; matches &= matches - 1) {
      const int32_t row = bucket.rows[Bucket::slot_of(matches)];
      if (records[row].id == id) return row;
    }
    number = next_bucket(number);
    if (bucket.passed == 0 || number == home.bucket) return -1;
  }
}

void IdIndex::place(Home home, int32_t row) {
  for (uint32_t number = home.bucket;; number = next_bucket(number)) {
    Bucket& bucket = buckets_[number];
    if (const uint64_t empty = bucket.matches(0); empty != 0) {
      bucket.tags[Bucket::slot_of(empty)] = home.tag;
      bucket.rows[Bucket::slot_of(empty)] = row;
      return;
    }
    ++bucket.passed;
  }
}

template <class Body>
void IdIndex::for_each_home(const IdRecord* records, std::span<const int32_t> rows,
                            const Body& body) {
  constexpr int64_t lead = 16;
  std::array<Home, lead> homes{};
  const Locator locate = locator();
  const int64_t count = std::ssize(rows);
  for (int64_t turn = 0; turn < count + lead; ++turn) {
    Home& home = homes[turn & (lead - 1)];
    if (turn >= lead) body(home, rows[turn - lead]);
    if (turn + lead < count) __builtin_prefetch(records + rows[turn + lead]);
    if (turn < count) {
      home = locate(records[rows[turn]].id);
      __builtin_prefetch(&buckets_[home.bucket], 1);
    }
  }
}

void IdIndex::insert(const IdRecord* records, std::span<const int32_t> rows) {
  for_each_home(records, rows, [&](Home home, int32_t row) { place(home, row); });
}

void IdIndex::erase(const IdRecord* records, std::span<const int32_t> rows) {
  for_each_home(records, rows, [&](Home home, int32_t row) {
    for (uint32_t number = home.bucket;; number = next_bucket(number)) {
      Bucket& bucket = buckets_[number];
      for (uint64_t matches = bucket.matches(home.tag); matches != 0; matches &= matches - 1) {
        if (bucket.rows[Bucket::slot_of(matches)] != row) continue;
        bucket.tags[Bucket::slot_of(matches)] = 0;
        return;
      }
      --bucket.passed;
    }
  });
}

void IdIndex::split(const IdRecord* records) {
  const auto segment = static_cast<int64_t>(segments_ - std::bit_floor<uint64_t>(segments_));
  const std::span old(&buckets_[segment * segment_buckets], segment_buckets);
  std::array<int32_t, segment_buckets * bucket_slots + 1> rows;
  size_t count = 0;
  for (const Bucket& bucket : old) {
    for (int slot = 0; slot < bucket_slots; ++slot) {
      rows[count] = bucket.rows[slot];
      count += static_cast<size_t>(bucket.tags[slot] != 0);
    }
  }
  std::ranges::fill(old, Bucket{});
  ++segments_;
  insert(records, std::span(rows).first(count));
}

void IdIndex::reserve(const IdRecord* records, int64_t count) {
  const int64_t segments = divide_up(count, ids_per_segment);
  buckets_.reserve(segments * segment_buckets);
  while (segments_ < segments) split(records);
}

}  // namespace opsmith::ops::embedding

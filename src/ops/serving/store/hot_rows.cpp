#include "ops/serving/store/hot_rows.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "base/arithmetic.h"
#include "base/hash.h"
#include "opsmith/memory.h"

namespace opsmith::ops::serving {
namespace {

constexpr int64_t ways = cache_line / sizeof(uint64_t);
constexpr int64_t most_stripes = 256;

// An entry is the key plus one, above a count. Zero is empty.
constexpr int count_bits = 4;
constexpr uint64_t most_uses = (1 << count_bits) - 1;

uint64_t make_entry(int64_t key, uint64_t uses) {
  return static_cast<uint64_t>(key + 1) << count_bits | std::min(uses, most_uses);
}
uint64_t uses_of(uint64_t entry) { return entry & most_uses; }

// Entries change only under their stripe's mutex. They are atomic for prefetching, which takes
// none.
class Entries {
 public:
  explicit Entries(const Mapping& memory) : words_(reinterpret_cast<uint64_t*>(memory.get())) {}
  uint64_t operator[](int64_t i) const {
    return std::atomic_ref(words_[i]).load(std::memory_order_relaxed);
  }
  void set(int64_t i, uint64_t entry) const {
    std::atomic_ref(words_[i]).store(entry, std::memory_order_relaxed);
  }

 private:
  uint64_t* words_;
};

int64_t set_bytes(int64_t row_bytes) { return cache_line + ways * row_bytes; }

// Half full, because sets fill unevenly: then under one row in a hundred finds its set full.
int64_t sets_for(int64_t rows) { return divide_up(2 * rows, ways); }

}  // namespace

int64_t HotRows::bytes_for(int64_t row_bytes, int64_t rows) {
  return sets_for(rows) * set_bytes(row_bytes) +
         std::min(sets_for(rows), most_stripes) * cache_line;
}

HotRows::HotRows(int64_t row_bytes, int64_t rows, int64_t budget) : row_bytes_(row_bytes) {
  const int64_t affordable =
      std::min({budget / (set_bytes(row_bytes) + cache_line), sets_for(rows), most_stripes});
  stripes_ = std::vector<Stripe>(std::bit_floor(static_cast<uint64_t>(affordable)));
  sets_ = affordable == 0 ? 0
                          : std::min(sets_for(rows), (budget - std::ssize(stripes_) * cache_line) /
                                                         set_bytes(row_bytes));
  memory_ = map_zeros(sets_ * set_bytes(row_bytes));
  advise_huge_pages(memory_.get(), sets_ * set_bytes(row_bytes));
}

int64_t HotRows::bytes() const {
  return sets_ * set_bytes(row_bytes_) + std::ssize(stripes_) * cache_line;
}

int64_t HotRows::set_of(int64_t key) const {
  return static_cast<int64_t>(mix64(key) % static_cast<uint64_t>(sets_));
}

std::byte* HotRows::row_at(int64_t entry) const {
  return memory_.get() + sets_ * cache_line + entry * row_bytes_;
}

int64_t HotRows::find(int64_t set, int64_t key) const {
  const Entries entries(memory_);
  int64_t found = -1;
  for (int64_t i = set * ways; i < (set + 1) * ways; ++i) {
    found = (entries[i] & ~most_uses) == make_entry(key, 0) ? i : found;
  }
  return found;
}

void HotRows::prefetch_entries(int64_t key) const {
  if (sets_ > 0) __builtin_prefetch(memory_.get() + set_of(key) * cache_line);
}

void HotRows::prefetch_row(int64_t key) const {
  if (const int64_t i = sets_ > 0 ? find(set_of(key), key) : -1; i >= 0)
    prefetch(row_at(i), row_bytes_);
}

bool HotRows::read(int64_t key, int64_t uses, std::byte* to) {
  if (sets_ == 0) return false;
  const int64_t set = set_of(key);
  const std::scoped_lock lock(mutex_of(set));
  const int64_t i = find(set, key);
  if (i < 0) return false;
  const Entries entries(memory_);
  if (uses_of(entries[i]) < most_uses) entries.set(i, make_entry(key, uses_of(entries[i]) + uses));
  std::memcpy(to, row_at(i), row_bytes_);
  return true;
}

void HotRows::insert(int64_t key, int64_t uses, const std::byte* row) {
  if (sets_ == 0) return;
  const int64_t set = set_of(key);
  const std::scoped_lock lock(mutex_of(set));
  if (find(set, key) >= 0) return;
  const Entries entries(memory_);
  const auto worth = [&](int64_t i) { return entries[i] == 0 ? 0 : uses_of(entries[i]) + 1; };
  // The search starts at a way that depends on the key, so that ties do not always fall on one.
  const auto start = static_cast<int64_t>(mix64(key) >> 56);
  int64_t victim = set * ways + start % ways;
  for (int64_t step = 1; step < ways; ++step) {
    const int64_t i = set * ways + (start + step) % ways;
    if (worth(i) < worth(victim)) victim = i;
  }
  if (const uint64_t age = uses_of(entries[victim]); age > 0) {
    for (int64_t i = set * ways; i < (set + 1) * ways; ++i) entries.set(i, entries[i] - age);
  }
  entries.set(victim, make_entry(key, uses - 1));
  std::memcpy(row_at(victim), row, row_bytes_);
}

void HotRows::refresh(int64_t key, const std::byte* row, int64_t bytes) {
  if (sets_ == 0) return;
  const int64_t set = set_of(key);
  const std::scoped_lock lock(mutex_of(set));
  if (const int64_t i = find(set, key); i >= 0) std::memcpy(row_at(i), row, bytes);
}

}  // namespace opsmith::ops::serving

#pragma once

// Stable least-significant-digit radix sort of fewer than 2^32 entries, between two buffers.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "runtime/tasks.h"

namespace opsmith {

/// Entries to be sorted. Sorting may exchange the two buffers.
template <class Entry>
struct SortBuffers {
  Entry* entries;
  Entry* spare;
  int64_t count;
};

namespace detail {

// 2048 counters, and a partly written line behind each of the busiest, still fit in L1 and L2.
inline constexpr int widest_digit = 11;
using DigitCounts = std::array<uint32_t, size_t{1} << widest_digit>;

// A pass also costs one step per counter, so short inputs take narrower digits.
inline int digit_width(int key_bits, int64_t count) {
  const int widest = std::clamp<int>(std::bit_width(static_cast<uint64_t>(count)), 4, widest_digit);
  return key_bits == 0 ? 1 : static_cast<int>(divide_up(key_bits, divide_up(key_bits, widest)));
}

template <class Entry, class Digit>
void count_digits(const Entry* first, const Entry* last, Digit digit, int digits,
                  DigitCounts& counts) {
  std::fill_n(counts.begin(), digits, 0);
  for (; first != last; ++first) ++counts[digit(*first)];
}

template <class Entry, class Digit>
void scatter(const Entry* first, const Entry* last, Digit digit, DigitCounts& starts, Entry* out) {
  for (; first != last; ++first) out[starts[digit(*first)]++] = *first;
}

}  // namespace detail

/// Sorts by the low `key_bits` bits of `key(entry)`, on `workers` threads. Each thread counts and
/// moves an equal slice, so the time does not depend on how skewed the keys are.
template <class Entry, class Key>
void radix_sort(const Context& context, int workers, SortBuffers<Entry>& buffers, int key_bits,
                Key key) {
  if (buffers.count < 2) return;
  const int width = detail::digit_width(key_bits, buffers.count / workers);
  const int digits = 1 << width;
  detail::DigitCounts own_counts;
  std::vector<detail::DigitCounts> shared_counts(workers > 1 ? workers : 0);
  detail::DigitCounts* counts = workers > 1 ? shared_counts.data() : &own_counts;
  const auto slice = [&](int64_t part) {
    return buffers.entries + part_start(buffers.count, workers, part);
  };

  for (int shift = 0; shift < key_bits; shift += width) {
    const auto digit = [=](const Entry& entry) { return (key(entry) >> shift) & (digits - 1); };
    run_tasks(context, workers, workers, [&](int64_t part, int) {
      detail::count_digits(slice(part), slice(part + 1), digit, digits, counts[part]);
    });
    uint32_t start = 0;
    if (workers == 1) {
      for (int d = 0; d < digits; ++d) start += std::exchange(own_counts[d], start);
    } else {
      for (int d = 0; d < digits; ++d) {
        for (auto& part : shared_counts) start += std::exchange(part[d], start);
      }
    }
    run_tasks(context, workers, workers, [&](int64_t part, int) {
      detail::scatter(slice(part), slice(part + 1), digit, counts[part], buffers.spare);
    });
    std::swap(buffers.entries, buffers.spare);
  }
}

/// How many threads sorting `count` entries repays. Each adds counters that one thread must sum.
inline int sort_workers_for(const Context& context, int64_t count) {
  constexpr int64_t least_slice = 16384;
  return static_cast<int>(
      std::clamp<int64_t>(count / least_slice, 1, std::max(context.threads(), 1)));
}

}  // namespace opsmith

#pragma once

// Stable least-significant-digit radix sort of fewer than 2^32 entries, between two buffers.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "opsmith/memory.h"
#include "runtime/tasks.h"
#include "runtime/team.h"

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
  const auto digit_at = [&](int shift) {
    return [=](const Entry& entry) { return (key(entry) >> shift) & (digits - 1); };
  };
  if (workers == 1) {
    detail::DigitCounts counts;
    for (int shift = 0; shift < key_bits;
         shift += width, std::swap(buffers.entries, buffers.spare)) {
      const Entry* end = buffers.entries + buffers.count;
      detail::count_digits(buffers.entries, end, digit_at(shift), digits, counts);
      std::exclusive_scan(counts.begin(), counts.begin() + digits, counts.begin(), 0U);
      detail::scatter(buffers.entries, end, digit_at(shift), counts, buffers.spare);
    }
    return;
  }

  // A slice's entries of a digit go after all those of lower digits, and after that digit's in
  // earlier slices. The second of those sums has a term for each worker, so it is shared out by
  // digits too.
  const Buffer memory((workers + 1) * static_cast<int64_t>(sizeof(detail::DigitCounts)));
  auto* counts = memory.data<detail::DigitCounts>();
  detail::DigitCounts& totals = counts[workers];
  const int per_range = std::min(digits, 64);
  run_team(context, workers, [&](Member& member) {
    Entry* from = buffers.entries;
    Entry* to = buffers.spare;
    const auto slice = [&](int64_t part) {
      return from + part_start(buffers.count, workers, part);
    };
    for (int shift = 0; shift < key_bits; shift += width, std::swap(from, to)) {
      member.run_phase(workers, workers, [&](int64_t part, int, bool) {
        detail::count_digits(slice(part), slice(part + 1), digit_at(shift), digits, counts[part]);
      });
      member.run_phase(workers, digits / per_range, [&](int64_t range, int, bool) {
        const std::span sums(totals.data() + range * per_range, per_range);
        std::ranges::fill(sums, 0);
        for (int part = 0; part < workers; ++part) {
          uint32_t* own = counts[part].data() + range * per_range;
          for (uint32_t& sum : sums) sum += std::exchange(*own++, sum);
        }
      });
      member.run_phase(workers, workers, [&](int64_t part, int, bool) {
        uint32_t start = 0;
        for (int d = 0; d < digits; start += totals[d++]) counts[part][d] += start;
        detail::scatter(slice(part), slice(part + 1), digit_at(shift), counts[part], to);
      });
    }
  });
  if (divide_up(key_bits, width) % 2 != 0) std::swap(buffers.entries, buffers.spare);
}

/// How many threads sorting `count` entries repays. Each has counters of its own to clear and sum.
inline int sort_workers_for(const Context& context, int64_t count) {
  constexpr int64_t least_entries = 32768;
  constexpr int64_t least_slice = 2048;
  if (count < least_entries) return 1;
  return static_cast<int>(std::min<int64_t>(count / least_slice, std::max(context.threads(), 1)));
}

}  // namespace opsmith

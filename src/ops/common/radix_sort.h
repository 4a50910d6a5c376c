#pragma once

// Stable least-significant-digit radix sort of fewer than 2^32 entries, between two buffers.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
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

// A store's address here depends on a load, and a CPU that does not speculate past such stores, as
// under the mitigation of store bypass, holds back the next load until it knows. Loading several
// entries before storing any took a third off the sort's time on Zen 3.
inline constexpr int entries_together = 4;

/// Calls `body(entries, their digits)` with arrays of `entries_together`, and then of one.
template <class Entry, class Digit, class Body>
void for_each_few(const Entry* first, const Entry* last, Digit digit, Body body) {
  const auto take = [&]<size_t... i>(std::index_sequence<i...>) {
    constexpr auto count = static_cast<ptrdiff_t>(sizeof...(i));
    for (; last - first >= count; first += count)
      body(std::array{first[i]...}, std::array{static_cast<uint32_t>(digit(first[i]))...});
  };
  take(std::make_index_sequence<entries_together>());
  take(std::index_sequence<0>());
}

template <class Entry, class Digit>
void count_digits(const Entry* first, const Entry* last, Digit digit, int digits,
                  DigitCounts& counts) {
  std::fill_n(counts.begin(), digits, 0);
  for_each_few(first, last, digit, [&](const auto&, const auto& found) {
    for (const uint32_t each : found) ++counts[each];
  });
}

template <class Entry, class Digit>
void scatter(const Entry* first, const Entry* last, Digit digit, DigitCounts& starts, Entry* out) {
  for_each_few(first, last, digit, [&](const auto& entries, auto places) {
    for (uint32_t& place : places) place = starts[place]++;
    for (size_t i = 0; i < places.size(); ++i) {
      out[places[i]] = entries[i];
      // The hardware cannot follow a stream for each digit.
      __builtin_prefetch(reinterpret_cast<const char*>(out + places[i]) + cache_line, 1);
    }
  });
}

}  // namespace detail

/// Sorts by the low `key_bits` bits of `key(entry)`, on the calling thread.
template <class Entry, class Key>
void radix_sort(SortBuffers<Entry>& buffers, int key_bits, Key key) {
  if (buffers.count < 2) return;
  const int width = detail::digit_width(key_bits, buffers.count);
  const int digits = 1 << width;
  detail::DigitCounts counts;
  for (int shift = 0; shift < key_bits; shift += width, std::swap(buffers.entries, buffers.spare)) {
    const auto digit = [=](const Entry& entry) { return (key(entry) >> shift) & (digits - 1); };
    const Entry* end = buffers.entries + buffers.count;
    detail::count_digits(buffers.entries, end, digit, digits, counts);
    std::exclusive_scan(counts.begin(), counts.begin() + digits, counts.begin(), 0U);
    detail::scatter(buffers.entries, end, digit, counts, buffers.spare);
  }
}

/// Sorts that a team shares, all in the same phases. Each is cut into equal slices, which one task
/// counts and moves, so the time does not depend on how skewed the keys are.
template <class Entry, class Key>
class SharedSorts {
 public:
  /// `buffers` is at once given the order that its two arrays will have after `run`.
  void add(SortBuffers<Entry>& buffers, int key_bits, Key key, int64_t slices) {
    const int width = detail::digit_width(key_bits, buffers.count / slices);
    const auto passes = static_cast<int>(divide_up(key_bits, width));
    const size_t sort = sorts_.size();
    sorts_.push_back(
        {buffers, key, width, passes, slices, std::ssize(slices_) + std::ssize(sorts_)});
    for (int64_t slice = 0; slice < slices; ++slice) slices_.push_back({sort, slice});
    for (int64_t digit = 0; digit < 1 << width; digit += digits_together)
      ranges_.push_back({sort, digit});
    passes_ = std::max(passes_, passes);
    if (passes % 2 != 0) std::swap(buffers.entries, buffers.spare);
  }

  /// Call it once, between the last `add` and `run`.
  void allocate() {
    if (sorts_.empty()) return;
    counts_ = Buffer(
        static_cast<int64_t>((slices_.size() + sorts_.size()) * sizeof(detail::DigitCounts)));
  }

  /// A slice's entries of a digit go after all those of lower digits, and after that digit's in
  /// earlier slices. The second of those sums has a term for each slice, so it is shared out too.
  void run(Member& member, int workers) const {
    for (int pass = 0; pass < passes_; ++pass) {
      const auto run_phase = [&](const std::vector<Part>& parts, auto step) {
        member.run_phase(workers, std::ssize(parts), [&](int64_t task, int, bool) {
          const Sort& sort = sorts_[parts[task].sort];
          if (pass < sort.passes)
            (sort.*step)(pass, parts[task].position,
                         counts_.data<detail::DigitCounts>() + sort.first_counts);
        });
      };
      run_phase(slices_, &Sort::count);
      run_phase(ranges_, &Sort::sum_slices);
      run_phase(slices_, &Sort::move);
    }
  }

 private:
  static constexpr int64_t digits_together = 128;

  /// Its steps take the counts of each slice, which are followed by their totals.
  struct Sort {
    void count(int pass, int64_t slice, detail::DigitCounts* counts) const {
      detail::count_digits(start(pass, slice), start(pass, slice + 1), digit(pass), 1 << width,
                           counts[slice]);
    }
    void sum_slices(int /*pass*/, int64_t first, detail::DigitCounts* counts) const {
      const std::span sums(counts[slices].data() + first,
                           std::min<int64_t>(digits_together, 1 << width));
      std::ranges::fill(sums, 0);
      for (int64_t slice = 0; slice < slices; ++slice) {
        uint32_t* own = counts[slice].data() + first;
        for (uint32_t& sum : sums) sum += std::exchange(*own++, sum);
      }
    }
    void move(int pass, int64_t slice, detail::DigitCounts* counts) const {
      uint32_t lower = 0;
      for (int d = 0; d < 1 << width; lower += counts[slices][d++]) counts[slice][d] += lower;
      detail::scatter(start(pass, slice), start(pass, slice + 1), digit(pass), counts[slice],
                      pass % 2 == 0 ? buffers.spare : buffers.entries);
    }

    const Entry* start(int pass, int64_t slice) const {
      return (pass % 2 == 0 ? buffers.entries : buffers.spare) +
             part_start(buffers.count, slices, slice);
    }
    auto digit(int pass) const {
      return [own = key, shift = pass * width, mask = (1 << width) - 1](const Entry& entry) {
        return (own(entry) >> shift) & mask;
      };
    }

    SortBuffers<Entry> buffers;
    Key key;
    int width;
    int passes;
    int64_t slices;
    int64_t first_counts;
  };
  /// A slice of a sort, or its digits from this one on.
  struct Part {
    size_t sort;
    int64_t position;
  };

  std::vector<Sort> sorts_;
  std::vector<Part> slices_;
  std::vector<Part> ranges_;
  int passes_ = 0;
  Buffer counts_;
};

/// One sort, on `workers` threads.
template <class Entry, class Key>
void radix_sort(const Context& context, int workers, SortBuffers<Entry>& buffers, int key_bits,
                Key key) {
  if (workers == 1 || buffers.count < 2) return radix_sort(buffers, key_bits, key);
  SharedSorts<Entry, Key> sorts;
  sorts.add(buffers, key_bits, key, workers);
  sorts.allocate();
  run_team(context, workers, [&](Member& member) { sorts.run(member, workers); });
}

/// How many threads sorting `count` entries repays. Each has counters of its own to clear and sum.
inline int sort_workers_for(const Context& context, int64_t count) {
  constexpr int64_t least_entries = 32768;
  constexpr int64_t least_slice = 2048;
  if (count < least_entries) return 1;
  return static_cast<int>(std::min<int64_t>(count / least_slice, std::max(context.threads(), 1)));
}

}  // namespace opsmith

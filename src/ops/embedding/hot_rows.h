#pragma once

// A row that occurs many times in one step would keep one thread busy while the others wait. So its
// gradient is summed in chunks, which any thread can take, and the row is updated from their sums.
// Whether a row is hot, and its chunks, depend only on its own occurrences, never on the threads.

#include <cstdint>
#include <span>
#include <vector>

#include "ops/embedding/occurrences.h"

namespace opsmith::ops::embedding {

inline constexpr int64_t chunk_occurrences = 512;

/// Sorted occurrences [begin, end) of a table.
struct Slice {
  int64_t table;
  int64_t begin;
  int64_t end;
};

/// The rows that have more than two chunks of occurrences, in order.
std::vector<Slice> find_hot_rows(const Context& context, std::span<const TableOccurrences> sorted);

/// The sums of the hot rows' chunks.
class ChunkSums {
 public:
  ChunkSums(Tables tables, std::span<const TableOccurrences> sorted, std::span<const Slice> hot);

  int64_t count() const { return std::ssize(chunks_); }
  const Slice& chunk(int64_t number) const { return chunks_[number]; }
  float* sum(int64_t number) const {
    return reinterpret_cast<float*>(const_cast<std::byte*>(sources_[number].gradient));
  }
  /// A hot row's occurrences, as if each chunk's sum were one.
  Occurrences of_row(int64_t number) const;

 private:
  std::vector<Slice> chunks_;
  std::vector<uint64_t> keys_;
  std::vector<GradientSource> sources_;
  std::vector<Occurrences> rows_;
  Buffer sums_;
};

}  // namespace opsmith::ops::embedding

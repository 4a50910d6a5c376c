#pragma once

// Summing lengths at memory speed without missing an overflow.

#include <cstdint>
#include <limits>
#include <optional>

#include "base/check.h"
#include "base/index_array.h"
#include "kernels/sparse/kernels.h"
#include "opsmith/context.h"

namespace opsmith::ops::sparse {

/// The sum, if no value is negative and it clearly fits in T. Otherwise the caller has to add the
/// values one by one, with checks.
template <class T>
std::optional<T> quick_sum(Isa isa, const T* values, int64_t count) {
  Totals totals{};
  if constexpr (sizeof(T) == 4) {
    totals = sparse_kernels(isa).totals32(values, count);
  } else {
    for (int64_t i = 0; i < count; ++i) {
      totals.sum += values[i];
      totals.bits |= values[i];
    }
  }
  T bound = 0;
  if (__builtin_mul_overflow(totals.bits, count, &bound)) return std::nullopt;
  return static_cast<T>(totals.sum);
}

/// Writes the `rows` + 1 running sums of the rows of `lengths` [rows, columns] to `starts`.
/// Throws if a length is negative, or if they add up to more than `limit`.
void starts_of_lengths(const Check& check, const Context& context, IndexArray lengths, int64_t rows,
                       int64_t columns, int64_t limit, int64_t* starts);

}  // namespace opsmith::ops::sparse

#include "ops/sparse/integer_sums.h"

#include "runtime/tasks.h"

namespace opsmith::ops::sparse {
namespace {

// Out of line, so that the loops that call it keep their values in registers.
[[noreturn, gnu::noinline]] void refuse(const Check& check, IndexArray lengths, int64_t count,
                                        int64_t limit) {
  for (int64_t i = 0; i < count; ++i) {
    check.that(lengths[i] >= 0, "lengths must not be negative, but entry {} is {}", i, lengths[i]);
  }
  check.fail("lengths add up to more than the {} values", limit);
}

// The sum of a row, or -1 if a length is negative or the sum is above `limit`.
template <class T>
int64_t row_sum(Isa isa, const T* row, int64_t columns, int64_t limit) {
  if (const auto sum = quick_sum(isa, row, columns)) return *sum;
  int64_t sum = 0;
  for (int64_t i = 0; i < columns; ++i) {
    if (row[i] < 0 || row[i] > limit - sum) return -1;
    sum += row[i];
  }
  return sum;
}

}  // namespace

void starts_of_lengths(const Check& check, const Context& context, IndexArray lengths, int64_t rows,
                       int64_t columns, int64_t limit, int64_t* starts) {
  const auto accumulate = [&](const auto* sizes) {
    auto room = static_cast<uint64_t>(limit);
    for (int64_t row = 0; row < rows; ++row) {
      const auto size = static_cast<uint64_t>(sizes[row]);
      if (size > room) refuse(check, lengths, rows * columns, limit);
      room -= size;
      starts[row + 1] = limit - static_cast<int64_t>(room);
    }
  };
  starts[0] = 0;
  if (columns == 1) return lengths.visit(accumulate);
  lengths.visit([&](const auto* typed) {
    for_each_range(context, rows, columns * sizeof(*typed), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        starts[row + 1] = row_sum(context.isa(), typed + row * columns, columns, limit);
      }
    });
  });
  accumulate(starts + 1);
}

}  // namespace opsmith::ops::sparse

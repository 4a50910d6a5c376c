#include <concepts>
#include <vector>

#include "base/arithmetic.h"
#include "base/half.h"
#include "ops/common/checked_indices.h"
#include "ops/sparse/integer_sums.h"
#include "opsmith/sparse.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

template <class Body>
void with_summable_type(const Check& check, DType dtype, const Body& body) {
  if (dtype == DType::int32) return body(int32_t{});
  if (dtype == DType::int64) return body(int64_t{});
  if (dtype == DType::float64) return body(double{});
  check.that(is_kernel_float(dtype), "values must be int32, int64 or a float type, got {}", dtype);
  with_float_type(dtype, body);
}

// `sum + values[i]`, rounded to T.
template <class T>
T add(const Check& check, T sum, const T* values, int64_t i) {
  if constexpr (std::integral<T>) {
    if (__builtin_add_overflow(sum, values[i], &sum)) [[unlikely]] {
      check.fail("the sum overflows {} at element {}", dtype_of<T>(), int64_t{i});
    }
    return sum;
  } else if constexpr (std::floating_point<T>) {
    return sum + values[i];
  } else {
    return from_float<T>(to_float(sum) + to_float(values[i]));
  }
}

// Sums blocks, then scans each from its start. Returns false, with nothing written, if the values
// are negative or large enough that they might overflow.
template <std::integral T>
bool quick_scan(const Context& context, const T* values, int64_t count, T* out) {
  constexpr int64_t block = 4096;
  const int64_t blocks = divide_up(count, block);
  const auto size = [&](int64_t b) { return std::min(block, count - b * block); };
  std::vector<T> starts(blocks + 1);
  // One cost for both passes, so that a block is scanned by the thread that has it in cache.
  constexpr int64_t block_cost = block * sizeof(T);
  const bool small = all_ranges(context, blocks, block_cost, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      const auto sum = ops::sparse::quick_sum(context.isa(), values + b * block, size(b));
      if (!sum) return false;
      starts[b + 1] = *sum;
    }
    return true;
  });
  if (!small) return false;
  for (int64_t b = 0; b < blocks; ++b) {
    if (__builtin_add_overflow(starts[b], starts[b + 1], &starts[b + 1])) return false;
  }
  for_each_range(context, blocks, block_cost, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * block;
    const int64_t last = std::min(end * block, count);
    if constexpr (sizeof(T) == 4) {
      sparse_kernels(context.isa())
          .scan32(values + first, last - first, starts[begin], out + first);
    } else {
      T sum = starts[begin];
#pragma GCC unroll 4
      for (int64_t i = first; i < last; ++i) out[i] = sum += values[i];
    }
  });
  return true;
}

template <class T>
void inclusive_scan(const Check& check, const Context& context, const T* values, int64_t count,
                    T* out) {
  if constexpr (std::integral<T>) {
    // Scalar 64-bit code checks as fast as it adds, so only threads repay a second pass.
    const bool repaid = sizeof(T) == 4 ? count >= 64 : workers_for(context, count * 8) > 1;
    if (repaid && quick_scan(context, values, count, out)) return;
  }
  T sum{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) out[i] = sum = add(check, sum, values, i);
}

}  // namespace

void cumulative_sum(const Context& context, ConstView values, Scan scan, View out) {
  const Check check("cumulative_sum");
  Dims shape = values.shape();
  if (scan == Scan::complete) {
    check.that(values.rank() == 1 || values.rank() == 2,
               "a complete sum needs one or two dimensions, got shape {}", shape);
    ++shape[values.rank() - 1];
  }
  check.output("out", out, values.dtype(), shape);
  const Contiguous input(context, values);
  const bool by_row = scan == Scan::complete && values.rank() == 2;
  const int64_t rows = by_row ? values.size(0) : 1;
  const int64_t columns = by_row ? values.size(1) : values.elements();
  const int64_t out_columns = scan == Scan::complete ? columns + 1 : columns;

  with_summable_type(check, values.dtype(), [&]<class T>(T) {
    if (out_columns == 0) return;
    const auto scan_row = [&](const Context& threads, int64_t row) {
      T* sums = out.as<T>() + row * out_columns;
      const int64_t zeros = scan == Scan::inclusive ? 0 : 1;
      sums[0] = T{};
      inclusive_scan(check, threads, input.as<T>() + row * columns, out_columns - zeros,
                     sums + zeros);
    };
    if (rows == 1) return scan_row(context, 0);
    for_each_range(context, rows, 2 * columns * sizeof(T), [&](int64_t begin, int64_t end) {
      const SerialContext alone(context.isa());
      for (int64_t row = begin; row < end; ++row) scan_row(alone, row);
    });
  });
}

void segment_sum_csr(const Context& context, int64_t scale, ConstView segments, ConstView values,
                     View out) {
  const Check check("segment_sum_csr");
  check.that(scale >= 0, "batch_size must not be negative, got {}", scale);
  const Contiguous starts = checked_offsets(check, context, "csr_seg", segments,
                                            scale == 0 ? INT64_MAX : values.elements() / scale);
  const int64_t count = segments.size(0) - 1;
  check.output("out", out, values.dtype(), {count});
  const Contiguous input(context, values);

  with_summable_type(check, values.dtype(), [&]<class T>(T) {
    const IndexArray start = starts.indices();
    for_each_segments(context, start, count, scale * sizeof(T), [&](int64_t first, int64_t last) {
      for (int64_t s = first; s < last; ++s) {
        const int64_t begin = start[s] * scale;
        const int64_t end = start[s + 1] * scale;
        std::optional<T> quick;
        if constexpr (std::integral<T>) {
          if (end - begin >= 32)
            quick = ops::sparse::quick_sum(context.isa(), input.as<T>() + begin, end - begin);
        }
        T sum{};
        for (int64_t i = begin; !quick && i < end; ++i) sum = add(check, sum, input.as<T>(), i);
        out.as<T>()[s] = quick.value_or(sum);
      }
    });
  });
}

}  // namespace opsmith

#include "ops/sparse/sum_by_source.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/half.h"
#include "base/prefetch.h"
#include "base/search.h"
#include "ops/common/bytes.h"
#include "ops/common/radix_sort.h"
#include "runtime/scratch.h"

namespace opsmith::ops::sparse {
namespace {

struct Copy {
  int64_t source;
  int64_t piece;
};

// Sums `length` elements of each of the copies, of which there are at least two.
template <class T, class Locate>
void add_copies(const Copy* first, const Copy* last, const Locate& locate, int64_t length, T* out) {
  constexpr bool is_half = sizeof(T) == 2;
  constexpr int64_t block = 256;
  std::conditional_t<is_half, float, T> sums[block];
  for (int64_t start = 0; start < length; start += block) {
    const int64_t count = std::min(block, length - start);
    std::fill_n(sums, count, 0);
    for (const Copy* copy = first; copy != last; ++copy) {
      const T* values = locate(*copy) + start;
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (is_half) {
          sums[i] += to_float(values[i]);
        } else {
          sums[i] += values[i];
        }
      }
    }
    if constexpr (is_half) {
      for (int64_t i = 0; i < count; ++i) out[start + i] = from_float<T>(sums[i]);
    } else {
      std::copy_n(sums, count, out + start);
    }
  }
}

template <class T>
void sum_sorted(const Context& context, const Copy* copies, const ConstView& gradient,
                Pieces gradient_pieces, const View& out, Pieces out_pieces) {
  const int64_t width = with_trailing({}, out).product();
  const int64_t count = gradient_pieces.count;
  const auto locate = [&](const Copy& copy) {
    return gradient.as<T>() + gradient_pieces.start(copy.piece) * width;
  };
  const int64_t piece_cost = (gradient.bytes() + out.bytes()) / out_pieces.count;
  const int64_t prefetched = std::min<int64_t>(gradient.bytes() / std::max<int64_t>(count, 1), 512);
  for_each_range(context, out_pieces.count, piece_cost, [&](int64_t begin, int64_t end) {
    int64_t next = first_position(0, count, [&](int64_t i) { return copies[i].source >= begin; });
    for (int64_t source = begin; source < end; ++source) {
      const int64_t first = next;
      for (; next < count && copies[next].source == source; ++next) {
        if (next + 8 < count) prefetch(locate(copies[next + 8]), prefetched);
      }
      T* target = out.as<T>() + out_pieces.start(source) * width;
      const int64_t length = (out_pieces.start(source + 1) - out_pieces.start(source)) * width;
      if (next == first) {
        std::memset(target, 0, length * sizeof(T));
      } else if (next == first + 1) {
        std::memcpy(target, locate(copies[first]), length * sizeof(T));
      } else {
        add_copies(copies + first, copies + next, locate, length, target);
      }
    }
  });
}

}  // namespace

void sum_by_source(const Check& check, const Context& context, IndexArray sources,
                   const ConstView& gradient, Pieces gradient_pieces, const View& out,
                   Pieces out_pieces) {
  const DType dtype = gradient.dtype();
  check.that(is_kernel_float(dtype) || dtype == DType::float64,
             "a gradient must be float16, bfloat16, float32 or float64, got {}", dtype);
  const int64_t count = gradient_pieces.count;
  check.that(count <= std::numeric_limits<uint32_t>::max(), "{} indices are too many", count);
  if (out_pieces.count == 0 || out.elements() == 0) return;

  Scratch scratch(2 * count * static_cast<int64_t>(sizeof(Copy)));
  SortBuffers<Copy> copies{scratch.take<Copy>(count), scratch.take<Copy>(count), count};
  for (int64_t i = 0; i < count; ++i) copies.entries[i] = {sources[i], i};
  radix_sort(context, sort_workers_for(context, count), copies,
             static_cast<int>(std::bit_width(static_cast<uint64_t>(out_pieces.count - 1))),
             [](const Copy& copy) { return copy.source; });

  const auto sum = [&]<class T>(T) {
    sum_sorted<T>(context, copies.entries, gradient, gradient_pieces, out, out_pieces);
  };
  dtype == DType::float64 ? sum(double{}) : with_float_type(dtype, sum);
}

}  // namespace opsmith::ops::sparse

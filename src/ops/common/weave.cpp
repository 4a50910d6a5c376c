#include "ops/common/weave.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "base/arithmetic.h"
#include "ops/common/zip.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

using Loop = LoopNest::Loop;
// Long rows are shared among threads in pieces of about this size.
constexpr int64_t piece_bytes = 8 << 10;

struct Weave {
  int count;                    ///< Of rows.
  std::array<int64_t, 4> rows;  ///< Where each starts, on the side that keeps them apart.
  int64_t row_bytes;
  LoopNest others;
};

std::optional<Weave> find_weave(LoopNest nest, int64_t bytes, int woven) {
  const int apart = 1 - woven;
  const auto take = [&](int side, int64_t stride) {
    for (int i = 0; i < nest.rank; ++i) {
      if (nest.loops[i].strides[side] != stride) continue;
      std::rotate(nest.loops.begin(), nest.loops.begin() + i, nest.loops.begin() + i + 1);
      const Loop found = nest.loops[0];
      nest.drop_innermost();
      return found;
    }
    return Loop{};
  };
  const Loop along = take(apart, bytes);
  const int count = along.strides[woven] == 2 * bytes ? 2 : 4;
  if (along.size * bytes < 16 || along.strides[woven] != count * bytes) return {};
  const Loop low = take(woven, bytes), high = low.size < count ? take(woven, 2 * bytes) : Loop{};
  if (low.size * high.size != count || low.size == 1) return {};
  Weave weave{count, {}, along.size * bytes, nest};
  for (int r = 0; r < count; ++r)
    weave.rows[r] = r % low.size * low.strides[apart] + r / low.size * high.strides[apart];
  return weave;
}

/// Bytes [first, last) of each row, for each turn of `loop`.
template <class T, int count, bool interleave>
void copy_rows(std::array<int64_t, 4> rows, int64_t first, int64_t last, Loop loop,
               const std::byte* from, std::byte* to) {
  constexpr int times = std::countr_zero(interleave ? size_t{count} : 16 / sizeof(T));
  for (; loop.size > 0; --loop.size, from += loop.strides[source], to += loop.strides[target]) {
    for (int64_t next = first; next < last; next += 16) {
      const int64_t at = std::min(next, last - 16);  // The last may overlap the one before.
      const auto place = [&](bool woven, int64_t r) OPSMITH_INLINE_LAMBDA {
        return woven ? count * at + 16 * r : rows[r] + at;
      };
      zip_rows<T, count, times>(
          [&](int r) OPSMITH_INLINE_LAMBDA { return from + place(!interleave, r); },
          [&](int r) OPSMITH_INLINE_LAMBDA { return to + place(interleave, r); });
    }
  }
}

template <class T>
auto* copier_of(int count, bool interleave) {
  if (count == 2) return interleave ? copy_rows<T, 2, true> : copy_rows<T, 2, false>;
  return interleave ? copy_rows<T, 4, true> : copy_rows<T, 4, false>;
}

}  // namespace

bool copy_if_woven(const Context& context, const LoopNest& nest, int64_t bytes,
                   const std::byte* from, std::byte* to) {
  if (bytes != 1 && bytes != 2 && bytes != 4) return false;
  std::optional<Weave> weave = find_weave(nest, bytes, target);
  const bool interleave = weave.has_value();
  if (!weave) weave = find_weave(nest, bytes, source);
  if (!weave) return false;

  const auto copy = bytes == 1   ? copier_of<uint8_t>(weave->count, interleave)
                    : bytes == 2 ? copier_of<uint16_t>(weave->count, interleave)
                                 : copier_of<uint32_t>(weave->count, interleave);
  const int64_t pieces = divide_up(weave->row_bytes, piece_bytes);
  const int64_t cost = 3 * weave->row_bytes / pieces * weave->count;
  const auto start = [&](int64_t piece) {
    return bytes * part_start(weave->row_bytes / bytes, pieces, piece);
  };
  for_each_share(context, weave->others.turns(0) * pieces, cost, [&](int64_t begin, int64_t end) {
    for (Loop run; begin < end; begin += run.size) {
      run = weave->others.loops[0];
      run.size = pieces > 1 ? 1 : std::min(run.size - begin % run.size, end - begin);
      const auto at = weave->others.offsets(0, begin / pieces);
      copy(weave->rows, start(begin % pieces), start(begin % pieces + 1), run, from + at[source],
           to + at[target]);
    }
  });
  return true;
}

}  // namespace opsmith

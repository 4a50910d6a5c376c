// Copying between any two layouts, by tiles of the two loops along which each is densest.

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "base/unaligned.h"
#include "ops/common/contiguous.h"
#include "ops/common/weave.h"
#include "ops/common/zip.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

using Loop = LoopNest::Loop;
constexpr int64_t tile_bytes = 16 << 10;

struct Tile {
  const std::byte* from;
  std::byte* to;
  Loop inner;
  Loop outer;

  Tile part(int64_t first_inner, int64_t inners, int64_t first_outer, int64_t outers) const {
    return {from + first_inner * inner.strides[source] + first_outer * outer.strides[source],
            to + first_inner * inner.strides[target] + first_outer * outer.strides[target],
            {inners, inner.strides},
            {outers, outer.strides}};
  }
};

/// `known` is the size of an element, or zero to take it from `bytes`.
template <int64_t known>
void copy_singly(Tile tile, int64_t bytes) {
  if (known != 0) bytes = known;
  if (tile.inner.size < 8 && tile.outer.size > tile.inner.size) std::swap(tile.inner, tile.outer);
  const int64_t count = tile.inner.size;
  const int64_t from_step = tile.inner.strides[source];
  const int64_t to_step = tile.inner.strides[target];
  for (int64_t o = 0; o < tile.outer.size; ++o) {
    const std::byte* __restrict from = tile.from + o * tile.outer.strides[source];
    std::byte* __restrict to = tile.to + o * tile.outer.strides[target];
    if (known != 0 && from_step == 0 && to_step == known) {
      for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * known, from, known);
    } else {
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(to + i * to_step, from + i * from_step, bytes);
    }
  }
}

/// For a target whose rows are shorter than a square's and have no gaps, such as pixels of three
/// colours. Each store runs into the following rows, which the later stores then replace.
template <class T>
void copy_to_short_rows(const Tile tile) {
  constexpr int side = 16 / sizeof(T);
  int64_t o = 0;
  for (; o + 2 * int64_t{side} <= tile.outer.size; o += side) {
    const Tile square = tile.part(0, side, o, side);
    zip_rows<T, side, std::countr_zero(unsigned{side})>(
        [&](int r) OPSMITH_INLINE_LAMBDA {
          return square.from + (r < tile.inner.size ? r : 0) * tile.inner.strides[source];
        },
        [&](int r) OPSMITH_INLINE_LAMBDA { return square.to + r * tile.outer.strides[target]; });
  }
  copy_singly<sizeof(T)>(tile.part(0, tile.inner.size, o, tile.outer.size - o), sizeof(T));
}

template <class T>
void copy_in_squares(const Tile tile, int64_t bytes) {
  if (tile.inner.strides[target] != bytes || tile.outer.strides[source] != bytes)
    return copy_singly<sizeof(T)>(tile, bytes);
  constexpr int side = 16 / sizeof(T);
  if (tile.inner.size < side && tile.outer.strides[target] == tile.inner.size * bytes)
    return copy_to_short_rows<T>(tile);
  const int64_t inners = tile.inner.size / side * side;
  const int64_t outers = tile.outer.size / side * side;
  for (int64_t o = 0; o < outers; o += side) {
    for (int64_t i = 0; i < inners; i += side) {
      const Tile square = tile.part(i, side, o, side);
      zip_rows<T, side, std::countr_zero(unsigned{side})>(
          [&](int r) OPSMITH_INLINE_LAMBDA { return square.from + r * tile.inner.strides[source]; },
          [&](int r) OPSMITH_INLINE_LAMBDA { return square.to + r * tile.outer.strides[target]; });
    }
  }
  if (inners < tile.inner.size)
    copy_singly<sizeof(T)>(tile.part(inners, tile.inner.size - inners, 0, outers), bytes);
  if (outers < tile.outer.size)
    copy_singly<sizeof(T)>(tile.part(0, tile.inner.size, outers, tile.outer.size - outers), bytes);
}

auto* copier_of(int64_t bytes) {
  switch (bytes) {
    case 1:
      return copy_in_squares<uint8_t>;
    case 2:
      return copy_in_squares<uint16_t>;
    case 3:
      return copy_singly<3>;
    case 4:
      return copy_in_squares<uint32_t>;
    case 8:
      return copy_in_squares<uint64_t>;
    case 12:
      return copy_singly<12>;
    case 16:
      return copy_singly<16>;
    default:
      return copy_singly<0>;
  }
}

}  // namespace

void copy_elements(const Context& context, const ConstView& from, const View& to) {
  if (from.elements() == 0) return;
  LoopNest nest({{to, from}});
  auto& loops = nest.loops;
  int64_t bytes = size_of(from.dtype());
  if (loops[0].strides[target] == bytes && loops[0].strides[source] == bytes) {
    bytes *= loops[0].size;
    nest.drop_innermost();
  }
  const Tile whole{from.as<std::byte>(), to.as<std::byte>(), {}, {}};
  if (bytes > tile_bytes) {
    return for_each_share(context, nest.turns(0) * bytes, 2, [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const auto at = nest.offsets(0, begin / bytes);
        const int64_t within = begin % bytes;
        const int64_t count = std::min(end - begin, bytes - within);
        std::memcpy(whole.to + at[target] + within, whole.from + at[source] + within, count);
        begin += count;
      }
    });
  }
  if (copy_if_woven(context, nest, bytes, whole.from, whole.to)) return;
  const auto read_step = [](const Loop& loop) { return std::abs(loop.strides[source]); };
  for (int i = 2; i < nest.rank; ++i) {
    if (read_step(loops[i]) != 0 && read_step(loops[i]) < read_step(loops[1]))
      std::swap(loops[i], loops[1]);
  }
  // A transposition's tile is about square. Any other runs along its inner loop.
  const int64_t area = tile_bytes / bytes;
  const bool crossed = read_step(loops[1]) < read_step(loops[0]);
  const int64_t outers =
      std::clamp<int64_t>(area / std::min(loops[0].size, crossed ? 64 : area), 1, loops[1].size);
  const int64_t inners = std::min(area / outers, loops[0].size);
  const int64_t across = divide_up(loops[0].size, inners);
  const int64_t tiles = across * divide_up(loops[1].size, outers);
  const auto copy = copier_of(bytes);
  for_each_share(
      context, nest.turns(2) * tiles, 3 * inners * outers * bytes, [&](int64_t begin, int64_t end) {
        for (int64_t number = begin; number < end; ++number) {
          if (tiles == 1) {
            // Small planes step along the next loop, without a division each.
            const auto at = nest.offsets(2, number);
            Tile plane{whole.from + at[source], whole.to + at[target], loops[0], loops[1]};
            copy(plane, bytes);
            for (int64_t turn = number % loops[2].size + 1;
                 turn < loops[2].size && number + 1 < end; ++turn, ++number) {
              plane.from += loops[2].strides[source];
              plane.to += loops[2].strides[target];
              copy(plane, bytes);
            }
            continue;
          }
          const auto at = nest.offsets(2, number / tiles);
          const int64_t i = number % across * inners;
          const int64_t o = number % tiles / across * outers;
          const Tile plane{whole.from + at[source], whole.to + at[target], loops[0], loops[1]};
          copy(plane.part(i, std::min(inners, loops[0].size - i), o,
                          std::min(outers, loops[1].size - o)),
               bytes);
        }
      });
}

}  // namespace opsmith

#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/row_sum.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// The table rows that a run of bags names, as terms for `sum_tile`.
template <class V, class Decoder>
class BagTerms {
 public:
  /// There must be a bag.
  OPSMITH_INLINE BagTerms(const Rows& table, const Decoder& decoder, const Bags& bags)
      : table_(table),
        decoder_(decoder),
        ids_(bags.ids),
        scales_(bags.scales),
        distance_(prefetch_distance(Decoder::bytes(table.width))),
        end_(bags.start(bags.last)) {
    const int64_t begin = bags.start(bags.first);
    for (int64_t i = begin; i < end_ && i < begin + distance_; ++i) {
      prefetch(table_.at(ids_[i]), Decoder::header_bytes + Decoder::bytes(table.width));
    }
  }

  OPSMITH_INLINE int64_t width() const { return table_.width; }
  OPSMITH_INLINE void prefetch_ahead(int64_t i, int64_t column, int64_t columns) const {
    // As an integer, since the address of an unchecked id may wrap around.
    const auto row =
        reinterpret_cast<uintptr_t>(table_.at(ids_[i + distance_ < end_ ? i + distance_ : i]));
    prefetch(reinterpret_cast<const void*>(row + Decoder::bytes(column)),
             Decoder::header_bytes + Decoder::bytes(columns));
  }
  template <class Add>
  OPSMITH_INLINE void visit(int64_t i, int64_t column, const Add& add) const {
    const int64_t row = row_of(ids_[i], table_.count);
    if (row == no_row) return;
    const std::byte* header = table_.at(row);
    decoder_.open(header, header + Decoder::header_bytes + Decoder::bytes(column),
                  [&](const auto& load)
                      OPSMITH_INLINE_LAMBDA { add(load, V::splat(scales_ ? scales_[i] : 1.0F)); });
  }

 private:
  Rows table_;
  Decoder decoder_;
  IndexArray ids_;
  const float* scales_;
  int64_t distance_;
  int64_t end_;
};

/// Rounds sums to a 16-bit output. It is apart from the tiles, which would each hold a copy of both
/// conversions for every vector.
template <class V>
[[gnu::noinline]] void store_narrow_sums(const float* sums, int64_t count, DType dtype,
                                         std::byte* out) {
  const auto store = [&]<class Out>(Out* to) OPSMITH_INLINE_LAMBDA {
    simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(to + i, V::load(sums + i), rest...);
    });
  };
  dtype == DType::float16 ? store(reinterpret_cast<Float16*>(out))
                          : store(reinterpret_cast<BFloat16*>(out));
}

/// Pools some columns of ids [begin, end) into `row`, which is a row of `out`.
template <class V, int vectors>
OPSMITH_INLINE void pool_tile(const auto& terms, int64_t begin, int64_t end, float factor,
                              int64_t column, int64_t end_column, const Rows& out, std::byte* row) {
  sum_tile<V, vectors>(
      terms, begin, end, column, end_column, [&](const auto& for_each) OPSMITH_INLINE_LAMBDA {
        const auto scale = V::splat(factor);
        if (out.streamed) {
          return for_each([&](auto sum, int64_t at, auto...) OPSMITH_INLINE_LAMBDA {
            V::stream(reinterpret_cast<float*>(row) + at, V::mul(sum, scale));
          });
        }
        // The tile's last vector may begin before its first column.
        alignas(64) float sums[(tile_vectors<V> + 1) * simd::max_lanes];
        const bool narrow = out.dtype != DType::float32;
        float* to = narrow ? sums + simd::max_lanes : reinterpret_cast<float*>(row) + column;
        for_each([&](auto sum, int64_t at, auto... count) OPSMITH_INLINE_LAMBDA {
          V::store(to + (at - column), V::mul(sum, scale), count...);
        });
        if (narrow) store_narrow_sums<V>(to, end_column - column, out.dtype, row + 2 * column);
      });
}

/// Pools the last tile of each bag, from `column` on. The first bag goes to `first_row`.
template <class V, class Decoder, int vectors>
void pool_last_tiles(const BagTerms<V, Decoder>& given_terms, const Bags& given_bags,
                     int64_t column, const Rows& given_out, std::byte* first_row) {
  // These are copies, so that stores to the output cannot alias them.
  const BagTerms<V, Decoder> terms = given_terms;
  const Bags bags = given_bags;
  const Rows out = given_out;
  std::byte* row = first_row;
  for (int64_t bag = bags.first, begin = bags.start(bag); bag < bags.last;
       ++bag, row += out.stride) {
    const int64_t end = bags.start(bag + 1);
    pool_tile<V, vectors>(terms, begin, end, bags.bag_scale(end - begin), column, terms.width(),
                          out, row);
    begin = end;
  }
}

/// A row that fits one tile has a loop of its own for each size. A wider one goes through whole
/// tiles here, and calls that loop for what is left of each bag.
template <class V, class Decoder>
[[gnu::noinline]] void pool_decoded(const Rows table, const Decoder decoder, const Bags bags,
                                    const Rows out) {
  const BagTerms<V, Decoder> terms(table, decoder, bags);
  const auto pool_last = with_last_tile<V>(
      table.width, []<int vectors>() { return &pool_last_tiles<V, Decoder, vectors>; });
  const BagTerms<V, Decoder> shared_terms = terms;
  const Rows shared_out = out;
  if (table.width <= tile_width<V>()) {
    pool_last(shared_terms, Bags(bags), 0, shared_out, out.data);
  } else {
    Bags one = bags;
    for (int64_t bag = bags.first, begin = bags.start(bag); bag < bags.last; ++bag) {
      const int64_t end = bags.start(bag + 1);
      const float factor = bags.bag_scale(end - begin);
      std::byte* row = out.at(bag - bags.first);
      int64_t column = 0;
      for (; column + tile_width<V>() <= table.width; column += tile_width<V>())
        pool_tile<V, tile_vectors<V>>(terms, begin, end, factor, column, column + tile_width<V>(),
                                      out, row);
      begin = end;
      if (column == table.width) continue;
      one.first = bag;
      one.last = bag + 1;
      pool_last(shared_terms, one, column, shared_out, row);
    }
  }
  if (out.streamed) V::finish_streams();
}

}  // namespace opsmith::OPSMITH_TARGET

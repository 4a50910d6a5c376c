#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/row_sum.h"

namespace opsmith::OPSMITH_TARGET {

/// The table rows that a run of bags names, as terms for `sum_rows`.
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

  OPSMITH_INLINE void prefetch_ahead(int64_t i, int64_t column, int64_t columns) const {
    // As an integer, since the address of an unchecked id may wrap around.
    const auto row =
        reinterpret_cast<uintptr_t>(table_.at(ids_[i + distance_ < end_ ? i + distance_ : i]));
    prefetch(reinterpret_cast<const void*>(row + Decoder::bytes(column)),
             Decoder::header_bytes + Decoder::bytes(columns));
  }
  template <class Add>
  OPSMITH_INLINE void visit(int64_t i, const Add& add) const {
    const int64_t row = row_of(ids_[i], table_.count);
    if (row == no_row) return;
    const std::byte* header = table_.at(row);
    decoder_.open(header, header + Decoder::header_bytes,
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

// Arguments are copies, so that stores to `out` cannot alias them.
template <class V, class Decoder, int last_tile>
[[gnu::noinline]] void pool_bags(const Rows table, const Decoder decoder, const Bags bags,
                                 const Rows out) {
  const BagTerms<V, Decoder> terms(table, decoder, bags);
  int64_t begin = bags.start(bags.first);
  for (int64_t bag = bags.first; bag < bags.last; ++bag) {
    const int64_t end = bags.start(bag + 1);
    const auto scale = V::splat(bags.bag_scale(end - begin));
    sum_rows<V, last_tile>(
        terms, begin, end, table.width, [&](const auto& for_each) OPSMITH_INLINE_LAMBDA {
          if (out.streamed) {
            return for_each([&](auto sum, int64_t column, auto...) OPSMITH_INLINE_LAMBDA {
              V::stream(out.at<float>(bag - bags.first) + column, V::mul(sum, scale));
            });
          }
          with_float_type(out.dtype, [&]<class Out>(Out) OPSMITH_INLINE_LAMBDA {
            Out* row = out.at<Out>(bag - bags.first);
            for_each([&](auto sum, int64_t column, auto... count) OPSMITH_INLINE_LAMBDA {
              V::store(row + column, V::mul(sum, scale), count...);
            });
          });
        });
    begin = end;
  }
  if (out.streamed) V::finish_streams();
}

template <class V, class Decoder>
void pool_decoded(const Rows& table, const Decoder& decoder, const Bags& bags, const Rows& out) {
  with_last_tile<V>(table.width, [&](auto last_tile) {
    pool_bags<V, Decoder, last_tile>(table, decoder, bags, out);
  });
}

}  // namespace opsmith::OPSMITH_TARGET

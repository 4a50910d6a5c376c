#include <algorithm>
#include <array>
#include <cstring>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "opsmith/sparse.h"

namespace opsmith {
namespace {

/// The bags of one feature in one request, which stay together.
struct AdPiece {
  int64_t feature;
  int64_t ads;
  int64_t first_ad;
  int64_t input_bag;
};

class AdPieces {
 public:
  AdPieces(const Check& check, const Context& context, const AdBatch& batch)
      : offsets_(
            checked_offsets(check, context, "batch_offsets", batch.request_offsets, batch.ads)),
        broadcast_(batch.broadcast) {
    const IndexArray starts = offsets_.indices();
    check.that(starts[0] == 0 && starts[requests()] == batch.ads,
               "batch_offsets must run from 0 to num_ads_in_batch, {}, but run from {} to {}",
               batch.ads, starts[0], starts[requests()]);
  }

  int64_t requests() const { return offsets_.size(0) - 1; }
  /// How many bags the input has for each feature.
  int64_t input_bags() const { return broadcast_ ? requests() : offsets_.indices()[requests()]; }

  AdPiece at(int64_t features, int64_t feature, int64_t request) const {
    const int64_t first = offsets_.indices()[request],
                  ads = offsets_.indices()[request + 1] - first;
    return {feature, ads, first,
            broadcast_ ? request * features + feature : first * features + feature * ads};
  }

  /// Calls `body(piece)` for each. A task takes a few requests with all their features, so it reads
  /// one stretch of the input, and writes a stretch of the output for each feature.
  void for_each(const Context& context, int64_t features, int64_t bytes, const auto& body) const {
    constexpr int64_t block = 8;
    const int64_t blocks = divide_up(requests(), block), count = blocks * features;
    if (count == 0) return;
    for_each_range(
        context, count, 2 * bytes / count + 16 * block, [&](int64_t first, int64_t last) {
          for (int64_t i = first; i < last; ++i) {
            const int64_t begin = i / features * block, end = std::min(begin + block, requests());
            for (int64_t request = begin; request < end; ++request)
              body(at(features, i % features, request));
          }
        });
  }

 private:
  Contiguous offsets_;
  bool broadcast_;
};

/// Writes `copies` of a run of bytes, one after another.
void repeat_bytes(std::byte* to, const std::byte* from, int64_t bytes, int64_t copies) {
  if (bytes == 0 || copies == 0) return;
  std::memcpy(to, from, bytes);
  for (int64_t done = bytes, total = bytes * copies; done < total; done *= 2)
    std::memcpy(to + done, to, std::min(done, total - done));
}

template <class T>
void fill_with(std::byte* to, const std::byte* from, int64_t count) {
  std::fill_n(reinterpret_cast<T*>(to), count, *reinterpret_cast<const T*>(from));
}

}  // namespace

void reorder_ad_lengths(const Context& context, ConstView lengths, const AdBatch& batch, View out) {
  const Check check("reorder_batched_ad_lengths");
  const AdPieces pieces(check, context, batch);
  check.rank("cat_ad_lengths", lengths, 1);
  check.rank("out", out, 2);
  const int64_t features = out.size(0), size = size_of(lengths.dtype());
  check.that(lengths.size(0) == features * pieces.input_bags(),
             "cat_ad_lengths has {} entries, which is not {} for each feature", lengths.size(0),
             pieces.input_bags());
  check.that(out.size(1) >= batch.ads, "max_batch_size is {}, but there are {} ads", out.size(1),
             batch.ads);
  check.output("out", out, lengths.dtype(), out.shape());
  if (out.size(1) > batch.ads) zero_bytes(context, out, 0, out.bytes());
  const Contiguous input(context, lengths);
  pieces.for_each(context, features, out.bytes(), [&](const AdPiece& piece) {
    if (piece.ads == 0) return;
    std::byte* to = out.as<std::byte>() + (piece.feature * out.size(1) + piece.first_ad) * size;
    const std::byte* from = input.as<std::byte>() + piece.input_bag * size;
    if (!batch.broadcast) {
      // Both sides jump from piece to piece, so ask for those of a later feature.
      constexpr int64_t lead = 4;
      prefetch(from + lead * piece.ads * size, std::min(piece.ads * size, 4 * cache_line));
      prefetch(to + lead * out.size(1) * size, std::min(piece.ads * size, 4 * cache_line));
      return void(std::memcpy(to, from, piece.ads * size));
    }
    if (size == 4) return fill_with<uint32_t>(to, from, piece.ads);
    if (size == 8) return fill_with<uint64_t>(to, from, piece.ads);
    repeat_bytes(to, from, size, piece.ads);
  });
}

void reorder_ad_indices(const Context& context, ConstView offsets, ConstView ids,
                        ConstView reordered_offsets, const AdBatch& batch, View out) {
  const Check check("reorder_batched_ad_indices");
  const AdPieces pieces(check, context, batch);
  check.index_vector("cat_ad_offsets", offsets);
  check.index_vector("reordered_cat_ad_offsets", reordered_offsets);
  check.rank("cat_ad_indices", ids, 1);
  check.output("out", out, ids.dtype(), {out.elements()});
  check.that(reordered_offsets.size(0) > 0, "reordered_cat_ad_offsets must not be empty");
  const int64_t features = batch.ads > 0 ? (reordered_offsets.size(0) - 1) / batch.ads : 0;
  const int64_t bags = features * batch.ads, needed = features * pieces.input_bags() + 1;
  check.that(batch.ads == 0 || offsets.size(0) == needed,
             "cat_ad_offsets must have {} entries, got {}", needed, offsets.size(0));
  const Contiguous given(context, offsets), reordered(context, reordered_offsets),
      input(context, ids);
  const IndexArray starts = given.indices(), places = reordered.indices();
  const int64_t size = size_of(ids.dtype()), room = out.size(0), available = ids.size(0);
  check.that(places[0] == 0 && below(places[bags], room + 1),
             "reordered_cat_ad_offsets must run from 0 to at most {}, but run from {} to {}", room,
             places[0], places[bags]);

  // Only the offsets at the pieces' ends are read, so they are checked here and not in a pass of
  // their own.
  const auto extent_of = [&](const AdPiece& piece) {
    const int64_t bag = piece.feature * batch.ads + piece.first_ad;
    return std::array{starts[piece.input_bag],
                      starts[piece.input_bag + (batch.broadcast ? 1 : piece.ads)], places[bag],
                      places[bag + piece.ads]};
  };
  pieces.for_each(context, features, out.bytes(), [&](const AdPiece& piece) {
    const auto [begin, end, place, place_end] = extent_of(piece);
    check.that(begin >= 0 && begin <= end && end <= available,
               "cat_ad_offsets must ascend within the {} ids, but go from {} to {} at entry {}",
               available, begin, end, piece.input_bag);
    const int64_t copies = batch.broadcast ? piece.ads : 1;
    check.that(place >= 0 && place <= place_end && place_end <= room &&
                   place_end - place == (end - begin) * copies,
               "reordered_cat_ad_offsets go from {} to {} for ads {} to {} of feature {}, which "
               "have {} ids",
               place, place_end, piece.first_ad, piece.first_ad + piece.ads, piece.feature,
               (end - begin) * copies);
    // The request's next feature follows in the input, and is read a few pieces from now.
    prefetch(input.as<std::byte>() + end * size, std::min((end - begin) * size, 16 * cache_line));
    repeat_bytes(out.as<std::byte>() + place * size, input.as<std::byte>() + begin * size,
                 (end - begin) * size, copies);
  });
  zero_bytes(context, out, places[bags] * size, out.bytes());
}

}  // namespace opsmith

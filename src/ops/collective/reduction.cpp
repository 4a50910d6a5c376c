#include "ops/collective/reduction.h"

namespace opsmith::ops::collective {

// With shares a rank reads two messages' worth and not one per rank, but it waits twice.
Reduction::Reduction(Link& link, const Wire& wire, int64_t elements)
    : link_(link),
      wire_(wire),
      shares_(wire.compressed() || (link.size() - 2) * elements > 16 << 10) {}

void Reduction::post(const Rows& out, int64_t column) {
  link_.post(Link::data);
  posted_.push_back({out, Tiles::of(out, column)});
  if (posted_.size() > 1) sum_oldest();
}

void Reduction::finish() {
  while (!posted_.empty()) sum_oldest();
  while (!summed_.empty()) gather_oldest();
}

void Reduction::sum_oldest() {
  const Block block = posted_.front();
  posted_.pop_front();
  const Messages all = link_.receive(Link::data);
  if (!shares_)
    return wire_.sum_into(block.tiles, {all.first, all.stride, link_.size()}, block.out);
  const Tiles own = block.tiles.share(link_.size(), link_.rank());
  wire_.sum(own, {all.first + own.first * wire_.term_tile_bytes(), all.stride, link_.size()},
            link_.outgoing(Link::sums));
  link_.post(Link::sums);
  summed_.push_back(block);
  if (summed_.size() > 1) gather_oldest();
}

void Reduction::gather_oldest() {
  const Block block = summed_.front();
  summed_.pop_front();
  const Messages all = link_.receive(Link::sums);
  for (int rank = 0; rank < link_.size(); ++rank)
    wire_.decode(block.tiles.share(link_.size(), rank), all.from(rank), block.out);
}

}  // namespace opsmith::ops::collective

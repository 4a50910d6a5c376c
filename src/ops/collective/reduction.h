#pragma once

// An all-reduce of a matrix, block by block. Each block is summed after the next one has been
// posted, by when the other ranks have most likely posted theirs, so nobody waits until the end.

#include <deque>

#include "ops/collective/link.h"
#include "ops/collective/wire.h"

namespace opsmith::ops::collective {

class Reduction {
 public:
  /// `elements` is the size of the whole matrix.
  Reduction(Link& link, const Wire& wire, int64_t elements);

  /// Posts the outgoing data, which holds this rank's terms for that block of the output.
  void post(const Rows& out, int64_t column);
  void finish();

 private:
  struct Block {
    Rows out;
    Tiles tiles;
  };
  void sum_oldest();
  void gather_oldest();

  Link& link_;
  const Wire& wire_;
  /// Whether each rank sums only a share, and they then exchange those.
  bool shares_;
  std::deque<Block> posted_;
  std::deque<Block> summed_;
};

}  // namespace opsmith::ops::collective

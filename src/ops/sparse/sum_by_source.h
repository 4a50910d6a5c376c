#pragma once

// The gradient of a gather: each source piece gets the sum of the pieces that were copied from it.

#include <cstdint>

#include "base/check.h"
#include "base/index_array.h"
#include "opsmith/context.h"

namespace opsmith::ops::sparse {

/// Consecutive pieces of an array's rows. Without `starts`, each row is a piece.
struct Pieces {
  int64_t count;
  const int64_t* starts = nullptr;

  int64_t start(int64_t piece) const { return starts != nullptr ? starts[piece] : piece; }
};

/// Piece s of `out` becomes the sum, in order, of the pieces i of `gradient` with sources[i] == s.
/// Both arrays are contiguous. 16-bit floats are summed in float32 and rounded once.
void sum_by_source(const Check& check, const Context& context, IndexArray sources,
                   const ConstView& gradient, Pieces gradient_pieces, const View& out,
                   Pieces out_pieces);

}  // namespace opsmith::ops::sparse

#pragma once

#include <memory>

#include "opsmith/collective.h"

namespace opsmith {

/// The processes that share a model, as one of them sees them. Derive from it to use a transport of
/// your own. Every rank must get the same bits from a sum.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Replaces contiguous float32 or int64 with its sum over the ranks.
  virtual void all_reduce(const Context& context, View data) = 0;
  /// The sum over the ranks of `linear`, for float32 `x` and contiguous float32 `out`.
  virtual void linear_all_reduce(const Context& context, ConstView x, ConstView packed_weights,
                                 View out, const LinearOptions& options);
};

/// The ranks of one host, whose products are fused with their sums.
std::shared_ptr<Ranks> ranks_of(std::shared_ptr<Communicator> communicator);

}  // namespace opsmith

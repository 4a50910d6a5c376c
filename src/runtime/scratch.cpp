#include "runtime/scratch.h"

#include <algorithm>
#include <utility>

namespace opsmith {
namespace {

constexpr int64_t most_kept = int64_t{256} << 20;

// Moved out while in use, so a nested call on the same thread gets memory of its own.
thread_local Buffer kept;

}  // namespace

Scratch::Scratch(int64_t bytes) : buffer_(std::move(kept)) {
  if (buffer_.bytes() >= bytes) return;
  buffer_ = {};
  // Memory that is kept gets headroom, so that batches of varying size settle on one allocation.
  buffer_ = Buffer(std::max(bytes, std::min(bytes + bytes / 8, most_kept)));
}

Scratch::~Scratch() {
  if (buffer_.bytes() > kept.bytes() && buffer_.bytes() <= most_kept) kept = std::move(buffer_);
}

}  // namespace opsmith

#pragma once

// Which keys a token of one sequence sees. Under every rule that is one run of keys, and itself.

#include <algorithm>
#include <cstdint>

#include "opsmith/jagged_attention.h"

namespace opsmith::ops::attention {

struct Range {
  int64_t first = 0;
  int64_t end = 0;

  int64_t count() const { return end - first; }
  bool empty() const { return end <= first; }
  bool overlaps(const Range& other) const { return !within(other).empty(); }
  Range within(const Range& other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  /// The least range that holds both.
  Range joined(const Range& other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(first, other.first), std::max(end, other.end)};
  }
  bool operator==(const Range&) const = default;
};

/// HSTU's rule, of which plain and causal attention are the cases with no other settings.
///
/// It is stated in positions. The contextual tokens share position 0, the history counts on from
/// there, and the candidates share the position after the history's last.
class Visibility {
 public:
  /// Settings past the length mean the same as the length, and cutting them prevents overflow.
  Visibility(int64_t length, int64_t candidates, const HstuOptions& options)
      : length_(length),
        shift_(std::clamp<int64_t>(options.contextual_seq_len - 1, 0, length)),
        last_(length - shift_ - candidates),
        window_(options.max_attn_len == 0 ? length : std::min(options.max_attn_len, length)),
        unlimited_from_(options.min_full_attn_seq_len == 0
                            ? length
                            : last_ - std::min(options.min_full_attn_seq_len, length)),
        contextual_(options.contextual_seq_len > 0),
        causal_(options.causal) {}

  bool causal() const { return causal_; }

  /// The run is never empty. It holds the token itself, unless that lies past its end.
  Range run_of(int64_t token) const {
    if (last_ <= 0) return {token, token + 1};
    const int64_t position = std::clamp<int64_t>(token - shift_, 0, last_);
    const int64_t reach = position >= unlimited_from_ ? length_ : window_;
    Range run{start_of(position - reach),
              start_of(causal_ || position == last_ ? position : position + reach + 1)};
    if (contextual_ && position == 0) run.end = std::max(run.end, start_of(last_));
    if (run.end == token) ++run.end;
    return run;
  }

 private:
  /// The first token whose position is at least this.
  int64_t start_of(int64_t position) const {
    return position <= 0 ? 0 : position > last_ ? length_ : position + shift_;
  }

  int64_t length_;
  int64_t shift_;  ///< How far a history token's position is behind its number.
  int64_t last_;   ///< The candidates' position.
  int64_t window_;
  int64_t unlimited_from_;  ///< The first position that the window does not apply to.
  bool contextual_;
  bool causal_;
};

}  // namespace opsmith::ops::attention

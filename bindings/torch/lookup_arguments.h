#pragma once

// Arguments that the training and the serving lookups share.

#include <algorithm>
#include <string_view>

#include "bridge.h"
#include "opsmith/embedding.h"

namespace opsmith::bindings {

inline BoundsCheck parse_bounds_check(const Check& check, std::string_view text) {
  return choose<BoundsCheck>(check, "bounds_check", text,
                             {{"fatal", BoundsCheck::fatal},
                              {"warning", BoundsCheck::warning},
                              {"ignore", BoundsCheck::ignore}});
}

inline Pooling parse_pooling(const Check& check, std::string_view text) {
  return choose<Pooling>(check, "pooling", text,
                         {{"sum", Pooling::sum}, {"mean", Pooling::mean}, {"none", Pooling::none}});
}

/// Removes and returns the first of some words that are joined with dots. They travel that way
/// because a list of strings costs half a microsecond per entry to unbox.
inline std::string_view take_word(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find('.'));
  words.remove_prefix(std::min(word.size() + 1, words.size()));
  return word;
}

/// Empty if nothing was repaired.
inline std::string warning_of(const BoundsReport& report, std::string_view when) {
  if (report.violations == 0) return {};
  return format_text("{}. Violations repaired {}: {}.", report.first, when, report.violations);
}

inline void warn_of(const BoundsReport& report) {
  if (report.violations > 0) warn(warning_of(report, "in this call"));
}

}  // namespace opsmith::bindings

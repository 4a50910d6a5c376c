#pragma once

// The plans that a layer keeps between calls, behind a handle.
//
// A call still passes all its arguments, and they are the key. So a plan cannot go stale: if a
// program changes a setting, the bias or the weights, the key differs and the call plans again.

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <type_traits>
#include <variant>
#include <vector>

#include "bridge.h"
#include "opsmith/conv.h"
#include "opsmith/linear.h"

namespace opsmith::bindings {

/// Some of a call's arguments, as words to compare.
class PlanKey {
 public:
  template <class... Values>
  explicit PlanKey(const Values&... values) {
    (add(values), ...);
  }

  bool operator==(const PlanKey& other) const {
    return std::equal(words_.begin(), words_.begin() + size_, other.words_.begin(),
                      other.words_.begin() + other.size_);
  }

 private:
  template <class T>
    requires std::is_scalar_v<T>
  void add(T value) {
    uint64_t word = 0;
    std::memcpy(&word, &value, sizeof value);
    words_.at(size_++) = word;
  }
  template <class T, size_t count>
  void add(const std::array<T, count>& values) {
    for (const T& value : values) add(value);
  }
  /// Only a view's layout counts.
  void add(const ConstView& view);
  void add(const Convolution& convolution);
  void add(const StaticQuantization& quantization);

  std::array<uint64_t, 56> words_;
  size_t size_ = 0;
};

/// A call of a layer with packed weights.
struct LayerArguments {
  ConstView packed;
  ConstView bias;
  PlanKey settings;  ///< Everything else that preparing reads.
  ConstView x;
  View out;
  ConstView residual;
};

using PreparedLayer = std::variant<PreparedLinear, PreparedConvolution>;

/// Runs the call by a plan that `plans` keeps, and makes that first if need be. It returns false,
/// and does nothing, if there is no handle or the call cannot use it.
bool run_kept_plan(const OptionalTensor& plans, const LayerArguments& call,
                   FunctionRef<PreparedLayer()> prepare);

}  // namespace opsmith::bindings

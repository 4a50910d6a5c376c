#pragma once

// What every operator owes its caller's memory, derived from its schema. What it owes autograd is
// in python/opsmith/_contract, because the stable ABI does not show gradients or versions.

#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "bridge.h"

namespace opsmith::bindings {

/// A tensor's position among a call's arguments, and its index if the argument is a list.
struct TensorPlace {
  int argument;
  int index = -1;
};
using TensorVisitor = FunctionRef<void(Tensor&, TensorPlace)>;
/// Shows each tensor of a call to a visitor.
using CallTensors = FunctionRef<void(TensorVisitor)>;

class Contract {
 public:
  Contract() = default;
  /// An argument in `may_be_destination` may be the very same view as one that is written.
  Contract(std::string_view schema, std::initializer_list<std::string_view> may_be_destination);

  bool writes() const { return writes_; }

  /// Replaces each source that overlaps a destination with a copy, so that the kernel reads what
  /// was there before the call. Refuses destinations that overlap themselves or each other.
  void separate(CallTensors tensors) const;

  /// Throws a missing storage or a failed allocation again, under the operator's name. Returns for
  /// any other error.
  void explain(const std::exception& error, CallTensors tensors) const;

 private:
  struct Argument {
    std::string name;
    bool written;
    bool may_be_destination;
  };

  std::string name_of(TensorPlace place) const;

  std::string name_;
  std::vector<Argument> arguments_;
  bool writes_ = false;
};

inline void visit_tensors(const auto& /*not_a_tensor*/, TensorPlace, TensorVisitor) {}

inline void visit_tensors(Tensor& tensor, TensorPlace place, TensorVisitor visit) {
  if (tensor.defined()) visit(tensor, place);
}

template <class T>
void visit_tensors(std::vector<T>& list, TensorPlace place, TensorVisitor visit);

template <class T>
void visit_tensors(std::optional<T>& given, TensorPlace place, TensorVisitor visit) {
  if (given) visit_tensors(*given, place, visit);
}

template <class T>
void visit_tensors(std::vector<T>& list, TensorPlace place, TensorVisitor visit) {
  for (T& each : list) {
    ++place.index;
    visit_tensors(each, place, visit);
  }
}

/// `function`, called under the contract of the one operator that it is bound to.
template <auto function>
struct UnderContract;

template <class Result, class... Parameters, Result (*function)(Parameters...)>
struct UnderContract<function> {
  static Contract& contract() {
    static Contract own;
    return own;
  }

  static Result call(Unboxed<Parameters>&... arguments) {
    const auto tensors = [&]([[maybe_unused]] TensorVisitor visit) {
      [[maybe_unused]] int position = 0;
      (visit_tensors(arguments, {position++}, visit), ...);
    };
    try {
      if (contract().writes()) contract().separate(tensors);
      return function(arguments...);
    } catch (const std::exception& error) {
      contract().explain(error, tensors);
      throw;
    }
  }
};

}  // namespace opsmith::bindings

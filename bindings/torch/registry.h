#pragma once

// The one list of operators: it defines them, counts their calls, and can lend their kernels.

#include <torch/csrc/stable/library.h>

#include <atomic>
#include <cstdint>
#include <initializer_list>

namespace opsmith::bindings {

struct Operator {
  const char* schema;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
  const std::atomic<int64_t>* calls;
};

template <auto function>
Operator bind(const char* schema) {
  static std::atomic<int64_t> calls;
  const auto kernel = [](StableIValue* stack, uint64_t arguments, uint64_t results) {
    calls.fetch_add(1, std::memory_order_relaxed);
    TORCH_BOX(function)(stack, arguments, results);
  };
  return {schema, kernel, &calls};
}

/// Defines operators in `torch.ops.opsmith`, with their CPU kernels, for as long as it exists.
class Family {
 public:
  Family(std::initializer_list<Operator> operators);

 private:
  torch::stable::detail::StableLibrary schemas_;
  torch::stable::detail::StableLibrary kernels_;
};

}  // namespace opsmith::bindings

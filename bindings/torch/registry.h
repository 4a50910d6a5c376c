#pragma once

// The one list of operators: it defines them, counts their calls, and can lend their kernels.

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "boxing.h"

namespace opsmith::bindings {

using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);

struct Operator {
  const char* schema;
  BoxedKernel kernel;
  BoxedKernel gpu_kernel;  ///< Or null.
  const std::atomic<int64_t>* calls;
};

template <auto function, auto gpu_function = nullptr>
Operator bind(const char* schema) {
  static std::atomic<int64_t> calls;
  const auto kernel = [](StableIValue* stack, uint64_t arguments, uint64_t results) {
    calls.fetch_add(1, std::memory_order_relaxed);
    TORCH_BOX(function)(stack, arguments, results);
  };
  if constexpr (std::is_null_pointer_v<decltype(gpu_function)>) {
    return {schema, kernel, nullptr, &calls};
  } else {
    return {schema, kernel, TORCH_BOX(gpu_function), &calls};
  }
}

/// Defines operators in `torch.ops.opsmith`, with their kernels, for as long as it exists.
class Family {
 public:
  Family(std::initializer_list<Operator> operators);

 private:
  torch::stable::detail::StableLibrary schemas_;
  torch::stable::detail::StableLibrary kernels_;
  torch::stable::detail::StableLibrary gpu_kernels_;
};

}  // namespace opsmith::bindings

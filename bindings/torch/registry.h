#pragma once

// The one list of operators: it defines them, counts their calls, and can lend their kernels.

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <type_traits>

#include "boxing.h"
#include "contract.h"

namespace opsmith::bindings {

using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);

struct Operator {
  const char* schema;
  BoxedKernel kernel;
  BoxedKernel gpu_kernel;  ///< Or null.
  const std::atomic<int64_t>* calls;
};

/// An operator that calls `function`, which no other operator may be bound to. Its kernel never
/// sees an argument that overlaps one that the schema marks as written, except that those named in
/// `may_be_destination` may be the very same view.
template <auto function, auto gpu_function = nullptr>
Operator bind(const char* schema, std::initializer_list<std::string_view> may_be_destination = {}) {
  using Cpu = UnderContract<function>;
  Cpu::contract() = {schema, may_be_destination};
  static std::atomic<int64_t> calls;
  const auto kernel = [](StableIValue* stack, uint64_t arguments, uint64_t results) {
    calls.fetch_add(1, std::memory_order_relaxed);
    TORCH_BOX (&Cpu::call)(stack, arguments, results);
  };
  if constexpr (std::is_null_pointer_v<decltype(gpu_function)>) {
    return {schema, kernel, nullptr, &calls};
  } else {
    using Gpu = UnderContract<gpu_function>;
    Gpu::contract() = Cpu::contract();
    return {schema, kernel, TORCH_BOX(&Gpu::call), &calls};
  }
}

/// Defines operators in `torch.ops.opsmith`, with their kernels, for as long as it exists.
class Family {
 public:
  Family(std::initializer_list<Operator> operators);

 private:
  StableLibrary schemas_;
  StableLibrary kernels_;
  StableLibrary gpu_kernels_;
};

}  // namespace opsmith::bindings

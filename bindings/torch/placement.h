#pragma once

// Where an operator runs. One that has a GPU kernel is a template over these two classes. Each is
// made from those of its tensors that kernels read or write.

#include <memory>
#include <string_view>

#include "bridge.h"
#include "deferred_checks.h"
#include "opsmith/gpu.h"

namespace opsmith::bindings {

struct OnCpu {
  explicit OnCpu(const Check& /*check*/, const auto&... /*tensors*/) {}

  static const Context& executor() { return torch_context(); }
  static Tensor new_tensor(const Dims& shape, const auto& dtype_or_like) {
    return bindings::new_tensor(shape, dtype_or_like);
  }
  static void require_on_cpu(std::string_view /*name*/, const auto& /*tensors*/) {}
};

/// PyTorch's current stream and its allocator, on the one device that all the tensors are on.
class OnGpu {
 public:
  explicit OnGpu(const Check& check, const auto&... tensors) : check_(check) {
    (for_each_tensor(tensors, [&](const Tensor& tensor) { add(tensor); }), ...);
  }

  class TorchStream final : public gpu::Stream {
   public:
    /// Without a log, its checks are immediate.
    TorchStream(TensorDevice device, std::shared_ptr<gpu::FaultLog> log);
    std::shared_ptr<void> allocate(int64_t bytes) const override;

   private:
    TensorDevice device_;
    std::shared_ptr<gpu::FaultLog> kept_log_;
  };

  TorchStream executor() const { return {device(), fault_log_of_this_thread()}; }
  Tensor new_tensor(const Dims& shape, const auto& dtype_or_like) const {
    return bindings::new_tensor(shape, dtype_or_like, device());
  }
  /// For the settings that the host reads.
  void require_on_cpu(std::string_view name, const auto& tensors) const {
    for_each_tensor(tensors, [&](const Tensor& tensor) {
      check_.that(tensor.is_cpu(), "{} must be on the CPU, even with tables on a GPU", name);
    });
  }

 private:
  static void for_each_tensor(const Tensor& tensor, const auto& visit) {
    if (tensor.defined()) visit(tensor);
  }
  template <class T>
  static void for_each_tensor(const std::optional<T>& tensors, const auto& visit) {
    if (tensors) for_each_tensor(*tensors, visit);
  }
  template <class T>
  static void for_each_tensor(const std::vector<T>& tensors, const auto& visit) {
    for (const T& each : tensors) for_each_tensor(each, visit);
  }
  void add(const Tensor& tensor);
  TensorDevice device() const;

  Check check_;
  std::optional<TensorDevice> device_;
};

}  // namespace opsmith::bindings

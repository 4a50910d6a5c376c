#include "embedding/gpu_steps.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <map>
#include <mutex>

namespace opsmith::bindings {
namespace {

/// A count of steps that may include refused ones.
struct UnsettledCount {
  Tensor step;
  Tensor refused;  ///< On the device, where the kernels add to it.
  gpu::Stream last_stream;
};

/// They are the process's, since one thread may save or train a module that another has trained.
struct UnsettledCounts {
  std::mutex mutex;
  std::map<int64_t*, UnsettledCount> by_address;

  /// Waits for the count's steps, and subtracts the refused ones.
  void settle(int64_t* count) {
    const auto entry = by_address.extract(count);
    if (entry.empty()) return;
    entry.mapped().last_stream.wait();
    Tensor refused = new_tensor({1}, ScalarType::Long);
    torch::stable::copy_(refused, entry.mapped().refused);
    *count -= *view_of(refused).as<int64_t>();
  }
};

// Never destroyed, because its tensors must not be freed after PyTorch has shut down.
UnsettledCounts& unsettled_counts() {
  static auto* const counts = new UnsettledCounts;
  return *counts;
}

void uncount_refused_steps() {
  UnsettledCounts& counts = unsettled_counts();
  const std::lock_guard lock(counts.mutex);
  while (!counts.by_address.empty()) counts.settle(counts.by_address.begin()->first);
}

}  // namespace

void take_step(const OnGpu& on, const Tensor& step, std::span<const BatchGradient> gradients,
               std::span<const EmbeddingTable> tables, EmbeddingOptimizer optimizer,
               const EmbeddingOptions& options) {
  const OnGpu::TorchStream stream = on.executor();
  auto* count = mutable_view_of(step).as<int64_t>();
  UnsettledCounts& counts = unsettled_counts();
  std::unique_lock lock(counts.mutex);
  if (stream.checks() == gpu::Checks::immediate || options.bounds_check != BoundsCheck::fatal) {
    counts.settle(count);
    lock.unlock();
    optimizer.step = *count + 1;
    embedding_update(stream, gradients, tables, optimizer, options);
    *count = optimizer.step;
    return;
  }
  const gpu::Stream without_log(stream.runtime(), stream.device(), stream.handle());
  if (!counts.by_address.contains(count)) {
    Tensor refused = on.new_tensor({1}, ScalarType::Long);
    counts.by_address.emplace(count,
                              UnsettledCount{step, torch::stable::zero_(refused), without_log});
  }
  UnsettledCount& unsettled = counts.by_address.at(count);
  optimizer.step = *count + 1;
  embedding_update(stream, gradients, tables, optimizer, options,
                   mutable_view_of(unsettled.refused));
  *count = optimizer.step;
  unsettled.last_stream = without_log;
  // The host works out the next lookup's decay from the count, so it has to wait for the true one.
  if (options.global_decay) counts.settle(count);
}

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) { m.def("_uncount_refused_steps() -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_uncount_refused_steps", TORCH_BOX(&uncount_refused_steps));
}

}  // namespace opsmith::bindings

#include "deferred_checks.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <memory>
#include <utility>

#include "lookup_arguments.h"

namespace opsmith::bindings {
namespace {

thread_local std::unique_ptr<DeferredChecks> open_block;

void defer_checks(bool deferred) {
  open_block = deferred ? std::make_unique<DeferredChecks>() : nullptr;
}

void uncount_this_threads_refused_steps() {
  if (open_block) open_block->uncount_refused_steps();
}

void check_this_threads_calls() {
  if (!open_block) return;
  BoundsReport report;
  // The log waits for every stream, and only then are the counts final.
  try {
    report = open_block->log().check();
  } catch (const Error&) {
    open_block->uncount_refused_steps();
    throw;
  }
  open_block->uncount_refused_steps();
  warn_of(report);
}

void check_replays() { warn_of(gpu::check_deferred()); }

}  // namespace

DeferredChecks* DeferredChecks::of_this_thread() { return open_block.get(); }

View DeferredChecks::refused_among(const Tensor& step, TensorDevice device) {
  const void* address = step.mutable_data_ptr();
  if (!counts_.contains(address)) {
    Tensor refused = new_tensor({1}, ScalarType::Long, device);
    counts_.emplace(address, Counts{step, torch::stable::zero_(refused)});
  }
  return mutable_view_of(counts_.at(address).refused);
}

void DeferredChecks::uncount_refused_steps() {
  for (const auto& [address, counts] : std::exchange(counts_, {})) {
    Tensor refused = new_tensor({1}, ScalarType::Long);
    torch::stable::copy_(refused, counts.refused);
    *mutable_view_of(counts.step).as<int64_t>() -= *view_of(refused).as<int64_t>();
  }
}

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_defer_gpu_checks(bool deferred) -> ()");
  m.def("_uncount_refused_steps() -> ()");
  m.def("_check_deferred_calls() -> ()");
  m.def("_check_replays() -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_defer_gpu_checks", TORCH_BOX(&defer_checks));
  m.impl("_uncount_refused_steps", TORCH_BOX(&uncount_this_threads_refused_steps));
  m.impl("_check_deferred_calls", TORCH_BOX(&check_this_threads_calls));
  m.impl("_check_replays", TORCH_BOX(&check_replays));
}

}  // namespace opsmith::bindings

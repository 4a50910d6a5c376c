#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "handles.h"
#include "opsmith/program.h"

namespace opsmith::bindings {

inline Tensors new_outputs(Runner& runner, std::span<const ConstView> inputs) {
  Tensors results;
  for (const Dims& shape : runner.output_shapes(torch_context(), inputs)) {
    const Graph& graph = runner.graph();
    results.push_back(new_tensor(shape, graph.type(graph.outputs()[results.size()].value).dtype));
  }
  return results;
}

/// A program, and the runners that no call is using.
class SharedProgram {
 public:
  explicit SharedProgram(Program made) : program(std::move(made)) {}

  /// Calls `body(runner, inputs, outputs)` with new outputs, and returns those.
  Tensors with_runner(const Tensors& inputs, const auto& body) {
    // The runner goes back even after an error, so that a refused input costs no plans.
    const std::unique_ptr<Runner, GiveBack> runner(take().release(), {this});
    const std::vector<ConstView> views = views_of(inputs);
    Tensors results = new_outputs(*runner, views);
    std::vector<View> outputs;
    for (const Tensor& result : results) outputs.push_back(mutable_view_of(result));
    body(*runner, views, outputs);
    return results;
  }

  Program program;

 private:
  struct GiveBack {
    void operator()(Runner* runner) const {
      const std::scoped_lock lock(owner->mutex_);
      owner->idle_.emplace_back(runner);
    }
    SharedProgram* owner;
  };

  std::unique_ptr<Runner> take() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return std::make_unique<Runner>(program);
    std::unique_ptr<Runner> runner = std::move(idle_.back());
    idle_.pop_back();
    return runner;
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<Runner>> idle_;
  ForkGuard guard_ = hold_during_fork(mutex_);
};

inline Handles<std::shared_ptr<SharedProgram>> programs("a program");

/// A revision crosses the ABI as its three numbers, or as none.
inline Ints numbers_of(const std::optional<Revision>& revision) {
  if (!revision) return {};
  return {static_cast<int64_t>(revision->base), revision->number,
          static_cast<int64_t>(revision->latest)};
}

}  // namespace opsmith::bindings

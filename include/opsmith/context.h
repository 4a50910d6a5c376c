#pragma once

#include "opsmith/function_ref.h"
#include "opsmith/isa.h"

namespace opsmith {

/// Where an operator runs: on whose threads, and with which instruction set.
/// Derive from it to use your own thread pool. Results never depend on the number of threads.
class Context {
 public:
  /// Throws if `isa` is not available.
  explicit Context(Isa isa = default_isa());
  virtual ~Context() = default;

  Isa isa() const { return isa_; }

  /// The most calls that `parallel_for` can run at once.
  virtual int threads() const = 0;

  /// Calls `body(0)` to `body(count - 1)` and returns when all have. `count` is at most
  /// `threads()`. The calls never throw or wait for each other, so any order will do.
  virtual void parallel_for(int count, FunctionRef<void(int)> body) const = 0;

 private:
  Isa isa_;
};

/// Runs operators on the calling thread.
class SerialContext final : public Context {
 public:
  using Context::Context;

  int threads() const override { return 1; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override {
    for (int i = 0; i < count; ++i) body(i);
  }
};

/// Runs operators on OpenMP's threads.
class OpenMpContext final : public Context {
 public:
  /// Zero threads means OpenMP's own setting (`OMP_NUM_THREADS`).
  explicit OpenMpContext(int threads = 0, Isa isa = default_isa());

  int threads() const override { return threads_; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override;

 private:
  int threads_;
};

}  // namespace opsmith

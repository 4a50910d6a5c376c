#pragma once

// Running an operator many times. It has three steps:
//
// 1. Prepare takes what never changes, such as weights and options, and packs it.
// 2. Plan takes views of the other arrays, checks them, and chooses kernels and blocking. It reads
//    only their types, sizes and strides, so their addresses may be null.
// 3. Run takes the addresses of such arrays and a workspace. It allocates nothing, and checks only
//    what depends on data, such as ids.
//
// The one-call functions do all three, and give the same bits. docs/plans.md has an example.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "opsmith/context.h"

namespace opsmith {

/// The address of each array's first element, in the order that the planning function documents.
/// An array that was absent when planning keeps its place in that order, with any address.
using Inputs = std::array<const void*, 8>;
using Outputs = std::array<void*, 4>;

struct Schedule;

/// One operator for one set of shapes. It never changes, so copies are cheap, and threads may run
/// it at the same time if each has its own workspace.
class Plan {
 public:
  /// A plan that does nothing.
  Plan();
  explicit Plan(std::shared_ptr<const Schedule> schedule);
  // Moving copies too, so that no plan is ever left without a schedule.
  Plan(const Plan&) = default;
  Plan& operator=(const Plan&) = default;

  int64_t workspace_bytes() const;

  /// `workspace` is aligned to 64 bytes, as a `Buffer` is, and need keep nothing between runs.
  /// `context` may have fewer threads than the one that planned. It uses no more than that one.
  void run(const Context& context, const Inputs& inputs, const Outputs& outputs,
           std::span<std::byte> workspace) const;

  const Schedule& schedule() const { return *schedule_; }

 private:
  std::shared_ptr<const Schedule> schedule_;
};

struct PlannedCall {
  Plan plan;
  Inputs inputs{};
  Outputs outputs{};
};

/// The calls take turns with one workspace, so they need about as much as the largest.
int64_t workspace_bytes(std::span<const PlannedCall> calls);

/// Runs the calls in order, inside a single `parallel_for`, so that threads are woken and joined
/// once. A call may read what an earlier one wrote. If one throws, the later ones do not run.
void run_together(const Context& context, std::span<const PlannedCall> calls,
                  std::span<std::byte> workspace);

}  // namespace opsmith

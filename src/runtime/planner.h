#pragma once

// Writing a plan. An operator has one function that adds its phases to a planner. Its planning
// function ends with `plan()`, and its one-call function with `run_once()`.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/arithmetic.h"
#include "base/check.h"
#include "runtime/schedule.h"
#include "runtime/scratch_layout.h"
#include "runtime/tasks.h"

namespace opsmith {

class Planner {
 public:
  /// `operator_name` is a literal.
  Planner(const Context& context, std::string_view operator_name);

  const Context& context() const { return context_; }
  Isa isa() const { return context_.isa(); }
  Check check() const { return Check(schedule_.operator_name); }

  /// Each of these takes the next position among a run's addresses, even if the view is absent.
  Array input(const ConstView& view);
  /// An input of which a run may read nothing, so that its tasks must check its address.
  Array optional_input(const ConstView& view);
  Array output(const ConstView& view);

  /// Room in the workspace that all the workers share. It is aligned to a cache line.
  Place reserve(int64_t bytes);
  Array temporary(DType dtype, const Dims& shape);

  /// Keeps an object alive for as long as the plan, and returns it.
  template <class T>
  T& keep(std::shared_ptr<T> object) {
    T& kept = *object;
    schedule_.kept.push_back(std::move(object));
    return kept;
  }

  /// Adds a phase, which starts when the one before has finished. `body` is copied into the plan.
  /// Each worker gets `scratch_bytes` of its own.
  void add_phase(int workers, int64_t tasks, int64_t scratch_bytes,
                 std::function<void(const Task&)> body);

  /// Adds a phase that calls `body(task, begin, end)` on ranges that cover `count` items of equal
  /// cost. They are cut as in `for_each_share`.
  template <class Body>
  void add_ranges(int64_t count, int64_t item_cost, int64_t scratch_bytes, Body body) {
    const auto [workers, tasks] = divide_streaming(context_, count, item_cost);
    add_phase(workers, tasks, scratch_bytes,
              [count, ranges = tasks, body = std::move(body)](const Task& task) {
                body(task, part_start(count, ranges, task.number),
                     part_start(count, ranges, task.number + 1));
              });
  }

  /// The tasks of the phases that `add` adds do nothing in a run for which `condition` is false.
  void add_phases_if(const std::function<bool(const Frame&)>& condition, FunctionRef<void()> add);

  Plan plan();
  /// Runs the phases on the views that were given to `input` and `output`.
  void run_once() const;

 private:
  void check_sizes(const ConstView& view) const;

  const Context& context_;
  Schedule schedule_;
  Inputs inputs_{};
  Outputs outputs_{};
  int input_count_ = 0;
  int output_count_ = 0;
};

/// The two ways of using `add(planner)`, which adds an operator's phases.
inline Plan plan_of(const Context& context, std::string_view operator_name,
                    FunctionRef<void(Planner&)> add) {
  Planner planner(context, operator_name);
  add(planner);
  return planner.plan();
}
inline void run_once(const Context& context, std::string_view operator_name,
                     FunctionRef<void(Planner&)> add) {
  Planner planner(context, operator_name);
  add(planner);
  planner.run_once();
}

}  // namespace opsmith

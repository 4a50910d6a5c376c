#include "runtime/planner.h"

#include "base/prefetch.h"

namespace opsmith {

Planner::Planner(const Context& context, std::string_view operator_name) : context_(context) {
  schedule_.operator_name = operator_name;
}

void Planner::check_sizes(const ConstView& view) const {
  for (const int64_t size : view.shape())
    check().that(size >= 0, "a plan is for fixed sizes, and none is negative; got shape {}",
                 view.shape());
}

Array Planner::input(const ConstView& view) {
  if (view.elements() > 0) schedule_.needed_bases |= 1U << (Place::first_input + input_count_);
  return optional_input(view);
}

Array Planner::optional_input(const ConstView& view) {
  check_sizes(view);
  inputs_.at(input_count_) = view.data();
  return {{Place::first_input + input_count_++}, view};
}

Array Planner::output(const ConstView& view) {
  check_sizes(view);
  outputs_.at(output_count_) = const_cast<void*>(view.data());
  const int base = Place::first_output + output_count_++;
  if (view.elements() > 0) schedule_.needed_bases |= 1U << base;
  return {{base}, view};
}

Place Planner::reserve(int64_t bytes) {
  const Place place = Place{Place::workspace} + schedule_.shared_bytes;
  schedule_.shared_bytes += round_up(bytes, cache_line);
  return place;
}

Array Planner::temporary(DType dtype, const Dims& shape) {
  return {reserve(shape.product() * size_of(dtype)), dtype, shape};
}

void Planner::add_phase(int workers, int64_t tasks, int64_t scratch_bytes,
                        std::function<void(const Task&)> body) {
  if (tasks <= 0) return;
  workers = static_cast<int>(std::min<int64_t>(workers, tasks));
  schedule_.workers = std::max(schedule_.workers, workers);
  schedule_.scratch_bytes = std::max(schedule_.scratch_bytes, round_up(scratch_bytes, cache_line));
  schedule_.phases.push_back({workers, tasks, std::move(body)});
}

void Planner::add_phases_if(const std::function<bool(const Frame&)>& condition,
                            FunctionRef<void()> add) {
  const size_t first = schedule_.phases.size();
  add();
  for (Phase& phase : std::span(schedule_.phases).subspan(first)) {
    phase.body = [condition, body = std::move(phase.body)](const Task& task) {
      if (condition(task.frame)) body(task);
    };
  }
}

Plan Planner::plan() { return Plan(std::make_shared<Schedule>(std::move(schedule_))); }

void Planner::run_once() const { run_in_scratch(context_, schedule_, inputs_, outputs_); }

}  // namespace opsmith

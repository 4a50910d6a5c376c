#include "opsmith/plan.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/prefetch.h"
#include "runtime/schedule.h"
#include "runtime/scratch.h"
#include "runtime/team.h"

namespace opsmith {
namespace {

/// `call` is its number in a list of calls, or negative.
void check_addresses(const Schedule& schedule, const Inputs& inputs, const Outputs& outputs,
                     int64_t call = -1) {
  const auto check_all = [&](std::string_view kind, const auto& addresses, int first_base) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      const bool needed = (schedule.needed_bases >> (first_base + i) & 1) != 0;
      if (!needed || addresses[i] != nullptr) continue;
      Check(schedule.operator_name)
          .fail("{} needs {} {}, but its address is null",
                call < 0 ? "the plan" : format_text("call {}", call), kind, i);
    }
  };
  check_all("input", inputs, Place::first_input);
  check_all("output", outputs, Place::first_output);
}

void check_workspace(const Check& check, std::span<std::byte> workspace, int64_t needed) {
  check.that(std::ssize(workspace) >= needed, "the workspace has {} bytes, but {} are needed",
             workspace.size(), needed);
  check.that(needed == 0 || reinterpret_cast<uintptr_t>(workspace.data()) % cache_line == 0,
             "the workspace must be aligned to {} bytes", cache_line);
}

/// `layout` says how the workspace is divided, which calls that run together must agree on.
void run_phases(Member& member, const Schedule& schedule, const Frame& frame, std::byte* workspace,
                const Schedule& layout) {
  for (const Phase& phase : schedule.phases) {
    member.run_phase(phase.workers, phase.tasks, [&](int64_t task, int worker, bool first) {
      phase.body(
          {frame, task, workspace + layout.shared_bytes + worker * layout.scratch_bytes, first});
    });
  }
}

Schedule common_layout(std::span<const PlannedCall> calls) {
  Schedule layout;
  for (const PlannedCall& call : calls) {
    const Schedule& schedule = call.plan.schedule();
    layout.workers = std::max(layout.workers, schedule.workers);
    layout.shared_bytes = std::max(layout.shared_bytes, schedule.shared_bytes);
    layout.scratch_bytes = std::max(layout.scratch_bytes, schedule.scratch_bytes);
  }
  return layout;
}

}  // namespace

Frame::Frame(const Inputs& inputs, const Outputs& outputs, std::byte* workspace) {
  const auto number = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  bases_[Place::fixed] = 0;
  bases_[Place::workspace] = number(workspace);
  std::ranges::transform(inputs, bases_.begin() + Place::first_input, number);
  std::ranges::transform(outputs, bases_.begin() + Place::first_output, number);
}

void run_schedule(const Context& context, const Schedule& schedule, const Inputs& inputs,
                  const Outputs& outputs, std::byte* workspace) {
  const Frame frame(inputs, outputs, workspace);
  run_team(context, schedule.workers,
           [&](Member& member) { run_phases(member, schedule, frame, workspace, schedule); });
}

void run_in_scratch(const Context& context, const Schedule& schedule, const Inputs& inputs,
                    const Outputs& outputs) {
  check_addresses(schedule, inputs, outputs);
  if (schedule.workspace_bytes() == 0)
    return run_schedule(context, schedule, inputs, outputs, nullptr);
  Scratch workspace(schedule.workspace_bytes());
  run_schedule(context, schedule, inputs, outputs, workspace.take<std::byte>(0));
}

Plan::Plan() : schedule_(std::make_shared<Schedule>()) {}
Plan::Plan(std::shared_ptr<const Schedule> schedule) : schedule_(std::move(schedule)) {}

int64_t Plan::workspace_bytes() const { return schedule_->workspace_bytes(); }

void Plan::run(const Context& context, const Inputs& inputs, const Outputs& outputs,
               std::span<std::byte> workspace) const {
  check_addresses(*schedule_, inputs, outputs);
  check_workspace(Check(schedule_->operator_name), workspace, workspace_bytes());
  run_schedule(context, *schedule_, inputs, outputs, workspace.data());
}

int64_t workspace_bytes(std::span<const PlannedCall> calls) {
  return common_layout(calls).workspace_bytes();
}

void run_together(const Context& context, std::span<const PlannedCall> calls,
                  std::span<std::byte> workspace) {
  const Schedule layout = common_layout(calls);
  check_workspace(Check("run_together"), workspace, layout.workspace_bytes());
  for (const PlannedCall& call : calls)
    check_addresses(call.plan.schedule(), call.inputs, call.outputs, &call - calls.data());
  run_team(context, layout.workers, [&](Member& member) {
    for (const PlannedCall& call : calls) {
      run_phases(member, call.plan.schedule(), Frame(call.inputs, call.outputs, workspace.data()),
                 workspace.data(), layout);
    }
  });
}

}  // namespace opsmith

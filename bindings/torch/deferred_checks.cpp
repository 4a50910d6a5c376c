#include "deferred_checks.h"

#include <torch/csrc/stable/library.h>

#include <map>
#include <mutex>
#include <string>

#include "lookup_arguments.h"

namespace opsmith::bindings {
namespace {

/// A thread does not own its log, since a generator may end its block on another thread.
struct OpenLogs {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<gpu::FaultLog>> by_number;
  int64_t opened = 0;
};

// Never destroyed, because a log waits for a driver that may have shut down by then.
OpenLogs& open_logs() {
  static auto* const logs = new OpenLogs;
  return *logs;
}

thread_local std::weak_ptr<gpu::FaultLog> this_threads_log;

int64_t open_fault_log() {
  OpenLogs& logs = open_logs();
  const std::lock_guard lock(logs.mutex);
  this_threads_log = logs.by_number[++logs.opened] = std::make_shared<gpu::FaultLog>();
  return logs.opened;
}

void close_fault_log(int64_t number) {
  OpenLogs& logs = open_logs();
  std::unique_lock lock(logs.mutex);
  const auto closed = logs.by_number.extract(number);
  lock.unlock();  // The log may now wait for a device.
}

// These two return a warning, if there is one.

std::string check_deferred_calls() {
  const auto log = fault_log_of_this_thread();
  return log ? warning_of(log->check(), "since the last check") : "";
}

std::string check_replays() { return warning_of(gpu::check_deferred(), "in replays"); }

}  // namespace

std::shared_ptr<gpu::FaultLog> fault_log_of_this_thread() { return this_threads_log.lock(); }

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_open_fault_log() -> int");
  m.def("_close_fault_log(int number) -> ()");
  m.def("_check_deferred_calls() -> str");
  m.def("_check_replays() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_open_fault_log", TORCH_BOX(&open_fault_log));
  m.impl("_close_fault_log", TORCH_BOX(&close_fault_log));
  m.impl("_check_deferred_calls", TORCH_BOX(&check_deferred_calls));
  m.impl("_check_replays", TORCH_BOX(&check_replays));
}

}  // namespace opsmith::bindings

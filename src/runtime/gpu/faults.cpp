#include "runtime/gpu/faults.h"

#include <utility>

#include "base/check.h"
#include "runtime/gpu/device.h"

namespace opsmith::gpu {
namespace {

std::string describe(const FaultRecord& record, TableNames name_table) {
  const auto value = [&](int position) {
    const int64_t number = record.values[position];
    const bool is_table = (record.fault == IndexFault::id && position == 5) ||
                          (record.fault == IndexFault::remapping && position == 0);
    return is_table ? name_table(number) : to_text(number);
  };
  // A call that is still running on another thread may have counted a fault but not yet named it.
  return Check(record.operator_name != nullptr ? record.operator_name : "opsmith")
      .message(pattern_of(record.fault), value(0), value(1), value(2), value(3), value(4),
               value(5));
}

/// Adds another device's faults.
void merge(FaultRecords& all, FaultRecords found) {
  if (found.fatal.count > 0) all.fatal = found.fatal;
  if (found.repaired.count == 0) return;
  found.repaired.count += all.repaired.count;
  all.repaired = found.repaired;
}

}  // namespace

BoundsReport report_of(const FaultRecords& records, TableNames name_table) {
  if (records.fatal.count > 0) throw Error(describe(records.fatal, name_table));
  if (records.repaired.count == 0) return {};
  return {static_cast<int64_t>(records.repaired.count), describe(records.repaired, name_table)};
}

BoundsReport check_deferred() {
  FaultRecords all{};
  for (Device* device : Device::in_use()) {
    const Device::Scope scope(*device);
    merge(all, device->take_deferred_faults());
  }
  return report_of(all, table_by_number);
}

BoundsReport FaultLog::check() {
  FaultRecords all{};
  for (const auto& [device, records] : std::exchange(records_, {})) {
    const Device::Scope scope(*device);
    device->runtime().wait_for_device();
    merge(all, device->return_records(records, nullptr));
  }
  return report_of(all, table_by_number);
}

FaultLog::~FaultLog() {
  try {
    check();
  } catch (const Error&) {
    // The owner has chosen not to ask.
  }
}

}  // namespace opsmith::gpu

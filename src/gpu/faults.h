#pragma once

#include "gpu/dialect.h"

namespace opsmith::gpu {

enum class Severity : uint8_t { fatal, repaired };

/// `values` fill the holes of the fault's pattern.
template <class... Values>
OPSMITH_DEVICE void report(const FaultSink& sink, Severity severity, IndexFault fault,
                           Values... values) {
  const auto add_to = [&](FaultRecords* records) {
    if (records == nullptr) return;
    FaultRecord& record = severity == Severity::fatal ? records->fatal : records->repaired;
    if (atomicAdd(&record.count, 1ULL) != 0) return;
    record.operator_name = sink.operator_name;
    record.fault = fault;
    int position = 0;
    ((record.values[position++] = values), ...);
  };
  add_to(sink.of_call);
  add_to(sink.deferred);
}

/// Whether an earlier kernel of this call found a fatal fault.
OPSMITH_DEVICE bool has_failed(const FaultSink& sink) {
  return sink.of_call != nullptr && sink.of_call->fatal.count != 0;
}

}  // namespace opsmith::gpu

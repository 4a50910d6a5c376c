#pragma once

#include <string>

#include "gpu/arguments.h"
#include "opsmith/function_ref.h"
#include "opsmith/gpu.h"

namespace opsmith::gpu {

/// Gives the words for a table in a message. Kernels record only its number.
using TableNames = FunctionRef<std::string(int64_t)>;
inline constexpr auto table_by_number = [](int64_t number) {
  return "table " + std::to_string(number);
};

/// Throws if there is a fatal fault.
BoundsReport report_of(const FaultRecords& records, TableNames name_table);

}  // namespace opsmith::gpu

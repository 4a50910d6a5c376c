#pragma once

#include "ops/common/contiguous.h"
#include "ops/serving/tables.h"

namespace opsmith::ops::serving {

/// New rows for one table, checked and in its format.
class NewRows {
 public:
  NewRows(const Check& check, const Context& context, const QuantizedTable& table,
          const ConstView& ids, const ConstView& values);

  int64_t count() const { return rows_.count; }
  /// Within the table's ids, or -1.
  int64_t id(int64_t i) const { return ids_.indices()[i]; }
  const std::byte* bytes(int64_t i) const { return rows_.at(i); }

 private:
  Contiguous ids_;
  Contiguous given_;
  Buffer encoded_;
  Rows rows_{};
};

}  // namespace opsmith::ops::serving

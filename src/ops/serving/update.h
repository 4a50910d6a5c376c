#pragma once

#include "ops/common/contiguous.h"
#include "ops/serving/tables.h"

namespace opsmith::ops::serving {

/// Rows in a table's format, with no gaps. `values` are floats, or are in that format already.
class EncodedRows {
 public:
  EncodedRows() = default;
  EncodedRows(const Check& check, const Context& context, const QuantizedTable& table,
              int64_t count, const ConstView& values);

  const Rows& rows() const { return rows_; }

 private:
  Contiguous given_;
  Buffer encoded_;
  Rows rows_{};
};

/// New rows for one table, checked and in its format.
class NewRows {
 public:
  NewRows(const Check& check, const Context& context, const QuantizedTable& table,
          const ConstView& ids, const ConstView& values);

  int64_t count() const { return encoded_.rows().count; }
  /// Each is within the table's ids, or -1.
  IndexArray ids() const { return ids_.indices(); }
  int64_t id(int64_t i) const { return ids()[i]; }
  const std::byte* bytes(int64_t i) const { return encoded_.rows().at(i); }

 private:
  Contiguous ids_;
  EncodedRows encoded_;
};

}  // namespace opsmith::ops::serving

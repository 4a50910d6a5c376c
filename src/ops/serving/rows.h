#pragma once

#include "base/check.h"
#include "opsmith/quantize.h"

namespace opsmith {

void check_row_type(const Check& check, const RowType& type);

/// `quantize_rows`, on behalf of another operator.
void quantize_rows(const Check& check, const Context& context, const ConstView& values,
                   const RowType& type, const View& out, const QuantizeRowsOptions& options);

}  // namespace opsmith

#pragma once

// What the operands of `gemm` must be, on any device.

#include <cstdint>
#include <span>

#include "base/check.h"
#include "opsmith/gemm.h"

namespace opsmith::ops::gemm {

/// Matrix `number` of a batch.
template <class Void>
BasicView<Void> matrix_at(const BasicView<Void>& view, int64_t number) {
  if (view.rank() != 3) return view;
  const int64_t offset = view.size(0) == 1 ? 0 : number * view.byte_stride(0);
  return {view.template as<std::byte>() + offset,
          view.dtype(),
          {view.size(1), view.size(2)},
          {view.stride(1), view.stride(2)}};
}

void check_operands(const Check& check, const GemmOperands& operands, const GemmOptions& options);
void check_batch(std::span<const GemmOperands> batch, const GemmOptions& options);

}  // namespace opsmith::ops::gemm

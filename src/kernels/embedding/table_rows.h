#pragma once

// A table's rows and their state, as the CPU and the GPU kernels both see them.

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/inline.h"
#include "base/rows.h"
#include "opsmith/embedding.h"

namespace opsmith {

inline constexpr int64_t no_row = -1;

/// The row that `id` reads, or `no_row`. Repairs as `BoundsCheck` describes.
OPSMITH_INLINE int64_t row_of(int64_t id, int64_t rows) {
  if (below(id, rows)) [[likely]] {
    return id;
  }
  return id == no_row || rows == 0 ? no_row : 0;
}

/// One occurrence's share of a row's gradient: `scale` times the row at `gradient`.
struct GradientSource {
  const std::byte* gradient;
  float scale;
};

/// One step number per row, as int64 or, the way FBGEMM keeps them, as float32.
struct RowSteps {
  Rows rows;

  OPSMITH_INLINE int64_t get(int64_t row) const {
    return rows.dtype == DType::int64 ? *rows.at<int64_t>(row)
                                      : static_cast<int64_t>(*rows.at<float>(row));
  }
  OPSMITH_INLINE void set(int64_t row, int64_t step) const {
    if (rows.dtype == DType::int64) {
      *rows.at<int64_t>(row) = step;
    } else {
      *rows.at<float>(row) = static_cast<float>(step);
    }
  }
};

OPSMITH_INLINE float decay_factor(const GlobalDecay& decay, int64_t last_step) {
  const int64_t missed = decay.step - last_step - 1;
  if (last_step == 0) return 1;
  const double factor = missed > 0 ? pow(1 - decay.rate, static_cast<double>(missed)) : 1;
  return static_cast<float>(factor > decay.lower_bound ? factor : decay.lower_bound);
}

struct TrainedRows {
  Rows weights;
  Rows squares;
  Rows momentum;
  RowSteps steps;
};

}  // namespace opsmith

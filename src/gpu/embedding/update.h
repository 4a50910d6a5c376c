#pragma once

#include "gpu/dialect.h"

#include "gpu/embedding/optimizers.h"
#include "gpu/embedding/rounding.h"

namespace opsmith::gpu {

template <class Optimizer>
OPSMITH_DEVICE void update_row(const Update& task, const Group& group, int64_t begin) {
  const int64_t end = end_of_run(task.list, begin);
  const TrainedTable& table = table_of(task.list, row_at(task.list, begin));
  const int64_t row = row_at(task.list, begin) - table.first_row;
  const Rows& weights = table.rows.weights;
  const int64_t span = int64_t{trained_columns} * group.size();

  Optimizer optimizer(task, table, row);
  Quad g{};
  for (int pass = 0; pass < optimizer.passes(); ++pass) {
    const bool last = pass == optimizer.passes() - 1;
    float sum = 0;
    for (int64_t first = int64_t{trained_columns} * group.lane(); first < weights.width;
         first += span) {
      const Columns stored = columns_of(weights, row, first);
      Quad w = stored.load<trained_columns>();
      // A row that fits the group's registers is summed only once.
      if (pass == 0 || weights.width > span)
        g = gradient_of_run(task, begin, end, first, weights.width);
      sum += optimizer.visit(pass, first, w, g);
      if (!last) continue;
      if (weights.dtype != DType::float32 && task.optimizer.stochastic_rounding) {
        store_stochastically(stored, table.rounding_key, row, NoisyArray::weights, w);
      } else {
        stored.store(w);
      }
    }
    if (!last) optimizer.conclude(pass, group.sum(sum));
  }
  sync_lanes(group.lanes());
  if (group.lane() == 0) optimizer.store_row_state();
}

/// A group goes to each occurrence, and the one at a row's first updates it.
template <class Optimizer>
OPSMITH_DEVICE void update_rows(const Update& task) {
  if (has_failed(task.faults)) return;
  const Group group{task.group_shift};
  group.for_each(0, task.list.count, [&](int64_t i) {
    const int64_t row = row_at(task.list, i);
    if (row == task.list.row_count || (i > 0 && row == row_at(task.list, i - 1))) return;
    update_row<Optimizer>(task, group, i);
  });
}

}  // namespace opsmith::gpu

#pragma once

#include "gpu/dialect.h"

#include "gpu/embedding/trained_row.h"
#include "kernels/embedding/optimizers/table.h"
#include "kernels/embedding/table_key.h"

namespace opsmith::gpu {

/// The host has counted the refused steps too. One block lowers this step's number by them, and
/// works out again what depends on it. If this step is refused, it only adds to their count.
OPSMITH_DEVICE void discount_refused_steps(const Update& task) {
  if (has_failed(task.faults)) {
    if (thread_in_block() == 0) ++*task.refused_steps;
    return;
  }
  if (*task.refused_steps == 0) return;
  EmbeddingOptimizer& settings = task.step->settings;
  const int64_t number = settings.step - *task.refused_steps;
  for_each_by_thread(task.list.table_count, [&](int64_t table) {
    task.list.tables[table].rounding_key = table_key(settings.seed, table, number);
  });
  __syncthreads();
  if (thread_in_block() != 0) return;
  settings.step = number;
  task.step->correction = BiasCorrection::at(settings, number);
}

/// A group goes to each occurrence, and the one at a row's first updates it.
template <class Rule>
OPSMITH_DEVICE void update_rows(const Update& task) {
  if (has_failed(task.faults)) return;
  const Group group{task.group_shift};
  group.for_each(0, task.list.count, [&](int64_t i) {
    const int64_t row = row_at(task.list, i);
    if (row == task.list.row_count || (i > 0 && row == row_at(task.list, i - 1))) return;
    TrainedRow trained(task, group, i);
    Rule(*task.step).apply(trained);
    trained.commit();
  });
}

}  // namespace opsmith::gpu

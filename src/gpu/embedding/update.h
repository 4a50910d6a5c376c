#pragma once

#include "gpu/dialect.h"

#include "gpu/embedding/trained_row.h"
#include "kernels/embedding/optimizers/table.h"

namespace opsmith::gpu {

/// A group goes to each occurrence, and the one at a row's first updates it.
template <class Rule>
OPSMITH_DEVICE void update_rows(const Update& task) {
  if (has_failed(task.faults)) return;
  const Group group{task.group_shift};
  group.for_each(0, task.list.count, [&](int64_t i) {
    const int64_t row = row_at(task.list, i);
    if (row == task.list.row_count || (i > 0 && row == row_at(task.list, i - 1))) return;
    TrainedRow trained(task, group, i);
    Rule(task.step).apply(trained);
    trained.commit();
  });
}

}  // namespace opsmith::gpu

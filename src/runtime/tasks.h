#pragma once

// Dividing work among a context's threads. Cost is counted in bytes of memory touched.

#include <cstdint>
#include <span>

#include "base/index_array.h"
#include "opsmith/context.h"

namespace opsmith {

/// How many threads a job of this cost repays. Small jobs get one: the calling thread.
int workers_for(const Context& context, int64_t cost);

/// The cost that one task of such a job should have.
int64_t task_cost_for(int64_t cost, int workers);

/// Runs `body(task, worker)` for each task below `count`, where `worker` is below `workers`. It is
/// a team with one phase: see team.h.
void run_tasks(const Context& context, int workers, int64_t count,
               FunctionRef<void(int64_t, int)> body);

struct Division {
  int workers;
  int64_t tasks;
};

/// Divides `count` items of equal cost into enough tasks that the workers finish together.
Division divide_evenly(const Context& context, int64_t count, int64_t item_cost);
/// The same for streaming work. A short job gives each worker one task, because taking over part of
/// another core's range would move its cache lines, which costs more than waiting for it.
Division divide_streaming(const Context& context, int64_t count, int64_t item_cost);

/// These run `body(begin, end)` on ranges that cover the items, as those two divide them.
void for_each_range(const Context& context, int64_t count, int64_t item_cost,
                    FunctionRef<void(int64_t, int64_t)> body);
void for_each_share(const Context& context, int64_t count, int64_t item_cost,
                    FunctionRef<void(int64_t, int64_t)> body);

/// Whether `test(begin, end)` holds on all of those ranges.
bool all_ranges(const Context& context, int64_t count, int64_t item_cost,
                FunctionRef<bool(int64_t, int64_t)> test);

/// Runs `body(first, last)` on ranges that cover `count` segments of items of equal cost. Segment
/// s holds the items from `starts[s]` to `starts[s + 1]`.
void for_each_segments(const Context& context, IndexArray starts, int64_t count, int64_t item_cost,
                       FunctionRef<void(int64_t, int64_t)> body);

/// Runs `body(threads, job)` for jobs that can each use a context. One that costs more than a
/// thread's share gets all of `context`; the others run side by side, which needs no barriers.
void for_each_job(const Context& context, std::span<const int64_t> costs,
                  FunctionRef<void(const Context&, int64_t)> body);

}  // namespace opsmith

// The only file that uses OpenMP, so a program with its own threads never starts a second pool.

#include <omp.h>

#include "base/check.h"
#include "opsmith/context.h"

namespace opsmith {

OpenMpContext::OpenMpContext(int threads, Isa isa) : Context(isa), threads_(threads) {
  Check("OpenMpContext").that(threads >= 0, "threads must not be negative, got {}", threads);
}

int OpenMpContext::threads() const { return threads_ > 0 ? threads_ : omp_get_max_threads(); }

void OpenMpContext::parallel_for(int count, FunctionRef<void(int)> body) const {
  // Always the full team: libgomp ends and restarts threads when the team's size changes.
#pragma omp parallel for num_threads(threads()) schedule(static, 1)
  for (int i = 0; i < count; ++i) body(i);
}

}  // namespace opsmith

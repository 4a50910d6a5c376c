// The only file that uses OpenMP, so a program with its own threads never starts a second pool.

#include "base/check.h"
#include "opsmith/context.h"

namespace opsmith {
namespace {

int default_team_size() {
  int size = 0;
#pragma omp parallel reduction(+ : size)
  ++size;
  return size;
}

}  // namespace

OpenMpContext::OpenMpContext(int threads, Isa isa)
    : Context(isa), threads_(threads == 0 ? default_team_size() : threads) {
  Check("OpenMpContext").that(threads >= 0, "threads must not be negative, got {}", threads);
}

void OpenMpContext::parallel_for(int count, FunctionRef<void(int)> body) const {
  // Always the full team: libgomp ends and restarts threads when the team's size changes.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
  for (int i = 0; i < count; ++i) body(i);
}

}  // namespace opsmith

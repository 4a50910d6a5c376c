#include "gemm/property.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Gemm);

TEST_P(Gemm, StaysWithinTheErrorBoundAndIgnoresTheThreadCount) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const SerialContext serial(context.isa());
    check_product(random, size, [&](const GemmOperands& m, const GemmOptions& options, bool again) {
      gemm(again ? serial : context, m.a, m.b, m.c, m.d, options);
    });
  });
}

}  // namespace
}  // namespace opsmith::test

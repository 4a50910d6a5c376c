// The edge rules that netlib's programs do not look at.

#include <array>
#include <cmath>

#include "support/testing.h"

extern "C" void cblas_sgemm(int layout, int op_a, int op_b, int m, int n, int k, float alpha,
                            const float* a, int lda, const float* b, int ldb, float beta, float* c,
                            int ldc);

namespace opsmith::test {
namespace {

constexpr int by_columns = 102, plain = 111;
using Three = std::array<float, 3>;

TEST(Blas, ABetaOfZeroDoesNotReadC) {
  const float a = 2, b[] = {3, 4};
  Three c{NAN, 7, INFINITY};
  cblas_sgemm(by_columns, plain, plain, 1, 2, 1, 1, &a, 1, b, 1, 0, c.data(), 2);
  EXPECT_EQ(c, (Three{6, 7, 8}));
}

TEST(Blas, WithNoProductTheInputsMayBeNull) {
  Three c{1, 7, 2};
  cblas_sgemm(by_columns, plain, plain, 1, 2, 5, 0, nullptr, 1, nullptr, 5, 3, c.data(), 2);
  cblas_sgemm(by_columns, plain, plain, 1, 2, 0, 1, nullptr, 1, nullptr, 1, 2, c.data(), 2);
  EXPECT_EQ(c, (Three{6, 7, 12}));
}

}  // namespace
}  // namespace opsmith::test

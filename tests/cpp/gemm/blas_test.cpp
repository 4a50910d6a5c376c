// The edge rules that netlib's programs do not look at.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <thread>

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

bool multiplies_on_threads() {
  constexpr int side = 128;
  const std::vector<float> ones(side * side, 1);
  std::vector<float> c(ones.size());
  cblas_sgemm(by_columns, plain, plain, side, side, side, 1, ones.data(), side, ones.data(), side,
              0, c.data(), side);
  std::thread::id ids[2];
  OpenMpContext(2).parallel_for(2, [&](int i) { ids[i] = std::this_thread::get_id(); });
  return std::ranges::count(c, side) == std::ssize(c) && ids[0] != ids[1];
}

bool works_down_to(int generations) {
  if (!multiplies_on_threads()) return false;
  if (generations == 0) return true;
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(works_down_to(generations - 1) ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0 && multiplies_on_threads();
}

TEST(Blas, WorksInAForkedChildAndInItsChild) {
  if (std::getenv("OPSMITH_EXPECTED_ISA") != nullptr)
    GTEST_SKIP() << "qemu-user may crash if a forked child starts threads";
  EXPECT_TRUE(works_down_to(2));
}

}  // namespace
}  // namespace opsmith::test

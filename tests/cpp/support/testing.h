#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith::test {

/// A contiguous array that ends at an unreadable page, so any overrun is a crash.
/// It starts out filled with a pattern that is a NaN, or -1.
class Array : public View {
 public:
  Array() = default;
  Array(DType dtype, const Dims& shape);
  template <class T>
  Array(DType dtype, const std::vector<T>& values) : Array(dtype, Dims{std::ssize(values)}) {
    for (int64_t i = 0; i < elements(); ++i) set(i, static_cast<double>(values[i]));
  }

  double get(int64_t i) const;
  void set(int64_t i, double value) const;
  std::vector<double> values() const;
  Array clone() const;
  bool same_bits(const Array& other) const;

 private:
  std::shared_ptr<void> mapping_;
};

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}
  /// From `low` to `high`, both included.
  int64_t integer(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool one_in(int64_t n) { return integer(1, n) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[integer(0, std::ssize(choices) - 1)];
  }
  DType float_dtype() { return pick({DType::float32, DType::float16, DType::bfloat16}); }
  DType index_dtype() { return pick({DType::int32, DType::int64}); }
  /// Each from 0 to `highest`.
  std::vector<int64_t> integers(int64_t count, int64_t highest);
  Array uniform(DType dtype, const Dims& shape, double low = -1, double high = 1);

 private:
  std::mt19937_64 engine_;
};

std::vector<int64_t> offsets_of(const std::vector<int64_t>& lengths);

/// Expects the array to hold exactly these values.
#define ASSERT_HOLDS(array, expected) \
  ASSERT_TRUE((array).values() == std::vector<double>((expected).begin(), (expected).end()))

/// The largest relative error of rounding to nearest in this type.
double unit_roundoff(DType dtype);

/// `roundings` is how far apart, in units of the array's own roundoff, the two may be rounded.
::testing::AssertionResult near(const Array& actual, const std::vector<double>& expected,
                                double roundings = 1);

/// That level flushes subnormal floats to zero, and has only one NaN.
inline bool is_armv7_neon(Isa isa) {
  return sizeof(void*) == 4 && (isa == Isa::neon || isa == Isa::neonfp16);
}

/// The message of the opsmith::Error that `call` throws, or "" if it throws none.
std::string error_of(FunctionRef<void()> call);

#define EXPECT_REFUSED(statement, text) \
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, text, ::opsmith::test::error_of([&] { statement; }))

/// A suite whose tests run at each level that this machine has.
class AtEachIsa : public ::testing::TestWithParam<Isa> {
 protected:
  OpenMpContext context_{2, GetParam()};
};

#define OPSMITH_TEST_EACH_ISA(Suite)                                                               \
  using Suite = ::opsmith::test::AtEachIsa;                                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite,                                                                \
                           ::testing::ValuesIn(available_isas().data(),                            \
                                               available_isas().data() + available_isas().size()), \
                           [](const auto& test) { return std::string(name_of(test.param)); })

/// Claims any number of threads but runs their calls one by one, last first.
class BackwardsContext final : public Context {
 public:
  BackwardsContext(int threads, Isa isa) : Context(isa), threads_(threads) {}
  int threads() const override { return threads_; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override {
    EXPECT_LE(count, threads_);
    while (count-- > 0) body(count);
  }

 private:
  int threads_;
};

/// Calls `trial(random, context, size)` with small sizes, then with some that many threads share.
/// Shares that run last first show whether any writes past its own end.
void for_each_trial(Isa isa, FunctionRef<void(Random&, const Context&, int64_t)> trial);

}  // namespace opsmith::test

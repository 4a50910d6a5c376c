#include <gtest/gtest.h>

#include <bit>
#include <cstdint>

#include "ops/serving/tables.h"

namespace opsmith::test {
namespace {

// Only a 32-bit CPU has addresses whose top bit is set.
TEST(RowAddresses, OnePastTwoGibibytesIsAValidId) {
  const auto* row = std::bit_cast<const void*>(uintptr_t{0x90000000});
  EXPECT_EQ(ops::serving::address_as_id(row), int64_t{0x90000000});
}

}  // namespace
}  // namespace opsmith::test

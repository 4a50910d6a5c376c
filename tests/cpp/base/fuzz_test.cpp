#include <algorithm>

#include "../../fuzz/arguments.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

// It keeps the fuzzer useful: a call that is always refused would search nothing.
TEST(Fuzzer, EachCallIsBothAcceptedAndRefused) {
  std::vector<std::array<int, 2>> counts(fuzz::index_calls());
  Random random(1);
  std::vector<uint8_t> bytes(500);
  for (int trial = 0; trial < 16000; ++trial) {
    std::ranges::generate(bytes, [&] { return random.integer(0, 255); });
    const auto [call, refused] = fuzz::call_index_operator(bytes);
    ++counts[call][refused];
  }
  for (size_t call = 0; call < counts.size(); ++call)
    EXPECT_GT(std::ranges::min(counts[call]), 0) << "call " << call << ": " << counts[call][0];
}

}  // namespace
}  // namespace opsmith::test

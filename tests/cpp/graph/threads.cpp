// Callers on many threads share one program. `make test-threads` runs this under ThreadSanitizer.

#include <gtest/gtest.h>

#include <thread>
#include <vector>

#include "opsmith/program.h"

namespace opsmith {
namespace {

TEST(ProgramThreads, EachCallerHasARunnerOfItsOwn) {
  const std::vector<float> weights(size_t{64} * 64, 0.25F);
  Graph graph;
  const Value x = graph.input("x", DType::float32, {graph.symbol({"rows"}), 64});
  graph.output(graph.add(
      {.op = Op::linear, .inputs = {x, graph.constant({weights.data(), {64, 64}}), no_value, x}}));
  const SerialContext context;
  const Program program(context, graph);
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      Runner runner(program, {.most_plans = 3});
      for (int64_t rows = 1; rows < 40; ++rows) {
        std::vector<float> in(rows * 64, static_cast<float>(caller)), out(in.size());
        runner.run(context, {{ConstView(in.data(), {rows, 64})}}, {{View(out.data(), {rows, 64})}});
        EXPECT_EQ(out, std::vector<float>(in.size(), 17 * static_cast<float>(caller)));
      }
    });
  }
}

}  // namespace
}  // namespace opsmith

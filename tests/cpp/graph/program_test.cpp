#include "opsmith/program.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include "../../fuzz/program_files.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Programs);

std::vector<Array> results_of(const Context& context, const Program& program,
                              const std::vector<ConstView>& inputs) {
  Runner runner(program);
  std::vector<Array> results;
  for (const Dims& shape : runner.output_shapes(context, inputs)) {
    const Graph& graph = program.graph();
    results.emplace_back(graph.type(graph.outputs()[results.size()].value).dtype, shape);
  }
  runner.run(context, inputs, std::vector<View>(results.begin(), results.end()));
  return results;
}

struct EveryNodeInputs {
  explicit EveryNodeInputs(int64_t batch = 3, int64_t side = 40)
      : images(Random(1).uniform(DType::float32, {batch, 4, side, 6})),
        ids(DType::int64, {batch, 3}) {
    for (int64_t i = 0; i < ids.elements(); ++i) ids.set(i, static_cast<double>(i * 3 % 5));
  }

  Array images, ids;
  std::vector<ConstView> views{images, ids};
};

TEST_P(Programs, AGraphThatIsBuiltByHandComputesWhatItSays) {
  Random random(1);
  const Array weights = random.uniform(DType::float32, {5, 5}),
              gains = random.uniform(DType::float32, {5});
  Graph graph;
  const Value x = graph.input("x", DType::float32, {graph.symbol({"rows"}), 5});
  Value y = graph.add({.op = Op::linear, .inputs = {x, graph.constant(weights)}});
  y = graph.apply(Function::mul, {y, graph.apply(Function::exp, {graph.constant(gains)})});
  graph.output(graph.apply(Function::tanh, {graph.apply(Function::add, {x, y})}));
  const Program program(context_, graph);
  EXPECT_EQ(program.graph().nodes().size(), 3U);
  for (const int64_t rows : {0, 1, 700}) {
    const Array given = random.uniform(DType::float32, {rows, 5});
    const Array found = results_of(context_, program, {given})[0];
    for (int64_t i = 0; i < 5 * rows; ++i) {
      double sum = 0;
      for (int64_t k = 0; k < 5; ++k) sum += given.get(i / 5 * 5 + k) * weights.get(i % 5 * 5 + k);
      ASSERT_NEAR(found.get(i), std::tanh(given.get(i) + sum * std::exp(gains.get(i % 5))), 2e-6);
    }
  }
}

TEST_P(Programs, AFileFromTheScalarLevelGivesTheSameHereOnAnyThreads) {
  const SerialContext scalar(Isa::scalar);
  const std::string path = testing::TempDir() + "opsmith-program-" + std::to_string(getpid());
  const Program first(
      scalar, fuzz::graph_of_every_node(),
      {.rewrites = {false, false, false, false, false, false, false, false, false, false, false}});
  first.save(scalar, path);
  const Program loaded = Program::load(context_, path);
  std::remove(path.c_str());
  const Program rewritten(context_, fuzz::graph_of_every_node());
  const EveryNodeInputs inputs;
  const auto expected = results_of(scalar, first, inputs.views);
  for (const Program& program : {loaded, rewritten}) {
    const auto found = results_of(context_, program, inputs.views);
    const auto again = results_of(BackwardsContext(9, GetParam()), program, inputs.views);
    for (int64_t i = 0; i < found[0].elements(); ++i)
      ASSERT_NEAR(found[0].get(i), expected[0].get(i), 1e-4);
    EXPECT_TRUE(found[0].same_bits(again[0]));
    EXPECT_TRUE(found[1].same_bits(expected[1]));
  }
}

/// Counts the teams that it is asked for.
class TeamCountingContext final : public Context {
 public:
  using Context::Context;
  int threads() const override { return 4; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override {
    ++teams;
    for (int i = 0; i < count; ++i) body(i);
  }
  mutable int teams = 0;
};

TEST_P(Programs, ARunIsOneTeamAndAllocatesNothingForAShapeThatIsKept) {
  const TeamCountingContext context(GetParam());
  const Program program(context, fuzz::graph_of_every_node());
  const EveryNodeInputs large(8, 99), small(1, 3), third(2, 5);
  Runner runner(program, {.most_plans = 2});
  const auto allocations = [&](const EveryNodeInputs& inputs) {
    const auto results = results_of(context, program, inputs.views);
    const std::vector<View> outputs(results.begin(), results.end());
    context.teams = 0;
    return allocations_of([&] { runner.run(context, inputs.views, outputs); });
  };
  EXPECT_GT(allocations(large), 0);
  allocations(small);
  EXPECT_EQ(allocations(large), 0);
  EXPECT_EQ(context.teams, 1);
#ifndef __SANITIZE_ADDRESS__  // There `new` is not counted, and a new plan shows only by that.
  EXPECT_GT(allocations(third), 0);
  EXPECT_EQ(allocations(large), 0);
  EXPECT_GT(allocations(small), 0);
#endif
}

/// A block of a transformer, with all that could go wrong in a slice of its batch: an addend that
/// is broadcast, an input that is read again later, a value that leaves in the middle, and a last
/// node that mixes the samples.
Graph block_of_a_transformer(const Array& up, const Array& down) {
  Graph g;
  const Size batch = g.symbol({"batch"});
  const Value x = g.input("x", DType::float32, {batch, 64, 8});
  const Value positions = g.add(
      {.op = Op::scan, .inputs = {g.input("positions", DType::float32, {1, 64, 8})}, .axis = 1});
  const Value early = g.add({.op = Op::scan, .inputs = {x}, .axis = 0});
  const Value heads = g.permute(
      g.reshape(g.apply(Function::add, {positions, early}), {batch, 64, 2, 4}), {0, 2, 1, 3});
  const Value seen = g.add({.op = Op::attention, .inputs = {heads, heads, heads}, .causal = true});
  const Value rows = g.reshape(g.permute(seen, {0, 2, 1, 3}), {64 * batch, 8});
  const Value wide =
      g.add({.op = Op::linear, .inputs = {rows, g.constant(up)}, .clamp = {.min = 0}});
  const Value sum = g.add({.op = Op::linear, .inputs = {wide, g.constant(down), no_value, rows}});
  const Value last = g.add({.op = Op::normalize, .inputs = {g.reshape(sum, {batch, 64, 8})}});
  g.output(seen);
  g.output(
      g.add({.op = Op::softmax, .inputs = {g.apply(Function::mul, {last, early})}, .axis = 0}));
  return g;
}

TEST(Graphs, ALargeBatchGoesInSlicesWithTheSameBitsAndLessMemory) {
  Random random(1);
  const Array up = random.uniform(DType::float32, {1024, 8});
  const Array down = random.uniform(DType::float32, {8, 1024});
  const Array x = random.uniform(DType::float32, {37, 64, 8});
  const Array positions = random.uniform(DType::float32, {1, 64, 8});
  const SerialContext serial;
  const Program sliced(serial, block_of_a_transformer(up, down));
  const Program whole(serial, block_of_a_transformer(up, down),
                      {.rewrites = {.slice_batches = false}});
  const auto expected = results_of(serial, whole, {x, positions});
  for (const int threads : {1, 2, 64}) {
    const auto found = results_of(BackwardsContext(threads, serial.isa()), sliced, {x, positions});
    EXPECT_TRUE(found[0].same_bits(expected[0]) && found[1].same_bits(expected[1])) << threads;
  }
  const auto measured = [&](const Program& program) {
    Runner runner(program);
    const auto times = runner.profile(serial, {{x, positions}}, {{expected[0], expected[1]}});
    return std::pair(runner.memory_bytes(), times.size());
  };
  const auto [bytes, nodes] = measured(sliced);
  const auto [whole_bytes, whole_nodes] = measured(whole);
  EXPECT_LT(bytes, whole_bytes * 3 / 4);
  EXPECT_EQ(nodes, whole_nodes);
}

TEST(Graphs, ALongChainTakesTheMemoryOfTwoValues) {
  Graph graph;
  Value x = graph.input("x", DType::float32, {256, 256});
  for (int i = 0; i < 20; ++i) x = graph.add({.op = Op::scan, .inputs = {x}, .axis = 1});
  graph.output(x);
  const SerialContext context;
  Runner runner(Program(context, graph));
  const Array in = Random(1).uniform(DType::float32, {256, 256}), out = in.clone();
  runner.run(context, {{in}}, {{out}});
  EXPECT_EQ(runner.memory_bytes(), 2 * in.bytes());
}

TEST(Graphs, MistakesNameTheirCause) {
  const SerialContext context;
  Graph graph;
  const Size rows = graph.symbol({"rows"});
  EXPECT_REFUSED(Program(context, graph), "no input has rows as a size");
  const Value x = graph.input("x", DType::float32, {rows, 4});
  EXPECT_REFUSED(graph.reshape(x, {Size::symbol("other")}), "other has not been declared");
  EXPECT_REFUSED(graph.apply(Function::add, {x, graph.slice(x, 1, 0, 3)}), "do not broadcast");
  EXPECT_REFUSED(graph.apply(Function::bit_and, {x, x}), "bit_and does not take float32");
  EXPECT_REFUSED(graph.add({.op = Op::softmax, .inputs = {99}, .name = "s"}),
                 "softmax 's': input 0 is 99");
  EXPECT_REFUSED(graph.input("y", DType::int8, {1 << 21, 1 << 21}), "the most is");
  Graph unprepared = graph;
  unprepared.output(unprepared.add({.op = Op::linear, .inputs = {x, x}}));
  EXPECT_REFUSED(Program(context, unprepared), "must not depend on the inputs");

  graph.output(graph.apply(Function::neg, {graph.permute(graph.slice(x, 0, 2, 2), {1, 0})}));
  const Program program(context, graph);
  const Array three(DType::float32, {3, 4}), four(DType::float32, {4, 4}),
      out(DType::float32, {4, 2});
  Runner runner(program);
  EXPECT_REFUSED(runner.run(context, {{three}}, {{out}}),
                 "2 elements from 2 on, 1 apart, do not lie among 3");
  EXPECT_REFUSED(runner.run(context, {{four}}, {{three}}), "an output must have shape [4, 2]");
  EXPECT_REFUSED(runner.run(context, {{four}}, {{View(four.data(), DType::float32, {4, 2})}}),
                 "overlaps");
  EXPECT_REFUSED(runner.run(context, {}, {{out}}), "it takes 1 inputs, got 0");
  EXPECT_REFUSED(Runner(program, {.most_bytes = 16}).run(context, {{four}}, {{out}}),
                 "bytes allowed");
}

TEST(Graphs, ADamagedFileIsRefusedOrRuns) {
  for (const auto use : {fuzz::open_damaged_program, fuzz::apply_damaged_delta}) {
    EXPECT_TRUE(use({}));
    Random random(1);
    int ran = 0;
    for (int trial = 0; trial < 300; ++trial) {
      const std::vector<int64_t> numbers = random.integers(32, 255);
      ran += use(std::vector<uint8_t>(numbers.begin(), numbers.end())) ? 1 : 0;
    }
    // Both kinds are needed to reach the planner and the checks before it.
    EXPECT_GT(ran, 15);
    EXPECT_LT(ran, 285);
  }
}

}  // namespace
}  // namespace opsmith::test

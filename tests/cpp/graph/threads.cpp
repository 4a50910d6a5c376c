// Callers on many threads share one program. `make test-threads` runs this under ThreadSanitizer.

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>
#include <numeric>
#include <thread>
#include <vector>

#include "opsmith/program_writer.h"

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

/// Each weight of revision n is n. The outputs are the rows of some ids, and two dense vectors.
void publish_numbered(const std::string& path, float number, std::optional<Revision>& revision) {
  constexpr int64_t rows = 64, width = 48;
  const std::vector<float> values(rows * width, number);
  std::vector<int64_t> ids(rows);
  // The raw table keeps half of its ids from one revision to the next.
  std::iota(ids.begin(), ids.end(), static_cast<int64_t>(number) * rows / 2);
  std::vector<int64_t> evicted(revision ? rows / 2 : 0), all(rows);
  std::iota(evicted.begin(), evicted.end(), ids[0] - rows / 2);
  std::iota(all.begin(), all.end(), 0);

  Graph graph;
  graph.table({"fixed", width, {RowFormat::float32}, rows});
  graph.table({.name = "raw", .width = width, .type = {RowFormat::float32}, .keyed = true});
  for (const int64_t table : {0, 1}) {
    const Value given = graph.input("ids" + std::to_string(table), DType::int64, {rows});
    graph.output(graph.add({.op = Op::embedding,
                            .inputs = {given},
                            .sizes = {width},
                            .features = {{table, 0, Pooling::none}}}));
  }
  for (const int64_t size : {width, width + 1})
    graph.output(graph.constant({values.data(), {size}}));
  const SerialContext context;
  ProgramWriter writer(context, Program(context, graph), path,
                       {{TableContents{rows}, {rows, evicted}}}, revision);
  writer.add(context, 0, {{values.data(), {rows, width}}, revision ? ConstView(all) : ConstView()});
  writer.add(context, 1, {{values.data(), {rows, width}}, ids});
  revision = writer.finish(context);
}

void expect_whole_rows_until(const Program& program, float last) {
  const SerialContext context;
  Runner runner(program);
  std::vector<int64_t> fixed(64), raw(64);
  std::iota(fixed.begin(), fixed.end(), 0);
  std::vector<float> rows(size_t{128} * 48), first(48), second(49);
  while (first[0] != last) {
    std::iota(raw.begin(), raw.end(), static_cast<int64_t>(first[0]) * 32 + 16);
    runner.run(context, {{ConstView(fixed), ConstView(raw)}},
               {{View(rows.data(), {64, 48}), View(&rows[size_t{64} * 48], {64, 48}),
                 View(first.data(), {48}), View(second.data(), {49})}});
    ASSERT_EQ(first[0], second[48]);
    for (size_t i = 0; i < rows.size(); ++i) ASSERT_EQ(rows[i], rows[i / 48 * 48]);
    ASSERT_GE(rows[0], first[0]);
  }
}

TEST(ProgramThreads, RunsSeeWholeRowsAndOneSetOfWeightsWhileDeltasArrive) {
  const SerialContext context;
  const std::string path = testing::TempDir() + "opsmith-live-" + std::to_string(getpid());
  for (const TablePlace place : {TablePlace::memory, TablePlace::mapped, TablePlace::disk}) {
    std::optional<Revision> revision;
    publish_numbered(path, 0, revision);
    Program program = Program::load(context, path, {place, 4096});
    const std::jthread callers[] = {std::jthread(expect_whole_rows_until, program, 40),
                                    std::jthread(expect_whole_rows_until, program, 40),
                                    std::jthread([&] { program.save(context, path + "-saved"); })};
    for (int number = 1; number <= 40; ++number) {
      publish_numbered(path, static_cast<float>(number), revision);
      program.apply_delta(context, path);
    }
  }
  std::remove(path.c_str());
  std::remove((path + "-saved").c_str());
}

}  // namespace
}  // namespace opsmith

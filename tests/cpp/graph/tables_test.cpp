// Programs that have embedding tables, beside a plain loop over a map from ids to rows.

#include <unistd.h>

#include <cstdio>
#include <map>
#include <optional>
#include <vector>

#include "opsmith/program_writer.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(ProgramTables);

constexpr int64_t known_ids = 60;

struct TemporaryPath {
  explicit TemporaryPath(const char* name)
      : text(testing::TempDir() + "opsmith-" + name + std::to_string(getpid())) {}
  ~TemporaryPath() { std::remove(text.c_str()); }
  std::string text;
};

/// A table as a trainer has it. Its values are those that its type can hold.
struct TrainedTable {
  int64_t id_of(int64_t n) const { return table.id_count ? n : (n - 30) * (int64_t{1} << 57); }

  /// Gives the ids new rows, and returns them encoded.
  Array rewrite(Random& random, const std::vector<int64_t>& ids) {
    const SerialContext context;
    const Array values = random.uniform(DType::float32, {std::ssize(ids), table.width});
    Array codes(DType::uint8, {std::ssize(ids), bytes_per_row(table.type.format, table.width)});
    quantize_rows(context, values, table.type, codes);
    dequantize_rows(context, codes, table.type, values);
    const std::vector<double> all = values.values();
    for (int64_t i = 0; i < std::ssize(ids); ++i)
      rows[ids[i]].assign(all.begin() + i * table.width, all.begin() + (i + 1) * table.width);
    return codes;
  }

  Table table;
  std::map<int64_t, std::vector<double>> rows{};
};

struct Recommender {
  explicit Recommender(Random& random) {
    node.keys = random.integer(1, 4);
    for (int64_t t = random.integer(1, 3); t > 0; --t) {
      Table table{"t" + std::to_string(t), random.pick<int64_t>({1, 7, 16, 70, 256})};
      table.type.format = random.pick({RowFormat::float32, RowFormat::float16, RowFormat::int8,
                                       RowFormat::int4, RowFormat::int2});
      // Features that share a key read the same ids, so all the tables have ids of one kind.
      const bool is_raw = tables.empty() ? random.one_in(2) : !tables[0].table.id_count;
      if (!is_raw) table.id_count = known_ids;
      table.keyed = is_raw || random.one_in(2);
      graph.table(table);
      tables.push_back({table});
    }
    int64_t columns = 0;
    is_weighted = random.one_in(3);
    for (int64_t f = random.integer(1, 5); f > 0; --f) {
      Feature feature{random.integer(0, std::ssize(tables) - 1), random.integer(0, node.keys - 1)};
      if (!is_weighted && random.one_in(2)) feature.pooling = Pooling::mean;
      if (tables[0].table.id_count && random.one_in(3)) feature.padding_id = 3;
      columns += tables[feature.table].table.width;
      node.features.push_back(feature);
    }
    const Size samples = graph.symbol({"samples"}), count = graph.symbol({"ids"});
    node.sizes = {columns};
    node.inputs = {graph.input("ids", DType::int64, {count}),
                   graph.input("lengths", DType::int32, {node.keys * samples})};
    if (is_weighted) node.inputs.push_back(graph.input("factors", DType::float32, {count}));
    graph.output(graph.add(node));
  }

  /// Trains a little, and writes the base, or the delta that comes after `follows`.
  Revision publish(Random& random, const Context& context, const std::string& path,
                   std::optional<Revision> follows) {
    std::vector<std::vector<int64_t>> changed(tables.size()), evicted(tables.size());
    std::vector<TableContents> contents;
    for (size_t t = 0; t < tables.size(); ++t) {
      TrainedTable& own = tables[t];
      for (int64_t n = 0; n < known_ids; ++n) {
        if (random.one_in(3) || !(follows || own.table.keyed))
          changed[t].push_back(own.id_of(n));
        else if (own.table.keyed && random.one_in(3) && own.rows.erase(own.id_of(n)) > 0)
          evicted[t].push_back(own.id_of(n));
      }
      contents.push_back({std::ssize(changed[t]), evicted[t]});
    }
    ProgramWriter writer(context, Program(context, graph), path, contents, follows);
    for (int64_t t = 0; t < std::ssize(tables); ++t) {
      const Array codes = tables[t].rewrite(random, changed[t]);
      const bool needs_ids = follows || tables[t].table.keyed;
      writer.add(context, t, {codes, needs_ids ? ConstView(changed[t]) : ConstView()});
    }
    return writer.finish(context);
  }

  Graph graph;
  Node node{.op = Op::embedding, .by_lengths = true};
  std::vector<TrainedTable> tables;
  bool is_weighted;
};

struct Request {
  Request(Random& random, const Recommender& model, int64_t batch, int64_t longest)
      : samples(batch),
        lengths(DType::int32, random.integers(model.node.keys * samples, longest)),
        offsets({0}) {
    for (const double length : lengths.values())
      offsets.push_back(offsets.back() + static_cast<int64_t>(length));
    for (const int64_t n : random.integers(offsets.back(), known_ids - 1))
      ids.push_back(model.tables[0].id_of(n));
    factors = random.uniform(DType::float32, {offsets.back()});
    inputs = {ids, lengths};
    if (model.is_weighted) inputs.emplace_back(factors);
  }

  std::vector<double> expected(const Recommender& model) const {
    std::vector<double> results;
    for (int64_t sample = 0; sample < samples; ++sample) {
      for (const Feature& feature : model.node.features) {
        const TrainedTable& table = model.tables[feature.table];
        const int64_t bag = feature.key * samples + sample;
        std::vector<double> sums(table.table.width);
        double length = 0;
        for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
          if (ids[i] == feature.padding_id) continue;
          ++length;
          const auto row = table.rows.find(ids[i]);
          for (size_t c = 0; row != table.rows.end() && c < sums.size(); ++c)
            sums[c] += row->second[c] * (model.is_weighted ? factors.get(i) : 1);
        }
        const double divisor = feature.pooling == Pooling::mean ? std::max(length, 1.0) : 1;
        for (const double sum : sums) results.push_back(sum / divisor);
      }
    }
    return results;
  }

  int64_t samples;
  Array lengths, factors;
  std::vector<int64_t> offsets, ids;
  std::vector<ConstView> inputs;
};

Array answer(const Context& context, Runner& runner, const Request& request) {
  Array out(DType::float32, runner.output_shapes(context, request.inputs)[0]);
  runner.run(context, request.inputs, {{out}});
  return out;
}

TEST_P(ProgramTables, EveryPlaceFollowsTheTrainerWithTheSameBits) {
  const TemporaryPath base("base"), delta("delta");
  const BackwardsContext crowded(7, GetParam());
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    Recommender model(random);
    Revision revision = model.publish(random, context_, base.text, {});
    std::vector<Program> programs;
    std::vector<Runner> runners;
    for (const TablePlace place : {TablePlace::memory, TablePlace::mapped, TablePlace::disk})
      runners.emplace_back(
          programs.emplace_back(Program::load(context_, base.text, {place, 2000})));
    for (const int64_t samples : {3, 1, 0, 90}) {
      const Request request(random, model, samples, random.pick<int64_t>({1, 5, 40}));
      const Array found = answer(context_, runners[0], request);
      const std::vector<double> expected = request.expected(model);
      for (int64_t i = 0; i < found.elements(); ++i)
        ASSERT_NEAR(found.get(i), expected[i], 1e-4) << "seed " << seed;
      ASSERT_TRUE(answer(crowded, runners[1], request).same_bits(found)) << "seed " << seed;
      ASSERT_TRUE(answer(crowded, runners[2], request).same_bits(found)) << "seed " << seed;

      revision = model.publish(random, context_, delta.text, revision);
      for (Program& program : programs) {
        program.apply_delta(context_, delta.text);
        ASSERT_EQ(program.revision(), revision);
      }
    }
  }
}

TEST_P(ProgramTables, OtherBagsOfOneBatchSizeNeedNoNewPlan) {
  const TemporaryPath base("base");
  Random random(1);
  Recommender model(random);
  model.publish(random, context_, base.text, {});
  Runner runner(Program::load(context_, base.text));
  for (int i = 0; i < 100; ++i) answer(context_, runner, Request(random, model, 8, 9));
  for (int i = 0; i < 20; ++i) {
    const Request request(random, model, 8, 9);
    const Array out(DType::float32, {8, static_cast<int64_t>(request.expected(model).size() / 8)});
    EXPECT_EQ(allocations_of([&] { runner.run(context_, request.inputs, {{out}}); }), 0);
  }
}

TEST(ProgramWriters, MistakesNameTheirCauseAndLeaveNoFile) {
  const SerialContext context;
  const TemporaryPath path("mistakes");
  Graph graph;
  graph.table({"fixed", 2, {}, 3});
  graph.table({.name = "raw", .width = 2, .keyed = true});
  const Value ids = graph.input("ids", DType::int64, {4});
  for (const int64_t table : {0, 1}) {
    graph.output(graph.add({.op = Op::embedding,
                            .inputs = {ids},
                            .sizes = {2},
                            .features = {{table, 0, Pooling::none}}}));
  }
  const Program program(context, graph);
  const Array three = Random(1).uniform(DType::float32, {3, 2});
  const auto write = [&](int64_t fixed_rows, int64_t raw_rows, const std::vector<int64_t>& raw) {
    ProgramWriter writer(context, program, path.text, {{TableContents{fixed_rows}, {raw_rows}}});
    writer.add(context, 0, {three});
    writer.add(context, 1, {three, raw});
    writer.finish(context);
  };
  EXPECT_REFUSED(write(2, 3, {7, 8, 9}), "fixed");
  EXPECT_REFUSED(write(3, 2, {7, 8, 9}), "raw");
  EXPECT_REFUSED(write(3, 4, {7, 8, 9}), "raw");
  EXPECT_REFUSED(write(3, 3, {7, 8}), "ids");
  EXPECT_REFUSED(write(3, 3, {7, 8, 7}), "7");
  EXPECT_NE(access(path.text.c_str(), F_OK), 0);
  const Array zeros(DType::int64, std::vector<int>(4));
  EXPECT_REFUSED(Runner(program).output_shapes(context, {{zeros}}), "without its tables' rows");
}

}  // namespace
}  // namespace opsmith::test

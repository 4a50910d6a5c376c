// Dynamic tables against a model that scans all its rows for each decision.

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "opsmith/dynamic_embedding.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

using Ids = std::vector<int64_t>;
using Rows = std::vector<int32_t>;

class Model {
 public:
  explicit Model(DynamicTableOptions options) : options_(std::move(options)) {}

  /// Empty if the batch does not fit.
  std::optional<Rows> admit(const Ids& ids, int64_t step, std::set<int32_t> held) {
    Model next = *this;
    const Ids newcomers = next.use(ids, step, held);
    if (std::ssize(held) + std::ssize(newcomers) > options_.max_rows.value_or(INT32_MAX)) return {};
    next.make_room(std::ssize(newcomers), step, held);
    for (const int64_t id : newcomers) next.add(id, step);
    next.age(std::ssize(ids));
    *this = std::move(next);
    Rows rows;
    for (const int64_t id : ids) rows.push_back(entries_.contains(id) ? entries_[id].row : -1);
    return rows;
  }

  DynamicTableStatistics statistics;

 private:
  struct Entry {
    int64_t score, step;
    int32_t row;
  };

  bool counts_uses() const { return options_.eviction == Eviction::lfu; }

  Ids use(const Ids& ids, int64_t step, std::set<int32_t>& held) {
    ++lookups_;
    Ids missing;
    std::set<int64_t> seen;
    for (const int64_t id : ids) {
      if (const auto found = entries_.find(id); found != entries_.end()) {
        Entry& entry = found->second;
        entry = {counts_uses() ? std::min<int64_t>(entry.score + 1, 255) : lookups_, step,
                 entry.row};
        held.insert(entry.row);
      } else {
        ++counts_[id];
        if (seen.insert(id).second) missing.push_back(id);
      }
    }
    std::erase_if(missing, [&](int64_t id) { return counts_[id] < options_.min_count; });
    return missing;
  }

  void make_room(int64_t newcomers, int64_t step, const std::set<int32_t>& held) {
    const auto in_order = [&](bool by_score) {
      std::set<std::tuple<int64_t, int64_t, int32_t, int64_t>> order;
      for (const auto& [id, entry] : entries_) {
        if (!held.contains(entry.row))
          order.emplace(by_score ? entry.score : 0, entry.step, entry.row, id);
      }
      return order;
    };
    const auto drop = [&](int64_t id, int64_t& counter) {
      free_.push_back(entries_[id].row);
      entries_.erase(id);
      ++counter;
      --statistics.rows;
    };
    for (const auto& [score, last, row, id] : in_order(false)) {
      if (step - last > options_.expire_after.value_or(INT32_MAX)) drop(id, statistics.expirations);
    }
    for (const auto& [score, last, row, id] : in_order(true)) {
      if (statistics.rows + newcomers > options_.max_rows.value_or(INT32_MAX))
        drop(id, statistics.evictions);
    }
  }

  void add(int64_t id, int64_t step) {
    if (free_.empty()) free_.push_back(static_cast<int32_t>(entries_.size()));
    entries_[id] = {counts_uses() ? std::min<int64_t>(counts_[id], 255) : lookups_, step,
                    free_.back()};
    free_.pop_back();
    counts_.erase(id);
    ++statistics.admissions;
    ++statistics.rows;
  }

  void age(int64_t uses) {
    statistics.waiting = std::ssize(counts_);
    if (!counts_uses() || !options_.max_rows || (uses_ += uses) < 10 * *options_.max_rows) return;
    uses_ = 0;
    for (auto& [id, entry] : entries_) entry.score /= 2;
  }

  DynamicTableOptions options_;
  std::map<int64_t, Entry> entries_;
  std::map<int64_t, int64_t> counts_;
  Rows free_;
  int64_t lookups_ = 0, uses_ = 0;
};

BatchRows admit(const Context& context, DynamicEmbedding& module, const Ids& ids,
                int64_t step = 0) {
  const Ids offsets{0, std::ssize(ids)};
  return module.admit(context, {ids, offsets}, {}, {step});
}

Rows list_of(const BatchRows& rows) {
  return {rows.view().as<int32_t>(), rows.view().as<int32_t>() + rows.view().size(0)};
}

/// A module that has only been given what another one saved.
DynamicEmbedding resumed(const Context& context, const DynamicEmbedding& module,
                         const DynamicTableOptions& table) {
  const auto [rows, free_rows, waiting, free_waiting] = module.state_sizes(0);
  const std::array arrays{
      Array(DType::int64, Dims{rows}),        Array(DType::int64, Dims{rows}),
      Array(DType::int64, Dims{rows}),        Array(DType::float32, {rows, table.width}),
      Array(DType::int64, Dims{free_rows}),   Array(DType::int64, {waiting, 3}),
      Array(DType::int64, Dims{free_waiting})};
  DynamicTableState state{arrays[0], arrays[1], arrays[2], {arrays[3]},
                          arrays[4], arrays[5], arrays[6]};
  module.save(context, 0, state);
  DynamicEmbedding copy({&table, 1});
  copy.restore(context, 0, state);
  return copy;
}

auto counters_of(const DynamicTableStatistics& s) {
  return std::tuple(s.rows, s.admissions, s.evictions, s.expirations, s.waiting);
}

TEST(DynamicEmbedding, GivesTheRowsThatTheModelDoes) {
  int64_t refusals = 0, evictions = 0, expirations = 0;
  for (int seed = 0; seed < 120; ++seed) {
    Random random(seed);
    // The largest take several levels of the tree, several segments of the index, and threads.
    const int64_t size = seed % 40 == 0 ? 3000 : random.pick({4, 30, 100});
    DynamicTableOptions table{
        "t", 2, {}, random.pick({Eviction::lru, Eviction::lfu}), random.pick({1, 1, 3})};
    if (!random.one_in(4)) table.max_rows = 2 * size;
    if (random.one_in(3)) table.expire_after = random.integer(1, 6);
    const BackwardsContext context(random.pick({1, 7}), default_isa());
    DynamicEmbedding module({&table, 1});
    Model model(table);
    const uint64_t stride = random.pick<uint64_t>({1, uint64_t{1} << 48, 0x9e3779b97f4a7c15});
    std::deque<BatchRows> held;
    for (int64_t turn = 0, step = 0; turn < 40; ++turn, step += random.pick({0, 1, 1, 2})) {
      for (const int64_t kept = random.pick({0, 0, 1, 3}); std::ssize(held) > kept;)
        held.pop_front();
      if (held.empty() && random.one_in(8)) module = resumed(context, module, table);
      std::set<int32_t> held_rows;
      for (const BatchRows& batch : held)
        std::ranges::copy(list_of(batch), std::inserter(held_rows, held_rows.end()));
      held_rows.erase(-1);
      Ids ids(random.integer(0, 2 * size));
      for (int64_t& id : ids) {
        const int64_t number = random.integer(0, random.pick<int64_t>({1, size, 6 * size}));
        id = static_cast<int64_t>(static_cast<uint64_t>(number - 1) * stride);
      }
      if (const auto expected = model.admit(ids, step, held_rows)) {
        held.push_back(admit(context, module, ids, step));
        ASSERT_TRUE(list_of(held.back()) == *expected) << "seed " << seed << ", turn " << turn;
      } else {
        EXPECT_REFUSED(admit(context, module, ids, step), "but max_rows is");
        ++refusals;
      }
      ASSERT_EQ(counters_of(module.statistics(0)), counters_of(model.statistics))
          << "seed " << seed;
    }
    evictions += model.statistics.evictions;
    expirations += model.statistics.expirations;
  }
  EXPECT_GT(std::min({refusals, evictions, expirations}), 10);
}

TEST(DynamicEmbedding, BeyondItsCapacityAdmissionIsLateAndNeverEarly) {
  Random random(1);
  const DynamicTableOptions table{.name = "t", .width = 1, .min_count = 3, .count_capacity = 20};
  DynamicEmbedding module({&table, 1});
  std::map<int64_t, int64_t> seen;
  int64_t late = 0;
  for (int turn = 0; turn < 100; ++turn) {
    const Ids ids = random.integers(random.integer(0, 40), 300);
    const Rows rows = list_of(admit(SerialContext(), module, ids));
    for (const int64_t id : ids) ++seen[id];
    for (size_t i = 0; i < ids.size(); ++i) {
      ASSERT_TRUE(rows[i] < 0 || seen[ids[i]] >= 3);
      late += static_cast<int64_t>(rows[i] < 0 && seen[ids[i]] >= 3);
    }
    ASSERT_LE(module.statistics(0).waiting, 20);
  }
  EXPECT_GT(std::min(late, module.statistics(0).rows), 0);
}

TEST(DynamicEmbedding, GrowingKeepsEveryRowAndItsValue) {
  const OpenMpContext context(2);
  const DynamicTableOptions table{"t", 8};
  DynamicEmbedding module({&table, 1});
  Ids all{INT64_MIN, INT64_MAX, -1, 0};
  admit(context, module, all);
  module.tables()[0].weights.as<float>()[8] = 7;
  for (int64_t block = 1; block <= 20; ++block) {
    Ids ids(10000);
    for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = block << 32 | i;
    admit(context, module, ids);
    all.insert(all.end(), ids.begin(), ids.end());
  }
  const Ids offsets{0, std::ssize(all)};
  const Rows rows = list_of(module.find(context, {all, offsets}));
  for (int32_t i = 0; i < std::ssize(rows); ++i) ASSERT_EQ(rows[i], i);
  EXPECT_EQ(module.tables()[0].weights.as<float>()[8], 7);
  EXPECT_LE(module.statistics(0).map_bytes, 32 * std::ssize(all));
}

OPSMITH_TEST_EACH_ISA(DynamicRows);

TEST_P(DynamicRows, AReusedRowStartsAsItsIdDoesAnywhere) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    const DynamicEmbeddingOptions options{dtype, 0.5, 9, OptimizerKind::adam, DType::float32, true};
    const DynamicTableOptions small{"t", 37, 1}, roomy{"t", 37};
    DynamicEmbedding used({&small, 1}, options), fresh({&roomy, 1}, options);
    admit(context_, used, {5});
    const EmbeddingTable row = used.tables()[0];
    const std::array arrays{row.weights, row.squares, row.momentum, row.row_steps};
    for (const View& array : arrays) std::memset(array.data(), 1, array.bytes());
    admit(context_, used, {-8});
    admit(SerialContext(Isa::scalar), fresh, {3, -8});

    const auto* expected = fresh.tables()[0].weights.as<std::byte>();
    EXPECT_EQ(std::memcmp(row.weights.data(), expected + row.weights.bytes(), row.weights.bytes()),
              0);
    EXPECT_NE(std::memcmp(row.weights.data(), expected, row.weights.bytes()), 0);
    for (const View& state : std::span(arrays).subspan(1))
      EXPECT_EQ(std::count(state.as<char>(), state.as<char>() + state.bytes(), 0), state.bytes());
  }
}

TEST(DynamicEmbedding, RefusesBadSettings) {
  const auto build = [](std::vector<DynamicTableOptions> tables) {
    const DynamicEmbedding module(tables);
  };
  EXPECT_REFUSED(build({}), "at least one table");
  EXPECT_REFUSED(build({{"t", 0}}), "the width of table 't'");
  EXPECT_REFUSED(build({{"t", 1, 0}}), "max_rows of table 't'");
  EXPECT_REFUSED(build({{"t", 1}, {"t", 2}}), "two tables are named 't'");
}

// Stored shards are laid out by these.
TEST(DynamicEmbedding, AnIdKeepsItsShard) {
  Ids shards;
  for (const int64_t id : Ids{0, 1, -1, INT64_MIN, 123456789}) shards.push_back(shard_of(id, 1000));
  EXPECT_EQ(shards, (Ids{611, 898, 147, 69, 469}));
}

}  // namespace
}  // namespace opsmith::test

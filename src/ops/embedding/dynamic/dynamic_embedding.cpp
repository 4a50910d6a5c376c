#include "opsmith/dynamic_embedding.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>

#include "ops/embedding/dynamic/dynamic_table.h"
#include "runtime/tasks.h"

namespace opsmith {

struct BatchRows::Impl {
  Impl(int64_t id_count, int64_t first_id)
      : rows(id_count * int64_t{sizeof(int32_t)}), count(id_count) {
    std::fill_n(rows.data<int32_t>(), first_id, -1);
  }

  Buffer rows;
  int64_t count;
  std::vector<ops::embedding::IdRanges> ranges{};  ///< Of each table.
  uint32_t step = 0;                               ///< As in `HeldBatch`.
};

ConstView BatchRows::view() const {
  return impl_ ? ConstView(impl_->rows.data<int32_t>(), {impl_->count}) : ConstView();
}

namespace ops::embedding {
namespace {

/// In bytes of memory traffic. An id that is found costs two cache lines.
constexpr int64_t find_cost = 2 * cache_line;
constexpr int64_t admission_cost = 8 * cache_line;

void check_options(const Check& check, const DynamicTableOptions& table) {
  const auto within = [&](std::string_view name, int64_t value, int64_t greatest) {
    check.that(value >= 1 && value <= greatest, "{} of table '{}' must be from 1 to {}, got {}",
               name, table.name, greatest, value);
  };
  within("the width", table.width, 1 << 24);
  within("max_rows", table.max_rows.value_or(1), max_dynamic_rows);
  within("min_count", table.min_count, INT32_MAX);
  within("count_capacity", table.count_capacity, max_dynamic_rows);
  within("expire_after", table.expire_after.value_or(1), INT32_MAX);
}

void check_options(const Check& check, const DynamicEmbeddingOptions& options) {
  check.that(is_kernel_float(options.dtype), "dtype must be float32, float16 or bfloat16, got {}",
             options.dtype);
  check.that(options.init_range >= 0 && std::isfinite(static_cast<float>(2 * options.init_range)),
             "init_range must be finite and not negative, got {}", options.init_range);
  const OptimizerTraits& traits = traits_of(options.optimizer);
  check.that(options.state_dtype == DType::float32 ||
                 (traits.narrow_state && options.state_dtype == DType::bfloat16),
             "the state of {} cannot be {}", traits.name, options.state_dtype);
}

struct TableRange {
  int64_t table;
  IdRange range;
};

/// Runs `body` on pieces of about equal cost that cover the ranges.
void for_each_piece(const Context& context, std::span<const IdRanges> ranges,
                    FunctionRef<int64_t(int64_t)> cost_of_table,
                    FunctionRef<void(int64_t, IdRange)> body) {
  int64_t cost = 0;
  for (int64_t t = 0; t < std::ssize(ranges); ++t) cost += total_of(ranges[t]) * cost_of_table(t);
  const int workers = workers_for(context, cost);
  std::vector<TableRange> pieces;
  for (int64_t t = 0; t < std::ssize(ranges); ++t) {
    for (const auto& [begin, end] : ranges[t]) {
      const int64_t count = end - begin;
      const int64_t parts = divide_up(count * cost_of_table(t), task_cost_for(cost, workers));
      for (int64_t part = 0; part < parts; ++part) {
        pieces.push_back(
            {t,
             {begin + part_start(count, parts, part), begin + part_start(count, parts, part + 1)}});
      }
    }
  }
  run_tasks(context, workers, std::ssize(pieces),
            [&](int64_t i, int) { body(pieces[i].table, pieces[i].range); });
}

Contiguous checked_uses(const Check& check, const Context& context, const ConstView& uses,
                        int64_t ids) {
  if (!uses.present()) return {};
  check.dtype("uses", uses, DType::int32);
  check.shape("uses", uses, {ids});
  Contiguous counts(context, uses);
  for (int64_t i = 0; i < ids; ++i)
    check.that(counts.as<int32_t>()[i] > 0, "uses[{}] is {}", i, counts.as<int32_t>()[i]);
  return counts;
}

}  // namespace
}  // namespace ops::embedding

struct DynamicEmbedding::Impl {
  using Held = std::shared_ptr<const BatchRows::Impl>;

  ops::embedding::Shapes shapes() const {
    ops::embedding::Shapes found;
    found.reserve(tables.size());
    for (const auto& table : tables)
      found.push_back({0, table.options().width, table.options().name});
    return found;
  }

  void check_table(int64_t table) const {
    check.that(below(table, std::ssize(tables)), "there is no table {}, of {}", table,
               tables.size());
  }

  std::vector<Held> still_held() {
    std::erase_if(held, [](const auto& rows) { return rows.expired(); });
    std::vector<Held> alive;
    for (const auto& rows : held) {
      if (Held locked = rows.lock()) alive.push_back(std::move(locked));
    }
    return alive;
  }

  /// The second half of `admit`, which follows the lookup of the ids that have rows.
  void add_rows(const Context& context, std::span<const ops::embedding::TableLookup> lookups,
                const std::vector<bool>& frozen, std::span<const std::atomic<int64_t>> missing) {
    using namespace ops::embedding;
    int64_t cost = 0;
    for (const auto& count : missing) cost += count * admission_cost;
    std::vector<FreshRows> fresh(tables.size());
    std::exception_ptr failure;
    try {
      run_tasks(context, workers_for(context, cost), std::ssize(tables), [&](int64_t t, int) {
        if (!frozen[t]) fresh[t] = tables[t].admit(lookups[t], missing[t]);
      });
    } catch (const std::bad_alloc&) {
      // The other tables' new ids must still not find an evicted id's values in their rows.
      failure = std::current_exception();
    }
    std::vector<IdRanges> ranges(tables.size());
    for (size_t t = 0; t < tables.size(); ++t) ranges[t] = {{0, std::ssize(fresh[t].rows)}};
    for_each_piece(
        context, ranges,
        [&](int64_t t) { return 2 * tables[t].storage().row_bytes() + cache_line; },
        [&](int64_t t, IdRange range) {
          tables[t].storage().start_afresh(
              context.isa(), std::span(fresh[t].rows).subspan(range.begin, range.end - range.begin),
              fresh[t].ids.data() + range.begin);
        });
    if (failure) std::rethrow_exception(failure);
  }

  Check check{"DynamicEmbedding"};
  DynamicEmbeddingOptions options{};
  std::vector<ops::embedding::DynamicTable> tables{};
  std::vector<std::weak_ptr<const BatchRows::Impl>> held{};
};

DynamicEmbedding::DynamicEmbedding(std::span<const DynamicTableOptions> tables,
                                   const DynamicEmbeddingOptions& options)
    : impl_(std::make_unique<Impl>()) {
  const Check& check = impl_->check;
  check.that(!tables.empty(), "there must be at least one table");
  ops::embedding::check_options(check, options);
  impl_->options = options;
  for (const DynamicTableOptions& table : tables) {
    ops::embedding::check_options(check, table);
    check.that(std::ranges::count(tables, table.name, &DynamicTableOptions::name) == 1,
               "two tables are named '{}'", table.name);
    impl_->tables.emplace_back(table, options);
  }
}

DynamicEmbedding::DynamicEmbedding(DynamicEmbedding&&) noexcept = default;
DynamicEmbedding& DynamicEmbedding::operator=(DynamicEmbedding&&) noexcept = default;
DynamicEmbedding::~DynamicEmbedding() = default;

BatchRows DynamicEmbedding::find(const Context& context, const EmbeddingBatch& batch,
                                 const EmbeddingOptions& options) const {
  using namespace ops::embedding;
  const TableIds given(impl_->check, context, impl_->shapes(), batch, options);
  BatchRows result;
  result.impl_ = std::make_shared<BatchRows::Impl>(given.ids.size(0), given.first_id);
  for_each_piece(
      context, given.ranges, [](int64_t) { return find_cost; },
      [&](int64_t t, IdRange range) {
        impl_->tables[t].find(given.ids.indices(), range, result.impl_->rows.data<int32_t>());
      });
  return result;
}

BatchRows DynamicEmbedding::admit(const Context& context, const EmbeddingBatch& batch,
                                  const EmbeddingOptions& options,
                                  const AdmissionOptions& admission) {
  using namespace ops::embedding;
  const Check& check = impl_->check;
  std::vector<DynamicTable>& tables = impl_->tables;
  const TableIds given(check, context, impl_->shapes(), batch, options);
  const Contiguous uses = checked_uses(check, context, admission.uses, given.ids.size(0));
  check.that(below(admission.step, IdRecord::vacant), "step must be from 0 to {}, got {}",
             IdRecord::vacant - 1, admission.step);
  const auto step = static_cast<uint32_t>(admission.step);
  std::vector<bool> frozen(tables.size());
  for (const int64_t table : admission.frozen_tables) {
    impl_->check_table(table);
    frozen[table] = true;
  }

  const auto own = std::make_shared<BatchRows::Impl>(given.ids.size(0), given.first_id);
  own->ranges = given.ranges;
  own->step = step;
  auto* rows = own->rows.data<int32_t>();
  std::vector<Impl::Held> held = impl_->still_held();
  held.insert(held.begin(), own);
  std::vector<TableLookup> lookups;
  lookups.reserve(tables.size());
  for (size_t t = 0; t < tables.size(); ++t) {
    lookups.push_back({given.ids.indices(), uses.as<int32_t>(), rows, &own->ranges[t], step, {}});
    for (const Impl::Held& each : held)
      lookups[t].held.push_back({each->rows.data<int32_t>(), &each->ranges[t], each->step});
    if (!frozen[t]) tables[t].check_room(check, lookups[t]);
  }
  impl_->held.push_back(own);

  std::vector<std::atomic<int64_t>> missing(tables.size());
  for_each_piece(
      context, given.ranges, [](int64_t) { return find_cost; },
      [&](int64_t t, IdRange range) {
        if (frozen[t]) return tables[t].find_and_keep(lookups[t], range);
        missing[t] += tables[t].find_and_use(lookups[t], range);
      });
  impl_->add_rows(context, lookups, frozen, missing);
  BatchRows result;
  result.impl_ = own;
  return result;
}

std::vector<EmbeddingTable> DynamicEmbedding::tables() const {
  std::vector<EmbeddingTable> views;
  views.reserve(impl_->tables.size());
  for (const auto& table : impl_->tables) views.push_back(table.view());
  return views;
}

DynamicTableStatistics DynamicEmbedding::statistics(int64_t table) const {
  impl_->check_table(table);
  return impl_->tables[table].statistics();
}

std::vector<int64_t> DynamicEmbedding::ids(int64_t table) const {
  impl_->check_table(table);
  return impl_->tables[table].ids();
}

DynamicTableSizes DynamicEmbedding::state_sizes(int64_t table) const {
  impl_->check_table(table);
  return impl_->tables[table].state_sizes();
}

void DynamicEmbedding::save(const Context& context, int64_t table, DynamicTableState& state) const {
  impl_->check_table(table);
  impl_->tables[table].save(impl_->check, context, state);
}

void DynamicEmbedding::restore(const Context& context, int64_t table,
                               const DynamicTableState& state) {
  impl_->check_table(table);
  impl_->check.that(impl_->still_held().empty(),
                    "a table cannot be restored while the rows of a batch are held");
  const DynamicTableOptions& options = impl_->tables[table].options();
  const std::string subject = format_text("DynamicEmbedding: table '{}'", options.name);
  ops::embedding::DynamicTable restored(options, impl_->options);
  restored.restore(Check(subject), context, state);
  impl_->tables[table] = std::move(restored);
}

}  // namespace opsmith

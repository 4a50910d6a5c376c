#include "graph/live_program.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/file/program_file.h"
#include "graph/file/writing.h"
#include "ops/common/checked_indices.h"
#include "ops/serving/live/live_tables.h"

namespace opsmith::graph {
namespace {

void check_follows(const Check& check, const std::optional<Revision>& own, const Revision& needed) {
  if (!own) check.fail("a delta follows a file, and this program has not been saved or loaded");
  check.that(own->base == needed.base,
             "it is a delta for another model: its chain began with another base than this one's");
  check.that(own->number <= needed.number,
             "it is out of order: it is delta {}, and this program has applied {} already",
             needed.number + 1, own->number);
  check.that(own->number == needed.number,
             "it is out of order: it is delta {}, and this program needs delta {} next",
             needed.number + 1, own->number + 1);
  check.that(own->latest == needed.latest,
             "it is out of order: it follows another delta {} than the one that this program has",
             own->number);
}

/// Callers have sized their arrays by the old graph, and the tables stay.
void check_same_interface(const Check& check, const Graph& old, const Graph& now) {
  check.that(std::ranges::equal(old.tables(), now.tables()),
             "it is a delta for another model: its tables differ from this program's");
  const auto same_value = [&](Value a, Value b) {
    return old.type(a).dtype == now.type(b).dtype && old.type(a).shape == now.type(b).shape;
  };
  check.that(old.notes == now.notes && std::ranges::equal(old.inputs(), now.inputs(), same_value) &&
                 std::ranges::equal(old.outputs(), now.outputs(), same_value, &GraphOutput::value,
                                    &GraphOutput::value),
             "it is a delta for another model: its inputs or outputs differ from this program's");
}

}  // namespace

LiveProgram::LiveProgram(std::shared_ptr<const Compiled> compiled, std::optional<Revision> revision)
    : first_graph_(compiled->graph),
      tables_(compiled->tables),
      compiled_(std::move(compiled)),
      latest_(compiled_.get()),
      revision_(revision) {}

std::shared_ptr<const Compiled> LiveProgram::compiled() const {
  const std::scoped_lock lock(swap_);
  return compiled_;
}

std::optional<Revision> LiveProgram::revision() const {
  const std::scoped_lock lock(swap_);
  return revision_;
}

// All that can fail comes before the first row is written.
void LiveProgram::apply_delta(const Context& context, const Path& path) {
  const Check check(path.name());
  const std::scoped_lock turn(turn_);
  std::shared_ptr<const Compiled> old = compiled();
  check.that(context.isa() == old->isa, "the program was made for {}, and the context has {}",
             name_of(old->isa), name_of(context.isa()));
  const Delta delta = read_delta(context, File(path));
  check_follows(check, revision(), delta.follows);
  check_same_interface(check, first_graph_, delta.compiled->graph);
  delta.compiled->rewrites = old->rewrites;
  delta.compiled->tables = tables_;
  if (tables_) tables_->apply(context, delta.changes);
  const std::scoped_lock lock(swap_);
  compiled_ = delta.compiled;
  latest_ = compiled_.get();
  revision_ = delta.revision;
}

const ops::serving::LiveTables& LiveProgram::tables_with(const Check& check, int64_t table) const {
  check.that(below(table, std::ssize(first_graph_.tables())), "there is no table {} among {}",
             table, first_graph_.tables().size());
  check.that(tables_ != nullptr, "the program was made without its tables' rows");
  return *tables_;
}

void LiveProgram::save(const Context& context, const Path& path) {
  const std::scoped_lock turn(turn_);
  const auto tables = first_graph_.tables();
  std::vector<std::vector<int64_t>> ids(tables.size());
  std::vector<TableContents> contents;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const auto& rows = tables_with(Check("save"), t);
    if (tables[t].keyed) ids[t] = rows.ids_of(t);
    contents.push_back({tables[t].keyed ? std::ssize(ids[t]) : tables[t].id_count.value_or(0)});
  }
  // A base is known by its checksum, so only a later revision needs to say which it is.
  const std::optional<Revision> own = revision();
  FileWriter writer(context, *compiled(), path, contents,
                    {.is = own && own->number > 0 ? own : std::nullopt});
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const int64_t bytes = bytes_per_row(tables[t].type.format, tables[t].width);
    const int64_t step = std::min(divide_up(1 << 20, bytes), contents[t].rows);
    const Buffer copies(step * bytes);
    std::vector<int64_t> some;
    for (int64_t first = 0; first < contents[t].rows; first += step) {
      some.resize(std::min(step, contents[t].rows - first));
      if (tables[t].keyed)
        std::copy_n(ids[t].begin() + first, some.size(), some.begin());
      else
        std::iota(some.begin(), some.end(), first);
      const ConstView rows(copies.data<uint8_t>(), {std::ssize(some), bytes});
      tables_->copy_rows(context, {t, {some.data()}, 0, std::ssize(some)}, rows_of(rows));
      writer.add(context, t, {rows, tables[t].keyed ? ConstView(some) : ConstView()});
    }
  }
  if (tables_) tables_->base().check_unchanged();
  const Revision saved = writer.finish(context);
  const std::scoped_lock lock(swap_);
  revision_ = own.value_or(saved);
}

std::vector<int64_t> LiveProgram::ids_of(int64_t table) {
  const Check check("ids_of");
  const auto& rows = tables_with(check, table);
  check.that(first_graph_.tables()[table].keyed, "table {} is not keyed", table);
  const std::scoped_lock turn(turn_);
  return rows.ids_of(table);
}

void LiveProgram::copy_rows(const Context& context, int64_t table, const ConstView& ids,
                            const View& out) {
  const Check check("copy_rows");
  const auto& rows = tables_with(check, table);
  const Table& own = first_graph_.tables()[table];
  check.index_vector("ids", ids);
  const Contiguous checked = own.id_count
                                 ? checked_indices(check, context, "ids", ids, *own.id_count)
                                 : Contiguous(context, ids);
  check.output("out", out, DType::uint8, {ids.size(0), bytes_per_row(own.type.format, own.width)});
  const std::scoped_lock turn(turn_);
  rows.copy_rows(context, {table, checked.indices(), 0, ids.size(0)}, rows_of(out));
}

}  // namespace opsmith::graph

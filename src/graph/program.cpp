#include "opsmith/program.h"

#include <algorithm>
#include <utility>

#include "graph/compiled.h"
#include "graph/constants.h"
#include "graph/file/program_file.h"
#include "graph/live_program.h"
#include "graph/names.h"
#include "graph/rewrites/rewrites.h"
#include "graph/symbols.h"
#include "graph/types.h"
#include "ops/serving/live/live_tables.h"

namespace opsmith {
namespace graph {
namespace {

std::string type_text(const ValueType& type) {
  return format_text("{} {}", type.codes ? "uint8 codes" : name_of(type.dtype),
                     graph::text_of(type.shape));
}

std::string counted_text(const Graph& graph, const Symbol& symbol) {
  if (!symbol.counts) return "";
  return format_text(", the sum of %{} over its keys {} to {}",
                     graph.inputs()[symbol.counts->input], symbol.counts->first,
                     symbol.counts->end - 1);
}

std::string line_of(const Graph& graph, Value value) {
  const Node& node = graph.node(value);
  std::string operands;
  for (const Value input : node.inputs) {
    if (input == no_value) continue;
    const auto& constant = graph.node(input).constant;
    operands += operands.empty() ? "" : ", ";
    operands += graph.node(input).op != Op::constant ? format_text("%{}", input)
                : constant->matrix ? format_text("{} {}", name_of(constant->matrix->format),
                                                 graph::text_of(graph.type(input).shape))
                                   : type_text(graph.type(input));
  }
  return format_text("  %{} = {}({}) -> {}  {}\n", value, summary_of(node), operands,
                     type_text(graph.type(value)), printable(node.name));
}

}  // namespace
}  // namespace graph

Program::Program(std::shared_ptr<graph::LiveProgram> live) : live_(std::move(live)) {}

Program::Program(const Context& context, Graph graph, const CompileOptions& options) {
  std::vector<graph::Observed> observed;
  graph = graph::rewritten(context, std::move(graph), options, observed);
  const auto compiled =
      std::make_shared<graph::Compiled>(context, std::move(graph), options.rewrites);
  compiled->observed = std::move(observed);
  if (!options.tables.empty()) {
    compiled->tables = std::make_shared<ops::serving::LiveTables>(ops::serving::BaseRows(
        Check("program"), context, compiled->graph.tables(), options.tables));
  }
  live_ = std::make_shared<graph::LiveProgram>(compiled, std::nullopt);
}

Program Program::load(const Context& context, const std::string& path, const LoadOptions& options) {
  Check("load").that(options.cache_bytes >= 0, "cache_bytes must not be negative, got {}",
                     options.cache_bytes);
  auto [compiled, revision] = graph::read_program(context, File(Path(path)), options);
  return Program(std::make_shared<graph::LiveProgram>(std::move(compiled), revision));
}

void Program::save(const Context& context, const std::string& path) const {
  live_->save(context, Path(path));
}

void Program::apply_delta(const Context& context, const std::string& path) {
  live_->apply_delta(context, Path(path));
}

std::optional<Revision> Program::revision() const { return live_->revision(); }

std::vector<int64_t> Program::ids_of(int64_t table) const { return live_->ids_of(table); }

void Program::copy_rows(const Context& context, int64_t table, ConstView ids, View out) const {
  live_->copy_rows(context, table, ids, out);
}

const Graph& Program::graph() const { return live_->first_graph(); }

std::string Program::describe() const {
  const auto compiled = live_->compiled();
  const Graph& all = compiled->graph;
  std::string text = "inputs:\n", nodes;
  for (const Value input : all.inputs()) {
    text += format_text("  %{} = {}: {}\n", input, graph::printable(all.node(input).name),
                        graph::type_text(all.type(input)));
  }
  for (const Symbol& symbol : all.symbols())
    text += format_text("  with {}{}\n", graph::range_of(symbol), graph::counted_text(all, symbol));
  for (const Requirement& requirement : all.requirements())
    text += format_text("  with {}\n", graph::printable(requirement.text));
  text += "outputs:\n";
  for (const auto& [value, name] : all.outputs()) {
    text += format_text("  %{} = {}: {}\n", value, graph::printable(name),
                        graph::type_text({all.type(value).dtype, all.type(value).shape}));
  }
  if (!all.tables().empty()) text += "tables:\n";
  for (const Table& table : all.tables()) {
    text += format_text("  {}: {} {} values for {}{}\n", graph::printable(table.name), table.width,
                        name_of(table.type), table.keyed ? "some of " : "",
                        table.id_count ? format_text("{} ids", *table.id_count) : "all int64 ids");
  }
  if (const auto own = revision(); own && own->number > 0)
    text += format_text("deltas applied: {}\n", own->number);
  int64_t constants = 0, bytes = 0;
  for (Value value = 0; value < std::ssize(all.nodes()); ++value) {
    const Node& node = all.node(value);
    if (node.op == Op::constant) {
      ++constants;
      bytes += graph::bytes_of(*node.constant);
    } else if (node.op != Op::input) {
      nodes += graph::line_of(all, value);
    }
  }
  return text +
         format_text("{} nodes, and {} constants of {} bytes:\n",
                     std::ssize(all.nodes()) - constants - std::ssize(all.inputs()), constants,
                     bytes) +
         nodes;
}

}  // namespace opsmith

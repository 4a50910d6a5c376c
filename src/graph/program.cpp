#include "opsmith/program.h"

#include <algorithm>
#include <utility>

#include "graph/compiled.h"
#include "graph/constants.h"
#include "graph/file/program_file.h"
#include "graph/names.h"
#include "graph/rewrites/rewrites.h"
#include "graph/symbols.h"
#include "graph/types.h"

namespace opsmith {
namespace graph {
namespace {

std::string type_text(const ValueType& type) {
  return format_text("{} {}", type.codes ? "uint8 codes" : name_of(type.dtype),
                     graph::text_of(type.shape));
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

Program::Program(std::shared_ptr<const graph::Compiled> compiled)
    : compiled_(std::move(compiled)) {}

Program::Program(const Context& context, Graph graph, const CompileOptions& options) {
  std::vector<graph::Observed> observed;
  graph = graph::rewritten(context, std::move(graph), options, observed);
  const auto compiled =
      std::make_shared<graph::Compiled>(context, std::move(graph), options.rewrites);
  compiled->observed = std::move(observed);
  compiled_ = compiled;
}

Program Program::load(const Context& context, const std::string& path) {
  return Program(graph::read_program(context, File(Path(path))));
}

void Program::save(const Context& context, const std::string& path) const {
  graph::write_program(context, *compiled_, Path(path));
}

const Graph& Program::graph() const { return compiled_->graph; }

std::string Program::describe() const {
  const Graph& all = graph();
  std::string text = "inputs:\n", nodes;
  for (const Value input : all.inputs()) {
    text += format_text("  %{} = {}: {}\n", input, graph::printable(all.node(input).name),
                        graph::type_text(all.type(input)));
  }
  for (const Symbol& symbol : all.symbols())
    text += format_text("  with {}\n", graph::range_of(symbol));
  for (const Requirement& requirement : all.requirements())
    text += format_text("  with {}\n", graph::printable(requirement.text));
  text += "outputs:\n";
  for (const auto& [value, name] : all.outputs()) {
    text += format_text("  %{} = {}: {}\n", value, graph::printable(name),
                        graph::type_text({all.type(value).dtype, all.type(value).shape}));
  }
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

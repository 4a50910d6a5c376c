// Takes the place of the other files here in a build without the JSON library.

#include "base/check.h"
#include "graph/file/graph_text.h"
#include "graph/file/program_file.h"

namespace opsmith::graph {
namespace {

[[noreturn]] void refuse_json() {
  Check("program").fail("this build has no file format, because OPSMITH_WITH_JSON was off");
}

}  // namespace

std::shared_ptr<const Compiled> read_program(const Context&, const File&) { refuse_json(); }
void write_program(const Context&, const Compiled&, const Path&) { refuse_json(); }
Graph graph_from_text(std::string_view, ArrayNamed) { refuse_json(); }
CalibratedRanges ranges_from_text(std::string_view) { refuse_json(); }
std::string ranges_to_text(const CalibratedRanges&) { refuse_json(); }

}  // namespace opsmith::graph

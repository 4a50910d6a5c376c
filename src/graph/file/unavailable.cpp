// Takes the place of the files here that read or write JSON, in a build without the JSON library.

#include "base/check.h"
#include "graph/file/graph_text.h"
#include "graph/file/tensor_file.h"

namespace opsmith::graph {
namespace {

[[noreturn]] void refuse_json() {
  Check("program").fail("this build has no file format, because OPSMITH_WITH_JSON was off");
}

}  // namespace

FileHeader read_header(const File&, FunctionRef<void(const Metadata&)>) { refuse_json(); }
std::string lay_out(const Metadata&, std::span<StoredArray>) { refuse_json(); }
std::string array_name(Value, const Constant&, size_t) { refuse_json(); }
std::string graph_to_text(const Graph&) { refuse_json(); }
Graph graph_from_text(std::string_view, ArrayNamed) { refuse_json(); }
CalibratedRanges ranges_from_text(std::string_view) { refuse_json(); }
std::string ranges_to_text(const CalibratedRanges&) { refuse_json(); }

}  // namespace opsmith::graph

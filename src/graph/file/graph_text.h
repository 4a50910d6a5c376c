#pragma once

// A graph as JSON, which is how files hold it and how Python hands it over. docs/programs.md gives
// the format. Constants are named, and their arrays travel beside the text.

#include <string>
#include <string_view>

#include "opsmith/function_ref.h"
#include "opsmith/program.h"

namespace opsmith::graph {

/// An array and what keeps it alive, as a constant that is no matrix. The flag says whether it is
/// part of a matrix, all of whose arrays may be deferred.
using ArrayNamed = FunctionRef<Constant(const std::string&, bool)>;

Graph graph_from_text(std::string_view text, ArrayNamed array_named);

/// The name that `graph_to_text` gives to array `part` of a constant, counted as by `arrays_of`.
std::string array_name(Value value, const Constant& constant, size_t part);
std::string graph_to_text(const Graph& graph);

/// {"name": [scale, zero point, only for layers], ...}
CalibratedRanges ranges_from_text(std::string_view text);
std::string ranges_to_text(const CalibratedRanges& ranges);

}  // namespace opsmith::graph

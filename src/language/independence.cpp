// A step's tokens are pieces of many sequences. So a model is right only if each token's values
// come from its own alone, except through the cache. A convolution over time, a recurrence or a
// count of the tokens would give wrong results in silence.

#include <algorithm>

#include "graph/names.h"
#include "language/model.h"

namespace opsmith::language {
namespace {

bool varies(const Size& size) { return !size.constant(); }

bool mixes_tokens(const Graph& graph, Value value) {
  const Node& node = graph.node(value);
  const Shape& shape = graph.type(value).shape;
  const auto along = [&](int64_t axis) { return varies(graph.type(node.inputs[0]).shape[axis]); };
  const auto along_last = [&] { return varies(graph.type(node.inputs[0]).shape.back()); };
  if (std::ranges::count_if(shape, varies) > 1) return true;
  switch (node.op) {
    case Op::input:
    case Op::constant:
    case Op::reshape:
    case Op::permute:
    case Op::expand:
    case Op::check:
    case Op::map:
    case Op::lookup:
    case Op::linear:
    case Op::experts:
    case Op::cached_attention:
    case Op::all_reduce:
      return false;
    case Op::size:
    case Op::arange:
      return varies(node.sizes[0]);
    case Op::slice:
      return along(node.axis) || varies(node.sizes[0]) || varies(node.sizes[1]);
    case Op::concat:
    case Op::scatter:
    case Op::scan:
    case Op::sort:
    case Op::softmax:
      return along(node.axis) || varies(shape[node.axis]);
    case Op::gather:
      return along(node.axis) && !(shape[node.axis] == graph.type(graph.inputs()[3]).shape[0]);
    case Op::pad: {
      const auto own = std::ranges::find_if(shape, varies);
      return own != shape.end() && !(node.sizes[own - shape.begin()] == 0 &&
                                     node.sizes[own - shape.begin() + shape.size()] == 0);
    }
    case Op::reduce:
      return std::ranges::any_of(node.axes, along);
    case Op::normalize:
      return along_last() || node.norm == Norm::group;
    case Op::matmul:
    case Op::rotary:
      return along_last();
    default:
      return true;
  }
}

}  // namespace

void check_tokens_are_independent(const Graph& graph) {
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    if (!mixes_tokens(graph, value)) continue;
    Check("LanguageModel")
        .fail("{} mixes tokens outside attention, so no cache of keys and values can serve it",
              graph::label_of(graph.node(value), value));
  }
}

}  // namespace opsmith::language

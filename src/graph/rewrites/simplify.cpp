#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "base/loop_nest.h"
#include "graph/constants.h"
#include "graph/rewrites/rewrites.h"
#include "ops/formats/scaled_matrix.h"

namespace opsmith::graph {
namespace {

/// A view of all of x, or a cast to x's own type, is x.
Value drop_identity(Rewriter& r, Value value) {
  const Node& node = r.at(value);
  if (node.inputs.size() != 1 || node.codes) return no_value;
  const Value x = node.inputs[0];
  const bool same =
      node.op == Op::permute ? std::ranges::is_sorted(node.axes)
      : node.op == Op::map
          ? !r.operands_of(value, Function::cast).empty() && r.type(x).dtype == r.type(value).dtype
          : (is_view(node.op) || node.op == Op::concat) && r.shape(x) == r.shape(value);
  return same ? x : no_value;
}

/// Two reshapes are one, and so are two permutations.
Value merge_views(Rewriter& r, Value value) {
  if (const Node* outer = r.match(value, Op::reshape)) {
    if (const Node* inner = r.match(outer->inputs[0], Op::reshape))
      return r.reshape(inner->inputs[0], outer->sizes);
  }
  const Node* outer = r.match(value, Op::permute);
  const Node* inner = outer != nullptr ? r.match(outer->inputs[0], Op::permute) : nullptr;
  if (inner == nullptr) return no_value;
  std::vector<int64_t> order;
  for (const int64_t axis : outer->axes) order.push_back(inner->axes[axis]);
  return r.permute(inner->inputs[0], std::move(order));
}

/// Slices that are joined again as they lay are one slice, as when features are looked up by name.
Value rejoin_slices(Rewriter& r, Value value) {
  const Node* concat = r.match(value, Op::concat);
  const Node* first = concat != nullptr ? r.match(concat->inputs[0], Op::slice) : nullptr;
  if (first == nullptr) return no_value;
  Node joined = *first;
  joined.sizes[1] = 0;
  for (const Value input : concat->inputs) {
    const Node* part = r.match(input, Op::slice);
    if (part == nullptr || part->inputs != first->inputs || part->axis != concat->axis ||
        part->step != 1 || !(part->sizes[0] == joined.sizes[0] + joined.sizes[1]) ||
        !part->sizes[1].constant())
      return no_value;
    joined.sizes[1] = joined.sizes[1] + part->sizes[1];
  }
  return r.in_place_of(value, std::move(joined));
}

/// reshape(linear(x)) becomes linear(reshape(x)), which puts the layer next to what follows it.
Value reshape_before_linear(Rewriter& r, Value value) {
  const Node* view = r.match(value, Op::reshape);
  const Node* layer = view != nullptr ? r.match(view->inputs[0], Op::linear) : nullptr;
  if (layer == nullptr || !r.sole(view->inputs[0]) || input_at(*layer, 3) != no_value ||
      view->sizes.empty() || !(view->sizes.back() == r.shape(view->inputs[0]).back()))
    return no_value;
  Node moved = *layer;
  Shape shape = view->sizes;
  shape.back() = r.shape(layer->inputs[0]).back();
  moved.inputs[0] = r.reshape(layer->inputs[0], std::move(shape));
  return r.add(std::move(moved));
}

/// Some rows of a quantized matrix keep their codes, as when attention splits one weight in three.
Value slice_matrix(Rewriter& r, Value value) {
  const Node* view = r.match(value, Op::slice);
  const Constant* whole = view != nullptr ? r.constant(view->inputs[0]) : nullptr;
  if (whole == nullptr || !whole->matrix || view->axis != 0 || view->step != 1) return no_value;
  const auto range = fixed_shape(view->sizes);
  const ConstView& scales = whole->matrix->scales;
  if (!range || (*range)[1] == 0 || whole->load ||
      (scales.present() && (whole->matrix->block_rows != 1 || scales.rank() != 2)))
    return no_value;
  Constant part = *whole;
  for (ConstView* array : arrays_of(part))
    *array = sliced(*array, 0, (*range)[0], (*range)[0] + (*range)[1]);
  return r.add(std::move(part));
}

/// Finds an earlier node that computes the same.
class Repeats {
 public:
  Value operator()(Rewriter& r, Value value) {
    // Each pass starts a new graph.
    if (value == 0) earlier_.clear();
    const Node& node = r.at(value);
    if (node.op == Op::input) return no_value;
    Node wanted = node;
    std::string bytes;
    if (node.op == Op::constant) {
      const ConstView& array = node.constant->array;
      if (array.elements() != 1) return no_value;
      bytes = format_text("{} {} ", array.dtype(), array.rank())
                  .append(array.as<char>(), array.bytes());
    }
    for (const Size& size : node.sizes) bytes += size.text() + ",";
    std::vector<Value>& alike = earlier_[{node.op, node.inputs, std::move(bytes)}];
    for (const Value other : alike) {
      wanted.name = r.at(other).name;
      if (node.op == Op::constant || wanted == r.at(other)) return other;
    }
    alike.push_back(value);
    return no_value;
  }

 private:
  std::map<std::tuple<Op, std::vector<Value>, std::string>, std::vector<Value>> earlier_;
};

}  // namespace

Graph simplify(Graph graph) {
  Repeats repeats;
  return rewrite_fully(std::move(graph), [&](Rewriter& r, Value value) {
    for (const auto rule :
         {drop_identity, merge_views, rejoin_slices, reshape_before_linear, slice_matrix}) {
      if (const Value found = rule(r, value); found != no_value) return found;
    }
    return repeats(r, value);
  });
}

}  // namespace opsmith::graph

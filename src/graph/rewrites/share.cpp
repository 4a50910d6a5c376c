// Tensor parallelism. A layer whose input can be made in parts, such as by attention's heads or by
// an earlier layer's rows, multiplies only this rank's part, and the ranks sum their products. A
// vocabulary is shared by its rows. Whatever is left is computed by every rank.
//
// Each choice depends only on the graph and on how many ranks there are, so all ranks make the
// same.

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "base/arithmetic.h"
#include "graph/constants.h"
#include "graph/rewrites/cuts.h"
#include "graph/rewrites/rewrites.h"
#include "kernels/gemm/kernels.h"

namespace opsmith::graph {
namespace {

/// Part `number` of `count` items that are shared in whole grains.
IndexRange share_in_grains(int64_t count, int64_t grain, int64_t parts, int64_t number) {
  const auto start = [&](int64_t part) {
    return std::min(part_start(divide_up(count, grain), parts, part) * grain, count);
  };
  return {start(number), start(number + 1) - start(number)};
}

/// With more ranks than heads of keys, several ranks hold the same one and share its queries.
IndexRange share_of_heads(int64_t heads, int64_t key_heads, int64_t ranks, int64_t rank) {
  const int64_t group = heads / key_heads;
  if (ranks <= key_heads) return share_in_grains(heads, group, ranks, rank);
  int64_t key = 0;
  while (part_start(ranks, key_heads, key + 1) <= rank) ++key;
  const int64_t first = part_start(ranks, key_heads, key);
  const IndexRange own =
      share_in_grains(group, 1, part_start(ranks, key_heads, key + 1) - first, rank - first);
  return {key * group + own.first, own.count};
}

/// The layers whose results become outputs with no other layer in between.
std::set<Value> last_layers(const Graph& graph) {
  std::set<Value> layers, open;
  for (const GraphOutput& output : graph.outputs()) open.insert(output.value);
  while (!open.empty()) {
    const Value value = open.extract(*open.rbegin()).value();
    const Node& node = graph.node(value);
    if (node.op == Op::linear) layers.insert(value);
    if (is_view(node.op) || node.op == Op::map) open.insert(node.inputs.begin(), node.inputs.end());
  }
  return layers;
}

class Sharer {
 public:
  Sharer(const Context& context, const Graph& graph, int rank, int ranks)
      : context_(context),
        cutter_(context),
        last_layers_(last_layers(graph)),
        rank_(rank),
        ranks_(ranks) {}

  Value operator()(Rewriter& r, Value value) {
    // The rule is also shown the nodes that it adds itself.
    if (std::exchange(next_original_, r.original() + 1) > r.original() || r.at(value).codes)
      return no_value;
    const Op op = r.at(value).op;
    if (op == Op::lookup) return by_ids(r, value);
    if (op != Op::linear && op != Op::experts) return no_value;
    return last_layers_.contains(r.original()) ? by_outputs(r, value) : by_inputs(r, value);
  }

 private:
  /// The grain is the largest that leaves the shares about equal. It keeps whole the blocks in
  /// which inputs are quantized, if there are enough, so that ranks round them as one process
  /// would.
  IndexRange share_of_axis(int64_t count, int64_t rank) const {
    const int64_t least = count >= input_block * ranks_ ? input_block : column_grain;
    int64_t grain = 256;
    while (grain > least && count % (grain * ranks_) != 0 && count < 16 * grain * ranks_)
      grain /= 2;
    return share_in_grains(count, grain, ranks_, rank);
  }

  IndexRange share_of_inputs(const Rewriter& r, const Cut& whole, int64_t rank) const {
    for (const Cut& saved : work_saved(r, whole)) {
      const Node& node = r.at(saved.value);
      if (node.op != Op::cached_attention) continue;
      const int64_t heads = saved.range.count, width = whole.range.count / heads;
      const IndexRange own =
          share_of_heads(heads, r.shape(node.inputs[1])[1].constant().value_or(1), ranks_, rank);
      return {own.first * width, own.count * width};
    }
    return share_of_axis(whole.range.count, rank);
  }

  Value by_inputs(Rewriter& r, Value value) {
    Node layer = r.at(value);
    if (layer.gated || layer.activation != Activation::none || layer.clamp != Clamp{})
      return no_value;
    const Value x = layer.inputs[0];
    const Constant weights = *r.constant(layer.inputs[1]);
    const int64_t columns = r.shape(layer.inputs[1])[1].constant().value_or(0);
    const int64_t grain = matrix_of(weights).codes.dtype() <= DType::bfloat16 ? 1 : column_grain;
    const Cut whole{x, std::ssize(r.shape(x)) - 1, {0, columns}};
    int64_t covered = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      const IndexRange range = share_of_inputs(r, whole, rank);
      if (range.count == 0 || range.first % grain != 0 ||
          work_saved(r, {x, whole.axis, range}).empty())
        return no_value;
      covered += range.count;
    }
    if (covered != columns) return no_value;
    const IndexRange own = share_of_inputs(r, whole, rank_);
    layer.inputs[0] = cutter_.make(r, {x, whole.axis, own});
    layer.inputs[1] = r.add(columns_of_weights(context_, weights, own));
    if (layer.op == Op::experts) return summed(r, r.add(std::move(layer)));
    // Only one rank adds the bias and the residual.
    if (rank_ > 0) layer.inputs.resize(2);
    layer.summed = true;
    return r.add(std::move(layer));
  }

  /// The others' outputs are zeros here, so a sum gathers them.
  Value by_outputs(Rewriter& r, Value value) {
    const Shape& shape = r.shape(value);
    const int64_t count = shape.back().constant().value_or(0), rank = std::ssize(shape);
    const IndexRange own = share_of_axis(count, rank_);
    const Cut cut{value, rank - 1, own};
    if (count < column_grain * ranks_ || !cuts_needed(r, cut)) return no_value;
    Shape padding(2 * rank, 0);
    padding[rank - 1] = own.first;
    padding.back() = count - own.first - own.count;
    return summed(r, r.add({.op = Op::pad,
                            .inputs = {cutter_.make(r, cut), number(r, 0.0F)},
                            .sizes = padding}));
  }

  Value by_ids(Rewriter& r, Value value) {
    using enum Function;
    Node lookup = r.at(value);
    const int64_t count = r.shape(lookup.inputs[0])[0].constant().value_or(0);
    if (count < column_grain * ranks_ || r.type(lookup.inputs[1]).dtype != DType::int64)
      return no_value;
    const IndexRange own = share_of_axis(count, rank_);
    const Value ids = r.apply(
        sub, {r.apply(check_index, {lookup.inputs[1], number(r, count)}), number(r, own.first)});
    const Value nearest = r.apply(
        minimum, {r.apply(maximum, {ids, number(r, int64_t{0})}), number(r, own.count - 1)});
    Shape by_id = r.shape(ids);
    by_id.emplace_back(1);
    const Value is_own = r.reshape(r.apply(equal, {ids, nearest}), by_id);
    lookup.inputs = {cutter_.rows_of(r, lookup.inputs[0], own, 1), nearest};
    return summed(r, r.apply(where, {is_own, r.add(std::move(lookup)), number(r, 0.0F)}));
  }

  static Value summed(Rewriter& r, Value x) { return r.add({.op = Op::all_reduce, .inputs = {x}}); }

  template <class T>
  Value number(Rewriter& r, T value) const {
    return r.add(copy_of(context_, {.array = {&value, {}}}));
  }

  const Context& context_;
  Cutter cutter_;
  std::set<Value> last_layers_;
  int rank_, ranks_;
  Value next_original_ = 0;
};

}  // namespace

Graph share_of(const Context& context, const Graph& graph, int rank, int ranks) {
  for (const Node& node : graph.nodes()) {
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      Check("program").that(!is_prepared_input(node.op, i) || node.inputs[i] == no_value ||
                                graph.node(node.inputs[i]).op == Op::constant,
                            "the weights of {} are not a constant", name_of(node.op));
    }
  }
  Sharer sharer(context, graph, rank, ranks);
  const Graph share = rewrite(graph, [&](Rewriter& r, Value value) { return sharer(r, value); });
  return fuse_maps(join_products(context, share));
}

}  // namespace opsmith::graph

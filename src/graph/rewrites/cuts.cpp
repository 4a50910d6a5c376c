#include "graph/rewrites/cuts.h"

#include <set>
#include <utility>

#include "base/loop_nest.h"

namespace opsmith::graph {
namespace {

using Needed = std::vector<std::optional<Cut>>;

Size elements_before(const Shape& shape, int64_t axis) {
  Size product = 1;
  for (int64_t a = 0; a < axis; ++a) product = product * shape[a];
  return product;
}

/// How many elements one step along the axis passes, or zero if that is not fixed.
int64_t elements_after(const Shape& shape, int64_t axis) {
  Size product = 1;
  for (int64_t a = axis + 1; a < std::ssize(shape); ++a) product = product * shape[a];
  return product.constant().value_or(0);
}

/// An axis that starts where the cut's does can take the cut, if its steps divide the cut's ends.
std::optional<Cut> before_reshape(const Rewriter& r, const Cut& cut, Value x) {
  const Shape &from = r.shape(x), &to = r.shape(cut.value);
  const int64_t step = elements_after(to, cut.axis);
  for (int64_t axis = std::ssize(from) - 1; axis >= 0; --axis) {
    if (!(elements_before(from, axis) == elements_before(to, cut.axis))) continue;
    if (from[axis] == to[cut.axis]) return Cut{x, axis, cut.range};
    const int64_t own = elements_after(from, axis);
    const int64_t first = cut.range.first * step, count = cut.range.count * step;
    if (step == 0 || own == 0 || first % own != 0 || count % own != 0) return {};
    return Cut{x, axis, {first / own, count / own}};
  }
  return {};
}

/// The heads of keys that some heads of queries read: whole groups, or a part of one.
std::optional<IndexRange> key_heads_for(IndexRange heads, int64_t group) {
  const int64_t first = heads.first / group, last = (heads.first + heads.count - 1) / group;
  if (first != last && (heads.first % group != 0 || heads.count % group != 0)) return {};
  return IndexRange{first, last - first + 1};
}

bool makes_rows(const Rewriter& r, const Cut& cut) {
  const Node& node = r.at(cut.value);
  return cut.axis + 1 == std::ssize(r.shape(cut.value)) &&
         (node.op == Op::experts ||
          (node.op == Op::linear && !node.summed && input_at(node, 3) == no_value));
}

}  // namespace

std::optional<Needed> cuts_needed(const Rewriter& r, const Cut& cut) {
  const Node& node = r.at(cut.value);
  if (node.codes) return {};
  const int64_t from_end = std::ssize(r.shape(cut.value)) - cut.axis;
  Needed needed(node.inputs.size());
  const auto cut_each_that_does_not_broadcast = [&] {
    for (size_t i = 0; i < needed.size(); ++i) {
      const Value x = node.inputs[i];
      const int64_t axis = x == no_value ? -1 : std::ssize(r.shape(x)) - from_end;
      if (axis >= 0 && r.shape(x)[axis] == r.shape(cut.value)[cut.axis])
        needed[i] = Cut{x, axis, cut.range};
    }
    return needed;
  };
  switch (node.op) {
    case Op::map:
    case Op::expand:
      return cut_each_that_does_not_broadcast();
    case Op::rotary:
    case Op::normalize:
      return from_end > 1 && node.norm != Norm::group
                 ? std::optional(cut_each_that_does_not_broadcast())
                 : std::nullopt;
    case Op::concat:
      return node.axis != cut.axis ? std::optional(cut_each_that_does_not_broadcast())
                                   : std::nullopt;
    case Op::permute:
      return Needed{Cut{node.inputs[0], node.axes[cut.axis], cut.range}};
    case Op::reshape:
      needed[0] = before_reshape(r, cut, node.inputs[0]);
      return needed[0] ? std::optional(needed) : std::nullopt;
    case Op::slice: {
      if (node.axis != cut.axis) return cut_each_that_does_not_broadcast();
      const std::optional<int64_t> first = node.sizes[0].constant();
      if (!first || node.step != 1) return {};
      return Needed{Cut{node.inputs[0], cut.axis, {*first + cut.range.first, cut.range.count}}};
    }
    case Op::cached_attention: {
      const Size group = r.shape(cut.value)[1] / r.shape(node.inputs[1])[1];
      const auto keys = key_heads_for(cut.range, group.constant().value_or(1));
      if (cut.axis != 1 || !keys) return {};
      return Needed{Cut{node.inputs[0], 1, cut.range}, Cut{node.inputs[1], 1, *keys},
                    Cut{node.inputs[2], 1, *keys}};
    }
    default:
      return makes_rows(r, cut) ? std::optional(needed) : std::nullopt;
  }
}

std::vector<Cut> work_saved(const Rewriter& r, const Cut& cut) {
  std::vector<Cut> saved, open{cut};
  std::set<Cut> seen;
  while (!open.empty()) {
    const Cut next = open.back();
    open.pop_back();
    const auto needed = seen.insert(next).second ? cuts_needed(r, next) : std::nullopt;
    if (!needed) continue;
    if (makes_rows(r, next) || r.at(next.value).op == Op::cached_attention) saved.push_back(next);
    for (const std::optional<Cut>& each : *needed) {
      if (each) open.push_back(*each);
    }
  }
  return saved;
}

Value Cutter::rows_of(Rewriter& r, Value weights, IndexRange rows, int64_t groups) {
  // A negative axis tells these apart from plain slices of the constant.
  const Cut key{weights, -groups, rows};
  if (!made_.contains(key))
    made_[key] = r.add(rows_of_weights(context_, *r.constant(weights), rows, groups));
  return made_[key];
}

Node Cutter::cut_layer(Rewriter& r, Node layer, IndexRange rows) {
  const int64_t groups = layer.op == Op::experts ? layer.groups : layer.gated ? 2 : 1;
  const int64_t each = r.shape(layer.inputs[1])[0].constant().value_or(0) / groups;
  layer.inputs[1] = rows_of(r, layer.inputs[1], rows, groups);
  if (layer.op == Op::experts || input_at(layer, 2) == no_value) return layer;
  const Constant bias = *r.constant(layer.inputs[2]);
  std::vector<Constant> parts;
  for (int64_t first = rows.first; first < groups * each; first += each)
    parts.push_back({sliced(bias.array, 0, first, first + rows.count)});
  layer.inputs[2] = r.add(stacked(context_, std::move(parts)));
  return layer;
}

Value Cutter::make(Rewriter& r, const Cut& cut) {
  if (r.shape(cut.value)[cut.axis] == cut.range.count) return cut.value;
  if (made_.contains(cut)) return made_[cut];
  const auto needed = cuts_needed(r, cut);
  if (!needed) {
    return made_[cut] = r.add({.op = Op::slice,
                               .inputs = {cut.value},
                               .sizes = {cut.range.first, cut.range.count},
                               .axis = cut.axis});
  }
  Node node = r.at(cut.value);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (const std::optional<Cut>& each = (*needed)[i]) node.inputs[i] = make(r, *each);
  }
  if (node.op == Op::slice && node.axis == cut.axis) return made_[cut] = node.inputs[0];
  if (node.op == Op::reshape || node.op == Op::expand) node.sizes[cut.axis] = cut.range.count;
  if (makes_rows(r, cut)) node = cut_layer(r, std::move(node), cut.range);
  return made_[cut] = r.add(std::move(node));
}

}  // namespace opsmith::graph

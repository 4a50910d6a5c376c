#include "graph/types.h"

#include <algorithm>
#include <cmath>

#include "graph/names.h"
#include "ops/conv/geometry.h"
#include "ops/formats/scaled_matrix.h"

namespace opsmith::graph {
namespace {

bool known_to_exceed(const Size& a, const Size& b) { return (a - b).constant().value_or(0) > 0; }

Size product_of(const Shape& shape) {
  Size product = 1;
  for (const Size& size : shape) product = product * size;
  return product;
}

class TypeRules {
 public:
  TypeRules(const Check& check, const Node& node, const Shape& sizes,
            std::span<const ValueType> types)
      : check_(check), node_(node), sizes_(sizes), types_(types) {}

  ValueType result() const {
    switch (node_.op) {
      case Op::input:
        takes(0, 0);
        return {node_.dtype, sizes_};
      case Op::constant:
        return constant();
      case Op::size:
      case Op::arange:
        takes(0, 0);
        has_sizes(1);
        return {DType::int64, node_.op == Op::size ? Shape() : sizes_};
      case Op::reshape:
        takes(1, 1);
        agree(product_of(in(0).shape), product_of(sizes_), "the counts of elements");
        return {in(0).dtype, sizes_, in(0).codes};
      case Op::permute:
        return permute();
      case Op::slice:
        return slice();
      case Op::expand:
        takes(1, 1);
        broadcasts_to(in(0).shape, sizes_);
        return {in(0).dtype, sizes_, in(0).codes};
      case Op::concat:
        return concat();
      case Op::pad:
        return pad();
      case Op::gather:
        return gather();
      case Op::scatter:
        return scatter();
      case Op::check:
        takes(1, 1);
        return {DType::boolean, typed(0, DType::boolean, 0, max_rank)};
      case Op::map:
        return map();
      case Op::reduce:
        return reduce();
      case Op::scan:
      case Op::sort:
      case Op::softmax:
        return along_axis();
      case Op::matmul:
        return matmul();
      case Op::pool_rows:
        return pool_rows();
      case Op::embedding:
        return embedding();
      case Op::interaction:
        return interaction();
      case Op::jagged_attention:
      case Op::hstu_attention:
        return jagged_attention();
      case Op::lookup:
        return lookup();
      case Op::linear:
        return linear();
      case Op::convolution:
        return convolution();
      case Op::max_pool:
      case Op::average_pool:
        return pool();
      case Op::resize:
        takes(1, 1);
        has_sizes(2);
        return {DType::float32, {floats(0, 4)[0], floats(0, 4)[1], sizes_[0], sizes_[1]}};
      case Op::normalize:
        return normalize();
      case Op::attention:
        return attention();
      case Op::rotary:
        return rotary();
      case Op::experts:
        return experts();
      case Op::cached_attention:
        return cached_attention();
      case Op::all_reduce:
        takes(1, 1);
        return {DType::float32, typed(0, DType::float32, 0, max_rank)};
    }
    check_.fail("there is no such operator");
  }

 private:
  void takes(size_t least, size_t most) const {
    const auto& inputs = node_.inputs;
    check_.that(inputs.size() >= least && inputs.size() <= most,
                "it takes from {} to {} inputs, got {}", least, most, inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_.that(below(inputs[i], std::ssize(types_)) || (i >= least && inputs[i] == no_value),
                  "input {} is {}, which is not an earlier value", i, inputs[i]);
    }
  }
  void takes_several(size_t most) const {
    takes(std::clamp<size_t>(node_.inputs.size(), 1, most), most);
  }
  void has_sizes(size_t count) const {
    check_.that(sizes_.size() == count, "it takes {} sizes, got {}", count, sizes_.size());
  }
  bool has(size_t position) const { return input_at(node_, position) != no_value; }
  const ValueType& in(size_t position) const { return types_[node_.inputs[position]]; }

  const Shape& typed(size_t position, DType dtype, size_t least_rank, size_t most_rank) const {
    const ValueType& type = in(position);
    check_.that(type.dtype == dtype, "input {} must be {}, got {}", position, dtype, type.dtype);
    if (type.shape.size() < least_rank || type.shape.size() > most_rank)
      check_.fail("input {} must have from {} to {} axes, got shape {}", position, least_rank,
                  most_rank, text_of(type.shape));
    return type.shape;
  }
  const Shape& floats(size_t position, size_t rank) const {
    return typed(position, DType::float32, rank, rank);
  }
  const Shape& float_rows(size_t position) const {
    return typed(position, DType::float32, 1, max_rank);
  }
  const Shape& indices(size_t position, size_t least_rank, size_t most_rank) const {
    const DType dtype = in(position).dtype == DType::int32 ? DType::int32 : DType::int64;
    return typed(position, dtype, least_rank, most_rank);
  }
  void computable(DType dtype) const {
    check_.that(dtype != DType::float16 && dtype != DType::bfloat16,
                "{} must be cast to float32 first", dtype);
  }
  size_t axis_of(int64_t axis, const Shape& shape) const {
    check_.that(below(axis, std::ssize(shape)), "there is no axis {} among {}", axis, shape.size());
    return axis;
  }

  /// Returns the plainer of the two.
  Size agree(const Size& a, const Size& b, std::string_view what) const {
    if (!(a == b) && (a - b).constant())
      check_.fail("{} differ: {} and {}", what, a.text(), b.text());
    return b.constant() ? b : a;
  }
  void same_shape(size_t position, const Shape& shape) const {
    if (!has(position)) return;
    const Shape& given = floats(position, shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis)
      agree(given[axis], shape[axis], "two sizes that must match");
  }
  Shape broadcast(const Shape& a, const Shape& b) const {
    if (a.size() < b.size()) return broadcast(b, a);
    Shape shape = a;
    for (size_t i = 0; i < b.size(); ++i) {
      Size& size = shape[a.size() - b.size() + i];
      if (b[i] == 1 || b[i] == size) continue;
      if (!(size == 1) && size.constant() && b[i].constant())
        check_.fail("shapes {} and {} do not broadcast", text_of(a), text_of(b));
      if (size == 1 || b[i].constant()) size = b[i];
    }
    return shape;
  }
  void broadcasts_to(const Shape& from, const Shape& to) const {
    const Shape both = broadcast(from, to);
    if (both.size() != to.size() || (fixed_shape(from) && fixed_shape(to) && both != to))
      check_.fail("shape {} does not broadcast to {}", text_of(from), text_of(to));
  }

  ValueType constant() const {
    takes(0, 0);
    check_.that(node_.constant != nullptr, "it holds no constant");
    if (const auto& matrix = node_.constant->matrix) {
      const MatrixShape shape(check_, "the matrix", *matrix);
      return {DType::float32, {shape.rows, shape.columns}};
    }
    check_.that(node_.constant->array.present(), "it holds no array");
    return {node_.constant->array.dtype(), shape_of(node_.constant->array.shape())};
  }

  ValueType permute() const {
    takes(1, 1);
    ValueType type{in(0).dtype, {}, in(0).codes};
    unsigned seen = 0;
    for (const int64_t axis : node_.axes) {
      type.shape.push_back(in(0).shape[axis_of(axis, in(0).shape)]);
      seen |= 1U << axis;
    }
    check_.that(type.shape.size() == in(0).shape.size() && seen + 1 == 1U << type.shape.size(),
                "axes must name each of {} axes once", in(0).shape.size());
    return type;
  }

  ValueType slice() const {
    takes(1, 1);
    has_sizes(2);
    check_.that(node_.step >= 1 && node_.step <= max_elements, "step is {}", node_.step);
    ValueType type = in(0);
    Size& size = type.shape[axis_of(node_.axis, type.shape)];
    const Size &first = sizes_[0], &count = sizes_[1];
    if (!(count == 0) &&
        (known_to_exceed(0, first) || known_to_exceed(first + (count - 1) * node_.step, size - 1)))
      check_.fail("{} elements from {} on, {} apart, do not lie among {}", count.text(),
                  first.text(), node_.step, size.text());
    size = count;
    return type;
  }

  ValueType concat() const {
    takes_several(max_nodes);
    ValueType type = in(0);
    const size_t axis = axis_of(node_.axis, type.shape), rank = type.shape.size();
    for (size_t i = 1; i < node_.inputs.size(); ++i) {
      const Shape& next = typed(i, type.dtype, rank, rank);
      for (size_t a = 0; a < rank; ++a) {
        type.shape[a] = a == axis ? type.shape[a] + next[a]
                                  : agree(type.shape[a], next[a], "the sizes of another axis");
      }
      if (type.codes != in(i).codes) type.codes.reset();
    }
    return type;
  }

  ValueType pad() const {
    takes(2, 2);
    ValueType type{in(0).dtype, in(0).shape};
    typed(1, type.dtype, 0, 0);
    const size_t rank = type.shape.size();
    has_sizes(2 * rank);
    for (size_t i = 0; i < 2 * rank; ++i) {
      if (known_to_exceed(0, sizes_[i])) check_.fail("a padding is {}", sizes_[i].text());
      type.shape[i % rank] = type.shape[i % rank] + sizes_[i];
    }
    return type;
  }

  ValueType gather() const {
    takes(2, 2);
    ValueType type = in(0);
    type.shape[axis_of(node_.axis, type.shape)] = 1;
    type.shape = broadcast(type.shape, indices(1, type.shape.size(), type.shape.size()));
    return type;
  }

  ValueType scatter() const {
    takes(3, 3);
    const Shape& shape = in(0).shape;
    computable(in(0).dtype);
    const size_t axis = axis_of(node_.axis, shape), rank = shape.size();
    const Shape &where = indices(1, rank, rank), &values = typed(2, in(0).dtype, rank, rank);
    for (size_t a = 0; a < rank; ++a) {
      agree(where[a], values[a], "the sizes of the indices and the values");
      if (a != axis && known_to_exceed(where[a], shape[a]))
        check_.fail("indices {} reach past x {}", text_of(where), text_of(shape));
    }
    return {in(0).dtype, shape};
  }

  ValueType map() const {
    takes_several(max_map_inputs);
    ValueType type;
    std::vector<DType> dtypes;
    for (size_t i = 0; i < node_.inputs.size(); ++i) {
      type.shape = broadcast(type.shape, in(i).shape);
      dtypes.push_back(in(i).dtype);
    }
    type.dtype = step_types(check_, node_.steps, std::move(dtypes)).back();
    return type;
  }

  ValueType reduce() const {
    takes(1, 1);
    ValueType type{in(0).dtype, in(0).shape};
    computable(type.dtype);
    const std::string_view fold = name_in_list(node_.fold);
    check_.that(node_.fold != Fold::mean || is_float(type.dtype), "a mean needs floats");
    const bool compares = node_.fold >= Fold::min && node_.fold != Fold::product;
    for (const int64_t axis : node_.axes) {
      Size& size = type.shape[axis_of(axis, type.shape)];
      check_.that(!compares || !(size == 0), "axis {} has no elements to compare", axis);
      size = 1;
    }
    if (node_.fold < Fold::argmin) return type;
    check_.that(node_.axes.size() == 1, "{} takes one axis, got {}", fold, node_.axes.size());
    return {DType::int64, type.shape};
  }

  ValueType along_axis() const {
    takes(1, 1);
    computable(in(0).dtype);
    axis_of(node_.axis, in(0).shape);
    if (node_.op == Op::softmax) float_rows(0);
    check_.that(node_.fold == Fold::sum || node_.fold == Fold::product,
                "only sums and products can run");
    if (node_.op != Op::sort) return {in(0).dtype, in(0).shape};
    has_sizes(1);
    Shape shape = in(0).shape;
    if (known_to_exceed(sizes_[0], shape[node_.axis]))
      check_.fail("{} cannot be taken from {}", sizes_[0].text(), shape[node_.axis].text());
    shape[node_.axis] = sizes_[0];
    return {DType::int64, shape};
  }

  ValueType matmul() const {
    takes(2, 2);
    const DType dtype = in(0).dtype == DType::float64 ? DType::float64 : DType::float32;
    const Shape &a = typed(0, dtype, 2, max_rank), &b = typed(1, dtype, 2, max_rank);
    agree(a.back(), b.end()[-2], "the inner sizes");
    Shape shape = broadcast({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2});
    shape.insert(shape.end(), {a.end()[-2], b.back()});
    return {dtype, shape};
  }

  ValueType pool_rows() const {
    takes(3, 4);
    const DType dtype = in(0).dtype;
    check_.that(is_kernel_float(dtype), "the table must be float32, float16 or bfloat16, got {}",
                dtype);
    same_shape(3, indices(1, 1, 1));
    const Size offsets = indices(2, 1, 1)[0];
    check_.that(!known_to_exceed(1, offsets), "there must be at least one offset");
    return {DType::float32, {offsets - 1, typed(0, dtype, 2, 2)[1]}};
  }

  ValueType embedding() const {
    takes(1, 3);
    has_sizes(1);
    check_.that(!node_.features.empty() && node_.keys >= 1, "it needs a feature and a key");
    name_in_list(node_.bad_ids);
    const Shape& ids = indices(0, 1, 1);
    same_shape(2, ids);
    check_.that(pools(node_) || !has(2), "only pooled bags take factors");
    check_.that(has(1) || (!pools(node_) && node_.keys == 1), "it needs the bags of its ids");
    if (!has(1)) return {DType::float32, {ids[0], sizes_[0]}};
    const Size bags = indices(1, 1, 1)[0] - (node_.by_lengths ? 0 : 1);
    const int64_t count = bags.constant().value_or(0);
    check_.that(count >= 0, "there must be at least one offset");
    check_.that(count % node_.keys == 0, "{} bags cannot be shared equally among {} features",
                count, node_.keys);
    return {DType::float32, {pools(node_) ? bags / node_.keys : ids[0], sizes_[0]}};
  }

  ValueType interaction() const {
    takes(2, 2);
    const Shape& dense = floats(0, 2);
    const Size features = floats(1, 3)[1];
    same_shape(1, {dense[0], features, dense[1]});
    return {DType::float32, {dense[0], dense[1] + features * (features + 1) / 2}};
  }

  ValueType jagged_attention() const {
    const bool is_hstu = node_.op == Op::hstu_attention;
    takes(4, is_hstu ? 5 : 4);
    has_sizes(is_hstu ? 4 : 0);
    const Shape &query = floats(0, 3), &key = floats(1, 3), &value = floats(2, 3);
    same_shape(1, {is_hstu ? key[0] : query[0], query[1], query[2]});
    same_shape(2, {key[0], query[1], value[2]});
    const Size offsets = indices(3, 1, 1)[0];
    if (has(4)) agree(indices(4, 1, 1)[0], offsets - 1, "the counts of targets and of sequences");
    return {DType::float32, {query[0], query[1], value[2]}};
  }

  ValueType lookup() const {
    takes(2, 2);
    Shape shape = indices(1, 0, max_rank - 1);
    shape.push_back(floats(0, 2)[1]);
    return {DType::float32, shape};
  }

  /// Checks a layer's bias, residual and epilogue.
  ValueType finished(const Shape& shape) const {
    same_shape(2, {in(1).shape[0]});
    same_shape(3, shape);
    check_.bounds(node_.clamp.min, node_.clamp.max);
    name_of(node_.activation);
    return {DType::float32, shape};
  }

  ValueType linear() const {
    takes(2, 4);
    Shape shape = float_rows(0);
    const Shape& weights = floats(1, 2);
    agree(shape.back(), weights[1], "the columns of x and of the weights");
    shape.back() = node_.gated ? weights[0] / 2 : weights[0];
    check_.that(!node_.summed || (!node_.gated && node_.activation == Activation::none &&
                                  node_.clamp == Clamp{} && !node_.codes),
                "nothing but a bias and a residual can come before its sum over the ranks");
    if (node_.gated) agree(2 * shape.back(), weights[0], "the two halves of a gate");
    return finished(shape);
  }

  Size extent(int axis) const {
    return (node_.window.size[axis] - 1) * node_.window.dilation[axis] + 1;
  }
  /// How far a window can move over the padded image.
  Size travel(const Size& pixels, int axis) const {
    const Window& window = node_.window;
    return pixels + window.padding_before[axis] + window.padding_after[axis] - extent(axis);
  }
  void check_pixels(const Size& pixels, const Size& outputs, int axis) const {
    if (known_to_exceed(1, pixels) || known_to_exceed(1, outputs))
      check_.fail("{} pixels give no output from a window of {}", pixels.text(),
                  extent(axis).text());
  }

  ValueType convolution() const {
    takes(2, 4);
    Shape shape = typed(0, DType::float32, 3, 4);
    const Shape& weights = floats(1, 2);
    const Window& window = node_.window;
    ops::conv::check_window(check_, window);
    check_.that(!node_.gated, "it cannot be gated");
    check_.that(node_.groups >= 1 && weights[0].constant().value_or(0) % node_.groups == 0,
                "{} groups cannot share the outputs", node_.groups);
    agree(shape[1] * window.size[0] * window.size[1], weights[1] * node_.groups,
          "the inputs of a window and the weights for them");
    shape[1] = weights[0];
    for (int axis = shape.size() == 3 ? 1 : 0; axis < 2; ++axis) {
      const Size pixels = shape.end()[axis - 2];
      shape.end()[axis - 2] = node_.transposed ? (pixels - 1) * window.stride[axis] -
                                                     travel(0, axis) + node_.output_padding[axis]
                                               : travel(pixels, axis) / window.stride[axis] + 1;
      check_pixels(pixels, shape.end()[axis - 2], axis);
    }
    return finished(shape);
  }

  ValueType pool() const {
    takes(1, 1);
    Shape shape = floats(0, 4);
    ops::conv::check_window(check_, node_.window);
    for (int axis = 0; axis < 2; ++axis) {
      const Size pixels = shape[axis + 2];
      const int64_t stride = node_.window.stride[axis];
      const Size reach = travel(pixels, axis) + (node_.ceil_mode ? stride - 1 : 0);
      shape[axis + 2] = min(reach, pixels + node_.window.padding_before[axis] - 1) / stride + 1;
      check_pixels(pixels, shape[axis + 2], axis);
    }
    return {DType::float32, shape, node_.op == Op::max_pool ? in(0).codes : std::nullopt};
  }

  ValueType normalize() const {
    takes(1, 4);
    name_in_list(node_.norm);
    const Shape& shape = float_rows(0);
    same_shape(1, {shape.back()});
    same_shape(2, {shape.back()});
    same_shape(3, shape);
    return {DType::float32, shape};
  }

  ValueType attention() const {
    takes(3, 4);
    const Shape &query = floats(0, 4), &key = floats(1, 4), &value = floats(2, 4);
    same_shape(1, {query[0], key[1], key[2], query[3]});
    same_shape(2, {query[0], key[1], key[2], value[3]});
    if (has(3)) {
      const DType dtype = in(3).dtype == DType::boolean ? DType::boolean : DType::float32;
      broadcasts_to(typed(3, dtype, 0, 4), {query[0], query[1], query[2], key[2]});
    }
    return {DType::float32, {query[0], query[1], query[2], value[3]}};
  }

  ValueType rotary() const {
    takes(3, 3);
    const Shape& shape = float_rows(0);
    Shape angles = float_rows(1);
    same_shape(2, angles);
    angles.back() = 1;
    broadcasts_to(angles, shape);
    return {DType::float32, shape};
  }

  ValueType experts() const {
    takes(3, 3);
    const Shape &x = floats(0, 3), &weights = floats(1, 2), &choices = indices(2, 2, 2);
    same_shape(0, {choices[0], x[1] == 1 ? x[1] : choices[1], weights[1]});
    check_.that(node_.groups >= 1 && weights[0].constant().value_or(0) % node_.groups == 0,
                "{} experts cannot share the weights' rows", node_.groups);
    return {DType::float32, {choices[0], choices[1], weights[0] / node_.groups}};
  }

  ValueType cached_attention() const {
    takes(3, 3);
    has_sizes(1);
    const Shape &query = floats(0, 3), &key = floats(1, 3), &value = floats(2, 3);
    same_shape(1, {query[0], key[1], query[2]});
    same_shape(2, {query[0], key[1], value[2]});
    for (const Size& size : {query[1], key[1], key[2], value[2]}) {
      check_.that(below(size.constant().value_or(0) - 1, 1 << 16),
                  "heads and their widths must be fixed, from 1 to 65536, got {}", size.text());
    }
    check_.that(query[1] / key[1] * key[1] == query[1],
                "{} heads of keys cannot serve {} of queries", key[1].text(), query[1].text());
    check_.that(sizes_[0].constant().value_or(-1) >= 0, "its window is {}", sizes_[0].text());
    check_.that(node_.soft_cap == 0 || (node_.soft_cap > 0 && std::isnormal(node_.soft_cap)),
                "soft_cap is {}", node_.soft_cap);
    return {DType::float32, {query[0], query[1], value[2]}};
  }

  const Check& check_;
  const Node& node_;
  const Shape& sizes_;
  std::span<const ValueType> types_;
};

void check_limits(const Check& check, const ValueType& type) {
  check.that(type.dtype <= DType::boolean, "a value cannot be {}", type.dtype);
  check.that(type.shape.size() <= max_rank, "a value can have at most {} axes, got {}", max_rank,
             type.shape.size());
  // An empty axis counts as 1, because the strides of the others must still fit.
  int64_t elements = 1;
  for (const Size& size : type.shape) {
    const int64_t count = size.constant().value_or(1);
    if (count < 0 || count > max_elements / elements)
      check.fail("a value cannot have shape {}; the most is {} elements", text_of(type.shape),
                 max_elements);
    elements *= std::max<int64_t>(count, 1);
  }
}

}  // namespace

ValueType type_of(const Check& check, const Node& node, const Shape& sizes,
                  std::span<const ValueType> types) {
  check.that(sizes.size() <= size_t{2} * max_rank, "it has {} sizes", sizes.size());
  check.that(node.op == Op::map || node.steps.empty(), "only a map has steps");
  ValueType type = TypeRules(check, node, sizes, types).result();
  check_limits(check, type);
  if (!node.codes) return type;
  check.that(type.dtype == DType::float32 && node.op != Op::input && node.op != Op::constant,
             "only a float32 that is computed can be rounded to codes");
  check.code("codes", DType::uint8, "a zero point", node.codes->zero_point);
  check.that(node.codes->scale > 0 && std::isnormal(node.codes->scale),
             "the scale of its codes must be positive and normal, got {}", node.codes->scale);
  type.codes = node.codes;
  return type;
}

void check_features(const Check& check, const Node& node, std::span<const Table> tables) {
  int64_t columns = 0;
  for (const Feature& feature : node.features) {
    name_in_list(feature.pooling);
    check.that(below(feature.table, std::ssize(tables)) && below(feature.key, node.keys),
               "a feature reads table {} of {} with key {} of {}", feature.table, tables.size(),
               feature.key, node.keys);
    const Table& table = tables[feature.table];
    const int64_t width = table.width;
    check.that(!feature.padding_id || below(*feature.padding_id, table.id_count.value_or(0)),
               "a padding id must be below the id_count of its table, '{}'", table.name);
    check.that(pools(node)
                   ? feature.pooling != Pooling::none
                   : feature.pooling == Pooling::none && node.keys == std::ssize(node.features) &&
                         feature.key == &feature - node.features.data() &&
                         (columns == 0 || width == columns),
               "without pooling, all its features must be equally wide, and take each key in turn");
    columns = pools(node) ? columns + width : width;
  }
  check.that(node.sizes[0] == columns, "its features have {} columns, and not {}", columns,
             node.sizes[0].text());
}

std::vector<DType> step_types(const Check& check, std::span<const Step> steps,
                              std::vector<DType> inputs) {
  using enum Function;
  std::vector<DType> types = std::move(inputs);
  check.that(!steps.empty() && steps.size() <= max_map_steps,
             "it must have from 1 to {} steps, got {}", max_map_steps, steps.size());
  for (const Step& step : steps) {
    const Function function = step.function;
    const std::string_view name = name_of(function);
    const size_t count = function == where ? 3 : function >= div ? 2 : 1;
    check.that(step.operands.size() == count, "{} takes {} operands, got {}", name, count,
               step.operands.size());
    for (const int32_t operand : step.operands)
      check.that(below(operand, std::ssize(types)), "{} has no operand {}", name, operand);
    const DType dtype = types[step.operands.back()], first = types[step.operands[0]];
    if (function == cast) {
      name_in_list(step.dtype);
      types.push_back(step.dtype);
      continue;
    }
    check.that(function == where ? first == DType::boolean && types[step.operands[1]] == dtype
                                 : first == dtype,
               "{} cannot combine {} and {}", name, first, dtype);
    const bool needs_floats = function >= sqrt && function <= atan2;
    const bool needs_integers = function >= bit_and && function <= check_index;
    const bool computes_floats = dtype == DType::float32 || dtype == DType::float64;
    check.that(is_float(dtype) ? computes_floats && !needs_integers : !needs_floats,
               "{} does not take {}", name, dtype);
    check.bounds(step.bounds.min, step.bounds.max);
    types.push_back(function >= equal && function <= less_equal ? DType::boolean : dtype);
  }
  return types;
}

std::optional<Dims> fixed_shape(const Shape& shape) {
  Dims dims;
  for (const Size& size : shape) {
    const auto count = size.constant();
    if (!count) return {};
    dims.push_back(*count);
  }
  return dims;
}

Shape shape_of(const Dims& dims) { return {dims.begin(), dims.end()}; }

}  // namespace opsmith::graph

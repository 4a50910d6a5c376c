// A chain of elementwise steps in one pass over memory.
//
// The chain is translated into instructions, each a kernel that goes over a tile of a few thousand
// bytes. Tiles between instructions stay in the first-level cache, and the cost of choosing a
// kernel is spread over a tile, so no code has to be generated.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/loop_nest.h"
#include "graph/nodes/nodes.h"
#include "graph/nodes/scalar_functions.h"
#include "graph/types.h"
#include "kernels/formats/kernels.h"
#include "ops/elementwise/operands.h"
#include "runtime/planner.h"

namespace opsmith::graph {
namespace {

constexpr int64_t tile_elements = 1024;
// There are up to eight arrays, each with a conversion. A step takes up to two instructions, and
// the result may be spread out and checked.
constexpr size_t most_strips = 8 + 8 + 2 * max_map_steps + 2;

std::optional<Unary> vector_unary(Function function) {
  using enum Unary;
  // In the order of `Function`, from `abs` to `erf`.
  constexpr Unary functions[] = {abs,        neg,   square,      sqrt,      rsqrt,   clamp,
                                 leaky_relu, elu,   hardsigmoid, hardswish, sigmoid, silu,
                                 tanh,       round, trunc,       ceil,      floor,   gelu,
                                 gelu_tanh,  exp,   log,         erf};
  static_assert(std::size(functions) == static_cast<size_t>(Function::erf));
  if (function > Function::erf) return {};
  return functions[static_cast<size_t>(function) - 1];
}

std::optional<Binary> vector_binary(Function function) {
  constexpr std::pair<Function, Binary> functions[] = {
      {Function::add, Binary::add},         {Function::sub, Binary::sub},
      {Function::mul, Binary::mul},         {Function::div, Binary::div},
      {Function::minimum, Binary::minimum}, {Function::maximum, Binary::maximum},
      {Function::pow, Binary::pow}};
  for (const auto& [given, binary] : functions) {
    if (given == function) return binary;
  }
  return {};
}

/// Whether moderate numbers, such as codes stand for, never give a NaN.
bool keeps_numbers(Function f) {
  using enum Function;
  return f <= square || (f >= clamp && f <= gelu_tanh) || (f >= add && f <= maximum);
}

struct Instruction {
  enum Kind : uint8_t { scalar, unary, binary, convert, refuse_nan };

  Kind kind = scalar;
  std::vector<int>
      operands{};  ///< Strips. The arrays come first, and then one for each instruction.
  ScalarKernel kernel = nullptr;
  Unary unary_function{};
  Binary binary_function{};
  Clamp bounds{};
  float alpha = 1;
};

/// Strip 0 is the output, which the last instruction writes, and the inputs follow it.
class MapProgram {
 public:
  MapProgram(Isa isa, std::span<const Slot> inputs, std::span<const Step> steps)
      : kernels_(elementwise_kernels(isa)),
        widen_range_(format_kernels(isa).widen_range),
        arrays_(std::ssize(inputs) + 1),
        strips_(arrays_) {
    std::vector<int> strips;
    std::vector<DType> dtypes;
    for (const Slot& input : inputs) {
      const auto strip = static_cast<int>(strips.size()) + 1;
      const DType stored = input.layout.dtype();
      strips_[strip] = {format_of(input), input.layout.stride(0) == 0};
      dtypes.push_back(input.codes ? DType::float32 : stored);
      strips.push_back(convert_strip(strip, {wide_type(dtypes.back())}));
      may_hold_nan_ = may_hold_nan_ || !input.codes;
    }
    dtypes = step_types(Check("map"), steps, std::move(dtypes));
    for (const Step& step : steps) {
      std::vector<int> operands;
      for (const int32_t operand : step.operands) operands.push_back(strips[operand]);
      strips.push_back(add_step(step, operands, dtypes[step.operands.back()]));
      may_hold_nan_ = may_hold_nan_ || !keeps_numbers(step.function);
    }
    result_ = strips.back();
    dtype = dtypes.back();
  }

  void write_to(const Slot& out) {
    int strip = result_;
    const auto add_copy = [&] {
      const DType wide = wide_type(dtype);
      strip = add({.operands = {strip}, .kernel = conversion_kernel(wide, wide)}, {wide});
      strips_.back().repeated = false;
    };
    if (strips_[strip].repeated) add_copy();
    if (out.codes && may_hold_nan_) add({Instruction::refuse_nan, {strip}}, {});
    strip = convert_strip(strip, format_of(out));
    if (strip < arrays_ || strip + 1 < std::ssize(strips_)) add_copy();
    strips_[0] = {format_of(out), false};
  }

  /// `strips` has the arrays' places for this tile.
  void run(Strip* strips, int64_t rows, int64_t count, std::byte* scratch) const {
    for (int i = 0; i < arrays_; ++i) {
      strips[i].format = strips_[i].format;
      strips[i].repeated = strips_[i].repeated;
    }
    for (int i = arrays_; i < std::ssize(strips_); ++i) {
      const Instruction& instruction = instructions_[i - arrays_];
      const auto& [format, repeated] = strips_[i];
      const int64_t width = repeated ? 1 : count;
      strips[i] = {scratch, width * element_bytes_[i - arrays_], format, repeated};
      scratch += tile_elements * element_bytes_[i - arrays_];
      MapRows tile{i + 1 == std::ssize(strips_) ? strips[0] : strips[i],
                   {},
                   rows,
                   width,
                   instruction.bounds.min,
                   instruction.bounds.max,
                   instruction.alpha};
      for (size_t k = 0; k < instruction.operands.size(); ++k)
        tile.in[k] = strips[instruction.operands[k]];
      execute(instruction, tile);
    }
  }

  int64_t scratch_bytes() const {
    return tile_elements *
           std::accumulate(element_bytes_.begin(), element_bytes_.end(), int64_t{0});
  }

  DType dtype;
  int64_t cost = 4;  ///< Of an element.

 private:
  struct StripKind {
    RealFormat format;
    bool repeated = false;  ///< Whether each row has one value, which is then computed just once.
  };

  static RealFormat format_of(const Slot& slot) {
    if (!slot.codes) return {slot.layout.dtype()};
    return ops::elementwise::checked_format(Check("map"), "codes", slot.scaled());
  }

  int add(Instruction instruction, const RealFormat& format) {
    const bool repeated =
        std::ranges::all_of(instruction.operands, [&](int i) { return strips_[i].repeated; });
    if (!repeated) cost += instruction.kind == Instruction::scalar ? 16 : 4;
    instructions_.push_back(std::move(instruction));
    strips_.push_back({format, repeated});
    element_bytes_.push_back(size_of(format.dtype));
    return static_cast<int>(strips_.size()) - 1;
  }

  /// Codes and 16-bit floats come from float32, or go to it.
  int convert_strip(int strip, const RealFormat& to) {
    const RealFormat from = strips_[strip].format;
    if (from.dtype == to.dtype) return strip;
    const auto is_real = [](DType each) { return is_kernel_float(each) || each == DType::uint8; };
    if (is_real(from.dtype) && is_real(to.dtype)) return add({Instruction::convert, {strip}}, to);
    return add({.operands = {strip}, .kernel = conversion_kernel(from.dtype, to.dtype)}, to);
  }

  int narrowed(int strip, DType type) {
    if (type == wide_type(type)) return strip;
    return add({.operands = {strip}, .kernel = narrowing_kernel(type)}, {wide_type(type)});
  }

  int add_step(const Step& step, const std::vector<int>& operands, DType type) {
    const Function function = step.function;
    const DType wide = wide_type(type);
    if (function == Function::cast) {
      // A float is true unless it is zero, even if it would round to the integer zero.
      const int strip =
          step.dtype == DType::boolean ? convert_strip(operands[0], {DType::boolean}) : operands[0];
      const int result = convert_strip(strip, {wide_type(step.dtype)});
      return step.dtype == DType::boolean || step.dtype == type ? result
                                                                : narrowed(result, step.dtype);
    }
    Instruction instruction{.operands = operands, .bounds = step.bounds, .alpha = step.alpha};
    if (const auto found = vector_unary(function); found && wide == DType::float32) {
      instruction.kind = Instruction::unary;
      instruction.unary_function = *found;
      if (function >= Function::elu) cost += 8;
    } else if (const auto pair = vector_binary(function); pair && wide == DType::float32) {
      instruction = {.kind = Instruction::binary, .operands = operands, .binary_function = *pair};
    } else {
      instruction.kernel = scalar_kernel(function, wide);
    }
    const bool compares = function >= Function::equal && function <= Function::less_equal;
    const int result = add(std::move(instruction), {compares ? DType::int64 : wide});
    const bool may_grow = function < Function::bit_and || function == Function::shift_left;
    return may_grow ? narrowed(result, type) : result;
  }

  void execute(const Instruction& instruction, const MapRows& tile) const {
    switch (instruction.kind) {
      case Instruction::scalar:
        return instruction.kernel(tile);
      case Instruction::unary:
        return kernels_.unary(instruction.unary_function, tile);
      case Instruction::binary:
        return kernels_.binary(instruction.binary_function, tile);
      case Instruction::convert:
        return kernels_.convert(tile);
      case Instruction::refuse_nan:
        return check_numbers(tile);
    }
  }

  /// No code stands for a NaN, so the model's result would look sound.
  void check_numbers(const MapRows& tile) const {
    const bool whole = tile.in[0].stride == 4 * tile.count;
    const int64_t count = whole ? tile.rows * tile.count : tile.count;
    for (int64_t r = 0; r < (whole ? 1 : tile.rows); ++r) {
      const auto* values = reinterpret_cast<const float*>(tile.in[0].row(r));
      float low = 0, high = 0;
      widen_range_(values, DType::float32, count, low, high);
      if (std::isnan(low) &&
          std::any_of(values, values + count, [](float x) { return std::isnan(x); }))
        throw Error("a calibrated model met a NaN, which 8-bit codes cannot hold");
    }
  }

  const ElementwiseKernels& kernels_;
  decltype(FormatKernels::widen_range) widen_range_;
  int arrays_;
  std::vector<StripKind> strips_;
  std::vector<Instruction> instructions_;
  std::vector<int64_t> element_bytes_;
  bool may_hold_nan_ = false;
  int result_ = 0;
};

using MapNest = BasicLoopNest<8>;

/// Takes elements [begin, end), in the order of the output's memory, through the program.
void run_tiles(const MapProgram& program, const MapNest& nest, std::span<const Place> places,
               const Task& task, int64_t begin, int64_t end) {
  const MapNest::Loop &inner = nest.loops[0], &outer = nest.loops[1];
  Strip strips[most_strips];
  for (int64_t rows = 0, count = 0; begin < end; begin += rows * count) {
    const int64_t row = begin / inner.size, within = begin % inner.size;
    const int64_t most = std::min(end - begin, tile_elements);
    count = std::min(inner.size - within, most);
    rows = count < inner.size ? 1 : std::min(most / count, outer.size - row % outer.size);
    const auto offsets = nest.offsets(1, row);
    for (size_t i = 0; i < places.size(); ++i) {
      strips[i].data = task.frame.at(places[i] + (offsets[i] + within * inner.strides[i]));
      strips[i].stride = outer.strides[i];
    }
    program.run(strips, rows, count, task.scratch);
  }
}

/// The shape without the axes along which every input only repeats.
Dims varying_shape(std::span<const Slot> inputs, Dims shape) {
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (std::ranges::all_of(inputs, [&](const Slot& x) { return x.layout.stride(axis) == 0; }))
      shape[axis] = std::min<int64_t>(shape[axis], 1);
  }
  return shape;
}

}  // namespace

Slot plan_map(RunBuilder& builder, std::vector<Slot> inputs, std::span<const Step> steps,
              const Dims& shape, std::optional<Quantization> codes, bool in_place) {
  for (Slot& input : inputs) input = input.expanded(shape);
  const Dims varying = varying_shape(inputs, shape);
  for (Slot& input : inputs) input = input.without_repeats();
  // The result lies like the first input that fills it, so images stay channels-last.
  const auto full = std::ranges::find(inputs, varying, &Slot::shape);
  const Dims order = full == inputs.end() ? natural_order(shape.rank()) : full->order();
  const auto innermost =
      std::find_if(std::reverse_iterator(order.end()), std::reverse_iterator(order.begin()),
                   [&](int64_t axis) { return varying[static_cast<int>(axis)] > 1; });
  const int axis = innermost.base() == order.begin() ? -1 : static_cast<int>(*innermost);

  // The program is told of each input's first row, whose stride is 1 or, if it repeats, 0.
  std::vector<Slot> rows;
  for (Slot& input : inputs) {
    const bool runs = axis >= 0 && input.shape()[axis] > 1;
    if (runs && input.layout.stride(axis) != 1) input = builder.copied(input, order);
    input = input.expanded(varying);
    rows.push_back({{nullptr, input.layout.dtype(), {1}, {runs ? 1 : 0}}, input.codes});
  }
  const auto program = std::make_shared<MapProgram>(builder.context().isa(), rows, steps);
  std::vector<size_t> candidates(in_place ? inputs.size() : 0);
  std::iota(candidates.begin(), candidates.end(), 0);
  const Slot out = builder.allocate_over(inputs, candidates, program->dtype, varying, order, codes);
  if (out.layout.elements() == 0) return out.expanded(shape);
  program->write_to(out);

  Planner planner(builder.context(), "map");
  std::vector<ConstView> views{out.layout};
  std::vector<Place> places{planner.output(out.layout).place};
  for (const Slot& input : inputs) {
    views.push_back(input.layout);
    places.push_back(planner.input(input.layout).place);
  }
  const int64_t total = out.layout.elements();
  constexpr int64_t grain = 256;
  planner.add_ranges(divide_up(total, grain), grain * program->cost, program->scratch_bytes(),
                     [=, nest = MapNest(views)](const Task& task, int64_t begin, int64_t end) {
                       run_tiles(*program, nest, places, task, begin * grain,
                                 std::min(end * grain, total));
                     });
  builder.call(planner.plan(), inputs, out);
  return out.expanded(shape);
}

Slot converted(RunBuilder& builder, const Slot& x, DType dtype, std::optional<Quantization> codes) {
  if (x.codes == codes && (codes || x.layout.dtype() == dtype)) return x;
  const Step cast{Function::cast, {0}, dtype};
  return plan_map(builder, {x}, {&cast, 1}, x.shape(), codes, false);
}

}  // namespace opsmith::graph

// The operators that work element by element: one way of broadcasting and of sharing out the work.

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "kernels/elementwise/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/elementwise/operands.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::elementwise {
namespace {

// Threads get whole multiples of this many elements, so that they share no cache line of the
// output.
constexpr int64_t grain = 256;

struct Operand {
  std::string_view name;
  ConstView view;
  RealFormat format{};
};

Operand operand(const Check& check, std::string_view name, const ConstScaledView& view) {
  return {name, view, checked_format(check, name, view)};
}

/// One of several inputs.
Operand beside(const Check& check, std::string_view name, const ConstScaledView& view,
               const View& out) {
  if (view.elements() != 1) check_alike(check, name, view, out);
  return operand(check, name, view);
}

struct Map {
  /// `cost` is that of an element. `repeats` says whether the kernel takes repeated strips.
  void run(std::initializer_list<Operand> operands, int64_t cost, bool repeats,
           FunctionRef<void(const MapRows&)> kernel) const {
    const ConstView& out = operands.begin()->view;
    const size_t count = operands.size();
    check.writable("out", out);
    std::array<ConstView, 4> views;
    for (size_t i = 0; i < count; ++i)
      views[i] = broadcast(check, operands.begin()[i].name, operands.begin()[i].view, out.shape());
    if (out.elements() == 0) return;

    // An operand that does not run along the output's innermost axis goes through a copy that does.
    LoopNest nest(std::span(views.data(), count));
    std::array<Buffer, 4> copies;
    for (size_t i = 0; i < count && nest.rank > 0; ++i) {
      const int64_t step = nest.loops[0].strides[i];
      if (step == size_of(views[i].dtype()) || (step == 0 && repeats)) continue;
      copies[i] = Buffer(views[i].bytes());
      const View copy(copies[i].data(), views[i].dtype(), out.shape(),
                      dense_strides(out.shape(), memory_order(out)));
      if (i > 0) copy_elements(context, views[i], copy);
      views[i] = copy;
      nest = LoopNest(std::span(views.data(), count));
    }

    const LoopNest::Loop inner = nest.loops[0], outer = nest.loops[1];
    const int64_t total = out.elements();
    for_each_share(context, divide_up(total, grain), grain * cost, [&](int64_t begin, int64_t end) {
      MapRows mapping{{}, {}, 0, 0, clamp.min, clamp.max, alpha};
      for (begin *= grain, end = std::min(end * grain, total); begin < end;
           begin += mapping.rows * mapping.count) {
        const int64_t row = begin / inner.size;
        const int64_t within = begin % inner.size;
        mapping.count = std::min(inner.size - within, end - begin);
        mapping.rows = mapping.count < inner.size
                           ? 1
                           : std::min((end - begin) / inner.size, outer.size - row % outer.size);
        const auto offsets = nest.offsets(1, row);
        for (size_t i = 0; i < count; ++i) {
          (i == 0 ? mapping.out : mapping.in[i - 1]) = {
              const_cast<std::byte*>(views[i].as<std::byte>()) + offsets[i] +
                  within * inner.strides[i],
              outer.strides[i], operands.begin()[i].format, inner.strides[i] == 0};
        }
        kernel(mapping);
      }
    });
    if (views[0].data() != out.data())
      copy_elements(context, views[0],
                    {const_cast<void*>(out.data()), out.dtype(), out.shape(), out.strides()});
  }

  const Check& check;
  const Context& context;
  Clamp clamp{};
  float alpha = 1;
};

void look_up(const Check& check, const Context& context, const ConstView& x, const uint8_t* table,
             const View& out) {
  Map{check, context}.run({{"out", out}, {"x", x}}, 6, false, [&](const MapRows& m) {
    elementwise_kernels(context.isa()).look_up(table, m);
  });
}

/// The output's code for each of the input's. Always at the scalar level, so that all agree.
std::array<uint8_t, 256> table_of(Unary function, const RealFormat& from, const RealFormat& to,
                                  Clamp clamp, float alpha) {
  std::array<uint8_t, 256> codes;
  std::array<float, 256> values;
  std::iota(codes.begin(), codes.end(), 0);
  const auto strip = [](auto& array, RealFormat format) {
    return Strip{reinterpret_cast<std::byte*>(array.data()), 0, format};
  };
  const auto step = [&](const Strip& in, const Strip& out) {
    return MapRows{out, {in}, 1, 256, clamp.min, clamp.max, alpha};
  };
  const ElementwiseKernels& kernels = elementwise_kernels(Isa::scalar);
  kernels.convert(step(strip(codes, from), strip(values, {})));
  kernels.unary(function, step(strip(values, {}), strip(values, {})));
  kernels.convert(step(strip(values, {}), strip(codes, to)));
  return codes;
}

/// Pairs of floats as single elements, after a copy if their strides do not allow that.
ConstView as_pairs(const Check& check, const Context& context, std::string_view name,
                   const ConstView& given, Contiguous& copy) {
  check.kernel_float(name, given);
  const int rank = given.rank() - 1;
  check.that(rank >= 0 && given.size(rank) == 2,
             "the last axis of {} must have size 2, got shape {}", name, given.shape());
  const bool paired =
      given.stride(rank) == 1 && std::all_of(given.strides().begin(), given.strides().end() - 1,
                                             [](int64_t s) { return s % 2 == 0; });
  if (!paired) copy = Contiguous(context, given);
  const ConstView& view = paired ? given : copy;
  Dims strides;
  for (int axis = 0; axis < rank; ++axis) strides.push_back(view.stride(axis) / 2);
  return {view.data(), view.dtype() == DType::float32 ? DType::opaque8 : DType::opaque4,
          Dims(std::span(view.shape().begin(), rank)), strides};
}

}  // namespace
}  // namespace ops::elementwise

using namespace ops::elementwise;

void unary(const Context& context, Unary function, ConstScaledView x, ScaledView out,
           const UnaryOptions& options) {
  const Check check("unary");
  const Operand from = operand(check, "x", x), to = operand(check, "out", out);
  check_alike(check, "x", x, out);
  check.that(function <= Unary::floor, "there is no function number {}",
             static_cast<int>(function));
  const Clamp clamp = function == Unary::relu ? Clamp{.min = 0} : options.clamp;
  check.bounds(clamp.min, clamp.max);
  if (from.format.coded()) {
    const auto table = table_of(function, from.format, to.format, clamp, options.alpha);
    if ((function != Unary::clamp && function != Unary::relu) || !from.format.same_as(to.format))
      return look_up(check, context, x, table.data(), out);
    const uint8_t flip = to.format.flip();
    return Map{check, context}.run({to, from}, 2, false, [&](const MapRows& m) {
      elementwise_kernels(context.isa())
          .clamp_codes(table[flip] ^ flip, table[flip ^ 255] ^ flip, m);
    });
  }
  const bool slow = function == Unary::sqrt || function == Unary::rsqrt || function == Unary::elu ||
                    (function >= Unary::sigmoid && function <= Unary::tanh);
  Map{check, context, clamp, options.alpha}.run(
      {to, from}, slow ? 16 : 6, false,
      [&](const MapRows& m) { elementwise_kernels(context.isa()).unary(function, m); });
}

void binary(const Context& context, Binary function, ConstScaledView a, ConstScaledView b,
            ScaledView out, Clamp clamp) {
  const Check check("binary");
  check.that(function <= Binary::prelu, "there is no function number {}",
             static_cast<int>(function));
  check.bounds(clamp.min, clamp.max);
  Map{check, context, clamp}.run(
      {operand(check, "out", out), beside(check, "a", a, out), beside(check, "b", b, out)}, 10,
      true, [&](const MapRows& m) { elementwise_kernels(context.isa()).binary(function, m); });
}

void multiply_add(const Context& context, ConstScaledView x, ConstScaledView scale,
                  ConstScaledView bias, ScaledView out, Clamp clamp) {
  const Check check("multiply_add");
  check.bounds(clamp.min, clamp.max);
  Map{check, context, clamp}.run(
      {operand(check, "out", out), beside(check, "x", x, out), beside(check, "scale", scale, out),
       beside(check, "bias", bias, out)},
      10, true, [&](const MapRows& m) { elementwise_kernels(context.isa()).multiply_add(m); });
}

void complex_multiply(const Context& context, ConstView a, ConstView b, View out) {
  const Check check("complex_multiply");
  check_alike(check, "a", a, out);
  check_alike(check, "b", b, out);
  check.writable("out", out);
  std::array<Contiguous, 3> copies;
  const RealFormat format{out.dtype()};
  const ConstView pairs = as_pairs(check, context, "out", out, copies[0]);
  Map{check, context}.run(
      {{"out", pairs, format},
       {"a", as_pairs(check, context, "a", a, copies[1]), format},
       {"b", as_pairs(check, context, "b", b, copies[2]), format}},
      24, true, [&](const MapRows& m) { elementwise_kernels(context.isa()).complex_multiply(m); });
  if (pairs.data() != out.data()) copy_elements(context, copies[0], out);
}

void convert(const Context& context, ConstScaledView x, ScaledView out) {
  const Check check("convert");
  Map{check, context}.run({operand(check, "out", out), operand(check, "x", x)}, 6, false,
                          [&](const MapRows& m) { elementwise_kernels(context.isa()).convert(m); });
}

void look_up(const Context& context, ConstView x, ConstView table, View out) {
  const Check check("look_up");
  check.shape("table", table, {256});
  check.that(size_of(x.dtype()) == 1 && size_of(table.dtype()) == 1,
             "x and table must have one-byte elements, got {} and {}", x.dtype(), table.dtype());
  check.dtype("out", out, table.dtype());
  ops::elementwise::look_up(check, context, x, Contiguous(context, table).as<uint8_t>(), out);
}

}  // namespace opsmith

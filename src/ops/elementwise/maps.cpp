// The operators that work element by element: one way of broadcasting and of sharing out the work.

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "kernels/elementwise/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/maps.h"
#include "ops/elementwise/operands.h"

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
  Place place{};  ///< Null for one of the operator's own arguments.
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

/// The loops over an output and up to three inputs, whose innermost runs along all of them.
struct MapWalk {
  /// Calls `kernel` on rows that cover elements [begin, end), in the order of the output's memory.
  void for_each_rows(const Frame& frame, int64_t begin, int64_t end, MapRows mapping,
                     FunctionRef<void(const MapRows&)> kernel) const {
    const LoopNest::Loop inner = nest.loops[0], outer = nest.loops[1];
    for (end = std::min(end, total); begin < end; begin += mapping.rows * mapping.count) {
      const int64_t row = begin / inner.size;
      const int64_t within = begin % inner.size;
      mapping.count = std::min(inner.size - within, end - begin);
      mapping.rows = mapping.count < inner.size
                         ? 1
                         : std::min((end - begin) / inner.size, outer.size - row % outer.size);
      const auto offsets = nest.offsets(1, row);
      for (size_t i = 0; i < count; ++i) {
        // GCC 12 miscompiles an assignment straight to the conditional expression.
        Strip& strip = i == 0 ? mapping.out : mapping.in[i - 1];
        strip = {frame.at(places[i] + (offsets[i] + within * inner.strides[i])), outer.strides[i],
                 formats[i], inner.strides[i] == 0};
      }
      kernel(mapping);
    }
  }

  size_t count = 0;
  int64_t total = 0;
  LoopNest nest;
  std::array<Place, 4> places{};
  std::array<RealFormat, 4> formats{};
};

struct MapLoops : MapWalk {
  /// Broadcasts the inputs. An operand that does not run along the output's innermost axis goes
  /// through a copy that does.
  MapLoops(Planner& planner, std::initializer_list<Operand> operands, bool repeats) {
    const ConstView& out = operands.begin()->view;
    planner.check().writable("out", out);
    std::array<ConstView, 4> views;
    for (const Operand& given : operands) {
      views[count] = broadcast(planner.check(), given.name, given.view, out.shape());
      places[count] = given.place
                          ? given.place
                          : (count == 0 ? planner.output(out) : planner.input(given.view)).place;
      formats[count++] = given.format;
    }
    total = out.elements();
    if (total == 0) return;
    nest = LoopNest(std::span(views.data(), count));
    for (size_t i = 0; i < count && nest.rank > 0; ++i) {
      const int64_t step = nest.loops[0].strides[i];
      if (step == size_of(views[i].dtype()) || (step == 0 && repeats)) continue;
      const Array given(places[i], views[i]);
      views[i] = ConstView(nullptr, given.dtype(), out.shape(),
                           dense_strides(out.shape(), memory_order(out)));
      places[i] = planner.reserve(given.bytes());
      if (i == 0) {
        written = {places[i], views[i]};
        target = given;
      } else {
        add_copy(planner, given, {places[i], views[i]});
      }
      nest = LoopNest(std::span(views.data(), count));
    }
  }

  Array written;  ///< If these are present, the one is to be copied to the other last.
  Array target;
};

struct Map {
  /// The first operand is the output. `cost` is that of an element, and `repeats` says whether the
  /// kernel takes repeated strips. The plan keeps a copy of `kernel(kernels, rows)`.
  void add(std::initializer_list<Operand> operands, int64_t cost, bool repeats, auto kernel) const {
    const MapLoops loops(planner, operands, repeats);
    if (loops.total == 0) return;
    planner.add_ranges(divide_up(loops.total, grain), grain * cost, 0,
                       [loops = MapWalk(loops), kernel, clamp = clamp, alpha = alpha,
                        kernels = &elementwise_kernels(planner.isa())](const Task& task,
                                                                       int64_t begin, int64_t end) {
                         loops.for_each_rows(task.frame, begin * grain, end * grain,
                                             {{}, {}, 0, 0, clamp.min, clamp.max, alpha},
                                             [&](const MapRows& rows) { kernel(*kernels, rows); });
                       });
    if (loops.target.present()) add_copy(planner, loops.written, loops.target);
  }

  Planner& planner;
  Clamp clamp{};
  float alpha = 1;
};

using ByteTable = std::array<uint8_t, 256>;

void add_look_up(Planner& planner, const ConstView& x, const ByteTable& table,
                 const ConstView& out) {
  Map{planner}.add({{"out", out}, {"x", x}}, 6, false,
                   [table](const ElementwiseKernels& kernels, const MapRows& m) {
                     kernels.look_up(table.data(), m);
                   });
}

/// The output's code for each of the input's. Always at the scalar level, so that all agree.
ByteTable table_of(Unary function, const RealFormat& from, const RealFormat& to, Clamp clamp,
                   float alpha) {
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

void add_unary(Planner& planner, Unary function, const ConstScaledView& x, const ScaledView& out,
               const UnaryOptions& options) {
  const Check check = planner.check();
  const Operand from = operand(check, "x", x), to = operand(check, "out", out);
  check_alike(check, "x", x, out);
  check.that(function <= Unary::erf, "there is no function number {}", static_cast<int>(function));
  const Clamp clamp = function == Unary::relu ? Clamp{.min = 0} : options.clamp;
  check.bounds(clamp.min, clamp.max);
  if (from.format.coded()) {
    const auto table = table_of(function, from.format, to.format, clamp, options.alpha);
    if ((function != Unary::clamp && function != Unary::relu) || !from.format.same_as(to.format))
      return add_look_up(planner, x, table, out);
    const uint8_t flip = to.format.flip();
    return Map{planner}.add({to, from}, 2, false,
                            [low = table[flip] ^ flip, high = table[flip ^ 255] ^ flip](
                                const ElementwiseKernels& kernels, const MapRows& m) {
                              kernels.clamp_codes(low, high, m);
                            });
  }
  const bool slow = function == Unary::sqrt || function == Unary::rsqrt || function == Unary::elu ||
                    (function >= Unary::sigmoid && function <= Unary::tanh) ||
                    function >= Unary::gelu;
  Map{planner, clamp, options.alpha}.add(
      {to, from}, slow ? 16 : 6, false,
      [=](const ElementwiseKernels& kernels, const MapRows& m) { kernels.unary(function, m); });
}

void add_binary(Planner& planner, Binary function, const ConstScaledView& a,
                const ConstScaledView& b, const ScaledView& out, Clamp clamp) {
  const Check check = planner.check();
  check.that(function <= Binary::pow, "there is no function number {}", static_cast<int>(function));
  check.bounds(clamp.min, clamp.max);
  Map{planner, clamp}.add(
      {operand(check, "out", out), beside(check, "a", a, out), beside(check, "b", b, out)},
      function == Binary::pow ? 100 : 10, true,
      [=](const ElementwiseKernels& kernels, const MapRows& m) { kernels.binary(function, m); });
}

void add_multiply_add(Planner& planner, const ConstScaledView& x, const ConstScaledView& scale,
                      const ConstScaledView& bias, const ScaledView& out, Clamp clamp) {
  const Check check = planner.check();
  check.bounds(clamp.min, clamp.max);
  Map{planner, clamp}.add({operand(check, "out", out), beside(check, "x", x, out),
                           beside(check, "scale", scale, out), beside(check, "bias", bias, out)},
                          10, true, [](const ElementwiseKernels& kernels, const MapRows& m) {
                            kernels.multiply_add(m);
                          });
}

void add_convert(Planner& planner, const ConstScaledView& x, const ScaledView& out) {
  const Operand to = operand(planner.check(), "out", out), from = operand(planner.check(), "x", x);
  Map{planner}.add({to, from}, 6, false,
                   [](const ElementwiseKernels& kernels, const MapRows& m) { kernels.convert(m); });
}

}  // namespace

void add_conversion(Planner& planner, const Array& from, const Array& to,
                    const RealFormat& format) {
  Map{planner}.add({{"out", to, format, to.place}, {"x", from, {from.dtype()}, from.place}}, 6,
                   false,
                   [](const ElementwiseKernels& kernels, const MapRows& m) { kernels.convert(m); });
}

}  // namespace ops::elementwise

void unary(const Context& context, Unary function, ConstScaledView x, ScaledView out,
           const UnaryOptions& options) {
  run_once(context, "unary", [&](Planner& planner) {
    ops::elementwise::add_unary(planner, function, x, out, options);
  });
}

Plan plan_unary(const Context& context, Unary function, ConstScaledView x, ScaledView out,
                const UnaryOptions& options) {
  return plan_of(context, "unary", [&](Planner& planner) {
    ops::elementwise::add_unary(planner, function, x, out, options);
  });
}

void binary(const Context& context, Binary function, ConstScaledView a, ConstScaledView b,
            ScaledView out, Clamp clamp) {
  run_once(context, "binary", [&](Planner& planner) {
    ops::elementwise::add_binary(planner, function, a, b, out, clamp);
  });
}

Plan plan_binary(const Context& context, Binary function, ConstScaledView a, ConstScaledView b,
                 ScaledView out, Clamp clamp) {
  return plan_of(context, "binary", [&](Planner& planner) {
    ops::elementwise::add_binary(planner, function, a, b, out, clamp);
  });
}

void multiply_add(const Context& context, ConstScaledView x, ConstScaledView scale,
                  ConstScaledView bias, ScaledView out, Clamp clamp) {
  run_once(context, "multiply_add", [&](Planner& planner) {
    ops::elementwise::add_multiply_add(planner, x, scale, bias, out, clamp);
  });
}

Plan plan_multiply_add(const Context& context, ConstScaledView x, ConstScaledView scale,
                       ConstScaledView bias, ScaledView out, Clamp clamp) {
  return plan_of(context, "multiply_add", [&](Planner& planner) {
    ops::elementwise::add_multiply_add(planner, x, scale, bias, out, clamp);
  });
}

void convert(const Context& context, ConstScaledView x, ScaledView out) {
  run_once(context, "convert",
           [&](Planner& planner) { ops::elementwise::add_convert(planner, x, out); });
}

Plan plan_convert(const Context& context, ConstScaledView x, ScaledView out) {
  return plan_of(context, "convert",
                 [&](Planner& planner) { ops::elementwise::add_convert(planner, x, out); });
}

void complex_multiply(const Context& context, ConstView a, ConstView b, View out) {
  using ops::elementwise::as_pairs;
  Planner planner(context, "complex_multiply");
  const Check check = planner.check();
  ops::elementwise::check_alike(check, "a", a, out);
  ops::elementwise::check_alike(check, "b", b, out);
  check.writable("out", out);
  std::array<Contiguous, 3> copies;
  const RealFormat format{out.dtype()};
  const ConstView pairs = as_pairs(check, context, "out", out, copies[0]);
  ops::elementwise::Map{planner}.add(
      {{"out", pairs, format},
       {"a", as_pairs(check, context, "a", a, copies[1]), format},
       {"b", as_pairs(check, context, "b", b, copies[2]), format}},
      24, true,
      [](const ElementwiseKernels& kernels, const MapRows& m) { kernels.complex_multiply(m); });
  planner.run_once();
  if (pairs.data() != out.data()) copy_elements(context, copies[0], out);
}

void look_up(const Context& context, ConstView x, ConstView table, View out) {
  const Check check("look_up");
  check.shape("table", table, {256});
  check.that(size_of(x.dtype()) == 1 && size_of(table.dtype()) == 1,
             "x and table must have one-byte elements, got {} and {}", x.dtype(), table.dtype());
  check.dtype("out", out, table.dtype());
  ops::elementwise::ByteTable entries;
  copy_elements(context, table, {entries.data(), table.dtype(), {256}});
  run_once(context, "look_up",
           [&](Planner& planner) { ops::elementwise::add_look_up(planner, x, entries, out); });
}

}  // namespace opsmith

#include <algorithm>

#include "base/loop_nest.h"
#include "ops/common/contiguous.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/operands.h"
#include "opsmith/elementwise.h"

namespace opsmith {
namespace {

void check_output(const Check& check, const ConstView& x, const View& out) {
  check.that(out.present(), "out is missing");
  check.dtype("out", out, x.dtype());
  check.writable("out", out);
}

View slice(const View& view, int axis, int64_t first, int64_t count) {
  Dims shape = view.shape();
  shape[axis] = count;
  return {view.as<std::byte>() + (count > 0 ? first * view.byte_stride(axis) : 0), view.dtype(),
          shape, view.strides()};
}

/// Images with their channels as [rest, first, second].
ConstView split_channels(const ConstView& x, int64_t first, int64_t second) {
  const int64_t step = x.stride(3);
  return {x.data(),
          x.dtype(),
          {x.size(0), x.size(1), x.size(2), x.size(3) / (first * second), first, second},
          {x.stride(0), x.stride(1), x.stride(2), first * second * step, second * step, step}};
}

/// Images as [batch, block row, block column, channels, side, side].
ConstView split_pixels(const ConstView& x, int64_t side) {
  return {
      x.data(),
      x.dtype(),
      {x.size(0), x.size(1) / side, x.size(2) / side, x.size(3), side, side},
      {x.stride(0), side * x.stride(1), side * x.stride(2), x.stride(3), x.stride(1), x.stride(2)}};
}

}  // namespace

void copy(const Context& context, ConstView x, View out) {
  const Check check("copy");
  check_output(check, x, out);
  copy_elements(context, ops::elementwise::broadcast(check, "x", x, out.shape()), out);
}

Plan plan_copy(const Context& context, ConstView x, View out) {
  return plan_of(context, "copy", [&](Planner& planner) {
    check_output(planner.check(), x, out);
    add_copy(planner,
             planner.input(ops::elementwise::broadcast(planner.check(), "x", x, out.shape())),
             planner.output(out));
  });
}

void transpose(const Context& context, ConstView x, std::span<const int64_t> order, View out) {
  const Check check("transpose");
  check_output(check, x, out);
  Dims axes;
  unsigned seen = 0;
  for (const int64_t axis : order) {
    axes.push_back(ops::elementwise::checked_axis(check, axis, x.rank()));
    seen |= 1U << axes[axes.rank() - 1];
  }
  check.that(axes.rank() == x.rank() && seen + 1 == 1U << x.rank(),
             "order must name each of {} axes once, got {}", x.rank(), Dims(order));
  check.shape("out", out, permuted(x, axes).shape());
  copy_elements(context, permuted(x, axes), out);
}

Dims shuffled_shape(Shuffle kind, const Dims& images, int64_t factor) {
  const Check check("shuffle");
  const auto require = [&](bool suits) {
    check.that(suits, "a factor of {} does not suit [batch, height, width, channels] of {}", factor,
               images);
  };
  check.that(kind <= Shuffle::space_to_depth, "there is no kind number {}", static_cast<int>(kind));
  require(images.rank() == 4 && factor >= 1 && factor <= INT32_MAX);
  const int64_t height = images[1], width = images[2], channels = images[3], area = factor * factor;
  if (kind == Shuffle::channels) {
    require(channels % factor == 0);
    return images;
  }
  if (kind == Shuffle::depth_to_space) {
    require(channels % area == 0 && std::max(height, width) <= INT64_MAX / factor);
    return {images[0], height * factor, width * factor, channels / area};
  }
  require(height % factor == 0 && width % factor == 0 && channels <= INT64_MAX / area);
  return {images[0], height / factor, width / factor, channels * area};
}

void shuffle(const Context& context, Shuffle kind, ConstView x, int64_t factor, View out) {
  const Check check("shuffle");
  check_output(check, x, out);
  check.shape("out", out, shuffled_shape(kind, x.shape(), factor));
  if (out.elements() == 0) return;
  const auto between = [&](const ConstView& from, const ConstView& to) {
    copy_elements(context, from, {out.data(), to.dtype(), to.shape(), to.strides()});
  };
  if (kind == Shuffle::depth_to_space)
    return between(split_channels(x, factor, factor), split_pixels(out, factor));
  if (kind == Shuffle::space_to_depth)
    return between(split_pixels(x, factor), split_channels(out, factor, factor));
  const int64_t each = x.size(3) / factor;
  between(permuted(split_channels(x, factor, each), {0, 1, 2, 3, 5, 4}),
          split_channels(out, each, factor));
}

void pad(const Context& context, ConstView x, const Dims& before, ConstView value, View out) {
  const Check check("pad");
  check_output(check, x, out);
  check.dtype("value", value, x.dtype());
  check.that(value.elements() == 1, "value must have one element, got shape {}", value.shape());
  bool fits = before.rank() == x.rank() && out.rank() == x.rank();
  for (int axis = 0; fits && axis < x.rank(); ++axis)
    fits = before[axis] >= 0 && before[axis] <= out.size(axis) - x.size(axis);
  check.that(fits, "x of shape {} does not fit at {} in {}", x.shape(), before, out.shape());
  if (out.elements() == 0) return;

  const ConstView element(value.data(), value.dtype(), Dims());
  for (const int64_t position : memory_order(out)) {
    const auto axis = static_cast<int>(position);
    const int64_t end = before[axis] + x.size(axis);
    copy(context, element, slice(out, axis, 0, before[axis]));
    copy(context, element, slice(out, axis, end, out.size(axis) - end));
    out = slice(out, axis, before[axis], x.size(axis));
  }
  copy_elements(context, x, out);
}

}  // namespace opsmith

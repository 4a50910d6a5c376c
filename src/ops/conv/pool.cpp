#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "kernels/conv/kernels.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "ops/common/planned_copies.h"
#include "ops/conv/geometry.h"
#include "ops/elementwise/operands.h"

namespace opsmith {
namespace {

void add_pool(Planner& planner, Pool kind, const ConstScaledView& x, const ScaledView& out,
              const View& indices, const PoolOptions& pooling) {
  const Check check = planner.check();
  PoolRow settings{};
  settings.kind = kind;
  settings.from = ops::elementwise::checked_format(check, "x", x);
  settings.to = ops::elementwise::checked_format(check, "out", out);
  ops::elementwise::check_alike(check, "x", x, out);
  check.shape("out", out, ops::conv::checked_shape(check, x.shape(), pooling));
  check.writable("out", out);
  if (kind == Pool::argmax) {
    check.shape("indices", indices, out.shape());
    check.dtype("indices", indices, DType::int32);
    check.writable("indices", indices);
    check.addresses(DType::int32, x.size(1) * x.size(2));
  }
  const Window& window = pooling.window;
  check.that(kind != Pool::average || window.dilation == std::array<int64_t, 2>{1, 1},
             "an average takes no dilation");
  if (out.elements() == 0) return;

  const Place input = contiguous_input(planner, planner.input(x)).place;
  const PlannedOutput output(planner, planner.output(out)),
      positions(planner, planner.output(indices));
  const ops::conv::Axis rows = ops::conv::axis_of(window, 0, x.size(1), out.size(1));
  const ops::conv::Axis columns = ops::conv::axis_of(window, 1, x.size(2), out.size(2));
  const auto counted_before = [&](int axis) {
    return pooling.count_padding ? window.padding_before[axis] : 0;
  };
  const auto counted = [&](int axis) {
    return counted_before(axis) + x.size(axis + 1) +
           (pooling.count_padding ? window.padding_after[axis] : 0);
  };
  settings.first_counted = -counted_before(1);
  settings.counted_columns = counted(1);
  settings.index_step = rows.dilation * columns.inputs;
  // Codes are summed exactly, and scaled once.
  const float scale = kind == Pool::average ? std::exchange(settings.from.scale, 1) : 1;
  const int64_t pixel_bytes = row_bytes(x, 3);
  const int64_t line_bytes = row_bytes(x, 2);
  const int64_t row_elements = out.size(2) * out.size(3);
  const int64_t channels = x.size(3), rows_before = counted_before(0), counted_rows = counted(0);
  planner.add_ranges(
      out.size(0) * rows.outputs, row_elements * (rows.taps * columns.taps + 4), 0,
      [=, result = output.place, found = positions.place,
       kernel = conv_kernels(planner.isa()).pool](const Task& task, int64_t begin, int64_t end) {
        PoolRow row = settings;
        for (int64_t number = begin; number < end; ++number) {
          const int64_t top = rows.start(number % rows.outputs);
          const TapRange taps(top, rows.dilation, rows.taps, rows.inputs);
          const int64_t first = taps.count() > 0 ? top + taps.first * rows.dilation : 0;
          row.factor = scale / static_cast<float>(
                                   TapRange(top + rows_before, 1, rows.taps, counted_rows).count());
          row.first_index = first * columns.inputs;
          if (kind == Pool::argmax)
            row.indices = task.frame.at<uint32_t>(found) + number * row_elements;
          kernel({.input = task.frame.at(input) +
                           (number / rows.outputs * rows.inputs + first) * line_bytes,
                  .tap_rows = taps.count(),
                  .tap_row_step = rows.dilation * line_bytes,
                  .column_step = pixel_bytes,
                  .width = columns.inputs,
                  .first_column = columns.start(0),
                  .stride = columns.stride,
                  .dilation = columns.dilation,
                  .taps = columns.taps,
                  .pixels = columns.outputs,
                  .channels = channels,
                  .out = task.frame.at(result) + number * columns.outputs * pixel_bytes,
                  .out_step = pixel_bytes},
                 row);
        }
      });
  output.commit(planner);
  positions.commit(planner);
}

}  // namespace

void max_pool(const Context& context, ConstScaledView x, ScaledView out,
              const PoolOptions& pooling) {
  run_once(context, "max_pool",
           [&](Planner& planner) { add_pool(planner, Pool::max, x, out, {}, pooling); });
}

Plan plan_max_pool(const Context& context, ConstScaledView x, ScaledView out,
                   const PoolOptions& pooling) {
  return plan_of(context, "max_pool",
                 [&](Planner& planner) { add_pool(planner, Pool::max, x, out, {}, pooling); });
}

void average_pool(const Context& context, ConstScaledView x, ScaledView out,
                  const PoolOptions& pooling) {
  run_once(context, "average_pool",
           [&](Planner& planner) { add_pool(planner, Pool::average, x, out, {}, pooling); });
}

Plan plan_average_pool(const Context& context, ConstScaledView x, ScaledView out,
                       const PoolOptions& pooling) {
  return plan_of(context, "average_pool",
                 [&](Planner& planner) { add_pool(planner, Pool::average, x, out, {}, pooling); });
}

void argmax_pool(const Context& context, ConstScaledView x, ScaledView out, View indices,
                 const PoolOptions& pooling) {
  run_once(context, "argmax_pool",
           [&](Planner& planner) { add_pool(planner, Pool::argmax, x, out, indices, pooling); });
}

void unpool(const Context& context, ConstView x, ConstView indices, View out) {
  const Check check("unpool");
  check.rank("x", x, 4);
  check.rank("out", out, 4);
  check.shape("out", out, {x.size(0), out.size(1), out.size(2), x.size(3)});
  check.dtype("out", out, x.dtype());
  check.writable("out", out);
  check.shape("indices", indices, x.shape());
  const int64_t places = out.size(1) * out.size(2);
  const Contiguous input(context, x), flat(context, indices);
  const IndexArray place_of =
      checked_indices(check, context, "indices", flat.flat(), places).indices();
  const ContiguousOutput output(out);
  zero_bytes(context, output, 0, out.bytes());

  // By channels, since any two pixels may name one place.
  const int64_t channels = x.size(3);
  const int64_t pixels = x.size(1) * x.size(2);
  const int64_t size = size_of(x.dtype());
  const int64_t together = 64 / size;
  const int64_t groups = divide_up(channels, together);
  for_each_share(context, x.size(0) * groups, 512 * pixels, [&](int64_t begin, int64_t end) {
    const auto scatter = [&](const auto bytes) {
      for (int64_t number = begin; number < end; ++number) {
        const int64_t first = number % groups * together;
        const int64_t last = std::min(first + together, channels);
        const std::byte* from = input.as<std::byte>();
        std::byte* to = output.as<std::byte>() + number / groups * places * channels * bytes;
        for (int64_t pixel = number / groups * pixels, stop = pixel + pixels; pixel < stop;
             ++pixel) {
          for (int64_t c = first, i = pixel * channels + first; c < last; ++c, ++i)
            std::memcpy(to + (place_of[i] * channels + c) * bytes, from + i * bytes, bytes);
        }
      }
    };
    size == 4 ? scatter(std::integral_constant<int64_t, 4>{}) : scatter(size);
  });
  output.commit(context);
}

}  // namespace opsmith

#include <algorithm>
#include <cstring>

#include "base/loop_nest.h"
#include "base/unaligned.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/maps.h"
#include "ops/elementwise/operands.h"
#include "opsmith/elementwise.h"

namespace opsmith {
namespace ops::elementwise {
namespace {

/// The loops are over the output, `x` without its axis, and the indices.
struct GatherWalk {
  template <int64_t size>
  void copy(const Frame& frame, int64_t begin, int64_t end) const {
    const LoopNest::Loop inner = nest.loops[0];
    const bool whole_runs =
        inner.strides[2] == 0 && inner.strides[0] == size && inner.strides[1] == size;
    for (int64_t count = 0; begin < end; begin += count) {
      const int64_t within = begin % inner.size;
      const auto offsets = nest.offsets(1, begin / inner.size);
      count = std::min(inner.size - within, end - begin);
      std::byte* to = frame.at(out + offsets[0]);
      const std::byte* from = frame.at(x + offsets[1]);
      const std::byte* ids = frame.at(indices + offsets[2]);
      const auto move = [&](int64_t i, int64_t bytes) {
        const std::byte* id = ids + i * inner.strides[2];
        const int64_t index = wide ? read_unaligned<int64_t>(id) : read_unaligned<int32_t>(id);
        std::memcpy(to + i * inner.strides[0], from + i * inner.strides[1] + index * axis_stride,
                    bytes);
      };
      if (whole_runs) {
        move(within, count * size);
      } else {
        for (int64_t i = within; i < within + count; ++i) move(i, size);
      }
    }
  }

  LoopNest nest;
  Place out, x, indices;
  int64_t axis_stride;
  bool wide;
};

void add_gather(Planner& planner, const ConstView& x, int axis, const ConstView& indices,
                const View& out) {
  const Check check = planner.check();
  check.that(x.present() && out.present(), "x or out is missing");
  check.dtype("out", out, x.dtype());
  check.writable("out", out);
  check.index_dtype("indices", indices);
  axis = checked_axis(check, axis, x.rank());
  check.rank("indices", indices, x.rank());
  check.rank("out", out, x.rank());
  Dims one_place = x.shape();
  one_place[axis] = 1;
  const ConstView first = broadcast(check, "x, but for its axis,",
                                    {nullptr, x.dtype(), one_place, x.strides()}, out.shape());
  broadcast(check, "indices", indices, out.shape());
  const Place from = planner.input(x).place;
  const Array ids = contiguous_input(planner, planner.input(indices));
  const Place to = planner.output(out).place;
  add_index_check(planner, ids, x.size(axis));
  if (out.elements() == 0) return;

  const ConstView views[] = {out, first, broadcast(check, "indices", ids, out.shape())};
  const GatherWalk walk{
      LoopNest(views), to, from, ids.place, x.byte_stride(axis), ids.dtype() == DType::int64};
  const int64_t size = size_of(x.dtype());
  const auto copy = size == 1   ? &GatherWalk::copy<1>
                    : size == 2 ? &GatherWalk::copy<2>
                    : size == 4 ? &GatherWalk::copy<4>
                    : size == 8 ? &GatherWalk::copy<8>
                                : &GatherWalk::copy<16>;
  planner.add_ranges(out.elements(), walk.nest.loops[0].strides[2] == 0 ? 3 * size : 32, 0,
                     [walk, copy](const Task& task, int64_t begin, int64_t end) {
                       (walk.*copy)(task.frame, begin, end);
                     });
}

}  // namespace

void add_index_check(Planner& planner, const Array& indices, int64_t limit) {
  planner.add_ranges(indices.elements(), 8, 0,
                     [=, check = planner.check()](const Task& task, int64_t begin, int64_t end) {
                       const IndexArray ids = indices_of(task.frame, indices);
                       for (int64_t i = begin; i < end; ++i) {
                         check.that(below(ids[i], limit),
                                    "index number {} is {}, but there are {} to choose from", i,
                                    ids[i], limit);
                       }
                     });
}

}  // namespace ops::elementwise

void gather(const Context& context, ConstView x, int axis, ConstView indices, View out) {
  run_once(context, "gather",
           [&](Planner& planner) { ops::elementwise::add_gather(planner, x, axis, indices, out); });
}

Plan plan_gather(const Context& context, ConstView x, int axis, ConstView indices, View out) {
  return plan_of(context, "gather", [&](Planner& planner) {
    ops::elementwise::add_gather(planner, x, axis, indices, out);
  });
}

}  // namespace opsmith

// A transform along each axis in turn, with its lines shared among the threads.

#include <algorithm>
#include <bit>
#include <variant>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "ops/common/contiguous.h"
#include "ops/signal/fft/line_transform.h"
#include "ops/signal/fft/problem.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::signal {

// Up to here a lane buffer fits the second-level cache, and strided lines need no copy.
constexpr int64_t longest_strided = 2048;
// Strided lines are copied this many at a time, to use the whole of each cache line.
constexpr int64_t copied_together = 8;

template <class T>
struct AxisPlan {
  AxisPlan(int64_t length, bool real, Isa isa)
      : contiguous(real ? real_transform<T>(length, isa) : complex_transform<T>(length, isa)),
        strided(real || length > longest_strided ? nullptr : direct_transform<T>(length, isa)) {}

  SharedTransform<T> contiguous;
  SharedTransform<T> strided;  ///< Or null.
};

namespace {

/// The lines of one side of a step.
template <class T>
struct Side {
  Side(const ConstView& view, int axis, int64_t line_bytes, bool takes_strides)
      : dtype(view.dtype()),
        length(view.size(axis)),
        size(size_of(dtype) / int64_t{sizeof(T)}),
        stride(line_bytes / int64_t{sizeof(T)}),
        step(length == 1 ? size : view.stride(axis) * size),
        pitch(step == size || takes_strides ? 0 : round_up(length * size, 16) + 16) {}

  /// Each number as so many T, since a line of reals may start between two complex numbers.
  View view(const T* data, int64_t lines, bool copy) const {
    return {const_cast<T*>(data),
            dtype_of<T>(),
            {lines, length, size},
            {copy ? pitch : stride, copy ? size : step, 1}};
  }
  template <class U>
  Lines<U> lines(U* data, T* copy, int64_t first) const {
    if (pitch != 0) return {copy + first * pitch, pitch};
    return {data + first * stride, stride, size == 1 ? 2 : step};
  }

  DType dtype;
  int64_t length, size, stride, step;
  int64_t pitch;  ///< Of its copies, or zero if it needs none.
};

template <class T>
void run_axis(const Context& context, const AxisPlan<T>& plan, const AxisStep& step, bool inverse) {
  const bool contiguous = step.from.stride(step.axis) == 1 && step.to.stride(step.axis) == 1;
  const bool takes_strides = !contiguous && plan.strided != nullptr;
  const LineTransform<T>& transform = *(takes_strides ? plan.strided : plan.contiguous);
  LoopNest nest(
      {{first_of_each_line(step.to, step.axis), first_of_each_line(step.from, step.axis)}});
  // Lanes come from the first loop, so it should fill them.
  if (2 * nest.loops[0].size < transform.group)
    std::swap(nest.loops[0], *std::ranges::max_element(nest.loops, {}, &LoopNest::Loop::size));
  const LoopNest::Loop loop = nest.loops[0];
  const Side<T> out(step.to, step.axis, loop.strides[0], takes_strides),
      in(step.from, step.axis, loop.strides[1], takes_strides);

  const int64_t group = in.pitch + out.pitch == 0
                            ? transform.group
                            : std::min(std::max(transform.group, copied_together), loop.size);
  const int64_t groups = divide_up(loop.size, group), count = groups * nest.turns(1);
  const int64_t length = std::max(in.length, out.length);
  const int64_t group_cost =
      group * length * int64_t{sizeof(T)} * (4 + std::bit_width(static_cast<uint64_t>(length)));
  // A few long lines are each shared among the threads.
  const int threads = workers_for(context, count * group_cost);
  const int workers = transform.group == 1 && count < threads ? 1 : threads;
  const SerialContext serial(context.isa());
  const int64_t worker_size = transform.work_size + group * (in.pitch + out.pitch);
  Scratch scratch(workers * worker_size * int64_t{sizeof(T)});
  T* memory = scratch.take<T>(workers * worker_size);
  const int64_t tasks =
      std::min(count, divide_up(count * group_cost, task_cost_for(count * group_cost, workers)));
  run_tasks(context, workers, tasks, [&](int64_t task, int worker) {
    const Context& inner = workers == threads ? serial : context;
    T* work = memory + worker * worker_size;
    T* in_copy = work + transform.work_size;
    T* out_copy = in_copy + group * in.pitch;
    for (int64_t number = part_start(count, tasks, task), end = part_start(count, tasks, task + 1);
         number < end; ++number) {
      const auto offsets = nest.offsets(1, number / groups);
      const int64_t first = number % groups * group, lines = std::min(group, loop.size - first);
      const T* from =
          reinterpret_cast<const T*>(step.from.as<std::byte>() + offsets[1]) + first * in.stride;
      T* to = reinterpret_cast<T*>(step.to.as<std::byte>() + offsets[0]) + first * out.stride;
      const bool more_follow =
          in.step == in.size && in.stride == in.length * in.size && first + 2 * group <= loop.size;
      if (in.pitch != 0)
        copy_elements(inner, in.view(from, lines, false), in.view(in_copy, lines, true));
      for (int64_t l = 0; l < lines; l += transform.group) {
        transform.run(
            inner, {in.lines(from, in_copy, l), out.lines(to, out_copy, l),
                    std::min(transform.group, lines - l), inverse, static_cast<T>(step.scale), work,
                    more_follow ? from + group * in.stride : nullptr,
                    more_follow ? group * in.stride : 0});
      }
      if (out.pitch != 0)
        copy_elements(inner, out.view(out_copy, lines, true), out.view(to, lines, false));
    }
  });
}

}  // namespace
}  // namespace ops::signal

struct FftPlan::Axes {
  ops::signal::Problem problem;
  std::vector<std::variant<ops::signal::AxisPlan<float>, ops::signal::AxisPlan<double>>> plans{};
};

FftPlan::FftPlan(const Dims& lengths, DType signal, Isa isa) {
  Axes axes{{lengths, signal}};
  isa = SerialContext(isa).isa();  // Which throws if it is not available.
  for (int i = 0; i < lengths.rank(); ++i) {
    const bool real = axes.problem.real() && i == lengths.rank() - 1;
    if (axes.problem.single()) {
      axes.plans.emplace_back(ops::signal::AxisPlan<float>(lengths[i], real, isa));
    } else {
      axes.plans.emplace_back(ops::signal::AxisPlan<double>(lengths[i], real, isa));
    }
  }
  axes_ = std::make_shared<const Axes>(std::move(axes));
}

void FftPlan::run(const Context& context, ConstView x, View out, const FftOptions& options) const {
  Buffer copy;
  const auto allocate = [&](int64_t bytes) { return (copy = Buffer(bytes)).data<void>(); };
  axes_->problem.for_each_axis(x, out, options, allocate, [&](const ops::signal::AxisStep& step) {
    std::visit(
        [&](const auto& plan) { ops::signal::run_axis(context, plan, step, options.inverse); },
        axes_->plans[step.number]);
  });
}

int64_t FftPlan::bytes() const {
  int64_t total = 0;
  for (const auto& axis : axes_->plans)
    total += std::visit(
        [](const auto& plan) {
          return plan.contiguous->bytes + (plan.strided ? plan.strided->bytes : 0);
        },
        axis);
  return total;
}

}  // namespace opsmith

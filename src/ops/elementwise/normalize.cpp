// Layer, RMS and group norms.

#include <algorithm>
#include <cmath>

#include "base/loop_nest.h"
#include "kernels/elementwise/kernels.h"
#include "ops/common/float_rows.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/maps.h"

namespace opsmith {
namespace ops::elementwise {
namespace {

/// Contiguous arrays, whose axes are in the same order. `weight` and `bias` are float32.
struct NormArrays {
  Array x, residual, weight, bias, out, sum;
};

Array as_float_vector(Planner& planner, const Array& vector) {
  if (!vector.present() || vector.dtype() == DType::float32)
    return contiguous_input(planner, vector);
  const Array wide = planner.temporary(DType::float32, vector.shape());
  add_conversion(planner, vector, wide, {});
  return wide;
}

void add_row_norm(Planner& planner, const NormArrays& a, bool centres, float epsilon) {
  const int64_t count = a.x.size(a.x.rank() - 1), stride = count * size_of(a.x.dtype());
  planner.add_ranges(
      a.x.elements() / count, 16 * count + 256, 8 * count,
      [=, floats = FloatRows(planner.isa(), a.x.dtype()), x = a.x.place,
       residual = a.residual.place, weight = a.weight.place, bias = a.bias.place, out = a.out.place,
       sum = a.sum.place, kernel = elementwise_kernels(planner.isa()).normalize_row](
          const Task& task, int64_t begin, int64_t end) {
        const Frame& frame = task.frame;
        float* const first = reinterpret_cast<float*>(task.scratch);
        float* const second = first + count;
        for (int64_t at = begin * stride; at < end * stride; at += stride) {
          const NormRow row{
              .x = floats.read(frame.at(x + at), count, first),
              .residual = residual ? floats.read(frame.at(residual + at), count, second) : nullptr,
              .weight = frame.at<float>(weight),
              .bias = frame.at<float>(bias),
              .sum = sum ? floats.draft(frame.at(sum + at), second) : second,
              .out = floats.draft(frame.at(out + at), first),
              .count = count,
              .epsilon = epsilon,
              .centres = centres};
          kernel(row);
          floats.commit(row.out, count, frame.at(out + at));
          if (sum) floats.commit(row.sum, count, frame.at(sum + at));
        }
      });
}

/// Of some values: how many there are, their mean, and the sum of their squares about it.
struct Moments {
  void include(const Moments& other) {
    const double step = other.mean - mean, share = other.count / (count + other.count);
    squares += other.squares + step * step * count * share;
    mean += step * share;
    count += other.count;
  }

  double count = 0, mean = 0, squares = 0;
};

/// Each image is cut into chunks of pixels by its shape alone, so no sum depends on the threads.
class GroupNorm {
 public:
  GroupNorm(Planner& planner, const NormArrays& arrays, int64_t groups, float epsilon)
      : kernels_(elementwise_kernels(planner.isa())),
        floats_(planner.isa(), arrays.x.dtype()),
        arrays_(arrays),
        groups_(groups),
        epsilon_(epsilon),
        images_(arrays.x.size(0)),
        channels_(arrays.x.size(arrays.x.rank() - 1)),
        pixels_(arrays.x.elements() / images_ / channels_),
        chunk_pixels_(std::clamp<int64_t>(8192 / channels_, 16, 256)),
        chunks_(divide_up(pixels_, chunk_pixels_)),
        moments_(planner.reserve(images_ * chunks_ * groups * int64_t{sizeof(Moments)})),
        terms_(planner.reserve(12 * images_ * channels_)) {}

  void add_to(Planner& planner) const {
    const auto add = [&](int64_t count, int64_t cost, auto step) {
      planner.add_ranges(count, cost, 8 * (chunk_pixels_ + 1) * channels_,
                         [this, step](const Task& task, int64_t begin, int64_t end) {
                           for (int64_t i = begin; i < end; ++i) (this->*step)(task, i);
                         });
    };
    const int64_t chunk_cost = 8 * std::min(chunk_pixels_, pixels_) * channels_ + 256;
    add(images_ * chunks_, chunk_cost, &GroupNorm::measure);
    add(images_ * groups_, 64 * (chunks_ + channels_ / groups_), &GroupNorm::combine);
    add(images_ * chunks_, chunk_cost, &GroupNorm::apply);
  }

 private:
  struct Chunk {
    const float* values;
    int64_t pixels;
    int64_t offset;  ///< In bytes.
  };

  /// The chunk's values plus their residuals, which are in the scratch memory unless they are `x`.
  Chunk read(const Task& task, int64_t number) const {
    const int64_t first = number % chunks_ * chunk_pixels_;
    const int64_t pixels = std::min(chunk_pixels_, pixels_ - first), count = pixels * channels_;
    const int64_t at =
        (number / chunks_ * pixels_ + first) * channels_ * size_of(arrays_.x.dtype());
    auto* sums = reinterpret_cast<float*>(task.scratch);
    const float* x = floats_.read(task.frame.at(arrays_.x.place + at), count, sums);
    if (!arrays_.residual.present()) return {x, pixels, at};
    const float* residual =
        floats_.read(task.frame.at(arrays_.residual.place + at), count, sums + count);
    for (int64_t i = 0; i < count; ++i) sums[i] = x[i] + residual[i];
    return {sums, pixels, at};
  }

  void measure(const Task& task, int64_t number) const {
    const Chunk chunk = read(task, number);
    float* means = reinterpret_cast<float*>(task.scratch) + 2 * chunk_pixels_ * channels_;
    float* squares = means + channels_;
    kernels_.column_moments(chunk.values, chunk.pixels, channels_, means, squares);
    const int64_t width = channels_ / groups_;
    const auto pixels = static_cast<double>(chunk.pixels);
    for (int64_t group = 0; group < groups_; ++group, means += width, squares += width) {
      Moments found{.count = pixels * static_cast<double>(width)};
      for (int64_t c = 0; c < width; ++c) found.mean += means[c];
      found.mean /= static_cast<double>(width);
      for (int64_t c = 0; c < width; ++c)
        found.squares += squares[c] + pixels * (means[c] - found.mean) * (means[c] - found.mean);
      task.frame.at<Moments>(moments_)[number * groups_ + group] = found;
    }
  }

  /// Writes each channel's centre, factor and bias.
  void combine(const Task& task, int64_t number) const {
    const int64_t image = number / groups_, group = number % groups_, width = channels_ / groups_;
    Moments all;
    for (int64_t chunk = image * chunks_; chunk < (image + 1) * chunks_; ++chunk)
      all.include(task.frame.at<Moments>(moments_)[chunk * groups_ + group]);
    const auto inverse = static_cast<float>(1 / std::sqrt(all.squares / all.count + epsilon_));
    const float* weight = task.frame.at<float>(arrays_.weight.place);
    const float* bias = task.frame.at<float>(arrays_.bias.place);
    float* terms = task.frame.at<float>(terms_) + 3 * image * channels_;
    for (int64_t c = group * width; c < (group + 1) * width; ++c) {
      terms[c] = static_cast<float>(all.mean);
      terms[channels_ + c] = weight != nullptr ? inverse * weight[c] : inverse;
      terms[2 * channels_ + c] = bias != nullptr ? bias[c] : 0;
    }
  }

  void apply(const Task& task, int64_t number) const {
    const Chunk chunk = read(task, number);
    const int64_t count = chunk.pixels * channels_;
    auto* buffer = reinterpret_cast<float*>(task.scratch);
    if (arrays_.sum.present()) {
      std::byte* sum = task.frame.at(arrays_.sum.place + chunk.offset);
      if (float* draft = floats_.draft(sum, buffer); draft != buffer)
        std::copy_n(buffer, count, draft);
      floats_.commit(buffer, count, sum);
    }
    std::byte* out = task.frame.at(arrays_.out.place + chunk.offset);
    kernels_.normalize_columns(chunk.values, chunk.pixels, channels_,
                               task.frame.at<float>(terms_) + number / chunks_ * 3 * channels_,
                               floats_.draft(out, buffer));
    floats_.commit(buffer, count, out);
  }

  const ElementwiseKernels& kernels_;
  FloatRows floats_;
  NormArrays arrays_;
  int64_t groups_;
  float epsilon_;
  int64_t images_, channels_, pixels_, chunk_pixels_, chunks_;
  Place moments_, terms_;
};

void check_norm(const Check& check, Norm kind, const ConstView& x, const View& out,
                const NormOptions& options) {
  check.that(kind <= Norm::group, "there is no norm number {}", static_cast<int>(kind));
  check.kernel_float("x", x);
  const int least_rank = kind == Norm::group ? 2 : 1;
  check.that(x.rank() >= least_rank, "x must have at least {} axes, got shape {}", least_rank,
             x.shape());
  const int64_t channels = x.size(x.rank() - 1);
  check.that(options.groups >= 1 && channels % options.groups == 0,
             "{} groups cannot share {} channels", options.groups, channels);
  check.that(kind == Norm::group || options.groups == 1, "only a group norm takes groups");
  check.that(options.epsilon >= 0, "epsilon must not be negative, got {}", options.epsilon);
  check.that(out.present(), "out is missing");
  check.that(options.residual.present() || !options.sum.present(), "a sum needs a residual");
  using Named = std::pair<std::string_view, ConstView>;
  for (const auto& [name, view] :
       {Named{"out", out}, {"residual", options.residual}, {"sum", options.sum}}) {
    if (!view.present()) continue;
    check.dtype(name, view, x.dtype());
    check.shape(name, view, x.shape());
  }
  for (const auto& [name, view] : {Named{"weight", options.weight}, {"bias", options.bias}}) {
    if (!view.present()) continue;
    check.kernel_float(name, view);
    check.shape(name, view, {channels});
  }
  check.writable("out", out);
  check.writable("sum", options.sum);
}

void add_norm(Planner& planner, Norm kind, const ConstView& x, const View& out,
              const NormOptions& options) {
  check_norm(planner.check(), kind, x, out, options);
  if (x.elements() == 0) return;
  // Rows are taken in the order of x's memory, so a permuted array needs no copy.
  Dims order;
  if (kind == Norm::group) order.push_back(0);
  for (const int64_t axis : memory_order(x)) {
    if (axis != x.rank() - 1 && (axis != 0 || kind != Norm::group)) order.push_back(axis);
  }
  order.push_back(x.rank() - 1);
  NormArrays arrays;
  arrays.x = contiguous_input(planner, planner.input(permuted(x, order)));
  arrays.residual = contiguous_input(planner, planner.input(permuted(options.residual, order)));
  arrays.weight = as_float_vector(planner, planner.input(options.weight));
  arrays.bias = as_float_vector(planner, planner.input(options.bias));
  const PlannedOutput result(planner, planner.output(permuted(out, order)));
  const PlannedOutput sum(planner, planner.output(permuted(options.sum, order)));
  arrays.out = Array(result.place, result);
  arrays.sum = Array(sum.place, sum);
  if (kind == Norm::group) {
    planner.keep(std::make_shared<GroupNorm>(planner, arrays, options.groups, options.epsilon))
        .add_to(planner);
  } else {
    add_row_norm(planner, arrays, kind == Norm::layer, options.epsilon);
  }
  result.commit(planner);
  sum.commit(planner);
}

}  // namespace
}  // namespace ops::elementwise

void normalize(const Context& context, Norm kind, ConstView x, View out,
               const NormOptions& options) {
  run_once(context, "normalize",
           [&](Planner& planner) { ops::elementwise::add_norm(planner, kind, x, out, options); });
}

Plan plan_normalize(const Context& context, Norm kind, ConstView x, View out,
                    const NormOptions& options) {
  return plan_of(context, "normalize", [&](Planner& planner) {
    ops::elementwise::add_norm(planner, kind, x, out, options);
  });
}

}  // namespace opsmith

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/dense/kernels.h"
#include "ops/common/float_operands.h"
#include "ops/common/planned_copies.h"
#include "opsmith/dense.h"

namespace opsmith {
namespace ops::dense {
namespace {

/// Features, or their gradients, as a plan knows them.
class FeatureArrays {
 public:
  FeatureArrays() = default;
  FeatureArrays(const Array& dense, const Array& sparse, std::span<const int64_t> order)
      : dense_(dense), sparse_(sparse), offsets_(sparse.size(1)) {
    for (int64_t f = 0; f < sparse.size(1); ++f)
      offsets_[f] = (order.empty() ? f : order[f]) * sparse.byte_stride(1);
  }

  FeatureRows in(const Frame& frame) const {
    if (!dense_.present()) return {};
    const auto rows = [&](const Array& array) {
      return Rows{frame.at(array.place), array.size(0), dense_.size(1), array.byte_stride(0),
                  array.dtype()};
    };
    return {rows(dense_), rows(sparse_), offsets_.data()};
  }

 private:
  Array dense_, sparse_;
  std::vector<int64_t> offsets_;
};

InteractionLayout checked_layout(const Check& check, const InteractionFeatures& given) {
  check.rank("dense", given.dense, 2);
  check.rank("sparse", given.sparse, 3);
  check.kernel_float("dense", given.dense);
  const int64_t features = given.sparse.size(1);
  check_floats(check, "sparse", given.sparse, {given.dense.size(0), features, given.dense.size(1)});
  check.that(features < int64_t{1} << 30, "{} features have too many pairs", features);
  check.that(given.order.empty() || std::ssize(given.order) == features,
             "order must have an entry for each of {} features, got {}", features,
             given.order.size());
  std::vector<bool> taken(given.order.size());
  for (size_t f = 0; f < given.order.size(); ++f) {
    const int64_t place = given.order[f];
    check.that(below(place, features) && !taken[place],
               "order must be a permutation of the {} features, but entry {} is {}", features, f,
               place);
    taken[place] = true;
  }
  return {features + 1, given.dense.size(1)};
}

FeatureArrays feature_inputs(Planner& planner, const InteractionFeatures& given) {
  const Array dense = contiguous_input(planner, planner.input(given.dense), 1);
  return {dense, contiguous_input(planner, planner.input(given.sparse), 2), given.order};
}

/// In a backward pass, `output` is the output's gradient.
void add_samples(Planner& planner, void (*kernel)(const InteractionTask&),
                 const InteractionLayout& layout, const FeatureArrays& features,
                 const Array& output, const FeatureArrays& gradients = {}) {
  if (output.elements() == 0) return;
  const int64_t cost = layout.features * (layout.width + 8) * (4 + layout.features / 2);
  const auto [workers, tasks] = divide_evenly(planner.context(), output.size(0), cost);
  planner.add_phase(workers, tasks, 4 * layout.size, [=, ranges = tasks](const Task& task) {
    auto* scratch = reinterpret_cast<float*>(task.scratch);
    if (task.first) std::fill_n(scratch, layout.size, 0.0F);
    kernel({layout, features.in(task.frame), rows_of(task.frame.view(output)),
            gradients.in(task.frame), part_start(output.size(0), ranges, task.number),
            part_start(output.size(0), ranges, task.number + 1), scratch});
  });
}

void add_interaction(Planner& planner, const InteractionFeatures& features, const View& out) {
  const InteractionLayout layout = checked_layout(planner.check(), features);
  check_float_output(planner.check(), "out", out, {features.dense.size(0), layout.outputs});
  const FeatureArrays inputs = feature_inputs(planner, features);
  add_samples(planner, dense_kernels(planner.isa()).interact, layout, inputs, planner.output(out));
}

}  // namespace
}  // namespace ops::dense

void dot_interaction(const Context& context, const InteractionFeatures& features, View out) {
  run_once(context, "dot_interaction",
           [&](Planner& planner) { ops::dense::add_interaction(planner, features, out); });
}

Plan plan_dot_interaction(const Context& context, const InteractionFeatures& features, View out) {
  return plan_of(context, "dot_interaction",
                 [&](Planner& planner) { ops::dense::add_interaction(planner, features, out); });
}

void dot_interaction_backward(const Context& context, const InteractionFeatures& features,
                              ConstView gradient, View dense_gradient, View sparse_gradient) {
  using namespace ops::dense;
  run_once(context, "dot_interaction_backward", [&](Planner& planner) {
    const Check check = planner.check();
    const InteractionLayout layout = checked_layout(check, features);
    check_floats(check, "gradient", gradient, {features.dense.size(0), layout.outputs});
    check_float_output(check, "dense_gradient", dense_gradient, features.dense.shape());
    check_float_output(check, "sparse_gradient", sparse_gradient, features.sparse.shape());
    const FeatureArrays inputs = feature_inputs(planner, features);
    const Array rows = contiguous_input(planner, planner.input(gradient), 1);
    const Array dense = planner.output(dense_gradient);
    add_samples(planner, dense_kernels(context.isa()).interact_backward, layout, inputs, rows,
                {dense, planner.output(sparse_gradient), features.order});
  });
}

}  // namespace opsmith

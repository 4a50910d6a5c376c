// Dense and cross layers. A backward pass takes the gradient through the layer's elementwise end,
// and sums it for the bias in the same pass. Its products then follow in the same team.

#include <utility>
#include <vector>

#include "kernels/dense/kernels.h"
#include "ops/common/float_operands.h"
#include "ops/common/planned_copies.h"
#include "ops/gemm/unpacked.h"
#include "opsmith/dense.h"
#include "opsmith/elementwise.h"
#include "opsmith/linear.h"

namespace opsmith {
namespace ops::dense {
namespace {

/// The bias's gradient is summed over blocks of so many rows first. Rounding depends on it.
constexpr int64_t rows_summed_together = 64;

/// out = a * b + addend. Nothing is done for an absent `out`.
void add_matrix_product(Planner& planner, const Array& a, const Array& b, const Array& out,
                        const Array& addend = {}) {
  if (out.elements() == 0) return;
  std::vector<gemm::PlannedStep> steps;
  if (addend.present())
    steps.push_back({{StepKind::add_matrix}, gemm::StepOperand::matrix(addend)});
  steps.push_back({{StepKind::store}});
  gemm::add_unpacked_product(planner, {.a = a, .b = b, .rows = out.size(0), .columns = out.size(1)},
                             std::move(steps), gemm::StepOperand::matrix(out));
}

/// out = sums^T * x. A product transposes its left operand as it packs it, which is slow, so where
/// `sums` is much the wider, the two change places and the small result is transposed instead.
void add_weight_gradient(Planner& planner, const Array& sums, const Array& x, const Array& out) {
  if (!out.present() || sums.size(1) <= 4 * x.size(1) || sums.size(0) <= 4 * x.size(1))
    return add_matrix_product(planner, gemm::transposed(sums), x, out);
  const Array turned = planner.temporary(out.dtype(), {out.size(1), out.size(0)});
  add_matrix_product(planner, gemm::transposed(x), sums, turned);
  add_copy(planner, gemm::transposed(turned), out);
}

/// The arrays of `GradientRows`, which have contiguous rows.
struct LastStep {
  Array gradient;
  DenseActivation activation = DenseActivation::none;
  Array other{};
  Array factors{};
  Array first_gradient{};
};

/// Writes the bias's gradient, unless that is absent, and returns that of the layer's sums.
Array add_last_step(Planner& planner, const LastStep& step, const Array& bias_gradient) {
  const int64_t m = step.gradient.size(0), n = step.gradient.size(1);
  const bool changes = step.other.present();
  if (n == 0 || (!changes && !bias_gradient.present())) return step.gradient;
  const Array sums = changes ? planner.temporary(DType::float32, {m, n}) : Array();
  const int64_t blocks = divide_up(m, rows_summed_together);
  const Array partial = planner.temporary(DType::float32, {blocks, round_up(n, simd::max_lanes)});
  const DenseKernels& kernels = dense_kernels(planner.isa());
  planner.add_ranges(
      blocks, 12 * n * rows_summed_together, 0,
      [=, &kernels](const Task& task, int64_t begin, int64_t end) {
        for (int64_t block = begin; block < end; ++block) {
          const int64_t first = block * rows_summed_together;
          const auto rows = [&](const Array& array) {
            if (!array.present()) return Rows{};
            return Rows{task.frame.at(array.place + first * array.byte_stride(0)),
                        std::min(rows_summed_together, m - first), n, array.byte_stride(0),
                        array.dtype()};
          };
          kernels.through_last_step(
              {rows(step.gradient), step.activation, rows(step.other), rows(step.factors),
               rows(step.first_gradient), rows(sums).at<float>(0), n,
               task.frame.at<float>(partial.place) + block * partial.size(1)});
        }
      });
  if (bias_gradient.present()) {
    planner.add_ranges(
        n, 4 * blocks + 4, 0, [=, &kernels](const Task& task, int64_t begin, int64_t end) {
          const DType dtype = bias_gradient.dtype();
          kernels.sum_rows({task.frame.at(partial.place + 4 * begin), blocks, end - begin,
                            partial.byte_stride(0), DType::float32},
                           {task.frame.at(bias_gradient.place + begin * size_of(dtype)), 1,
                            end - begin, 0, dtype});
        });
  }
  return changes ? sums : step.gradient;
}

Array rows_input(Planner& planner, const ConstView& view) {
  return contiguous_input(planner, planner.input(view), 1);
}

/// Returns the shape of the layer's output.
Dims check_layer(const Check& check, const ConstView& x, const DenseLayer& layer) {
  check.rank("x", x, 2);
  check.rank("weight", layer.weight, 2);
  check.kernel_float("x", x);
  check.kernel_float("weight", layer.weight);
  check.that(x.size(1) == layer.weight.size(1), "x has {} columns, but the weight has {}",
             x.size(1), layer.weight.size(1));
  return {x.size(0), layer.weight.size(0)};
}

void check_like(const Check& check, std::string_view name, const ConstView& view, const Dims& shape,
                DType dtype) {
  check.shape(name, view, shape);
  check.dtype(name, view, dtype);
}

/// Returns the shape of `hidden`, or of `x` in a layer of full rank.
Dims check_cross(const Check& check, const ConstView& first, const ConstView& x,
                 const CrossLayer& layer) {
  check.rank("x", x, 2);
  check.kernel_float("x", x);
  check_like(check, "first", first, x.shape(), x.dtype());
  const int64_t n = x.size(1);
  check.rank("up", layer.up, 2);
  const int64_t rank = layer.down.present() ? layer.up.size(1) : n;
  check_floats(check, "up", layer.up, {n, rank});
  if (layer.down.present()) check_floats(check, "down", layer.down, {rank, n});
  return {x.size(0), rank};
}

}  // namespace
}  // namespace ops::dense

void dense_layer(const Context& context, ConstView x, const DenseLayer& layer, View out) {
  using namespace ops::dense;
  const Check check("dense_layer");
  check_float_output(check, "out", out, check_layer(check, x, layer));
  if (layer.bias.present()) check_floats(check, "bias", layer.bias, {out.size(1)});
  LinearOptions options{.bias = layer.bias};
  if (layer.activation == DenseActivation::relu) options.min = 0;
  if (layer.activation == DenseActivation::sigmoid) options.activation = Activation::sigmoid;
  if (layer.activation == DenseActivation::tanh) options.activation = Activation::tanh;
  linear_unpacked(context, x, layer.weight, out, options);
}

void dense_layer_backward(const Context& context, ConstView x, const DenseLayer& layer,
                          ConstView out, ConstView gradient, const DenseGradients& gradients) {
  using namespace ops::dense;
  run_once(context, "dense_layer_backward", [&](Planner& planner) {
    const Check check = planner.check();
    const Dims shape = check_layer(check, x, layer);
    check_floats(check, "gradient", gradient, shape);
    const bool activated = layer.activation != DenseActivation::none;
    if (activated) check_like(check, "out", out, shape, gradient.dtype());
    const auto output = [&](std::string_view name, const View& view, const Dims& expected) {
      if (view.present()) check_float_output(check, name, view, expected);
      return planner.output(view);
    };
    const Array of_x = output("the gradient of x", gradients.x, x.shape());
    const Array of_weight = output("the weight's gradient", gradients.weight, layer.weight.shape());
    const Array of_bias = output("the bias's gradient", gradients.bias, {shape[1]});

    const Array sums = add_last_step(planner,
                                     {rows_input(planner, gradient), layer.activation,
                                      rows_input(planner, activated ? out : ConstView())},
                                     of_bias);
    add_weight_gradient(planner, sums, planner.input(x), of_weight);
    add_matrix_product(planner, sums, planner.input(layer.weight), of_x);
  });
}

void cross_layer(const Context& context, ConstView first, ConstView x, const CrossLayer& layer,
                 const CrossResults& results) {
  using namespace ops::dense;
  const Check check("cross_layer");
  const Dims hidden_shape = check_cross(check, first, x, layer);
  check_floats(check, "bias", layer.bias, {x.size(1)});
  const auto check_result = [&](std::string_view name, const View& view, const Dims& shape) {
    check_float_output(check, name, view, shape);
    check.dtype(name, view, x.dtype());
  };
  check_result("out", results.out, x.shape());
  check_result("factors", results.factors, x.shape());
  if (layer.down.present()) {
    check_result("hidden", results.hidden, hidden_shape);
    linear_unpacked(context, x, layer.down, results.hidden);
  }
  linear_unpacked(context, layer.down.present() ? ConstView(results.hidden) : x, layer.up,
                  results.factors, {.bias = layer.bias});
  multiply_add(context, first, results.factors, x, results.out);
}

void cross_layer_backward(const Context& context, ConstView first, ConstView x,
                          const CrossLayer& layer, ConstView hidden, ConstView factors,
                          ConstView gradient, const CrossGradients& gradients) {
  using namespace ops::dense;
  run_once(context, "cross_layer_backward", [&](Planner& planner) {
    const Check check = planner.check();
    const Dims hidden_shape = check_cross(check, first, x, layer);
    const bool low_rank = layer.down.present();
    check_like(check, "factors", factors, x.shape(), x.dtype());
    check_like(check, "gradient", gradient, x.shape(), x.dtype());
    check_float_output(check, "the gradient of first", gradients.first, x.shape());
    check.dtype("the gradient of first", gradients.first, x.dtype());
    check_float_output(check, "the gradient of x", gradients.x, x.shape());
    check_float_output(check, "the gradient of up", gradients.up, layer.up.shape());
    check_float_output(check, "the bias's gradient", gradients.bias, {x.size(1)});
    if (low_rank) {
      check_floats(check, "hidden", hidden, hidden_shape);
      check_float_output(check, "the gradient of down", gradients.down, layer.down.shape());
    }

    const Array given = rows_input(planner, gradient), input = planner.input(x);
    const Array up = planner.input(layer.up), of_x = planner.output(gradients.x);
    const Array sums = add_last_step(planner,
                                     {.gradient = given,
                                      .other = rows_input(planner, first),
                                      .factors = rows_input(planner, factors),
                                      .first_gradient = planner.output(gradients.first)},
                                     Array::fixed(gradients.bias));
    add_weight_gradient(planner, sums, low_rank ? planner.input(hidden) : input,
                        planner.output(gradients.up));
    if (!low_rank) return add_matrix_product(planner, sums, up, of_x, given);
    const Array of_hidden = planner.temporary(DType::float32, hidden_shape);
    add_matrix_product(planner, sums, up, of_hidden);
    add_weight_gradient(planner, of_hidden, input, planner.output(gradients.down));
    add_matrix_product(planner, of_hidden, planner.input(layer.down), of_x, given);
  });
}

}  // namespace opsmith

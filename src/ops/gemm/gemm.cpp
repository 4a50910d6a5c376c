#include "opsmith/gemm.h"

#include <vector>

#include "base/check.h"
#include "ops/common/contiguous.h"
#include "ops/gemm/operands.h"
#include "ops/gemm/strided.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::gemm {
namespace {

void multiply_matrices(const Context& context, GemmOperands operands, GemmOptions options) {
  auto& [a, b, c, d] = operands;
  if (d.elements() == 0) return;
  if (options.beta == 0.0) c = {};
  if (options.alpha == 0.0 || a.size(1) == 0) {
    if (options.beta == 1.0 && c.data() == d.data() && c.strides() == d.strides() &&
        c.dtype() == d.dtype())
      return;
    options.alpha = 0;
    a = {a.data(), a.dtype(), {a.size(0), 0}};
  }
  // The engine writes rows, and has a fast path for a single one. Transposing changes no number.
  const bool column_major = !d.contiguous(1) || (d.size(1) == 1 && d.size(0) > 1);
  if (column_major && transposed(d).contiguous(1)) {
    if (a.size(1) == 0) b = {b.data(), b.dtype(), {0, b.size(1)}};
    operands = {transposed(b), transposed(a), transposed(c), transposed(d)};
    std::swap(options.conjugate_a, options.conjugate_b);
  }
  const Contiguous addend(context, c, 1);
  const Buffer spare = d.contiguous(1) ? Buffer() : Buffer(d.bytes());
  const View out = d.contiguous(1) ? d : View(spare.data(), d.dtype(), d.shape());
  const Epilogue epilogue{.sums = is_kernel_float(d.dtype()) ? DType::float32 : d.dtype(),
                          .alpha = {options.alpha.real(), options.alpha.imag()},
                          .beta = {options.beta.real(), options.beta.imag()},
                          .addend = rows_of(addend),
                          .out = rows_of(out)};
  if (d.dtype() == DType::int32) {
    multiply_bytes(context, a, b, epilogue);
  } else {
    const GemmKernels& kernels = gemm_kernels(context.isa());
    const Block left = block_of(a);
    const Block right = block_of(b);
    multiply(context, float_product(left, right), StridedLeft(kernels, left, left.columns),
             StridedRight(kernels, right, options.conjugate_a, options.conjugate_b), epilogue);
  }
  if (!d.contiguous(1)) copy_elements(context, out, d);
}

GemmOperands operands_at(const GemmOperands& batch, int64_t number) {
  return {matrix_at(batch.a, number), matrix_at(batch.b, number), matrix_at(batch.c, number),
          matrix_at(batch.d, number)};
}

int64_t matrix_cost(const GemmOperands& operands) {
  // Even the smallest product takes about half a microsecond.
  constexpr int64_t overhead = 8 << 10;
  return overhead + cost_of(float_product(block_of(matrix_at(operands.a, 0)),
                                          block_of(matrix_at(operands.b, 0))));
}

void multiply_batch(const Context& context, const GemmOperands& batch, const GemmOptions& options) {
  if (batch.d.elements() == 0) return;
  const int64_t count = batch.d.rank() == 3 ? batch.d.size(0) : 1;
  // Matrices side by side need no barriers, but only whole rounds of them keep all threads busy.
  const int64_t apart = count == 1 ? 0
                        : matrix_cost(batch) < (1 << 20)
                            ? count
                            : count - count % std::max(context.threads(), 1);
  if (apart > 0) {
    const SerialContext serial(context.isa());
    for_each_range(context, apart, std::min<int64_t>(matrix_cost(batch), 1 << 24),
                   [&](int64_t first, int64_t last) {
                     for (int64_t i = first; i < last; ++i)
                       multiply_matrices(serial, operands_at(batch, i), options);
                   });
  }
  for (int64_t i = apart; i < count; ++i)
    multiply_matrices(context, operands_at(batch, i), options);
}

}  // namespace
}  // namespace ops::gemm

void gemm(const Context& context, ConstView a, ConstView b, ConstView c, View d,
          const GemmOptions& options) {
  const GemmOperands operands{a, b, c, d};
  ops::gemm::check_operands(Check("gemm"), operands, options);
  ops::gemm::multiply_batch(context, operands, options);
}

void gemm_batch(const Context& context, std::span<const GemmOperands> batch,
                const GemmOptions& options) {
  ops::gemm::check_batch(batch, options);
  std::vector<int64_t> costs;
  for (const GemmOperands& operands : batch) {
    costs.push_back(ops::gemm::matrix_cost(operands));
  }
  for_each_job(context, costs, [&](const Context& threads, int64_t i) {
    ops::gemm::multiply_batch(threads, batch[i], options);
  });
}

}  // namespace opsmith

#include <utility>

#include "gpu/gemm/arguments.h"
#include "ops/gemm/gpu_tensor_cores.h"
#include "ops/gemm/operands.h"
#include "opsmith/gpu.h"
#include "runtime/gpu/call.h"

namespace opsmith {
namespace ops::gemm {
namespace {

gpu::Matrices matrices_of(const ConstView& view, bool conjugate = false) {
  const int rank = view.rank();
  return {const_cast<std::byte*>(view.as<std::byte>()),
          rank == 3 && view.size(0) > 1 ? view.stride(0) : 0,
          view.stride(rank - 2),
          view.stride(rank - 1),
          view.dtype(),
          conjugate};
}

gpu::Matrices exchanged_axes(gpu::Matrices matrices) {
  std::swap(matrices.row_stride, matrices.column_stride);
  return matrices;
}

void launch_product(gpu::Call& call, const GemmOperands& operands, const GemmOptions& options) {
  const auto& [a, b, c, d] = operands;
  const int64_t k = options.alpha == 0.0 ? 0 : a.size(a.rank() - 1);
  const std::complex<double> alpha = k == 0 ? 0 : options.alpha;
  gpu::Multiply task{.a = matrices_of(a, options.conjugate_a),
                     .b = exchanged_axes(matrices_of(b, options.conjugate_b)),
                     .c = options.beta == 0.0 ? gpu::Matrices{} : matrices_of(c),
                     .d = matrices_of(d),
                     .batch = d.rank() == 3 ? d.size(0) : 1,
                     .m = d.size(d.rank() - 2),
                     .n = d.size(d.rank() - 1),
                     .k = k,
                     .alpha = {alpha.real(), alpha.imag()},
                     .beta = {options.beta.real(), options.beta.imag()}};
  // Kernels write along rows.
  if (task.d.row_stride == 1 && task.d.column_stride != 1) {
    std::swap(task.a, task.b);
    std::swap(task.m, task.n);
    task.c = exchanged_axes(task.c);
    task.d = exchanged_axes(task.d);
  }
  if (suits_tensor_cores(call.traits(), task)) return launch_on_tensor_cores(call, task);

  const auto tiles = [&](int side) { return divide_up(task.m, side) * divide_up(task.n, side); };
  // Large tiles read half as much, but need enough of them to occupy a GPU.
  const bool large = size_of(a.dtype()) <= 4 && std::min(task.m, task.n) > gpu::small_tile &&
                     task.batch * tiles(gpu::large_tile) >= call.traits().multiprocessors;
  call.launch("gemm", format_text("{}_{}", a.dtype(), large ? "large" : "small"),
              {tiles(large ? gpu::large_tile : gpu::small_tile) * gpu::block_threads, task.batch},
              task);
}

}  // namespace
}  // namespace ops::gemm

void gemm(const gpu::Stream& stream, ConstView a, ConstView b, ConstView c, View d,
          const GemmOptions& options) {
  const GemmOperands operands{a, b, c, d};
  ops::gemm::check_operands(Check("gemm"), operands, options);
  gpu::Call call("gemm", stream);
  ops::gemm::launch_product(call, operands, options);
}

void gemm_batch(const gpu::Stream& stream, std::span<const GemmOperands> batch,
                const GemmOptions& options) {
  ops::gemm::check_batch(batch, options);
  gpu::Call call("gemm_batch", stream);
  for (const GemmOperands& operands : batch) ops::gemm::launch_product(call, operands, options);
}

}  // namespace opsmith

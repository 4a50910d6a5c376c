#include "ops/gemm/gpu_tensor_cores.h"

#include <limits>
#include <optional>
#include <utility>

#include "base/check.h"
#include "gpu/tensor_gemm/arguments.h"

namespace opsmith::ops::gemm {
namespace {

/// Whether each line of each matrix starts at a multiple of `bytes`.
bool lines_aligned(const gpu::Matrices& matrices, int64_t line_stride, int64_t bytes) {
  const int64_t strides = (matrices.batch_stride | line_stride) * size_of(matrices.dtype);
  return (reinterpret_cast<intptr_t>(matrices.data) | strides) % bytes == 0;
}

/// How the kernels can read the operand where it lies, if they can.
std::optional<gpu::Major> major_of(const gpu::Matrices& operand) {
  if (operand.column_stride == 1 && lines_aligned(operand, operand.row_stride, gpu::copy_bytes))
    return gpu::Major::k;
  if (operand.row_stride == 1 && size_of(operand.dtype) == 2 &&
      lines_aligned(operand, operand.column_stride, gpu::copy_bytes)) {
    return gpu::Major::mn;
  }
  return std::nullopt;
}

/// Replaces the operand with a packed copy if it needs one. Returns the name of its major axis.
const char* make_readable(gpu::Call& call, gpu::Matrices& operand, int64_t batch, int64_t rows,
                          int64_t k) {
  if (const auto major = major_of(operand)) return major == gpu::Major::k ? "k" : "mn";
  const int64_t element_bytes = size_of(operand.dtype);
  const int64_t row_stride = round_up(k, gpu::copy_bytes / element_bytes);
  const bool shared = operand.batch_stride == 0;
  const int64_t count = shared ? 1 : batch;
  gpu::Matrices packed = operand;
  packed.data = call.scratch<std::byte>(count * rows * row_stride * element_bytes);
  packed.batch_stride = shared ? 0 : rows * row_stride;
  packed.row_stride = row_stride;
  packed.column_stride = 1;
  const int64_t squares = divide_up(rows, gpu::packed_tile) * divide_up(k, gpu::packed_tile);
  call.launch("tensor_gemm", format_text("pack_{}", element_bytes),
              {squares * gpu::block_threads, count},
              gpu::PackOperand{operand, packed, count, rows, k});
  operand = packed;
  return "k";
}

/// Reads each int32 of a k-major operand as the four int8 that it holds.
void unfold_quads(gpu::Matrices& operand) {
  operand.dtype = DType::int8;
  operand.batch_stride *= 4;
  operand.row_stride *= 4;
}

bool in_packets(const gpu::Matrices& matrices) {
  return matrices.data == nullptr ||
         (matrices.column_stride == 1 &&
          lines_aligned(matrices, matrices.row_stride, 4 * size_of(matrices.dtype)));
}

int64_t tiles_of(const gpu::Multiply& task, int columns) {
  return divide_up(task.m, gpu::tensor_tile_rows) * divide_up(task.n, columns);
}

/// A wide tile loads less for each product, and narrow ones leave fewer multiprocessors idle.
int tile_columns_for(const gpu::DeviceTraits& device, const gpu::Multiply& task) {
  // Each width, and the time that a multiprocessor spends on a tile of it, in any unit. The times
  // are estimated from the bytes that a tile loads, and have not been measured.
  constexpr std::pair<int, int64_t> times[] = {{64, 45}, {128, 60}, {256, 100}};
  int best = 0;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const auto& [columns, time] : times) {
    if (gpu::shared_bytes_for(columns) > device.shared_bytes) continue;
    const int64_t total =
        divide_up(task.batch * tiles_of(task, columns), device.multiprocessors) * time;
    if (total < least) std::tie(best, least) = std::pair(columns, total);
  }
  return best;
}

}  // namespace

bool suits_tensor_cores(const gpu::DeviceTraits& device, const gpu::Multiply& task) {
  // A smaller matrix would leave most of a tile empty, and packing it would cost a launch.
  constexpr int64_t fewest_products = 64 * 64 * 32;
  const DType dtype = task.a.dtype;
  return device.tensor_cores && (size_of(dtype) <= 2 || dtype == DType::int32) && task.k > 0 &&
         task.m * task.n >= divide_up(fewest_products, task.k);
}

void launch_on_tensor_cores(gpu::Call& call, gpu::Multiply task) {
  const char* a_major = make_readable(call, task.a, task.batch, task.m, task.k);
  const char* b_major = make_readable(call, task.b, task.batch, task.n, task.k);
  if (task.a.dtype == DType::int32) {
    unfold_quads(task.a);
    unfold_quads(task.b);
    task.k *= 4;
  }
  const int columns = tile_columns_for(call.traits(), task);
  call.launch(
      "tensor_gemm", format_text("{}_{}_{}_{}", task.a.dtype, a_major, b_major, columns),
      {tiles_of(task, columns) * gpu::block_threads, task.batch, gpu::shared_bytes_for(columns)},
      gpu::TensorMultiply{task, in_packets(task.c) && in_packets(task.d)});
}

}  // namespace opsmith::ops::gemm

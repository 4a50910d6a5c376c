// Reading single rows of packed weights, as a token embedding does that is also an output layer.

#include "ops/gemm/gather.h"

#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "ops/common/planned_copies.h"
#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/arrangement.h"
#include "opsmith/linear.h"

namespace opsmith {
namespace ops::gemm {
namespace {

/// Unpacks a row into a worker's scratch memory, as a matrix of its own, and decodes that.
class RowReader {
 public:
  explicit RowReader(const PackedWeights& weights)
      : weights_(weights),
        arrangement_(weights),
        scale_bytes_(weights.panel_scale_bytes / weights.width),
        values_at_(scratch.take(4 * weights.k)),
        codes_at_(scratch.take(weights.traits().bytes_for(weights.k))),
        scales_at_(scratch.take(2 * scale_bytes_)),
        factors_at_(scratch.take(weights.panel_factor_bytes / weights.width)) {}

  void read(int64_t row, std::byte* memory, std::byte* out, DType dtype) const {
    const auto convert = format_kernels(weights_.isa).convert;
    arrangement_.get(weights_.data(), row, reinterpret_cast<uint8_t*>(memory + codes_at_));
    if (weights_.traits().is_float()) {
      const NumberFormat format = weights_.format;
      const DType own = format == NumberFormat::float32   ? DType::float32
                        : format == NumberFormat::float16 ? DType::float16
                                                          : DType::bfloat16;
      return convert(memory + codes_at_, own, weights_.k, out, dtype);
    }
    const ConstScaledMatrix matrix = with_scales(row, memory);
    const MatrixShape shape(Check("gather_weights"), "a row", matrix);
    auto* values = reinterpret_cast<float*>(memory + values_at_);
    ScaledRows(shape, matrix).decode(0, 0, weights_.k, values);
    convert(values, DType::float32, weights_.k, out, dtype);
  }

  ScratchLayout scratch;

 private:
  ConstScaledMatrix with_scales(int64_t row, std::byte* memory) const {
    const auto unpacked = [&](int64_t array_at, std::byte* to) {
      const int64_t size = size_of(weights_.scale_dtype), width = weights_.width;
      const std::byte* from = weights_.data() + array_at +
                              row / width * weights_.panel_scale_bytes + row % width * size;
      for (int64_t group = 0; group < weights_.groups; ++group)
        std::memcpy(to + group * size, from + group * width * size, size);
      return ConstView(to, weights_.scale_dtype, {1, weights_.groups});
    };
    ConstScaledMatrix matrix{
        .codes = {memory + codes_at_, DType::uint8, {1, weights_.traits().bytes_for(weights_.k)}},
        .format = weights_.format,
        .columns = weights_.k,
        .scales = unpacked(weights_.scales_at, memory + scales_at_),
        .block_columns = weights_.group_size,
        .zero_point = weights_.zero_point,
        .adds_offsets = weights_.adds_offsets != 0,
        .factor_columns = weights_.factor_groups * weights_.group_size};
    if (weights_.has_offsets)
      matrix.offsets = unpacked(weights_.offsets_at, memory + scales_at_ + scale_bytes_);
    int64_t factors = 0;
    for_each_factor(weights_, row, [&](int64_t entry, int64_t offset) {
      std::memcpy(memory + factors_at_ + 2 * entry, weights_.data() + offset, 2);
      ++factors;
    });
    if (factors > 0) matrix.factors = {memory + factors_at_, DType::float16, {1, factors}};
    return matrix;
  }

  PackedWeights weights_;
  Arrangement arrangement_;
  int64_t scale_bytes_;
  int64_t values_at_, codes_at_, scales_at_, factors_at_;
};

}  // namespace

void add_gathered_rows(Planner& planner, const PackedWeights& weights, const Array& rows,
                       const Array& out) {
  if (out.elements() == 0) return;
  const RowReader& reader = planner.keep(std::make_shared<const RowReader>(weights));
  // Each word of a row lies in a cache line of its own.
  planner.add_ranges(out.size(0), 32 * weights.k, reader.scratch.bytes(),
                     [&reader, rows, out](const Task& task, int64_t first, int64_t last) {
                       for (int64_t i = first; i < last; ++i) {
                         reader.read(indices_of(task.frame, rows)[i], task.scratch,
                                     task.frame.at(out.place + i * out.byte_stride(0)),
                                     out.dtype());
                       }
                     });
}

}  // namespace ops::gemm

void gather_weights(const Context& context, ConstView packed, ConstView rows, View out) {
  Planner planner(context, "gather_weights");
  const Check check = planner.check();
  const ops::gemm::PackedWeights weights(check, context.isa(), packed);
  check.index_vector("rows", rows);
  check.shape("out", out, {rows.size(0), weights.k});
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  check.writable("out", out);
  check_apart(check, {{"out", out}}, {{"packed", packed}, {"rows", rows}});
  const Contiguous given(context, rows);
  for (int64_t i = 0; i < rows.size(0); ++i) {
    check.that(below(given.indices()[i], weights.n), "rows[{}] is {}, but the weights have {} rows",
               i, given.indices()[i], weights.n);
  }
  ops::gemm::add_gathered_rows(planner, weights, planner.input(given), planner.output(out));
  planner.run_once();
}

}  // namespace opsmith

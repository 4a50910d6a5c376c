#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "ops/common/bytes.h"
#include "ops/common/contiguous.h"
#include "ops/sparse/combine.h"
#include "opsmith/sparse.h"

namespace opsmith {
namespace {

/// What happens to one stretch of each row of an output.
struct ColumnRun {
  enum class Kind : uint8_t { copy, add, zero };

  Kind kind;
  int64_t bytes;
  std::byte* to;
  int64_t to_stride;
  const std::byte* from = nullptr;
  int64_t from_stride = 0;
};

void check_moves(const Check& check, std::span<const ConstView> inputs,
                 std::span<const ColumnMove> moves, std::span<const View> outputs) {
  for (size_t i = 0; i < moves.size(); ++i) {
    const ColumnMove& move = moves[i];
    const auto check_side = [&](const auto& tensors, int64_t tensor, int64_t column) {
      check.that(below(tensor, std::ssize(tensors)), "move {} names tensor {}, of {}", i, tensor,
                 tensors.size());
      const int64_t width = tensors[tensor].size(1);
      check.that(below(column, width + 1) && below(move.columns, width - column + 1),
                 "move {} has {} columns from column {}, but its tensor {} has {}", i, move.columns,
                 column, tensor, width);
    };
    check_side(inputs, move.input, move.input_column);
    check_side(outputs, move.output, move.output_column);
    check.dtype("each input", inputs[move.input], inputs[0].dtype());
  }
}

/// The runs that write each output once from left to right, apart from what they add.
std::vector<ColumnRun> runs_of(const Check& check, std::span<const Contiguous> inputs,
                               std::vector<ColumnMove> moves, std::span<const View> outputs,
                               bool add_overlaps) {
  using enum ColumnRun::Kind;
  std::erase_if(moves, [](const ColumnMove& move) { return move.columns == 0; });
  // Every field is in the key, so that sums run in one order.
  std::ranges::sort(moves, {}, [](const ColumnMove& m) {
    return std::array{m.output, m.output_column, m.columns, m.input, m.input_column};
  });
  const int64_t size = size_of(inputs[0].dtype());
  std::vector<ColumnRun> runs;
  auto move = moves.begin();
  for (int64_t number = 0; number < std::ssize(outputs); ++number) {
    const View& out = outputs[number];
    const int64_t stride = out.size(1) * size;
    int64_t written = 0;
    const auto zero_up_to = [&](int64_t column) {
      if (column > written)
        runs.push_back(
            {zero, (column - written) * size, out.as<std::byte>() + written * size, stride});
      written = std::max(written, column);
    };
    for (; move != moves.end() && move->output == number; ++move) {
      const bool overlaps = move->output_column < written;
      check.that(add_overlaps || !overlaps, "two moves write column {} of output {}",
                 move->output_column, number);
      zero_up_to(move->output_column + (overlaps ? move->columns : 0));
      written = std::max(written, move->output_column + move->columns);
      const Contiguous& input = inputs[move->input];
      runs.push_back({overlaps ? add : copy, move->columns * size,
                      out.as<std::byte>() + move->output_column * size, stride,
                      input.as<std::byte>() + move->input_column * size, input.byte_stride(0)});
    }
    zero_up_to(out.size(1));
  }
  return runs;
}

}  // namespace

void regroup_columns(const Context& context, std::span<const ConstView> inputs,
                     std::span<const ColumnMove> moves, std::span<const View> outputs,
                     bool add_overlaps) {
  const Check check("permute_multi_embedding");
  check.that(!inputs.empty(), "there must be at least one input");
  std::vector<Contiguous> sources;
  for (const ConstView& input : inputs) {
    check.rank("each input", input, 2);
    check.shape("each input", input, {inputs[0].size(0), input.size(1)});
    sources.emplace_back(context, input, 1);
  }
  const int64_t rows = inputs[0].size(0), size = size_of(inputs[0].dtype());
  int64_t row_cost = 0;
  for (const View& out : outputs) {
    check.rank("each output", out, 2);
    check.output("each output", out, inputs[0].dtype(), {rows, out.size(1)});
    row_cost += 2 * out.size(1) * size;
  }
  check_moves(check, inputs, moves, outputs);
  if (rows == 0) return;
  const auto runs = runs_of(check, sources, {moves.begin(), moves.end()}, outputs, add_overlaps);
  std::optional<ops::sparse::Combiner> combine;
  if (add_overlaps) combine.emplace(check, context.isa(), inputs[0].dtype());

  for_each_range(context, rows, row_cost, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      for (const ColumnRun& run : runs) {
        std::byte* to = run.to + row * run.to_stride;
        if (run.kind == ColumnRun::Kind::zero) {
          std::memset(to, 0, run.bytes);
          continue;
        }
        const std::byte* from = run.from + row * run.from_stride;
        // The reads jump about within a row, which the hardware does not foresee.
        if (row + 1 < last) prefetch(from + run.from_stride, run.bytes);
        if (run.kind == ColumnRun::Kind::copy) {
          std::memcpy(to, from, run.bytes);
        } else if (combine) {
          (*combine)({to, from, nullptr, to, run.bytes / size, false});
        }
      }
    }
  });
}

}  // namespace opsmith

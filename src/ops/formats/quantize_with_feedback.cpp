// Rounding a layer's weights so that the errors of its columns cancel in its output.

#include <numeric>
#include <vector>

#include "base/loop_nest.h"
#include "ops/formats/block_scaler.h"
#include "opsmith/gemm.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

// Rows are independent, so a task takes a strip of them, and holds it column by column.
constexpr int64_t strip_rows = 128;
// The errors of so many columns go to the later ones together, in a matrix product.
constexpr int64_t batched_columns = 48;

struct FeedbackProblem {
  const MatrixShape& shape;
  const BlockScaler& scaler;
  const ScaledMatrix& out;
  Rows values;
  ConstView feedback;
  std::span<const int64_t> order;
  std::vector<int64_t> turns{};     ///< When each column is rounded.
  std::vector<float> importance{};  ///< What an error in each column costs, once it is made up for.
};

class FeedbackStrip {
 public:
  FeedbackStrip(const FeedbackProblem& problem, Isa isa, int64_t first_row)
      : problem_(problem),
        kernels_(format_kernels(isa)),
        serial_(isa),
        first_row_(first_row),
        rows_(std::min(strip_rows, problem.shape.rows - first_row)),
        columns_(problem.shape.columns),
        weights_(columns_ * rows_),
        errors_(batched_columns * rows_),
        row_(columns_),
        mappings_(problem.shape.column_blocks) {}

  void quantize() {
    for (int64_t r = 0; r < rows_; ++r) {
      kernels_.convert(problem_.values.at(first_row_ + r), problem_.values.dtype, columns_,
                       row_.data(), DType::float32);
      for (int64_t c = 0; c < columns_; ++c) weight(r, c) = row_[c];
    }
    for (int64_t first = 0; first < columns_; first += batched_columns) {
      const int64_t end = std::min(first + batched_columns, columns_);
      for (int64_t turn = first; turn < end; ++turn)
        round_column(turn, end, &errors_[(turn - first) * rows_]);
      const View later(weights_.data() + end * rows_, {columns_ - end, rows_});
      const ConstView shares = sliced(sliced(problem_.feedback, 0, first, end), 1, end, columns_);
      gemm(serial_, permuted(shares, {1, 0}), ConstView(errors_.data(), {end - first, rows_}),
           later, later, {.alpha = -1, .beta = 1});
    }
    for (int64_t r = 0; r < rows_; ++r) {
      for (int64_t c = 0; c < columns_; ++c) row_[c] = weight(r, c);
      kernels_.encode_values(row_.data(), columns_, traits_of(problem_.out.format), true,
                             rows_of(problem_.out.codes).at(first_row_ + r));
    }
  }

 private:
  /// Once its column has been rounded, it is the code.
  float& weight(int64_t row, int64_t column) {
    return weights_[problem_.turns[column] * rows_ + row];
  }

  /// A block gets its scales when its first column is reached, from its weights as they are then.
  const std::vector<CodeMapping>& mappings_of(int64_t block) {
    const MatrixShape& shape = problem_.shape;
    const int64_t first = block * shape.block_columns;
    const std::span group(row_.data(), std::min(shape.block_columns, columns_ - first));
    for (int64_t r = std::ssize(mappings_[block]); r < rows_; ++r) {
      for (int64_t i = 0; i < std::ssize(group); ++i) group[i] = weight(r, first + i);
      ValueRange range;
      kernels_.widen_range(group.data(), DType::float32, std::ssize(group), range.low, range.high);
      Check("quantize")
          .that(!std::isnan(range.low), "row {} of the values has a NaN or an infinity",
                first_row_ + r);
      const int64_t number = (first_row_ + r) * shape.column_blocks + block;
      mappings_[block].push_back(problem_.scaler.improved(
          kernels_, number, problem_.scaler(number, range), group, &problem_.importance[first]));
    }
    return mappings_[block];
  }

  void round_column(int64_t turn, int64_t end, float* errors) {
    const auto& mappings = mappings_of(problem_.order[turn] / problem_.shape.block_columns);
    const FormatTraits& format = traits_of(problem_.out.format);
    const float* shares = rows_of(problem_.feedback).at<float>(turn);
    float* column = &weights_[turn * rows_];
    for (int64_t r = 0; r < rows_; ++r) {
      const auto [scale, zero] = mappings[r];
      const float code =
          std::rint(std::clamp(column[r] / scale + zero, format.lowest, format.highest));
      errors[r] = (column[r] - (code - zero) * scale) / shares[turn];
      column[r] = code;
    }
    for (int64_t later = turn + 1; later < end; ++later) {
      const float share = shares[later];
      column += rows_;
      for (int64_t r = 0, rows = rows_; r < rows; ++r) column[r] -= share * errors[r];
    }
  }

  const FeedbackProblem& problem_;
  const FormatKernels& kernels_;
  SerialContext serial_;
  int64_t first_row_, rows_, columns_;
  std::vector<float> weights_, errors_, row_;
  std::vector<std::vector<CodeMapping>> mappings_;  ///< By block, and then by row.
};

}  // namespace

void quantize_with_feedback(const Context& context, ConstView values, ConstView order,
                            ConstView feedback, const ScaledMatrix& out) {
  const Check check("quantize_with_feedback");
  const MatrixShape shape = check_quantizing(check, values, out);
  const int64_t columns = shape.columns;
  check.that(traits_of(out.format).is_integer() && out.scales.present() &&
                 is_kernel_float(out.scales.dtype()) && shape.block_rows == 1,
             "out must be of an integer format, with float scales for each row");
  check.dtype("order", order, DType::int64);
  check.shape("order", order, {columns});
  check.dtype("feedback", feedback, DType::float32);
  check.shape("feedback", feedback, {columns, columns});
  check_apart(check, {{"codes", out.codes}, {"scales", out.scales}, {"offsets", out.offsets}},
              {{"order", order}, {"feedback", feedback}});
  const Contiguous weights(context, values, 1), turns(context, order), factor(context, feedback);
  const BlockScaler scaler(check, out);
  FeedbackProblem problem{shape,  scaler,
                          out,    rows_of(weights),
                          factor, {turns.as<int64_t>(), static_cast<size_t>(columns)}};
  problem.turns.assign(columns, -1);
  problem.importance.resize(columns);
  float least = INFINITY;
  for (int64_t turn = 0; turn < columns; ++turn) {
    const int64_t column = problem.order[turn];
    check.that(below(column, columns) && std::exchange(problem.turns[column], turn) < 0,
               "order must name each column once, but order[{}] is {}", turn, column);
    const float own = problem.importance[column] = factor.as<float>()[turn * (columns + 1)];
    check.that(own > 0 && std::isnormal(own), "feedback[{}, {}] must be positive, got {}", turn,
               turn, own);
    least = std::min(least, own);
  }
  for (float& each : problem.importance) each = std::max((least / each) * (least / each), 1e-8F);
  for_each_range(context, columns > 0 ? divide_up(shape.rows, strip_rows) : 0,
                 strip_rows * columns * (256 + columns / 8), [&](int64_t first, int64_t last) {
                   for (int64_t strip = first; strip < last; ++strip)
                     FeedbackStrip(problem, context.isa(), strip * strip_rows).quantize();
                 });
}

}  // namespace opsmith

// The operators that treat each segment of a jagged tensor as a matrix.

#include <algorithm>
#include <cstring>

#include "base/prefetch.h"
#include "base/search.h"
#include "kernels/sparse/kernels.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "opsmith/jagged.h"
#include "runtime/scratch.h"

namespace opsmith {
namespace {

/// One level of offsets into a matrix of floats, whose segments count up to a limit.
class Segments {
 public:
  Segments(const Check& check, const Context& context, std::string_view name,
           const ConstView& values, const ConstView& offsets, int64_t max_length)
      : check_(check), context_(context), dtype_(values.dtype()), max_length_(max_length) {
    check.rank(name, values, 2);
    check.kernel_float(name, values);
    check.that(max_length >= 0, "max_L must not be negative, got {}", max_length);
    offsets_ = checked_offsets(check, context, "offsets", offsets, values.size(0));
  }

  int64_t count() const { return offsets_.size(0) - 1; }

  void check_operand(std::string_view name, const ConstView& view, const Dims& shape) const {
    check_.shape(name, view, shape);
    check_.dtype(name, view, dtype_);
  }

  /// Calls `body(segment, first row, rows)`. If `jagged` is given, its rows that no call covers
  /// become zero. The costs are in bytes.
  void for_each(int64_t row_cost, int64_t segment_cost, const View& jagged,
                const auto& body) const {
    const IndexArray starts = offsets_.indices();
    const int64_t bytes = jagged.present() ? row_bytes(jagged) : 0;
    zero_bytes(context_, jagged, 0, starts[0] * bytes);
    zero_bytes(context_, jagged, starts[count()] * bytes, jagged.bytes());
    const auto cost_before = [&](int64_t s) {
      return (starts[s] - starts[0]) * row_cost + s * (segment_cost + 1);
    };
    for_each_range(context_, cost_before(count()), 1, [&](int64_t begin, int64_t end) {
      int64_t s = first_position(0, count(), [&](int64_t i) { return cost_before(i) >= begin; });
      for (; s < count() && cost_before(s) < end; ++s) {
        const int64_t length = starts[s + 1] - starts[s], used = std::min(length, max_length_);
        body(s, starts[s], used);
        if (used < length && bytes > 0)
          std::memset(jagged.as<std::byte>() + (starts[s] + used) * bytes, 0,
                      (length - used) * bytes);
      }
    });
  }

 private:
  Check check_;
  const Context& context_;
  DType dtype_;
  int64_t max_length_;
  Contiguous offsets_;
};

/// The address of an element, counted from an array's first.
template <class Void>
auto element_at(const BasicView<Void>& view, int64_t position) {
  return view.template as<std::byte>() + position * size_of(view.dtype());
}

/// Each head walks down its own columns, which hides from the hardware that the rows are read
/// in order. So each segment asks for as many rows as it has, some way ahead.
void prefetch_ahead(const ConstView& matrix, int64_t row, int64_t rows) {
  constexpr int64_t lead = 4096;
  if (!matrix.contiguous()) return;
  const int64_t bytes = row_bytes(matrix), start = row * bytes + lead;
  if (start < matrix.bytes())
    prefetch(matrix.as<std::byte>() + start,
             std::min({rows * bytes, 2 * lead, matrix.bytes() - start}));
}

/// A multiply-add costs about as much as an eighth of a byte of memory traffic.
int64_t cost_of_products(int64_t count) { return count / 8; }

struct Heads {
  Heads(const Check& check, const Segments& segments, const ConstView& weights,
        const ConstView& values) {
    const int64_t batch = segments.count();
    check.that(batch == 0 ? weights.size(0) == 0 : weights.size(0) % batch == 0,
               "v has {} rows, which the {} segments do not divide", weights.size(0), batch);
    check.dtype("v", weights, values.dtype());
    count = batch == 0 ? 1 : weights.size(0) / batch;
    check.that(count > 0 && values.size(1) % count == 0,
               "a_values has {} columns, which the {} heads do not divide", values.size(1), count);
    width = values.size(1) / count;
  }

  int64_t count;
  int64_t width;
};

int64_t length_of_weights(const Check& check, const ConstView& weights) {
  check.rank("v", weights, 2);
  return weights.size(1);
}

void softmax_of_segments(const Check& check, const Context& context, const ConstView& values,
                         const ConstView& gradient, const ConstView& offsets, int64_t max_length,
                         const View& out) {
  const Segments segments(check, context, "values", values, offsets, max_length);
  if (gradient.present()) segments.check_operand("the gradient", gradient, values.shape());
  check.output("out", out, values.dtype(), values.shape());
  if (out.elements() == 0) return;
  const Contiguous input(context, values), incoming(context, gradient);
  const int64_t width = values.size(1);
  const auto kernel = sparse_kernels(context.isa()).column_softmax;
  segments.for_each(16 * width, cache_line, out, [&](int64_t, int64_t row, int64_t rows) {
    if (rows == 0) return;
    Rows own = rows_of(input);
    own.data += row * row_bytes(input);
    own.count = rows;
    kernel(own, gradient.present() ? element_at(incoming, row * width) : nullptr,
           element_at(out, row * width));
  });
}

}  // namespace

void jagged_dense_bmm(const Context& context, ConstView values, ConstView offsets, ConstView dense,
                      int64_t max_length, View out) {
  const Check check("jagged_dense_bmm");
  const Segments segments(check, context, "x_values", values, offsets, max_length);
  check.rank("y", dense, 3);
  const int64_t depth = values.size(1), columns = dense.size(2);
  segments.check_operand("y", dense, {std::max(segments.count(), dense.size(0)), depth, columns});
  check.output("out", out, values.dtype(), {values.size(0), columns});
  if (out.elements() == 0) return;
  if (depth == 0) return zero_bytes(context, out, 0, out.bytes());
  const auto multiply = sparse_kernels(context.isa()).multiply_small;
  const int64_t matrix_bytes = row_bytes(dense);
  const SerialContext serial(context.isa());
  segments.for_each(
      cost_of_products(depth * columns) + 4 * (depth + columns), matrix_bytes, out,
      [&](int64_t segment, int64_t row, int64_t rows) {
        if (rows == 0) return;
        ConstView right(element_at(dense, segment * dense.stride(0)), dense.dtype(),
                        {depth, columns}, {dense.stride(1), dense.stride(2)});
        const auto run = [&] {
          multiply(out.dtype(), {element_at(values, row * values.stride(0)), values.stride(0),
                                 values.stride(1), right.as<std::byte>(), right.stride(0),
                                 element_at(out, row * columns), columns, rows, depth, columns});
        };
        if (right.contiguous(1)) return run();
        // A backward pass brings transposed matrices. Each is turned here, and stays in the cache.
        Scratch scratch(matrix_bytes);
        const View turned(scratch.take<std::byte>(matrix_bytes), dense.dtype(), right.shape());
        copy_elements(serial, right, turned);
        right = turned;
        run();
      });
}

void jagged_jagged_bmm(const Context& context, ConstView left, ConstView right, ConstView offsets,
                       int64_t max_length, View out) {
  const Check check("jagged_jagged_bmm");
  const Segments segments(check, context, "x_values", left, offsets, max_length);
  check.rank("y_values", right, 2);
  const int64_t height = left.size(1), columns = right.size(1);
  segments.check_operand("y_values", right, {std::max(left.size(0), right.size(0)), columns});
  check.output("out", out, left.dtype(), {segments.count(), height, columns});
  if (out.elements() == 0) return;
  const Contiguous rows_of_right(context, right, 1);
  const int64_t stride = rows_of_right.stride(0);
  const auto multiply = sparse_kernels(context.isa()).multiply_small;
  segments.for_each(cost_of_products(height * columns) + 4 * (height + columns), row_bytes(out), {},
                    [&](int64_t segment, int64_t row, int64_t rows) {
                      std::byte* to = element_at(out, segment * height * columns);
                      if (rows == 0) return void(std::memset(to, 0, row_bytes(out)));
                      multiply(out.dtype(),
                               {element_at(left, row * left.stride(0)), left.stride(1),
                                left.stride(0), element_at(rows_of_right, row * stride), stride, to,
                                columns, height, rows, columns});
                    });
}

void dense_vec_jagged_mul(const Context& context, ConstView weights, ConstView values,
                          ConstView offsets, View out) {
  const Check check("batched_dense_vec_jagged_2d_mul");
  const Segments segments(check, context, "a_values", values, offsets,
                          length_of_weights(check, weights));
  const Heads heads(check, segments, weights, values);
  check.output("out", out, values.dtype(), {weights.size(0), heads.width});
  if (values.elements() == 0 || weights.elements() == 0)
    return zero_bytes(context, out, 0, out.bytes());
  const Contiguous input(context, values, 1);
  const auto multiply = sparse_kernels(context.isa()).multiply_small;
  segments.for_each(
      row_bytes(values), row_bytes(values), {}, [&](int64_t segment, int64_t row, int64_t rows) {
        prefetch_ahead(input, row, rows);
        for (int64_t head = 0; head < heads.count; ++head) {
          const int64_t own = segment * heads.count + head;
          const int64_t start = rows > 0 ? row * input.stride(0) + head * heads.width : 0;
          multiply(out.dtype(), {element_at(weights, own * weights.stride(0)), 0, weights.stride(1),
                                 element_at(input, start), input.stride(0),
                                 element_at(out, own * heads.width), 0, 1, rows, heads.width});
        }
      });
}

void dense_vec_jagged_mul_backward(const Context& context, ConstView gradient, ConstView weights,
                                   ConstView values, ConstView offsets, View weights_gradient,
                                   View values_gradient) {
  const Check check("batched_dense_vec_jagged_2d_mul_backward");
  const int64_t longest = length_of_weights(check, weights);
  const Segments segments(check, context, "a_values", values, offsets, longest);
  const Heads heads(check, segments, weights, values);
  segments.check_operand("the gradient", gradient, {weights.size(0), heads.width});
  check.output("the gradient of v", weights_gradient, values.dtype(), weights.shape());
  check.output("the gradient of a_values", values_gradient, values.dtype(), values.shape());
  zero_bytes(context, weights_gradient, 0, weights_gradient.bytes());
  if (values.elements() == 0) return;
  const Contiguous input(context, values, 1), incoming(context, gradient);
  const SparseKernels& kernels = sparse_kernels(context.isa());
  const int64_t columns = values.size(1);
  segments.for_each(
      2 * row_bytes(values), row_bytes(values), values_gradient,
      [&](int64_t segment, int64_t row, int64_t rows) {
        prefetch_ahead(input, row, rows);
        for (int64_t head = 0; head < heads.count && rows > 0; ++head) {
          const int64_t own = segment * heads.count + head;
          const std::byte* head_gradient = element_at(incoming, own * heads.width);
          Rows head_rows = rows_of(input);
          head_rows.data += (row * input.stride(0) + head * heads.width) * size_of(input.dtype());
          head_rows.count = rows;
          head_rows.width = heads.width;
          kernels.dot_rows(head_rows, head_gradient, element_at(weights_gradient, own * longest));
          kernels.multiply_small(
              values.dtype(),
              {element_at(weights, own * weights.stride(0)), weights.stride(1), 0, head_gradient, 0,
               element_at(values_gradient, row * columns + head * heads.width), columns, rows, 1,
               heads.width});
        }
      });
}

void jagged_softmax(const Context& context, ConstView values, ConstView offsets, int64_t max_length,
                    View out) {
  softmax_of_segments(Check("jagged_softmax"), context, values, {}, offsets, max_length, out);
}

void jagged_softmax_backward(const Context& context, ConstView gradient, ConstView output,
                             ConstView offsets, int64_t max_length, View out) {
  const Check check("jagged_softmax_backward");
  check.that(gradient.present(), "the gradient is missing");
  softmax_of_segments(check, context, output, gradient, offsets, max_length, out);
}

}  // namespace opsmith

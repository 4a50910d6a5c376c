#include <algorithm>

#include "base/prefetch.h"
#include "base/search.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "ops/sparse/integer_sums.h"
#include "ops/sparse/sum_by_source.h"
#include "opsmith/sparse.h"

namespace opsmith {
namespace {

const Check permuting("permute_sparse_data");

void check_rows(std::string_view name, const ConstView& view, int64_t least) {
  permuting.that(view.rank() >= 1 && view.size(0) >= least,
                 "{} must have at least {} rows to hold the permuted segments, got shape {}", name,
                 least, view.shape());
}

}  // namespace

SegmentPermutation::SegmentPermutation(const Context& context, ConstView permute, ConstView lengths,
                                       int64_t input_size)
    : permute_(permute), lengths_(lengths), input_size_(input_size) {
  permuting.that(lengths.rank() == 1 || lengths.rank() == 2,
                 "lengths must have one or two dimensions, got shape {}", lengths.shape());
  permuting.index_dtype("lengths", lengths);
  permuting.that(input_size >= 0, "the number of values must not be negative, got {}", input_size);
  const int64_t segments = lengths.size(0);
  const Contiguous order = checked_indices(permuting, context, "permute", permute, segments);
  const int64_t count = permute.size(0);
  starts_ = Buffer((segments + 2 * count + 2) * static_cast<int64_t>(sizeof(int64_t)));
  const int64_t* from = input_starts();
  int64_t* to = output_starts();
  ops::sparse::starts_of_lengths(permuting, context, Contiguous(context, lengths).indices(),
                                 segments, with_trailing({}, lengths).product(), input_size,
                                 input_starts());

  for_each_range(context, count, cache_line / 2, [&](int64_t begin, int64_t end) {
    order.indices().visit([&](const auto* source) {
      int64_t* start = sources();
      for (int64_t i = begin; i < end; ++i) {
        start[i] = from[source[i]];
        to[i + 1] = from[source[i] + 1] - start[i];
      }
    });
  });
  ops::sparse::starts_of_lengths(permuting, context, {to + 1}, count, 1, INT64_MAX, to);
}

void SegmentPermutation::move_lengths(const Context& context, View out) const {
  permuting.output("the permuted lengths", out, lengths_.dtype(),
                   with_trailing(permute_.shape(), lengths_));
  if (lengths_.rank() == 2) {
    const RowSelection selection{lengths_, permute_, out};
    return group_index_select(context, {&selection, 1});
  }
  const auto write = [&, to = output_starts()]<class T>(T* lengths) {
    for_each_range(context, out.size(0), 16, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) lengths[i] = static_cast<T>(to[i + 1] - to[i]);
    });
  };
  out.dtype() == DType::int64 ? write(out.as<int64_t>()) : write(out.as<int32_t>());
}

void SegmentPermutation::move(const Context& context, ConstView values, View out) const {
  permuting.that(values.rank() >= 1 && values.size(0) >= sum_of_lengths(),
                 "values and weights must both have {} rows or more, got shape {}",
                 sum_of_lengths(), values.shape());
  check_rows("the output", out, output_size());
  permuting.output("the output", out, values.dtype(), with_trailing({out.size(0)}, values));
  const Contiguous input(context, values);
  const int64_t bytes = row_bytes(values);
  const int64_t count = permute_.size(0);

  // Divided by output row, so that one long segment is shared too.
  for_each_range(context, bytes > 0 ? output_size() : 0, 2 * bytes, [&](int64_t row, int64_t end) {
    const int64_t* from = sources();
    const int64_t* to = output_starts();
    const auto* in = input.as<std::byte>();
    auto* result = out.as<std::byte>();
    const int64_t rows = values.size(0);
    for (int64_t s = first_position(0, count, [&](int64_t i) { return to[i + 1] > row; });
         row < end; ++s) {
      constexpr int64_t distance = 24;
      if (s + distance < count) prefetch(in + from[s + distance] * bytes, 2 * cache_line);
      const int64_t start = from[s] + row - to[s];
      const int64_t length = std::min(to[s + 1], end) - row;
      copy_piece(result + row * bytes, in + start * bytes, length * bytes,
                 std::min(end - row, rows - start) * bytes);
      row += length;
    }
  });
  zero_bytes(context, out, output_size() * bytes, out.bytes());
}

void SegmentPermutation::move_back(const Context& context, ConstView gradient, View out) const {
  check_rows("the gradient", gradient, output_size());
  permuting.output("the output", out, gradient.dtype(), with_trailing({input_size_}, gradient));
  const int64_t segments = lengths_.size(0);
  ops::sparse::sum_by_source(permuting, context, Contiguous(context, permute_).indices(),
                             Contiguous(context, gradient), {permute_.size(0), output_starts()},
                             out, {segments, input_starts()});
  zero_bytes(context, out, sum_of_lengths() * row_bytes(out), out.bytes());
}

}  // namespace opsmith

#include <algorithm>

#include "base/loop_nest.h"
#include "ops/collective/reduction.h"
#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/layer.h"
#include "opsmith/memory.h"

namespace opsmith {
namespace ops::collective {
namespace {

/// Some rows and columns of the output, which travel as one message.
struct Piece {
  int64_t row, column, rows, columns;
};

// The size depends on nothing that ranks may differ in. A quarter of the columns leaves only that
// much to sum at the end, and each piece is still wide enough for threads to share.
Piece first_piece(const View& out) {
  const int64_t m = std::max<int64_t>(out.size(0), 1);
  const int64_t rows = divide_up(m, divide_up(m, 256));
  const int64_t most = message_bytes / 4 / rows / tile_columns;
  const int64_t least = divide_up(16 << 10, rows * tile_columns);
  return {0, 0, rows,
          tile_columns * std::clamp(divide_up(out.size(1), 4 * tile_columns), least, most)};
}

/// Writes a piece of this rank's term as float32 rows, which for a plain wire are the message.
void multiply_piece(const Context& context, const ConstScaledMatrix& x, const ConstView& weights,
                    LinearOptions options, const Piece& piece, const Rows& to) {
  const auto cut = [](ConstView& view, int axis, int64_t first, int64_t count) {
    if (view.present()) view = sliced(view, axis, first, first + count);
  };
  for (ConstView* vector : {&options.bias, &options.inner_bias, &options.column_scales})
    cut(*vector, 0, piece.column, piece.columns);
  cut(options.row_scales, 0, piece.row, piece.rows);
  cut(options.residual, 0, piece.row, piece.rows);
  cut(options.residual, 1, piece.column, piece.columns);
  Planner planner(context, "matmul_all_reduce");
  const gemm::Layer layer(planner.check(), context, weights, options, gemm::Lifetime::one_call,
                          true, piece.column, piece.columns);
  const View out(to.data, DType::float32, {piece.rows, piece.columns}, {to.stride / 4, 1});
  gemm::add_layer(planner, layer, {x, out, options.residual, options.row_scales, piece.row});
  planner.run_once();
}

/// Each piece is sent as soon as it is made, so the other ranks sum it while this one makes the
/// next.
void multiply_and_reduce(const Context& context, Link& link, const Wire& wire,
                         const ConstScaledMatrix& x, const ConstView& weights,
                         const LinearOptions& options, const View& out) {
  Reduction reduction(link, wire, out.elements());
  const Piece whole = first_piece(out);
  const Buffer staging = wire.compressed() ? Buffer(4 * whole.rows * whole.columns) : Buffer();
  link.announce(format_text("matmul_all_reduce into {} {}, sent as {}", out.dtype(), out.shape(),
                            wire.description()));
  const Rows all = rows_of(out);
  for (int64_t row = 0; row < out.size(0); row += whole.rows) {
    for (int64_t column = 0; column < out.size(1); column += whole.columns) {
      const Piece piece{row, column, std::min(whole.rows, out.size(0) - row),
                        std::min(whole.columns, out.size(1) - column)};
      const Rows term{wire.compressed() ? staging.data() : link.outgoing(Link::data), piece.rows,
                      piece.columns, 4 * round_up(piece.columns, tile_columns), DType::float32};
      multiply_piece(context, x, weights, options, piece, term);
      if (wire.compressed()) wire.encode(Tiles::of(term, column), term, link.outgoing(Link::data));
      reduction.post({all.at(row) + column * size_of(all.dtype), piece.rows, piece.columns,
                      all.stride, all.dtype},
                     column);
    }
  }
  reduction.finish();
}

}  // namespace
}  // namespace ops::collective

void Communicator::linear_all_reduce(const Context& context, const ConstScaledMatrix& x,
                                     ConstView weights, View out, const LinearOptions& options,
                                     const Compression& compression) {
  const Check check("matmul_all_reduce");
  link_->run(check, [&] {
    check.rank("out", out, 2);
    check.that(options.min == LinearOptions{}.min && options.max == LinearOptions{}.max,
               "a partial product cannot be clamped");
    check.that(options.activation == Activation::none && !options.gated,
               "a partial product takes no activation or gate");
    const ops::collective::Wire wire(check, context, compression, out.size(1), out.dtype());
    check.that(weights.rank() == 1 || (name_of(x.format) == name_of(x.codes.dtype()) &&
                                       !x.scales.present() && x.zero_point == 0),
               "weights that are not packed need a plain x, got {} codes", name_of(x.format));
    // Planning the whole product checks it, before any other rank is told of this call.
    Planner planner(context, "matmul_all_reduce");
    const ops::gemm::Layer layer(check, context, weights, options, ops::gemm::Lifetime::one_call,
                                 true);
    ops::gemm::add_layer(planner, layer, {x, out, options.residual, options.row_scales});
    if (size() == 1 && !wire.compressed()) return planner.run_once();
    ops::collective::multiply_and_reduce(context, *link_, wire, ContiguousMatrix(context, x),
                                         weights, options, out);
  });
}

}  // namespace opsmith

#include <algorithm>

#include "ops/collective/reduction.h"
#include "ops/gemm/layers.h"
#include "opsmith/memory.h"

namespace opsmith {
namespace ops::collective {
namespace {

/// Has a product's epilogue write into outgoing messages.
class ReducedPieces final : public gemm::Pieces {
 public:
  ReducedPieces(Link& link, const Wire& wire, const View& out)
      : link_(link), wire_(wire), out_(out), reduction_(link, wire, out.elements()) {}

  // The size depends on nothing that ranks may differ in. A quarter of the columns leaves only
  // that much to sum at the end, and each piece is still wide enough for threads to share.
  Size begin() override {
    const int64_t m = std::max<int64_t>(out_.size(0), 1);
    const int64_t rows = divide_up(m, divide_up(m, 256));
    const int64_t most = message_bytes / 4 / rows / tile_columns;
    const int64_t least = divide_up(16 << 10, rows * tile_columns);
    const int64_t columns =
        tile_columns * std::clamp(divide_up(out_.size(1), 4 * tile_columns), least, most);
    if (wire_.compressed()) staging_ = Buffer(4 * rows * columns);
    link_.announce(format_text("matmul_all_reduce into {} {}, sent as {}", out_.dtype(),
                               out_.shape(), wire_.description()));
    return {rows, columns};
  }

  Rows open(const Place& place) override {
    return {wire_.compressed() ? staging_.data() : link_.outgoing(Link::data), place.rows,
            place.columns, 4 * round_up(place.columns, tile_columns), DType::float32};
  }

  void close(const Place& place) override {
    if (wire_.compressed())
      wire_.encode(Tiles::of(open(place), place.column), open(place), link_.outgoing(Link::data));
    const Rows all = rows_of(out_);
    reduction_.post({all.at(place.row) + place.column * size_of(all.dtype), place.rows,
                     place.columns, all.stride, all.dtype},
                    place.column);
  }

  void finish() { reduction_.finish(); }

 private:
  Link& link_;
  const Wire& wire_;
  View out_;
  Reduction reduction_;
  Buffer staging_;
};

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
    const ops::collective::Wire wire(check, context, compression, out.size(1), out.dtype());
    ops::collective::ReducedPieces pieces(*link_, wire, out);
    const bool alone = size() == 1 && !wire.compressed();
    const ops::gemm::Layer layer{check, context, out, options, alone ? nullptr : &pieces};
    if (weights.rank() == 1) {
      layer.apply_packed(x, weights);
    } else {
      check.that(
          name_of(x.format) == name_of(x.codes.dtype()) && !x.scales.present() && x.zero_point == 0,
          "weights that are not packed need a plain x, got {} codes", name_of(x.format));
      layer.apply_unpacked(x.codes, weights);
    }
    pieces.finish();
  });
}

}  // namespace opsmith

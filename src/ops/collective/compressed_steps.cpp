#include "ops/collective/wire.h"
#include "ops/common/contiguous.h"

namespace opsmith {
namespace {

ops::collective::Wire compressed_wire(const Check& check, const Context& context,
                                      const Compression& compression, int64_t n, DType sums) {
  check.that(compression.format != NumberFormat::float32, "float32 is not a compression");
  return {check, context, compression, n, sums};
}

}  // namespace

void compress_partial(const Context& context, const Compression& compression, ConstView partial,
                      View tiles) {
  const Check check("compress_partial");
  check.rank("partial", partial, 2);
  check.dtype("partial", partial, DType::float32);
  const Contiguous terms(context, partial, 1);
  const auto all = ops::collective::Tiles::of(rows_of(terms));
  check.output("tiles", tiles, DType::uint8, {all.last, compressed_tile_bytes});
  compressed_wire(check, context, compression, all.width, DType::float32)
      .encode(all, rows_of(terms), tiles.as<std::byte>());
}

void sum_compressed(const Context& context, const Compression& compression, ConstView tiles,
                    int64_t first, int64_t n, View out) {
  const Check check("sum_compressed");
  check.rank("tiles", tiles, 3);
  const int64_t count = tiles.size(1);
  check.output("tiles", tiles, DType::uint8, {tiles.size(0), count, compressed_tile_bytes});
  check.output("out", out, DType::uint8, {count, compressed_tile_bytes});
  check.that(below(first, INT64_MAX / 2) && (n > 0 || count == 0),
             "a matrix of {} columns has no tile {}", n, first);
  compressed_wire(check, context, compression, n, DType::float32)
      .sum({n, 0, first, first + count}, {tiles.as<std::byte>(), tiles.stride(0), tiles.size(0)},
           out.as<std::byte>());
}

void expand_sum(const Context& context, const Compression& compression, ConstView tiles, View out) {
  const Check check("expand_sum");
  check.rank("out", out, 2);
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  check.writable("out", out);
  const auto all = ops::collective::Tiles::of(rows_of(out));
  check.output("tiles", tiles, DType::uint8, {all.last, compressed_tile_bytes});
  compressed_wire(check, context, compression, all.width, out.dtype())
      .decode(all, tiles.as<std::byte>(), rows_of(out));
}

}  // namespace opsmith

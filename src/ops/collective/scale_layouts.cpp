#include "ops/collective/scale_layouts.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "formats/table.h"
#include "ops/common/contiguous.h"
#include "opsmith/linear.h"

namespace opsmith::ops::collective {
namespace {

ConstView transposed_view(const ConstView& matrix) { return permuted(matrix, {1, 0}); }

Dims leading_axes(const Dims& shape, int dropped) {
  return std::span(shape.begin(), std::max(shape.rank() - dropped, 0));
}

}  // namespace

View LayoutReader::allocate(DType dtype, const Dims& shape) {
  return {copies_.emplace_back(shape.product() * size_of(dtype)).data(), dtype, shape};
}

ConstView LayoutReader::reshaped(const ConstView& view, const Dims& shape) {
  if (view.contiguous()) return {view.data(), view.dtype(), shape};
  const View copy = allocate(view.dtype(), view.shape());
  copy_elements(context_, view, copy);
  return {copy.data(), view.dtype(), shape};
}

ConstView LayoutReader::bytes_of(const ConstView& matrix) {
  return {reshaped(matrix, matrix.shape()).data(),
          DType::uint8,
          {matrix.size(0), matrix.size(1) * size_of(matrix.dtype())}};
}

void LayoutReader::require_shape(std::string_view name, const ConstView& view,
                                 std::initializer_list<Dims> shapes) const {
  if (std::ranges::find(shapes, view.shape()) != shapes.end()) return;
  std::string allowed;
  for (const Dims& shape : shapes) allowed += format_text(allowed.empty() ? "{}" : " or {}", shape);
  check_.fail("{} must have shape {}, got {}", name, allowed, view.shape());
}

ConstView LayoutReader::as_rows(const ConstView& view) {
  if (view.rank() == 2 || !view.present()) return view;
  return reshaped(view, {leading_axes(view.shape(), 1).product(), view.size(view.rank() - 1)});
}

ConstScaledMatrix LayoutReader::weights(const ConstView& x2, NumberFormat format, int64_t n,
                                        int64_t k) {
  const FormatTraits& traits = traits_of(format);
  const int64_t codes = traits.codes_in(size_of(x2.dtype()));
  check_.that(x2.size(0) == k || x2.size(0) * codes == k, "x1 has K = {}, but x2 is {} of shape {}",
              k, traits.name, x2.shape());
  if (x2.shape() == Dims{k, n} && codes == 1) return {transposed_view(x2), format};
  if (x2.size(0) * codes == k && x2.size(1) == n) return {bytes_of(transposed_view(x2)), format};
  check_.that(x2.size(0) == k && x2.size(1) * codes == n,
              "out has N = {}, but x2 is {} of shape {}", n, traits.name, x2.shape());

  // Neighbours along n share a byte, and have to be paired along k instead.
  const auto* from = bytes_of(x2).as<uint8_t>();
  const View paired = allocate(DType::uint8, {divide_up(k, 2), n});
  for (int64_t row = 0; row < k; row += 2) {
    uint8_t* to = paired.as<uint8_t>() + row / 2 * n;
    for (int64_t byte = 0; byte < n / 2; ++byte) {
      const int even = from[row * n / 2 + byte];
      const int odd = row + 1 < k ? from[(row + 1) * n / 2 + byte] : 0;
      to[2 * byte] = static_cast<uint8_t>((even & 15) | odd << 4);
      to[2 * byte + 1] = static_cast<uint8_t>(even >> 4 | (odd & 240));
    }
  }
  return {transposed_view(paired), format, k};
}

ConstView LayoutReader::packed(const ConstScaledMatrix& weights) {
  const View bytes = allocate(DType::uint8, {packed_weights_bytes(context_.isa(), weights)});
  pack_weights(context_, weights, bytes);
  return bytes;
}

ConstView LayoutReader::per_channel(std::string_view name, const ConstView& scales, int64_t n) {
  require_shape(name, scales, {{1}, {n}, {1, n}, {1, 1}});
  const int64_t stride = scales.elements() == 1 ? 0 : scales.stride(scales.rank() - 1);
  return {scales.data(), scales.dtype(), {n}, {stride}};
}

ConstView LayoutReader::unpacked(const ConstView& scales) {
  if (scales.dtype() != DType::int64 && scales.dtype() != DType::opaque8) return scales;
  const auto* words = reshaped(scales, scales.shape()).as<std::byte>();
  const View floats = allocate(DType::float32, scales.shape());
  for (int64_t i = 0; i < scales.elements(); ++i) {
    uint64_t word = 0;
    std::memcpy(&word, words + 8 * i, 8);
    floats.as<float>()[i] = std::bit_cast<float>(static_cast<uint32_t>(word) >> 13 << 13);
  }
  return floats;
}

ConstView LayoutReader::by_output(std::string_view name, const ConstView& scales, int64_t outputs,
                                  int64_t groups, bool transposed) const {
  if (transposed) {
    require_shape(name, scales, {{groups, outputs}, {outputs, groups}});
  } else {
    require_shape(name, scales, {{groups, outputs}});
  }
  check_.that(!transposed || groups != outputs || outputs <= 1 || !scales.contiguous(),
              "{} is square and x2 is transposed, so its axes are ambiguous: store it with a row "
              "per output, as x2 is, and pass its transposed view",
              name);
  return scales.shape() == Dims{groups, outputs} ? transposed_view(scales) : scales;
}

ConstView LayoutReader::mx_scales(std::string_view name, const ConstView& scales, int64_t rows,
                                  int64_t k) {
  check_.that(size_of(scales.dtype()) == 1, "{} must be e8m0, as the other scale is; got {}", name,
              scales.dtype());
  const int64_t pairs = divide_up(k, 2 * mx_block);
  ConstView codes(scales.data(), DType::uint8, scales.shape(), scales.strides());
  if (codes.shape() == Dims{pairs, rows, 2} && codes.stride(0) < codes.stride(1))
    codes = permuted(codes, {1, 0, 2});
  if (codes.rank() == 4)
    codes = reshaped(codes, {codes.size(0) * codes.size(1), codes.size(2), codes.size(3)});
  require_shape(name, codes, {{rows, pairs, 2}});
  return sliced(reshaped(codes, {rows, 2 * pairs}), 1, 0, divide_up(k, mx_block));
}

ConstView LayoutReader::block_scales_by_row(const ConstView& scales, const Dims& x1_shape,
                                            int64_t k) {
  const int64_t rows = x1_shape.rank() < 2 ? 1 : x1_shape[x1_shape.rank() - 2];
  const int64_t blocks = divide_up(k, square_block), row_blocks = divide_up(rows, square_block);
  const auto with_rows = [&](int64_t count) {
    Dims shape = leading_axes(x1_shape, 2);
    shape.push_back(count);
    shape.push_back(blocks);
    return shape;
  };
  require_shape("pertoken_scale", scales, {with_rows(row_blocks), with_rows(rows)});
  const ConstView given = as_rows(scales);
  if (scales.shape() == with_rows(rows)) return given;

  const int64_t batches = leading_axes(x1_shape, 2).product();
  const View repeated = allocate(scales.dtype(), {batches * rows, blocks});
  for (int64_t block = 0; block < batches * row_blocks; ++block) {
    const int64_t batch = block / row_blocks, first = block % row_blocks * square_block;
    const View to = sliced(repeated, 0, batch * rows + first,
                           batch * rows + std::min(first + square_block, rows));
    const ConstView row = sliced(given, 0, block, block + 1);
    copy_elements(context_, {row.data(), row.dtype(), to.shape(), {0, row.stride(1)}}, to);
  }
  return repeated;
}

}  // namespace opsmith::ops::collective

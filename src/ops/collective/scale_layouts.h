#pragma once

// Reads matrices and scales, in the layouts that torch_npu takes, as opsmith's scaled matrices.

#include <initializer_list>
#include <vector>

#include "base/check.h"
#include "opsmith/memory.h"
#include "opsmith/number_formats.h"

namespace opsmith::ops::collective {

/// The sides of a square block of scales, and the width of a block of OCP MX.
inline constexpr int64_t square_block = 128;
inline constexpr int64_t mx_block = 32;

/// The views that it returns may point into copies, which last as long as it does.
class LayoutReader {
 public:
  LayoutReader(const Check& check, const Context& context) : check_(check), context_(context) {}

  void require_shape(std::string_view name, const ConstView& view,
                     std::initializer_list<Dims> shapes) const;

  /// Takes the leading axes together as rows.
  ConstView as_rows(const ConstView& view);
  /// `x2` is [k, n] in codes, and the result [n, k].
  ConstScaledMatrix weights(const ConstView& x2, NumberFormat format, int64_t n, int64_t k);
  ConstView packed(const ConstScaledMatrix& weights);

  /// Gives [n], from one number or from one for each output.
  ConstView per_channel(std::string_view name, const ConstView& scales, int64_t n);
  /// Gives floats for 64-bit words, which hold the top 19 bits of a float32 among other fields.
  ConstView unpacked(const ConstView& scales);
  /// Gives [outputs, groups]. A transposed x2 has its scales stored that way too, and they may come
  /// as they are stored or, like x2, as a transposed view.
  ConstView by_output(std::string_view name, const ConstView& scales, int64_t outputs,
                      int64_t groups, bool transposed) const;
  /// Gives [rows, blocks], from e8m0 scales whose blocks come in pairs.
  ConstView mx_scales(std::string_view name, const ConstView& scales, int64_t rows, int64_t k);
  /// Gives [rows, blocks], from blocks of 1 x 128, or of 128 x 128, which restart in each batch.
  ConstView block_scales_by_row(const ConstView& scales, const Dims& x1_shape, int64_t k);

 private:
  View allocate(DType dtype, const Dims& shape);
  /// The same elements in row-major order, under a shape that has as many.
  ConstView reshaped(const ConstView& view, const Dims& shape);
  /// A matrix whose elements are cut into bytes along its rows.
  ConstView bytes_of(const ConstView& matrix);

  const Check& check_;
  const Context& context_;
  std::vector<Buffer> copies_;
};

}  // namespace opsmith::ops::collective

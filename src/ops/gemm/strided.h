#pragma once

// Operands that are plain matrices with any strides.
//
// A complex product is a real one of twice the depth and twice the columns: the left operand is
// read as pairs, and each right number b becomes the rows (re b, im b) and (-im b, re b).

#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

inline bool is_complex(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128;
}

template <class Void>
BasicView<Void> transposed(const BasicView<Void>& view) {
  if (!view.present()) return view;
  return {
      view.data(), view.dtype(), {view.size(1), view.size(0)}, {view.stride(1), view.stride(0)}};
}

Block block_of(const ConstView& matrix);

/// The sizes of the product of float or complex a [m, k] and b [k, n].
Product float_product(const Block& a, const Block& b);

class StridedLeft final : public Left {
 public:
  /// Zeros follow each row, up to `depth` elements.
  StridedLeft(const GemmKernels& kernels, const Block& matrix, int64_t depth)
      : kernels_(kernels), matrix_(matrix), depth_(depth) {}
  std::optional<Rows> as_is() const override;
  void pack(int64_t first_row, int64_t count, const LeftRows& to) const override;

 private:
  const GemmKernels& kernels_;
  Block matrix_;
  int64_t depth_;
};

class StridedRight final : public Right {
 public:
  /// It takes care of conjugating both operands.
  StridedRight(const GemmKernels& kernels, const Block& matrix, bool conjugate_left = false,
               bool conjugate = false);
  void prepare(int64_t panel, int64_t first_step, Tile& tile, std::byte* buffer) const override;
  Region upcoming(int64_t panel, int64_t first_step, int64_t steps) const override;
  bool worth_keeping() const override { return true; }
  bool multiply_few(const FewRows& task) const override;

 private:
  Block part(int64_t panel, int64_t first_step, int64_t steps) const;

  const GemmKernels& kernels_;
  Block matrix_;
  bool conjugate_left_;
  bool conjugate_;
  int64_t panel_columns_;  ///< In elements.
};

/// int8 [k, n], or int32 [k / 4, n] of four each. Its codes have a centre of 128.
class ByteRight final : public Right {
 public:
  ByteRight(const GemmKernels& kernels, const Block& matrix) : kernels_(kernels), matrix_(matrix) {}
  void prepare(int64_t panel, int64_t first_step, Tile& tile, std::byte* buffer) const override;
  Region upcoming(int64_t panel, int64_t first_step, int64_t steps) const override;
  bool multiply_few(const FewRows& task) const override;

 private:
  Block part(int64_t panel, int64_t first_step, int64_t steps) const;

  const GemmKernels& kernels_;
  Block matrix_;
};

/// a [m, k] times b [k, n], both int8 or both int32 of four each.
void multiply_bytes(const Context& context, const ConstView& a, const ConstView& b,
                    const Epilogue& epilogue, Pieces* pieces = nullptr);

}  // namespace opsmith::ops::gemm

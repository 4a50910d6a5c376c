#pragma once

// The left operand of an integer product.

#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

inline int64_t values_per_step(const GemmKernels& kernels, Coding coding) {
  return coding == Coding::int8 && kernels.quads == simd::Quads::none ? 2 : 4;
}

/// The sizes of an integer product whose right codes share a scale in groups along k, or all do if
/// `group_size` is zero.
Product integer_product(const GemmKernels& kernels, Coding coding, int64_t m, int64_t n, int64_t k,
                        int64_t group_size);

class ByteLeft final : public Left {
 public:
  /// Contiguous rows of int8, of uint8, which are taken less 128, or of floats. Those are
  /// quantized, and each row's scale and zero point are written to the arrays.
  ByteLeft(Isa isa, const Rows& rows, const Product& product, Coding coding, int32_t centre,
           float* scales = nullptr, int32_t* zero_points = nullptr)
      : isa_(isa),
        rows_(rows),
        product_(product),
        coding_(coding),
        centre_(centre),
        scales_(scales),
        zero_points_(zero_points) {}
  void pack(int64_t first_row, int64_t count, const LeftRows& to) const override;

 private:
  Isa isa_;
  Rows rows_;
  Product product_;
  Coding coding_;
  int32_t centre_;
  float* scales_;
  int32_t* zero_points_;
};

}  // namespace opsmith::ops::gemm

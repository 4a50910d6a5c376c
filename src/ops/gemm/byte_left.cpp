#include "ops/gemm/byte_left.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "kernels/formats/kernels.h"
#include "opsmith/memory.h"

namespace opsmith::ops::gemm {

Product integer_product(const GemmKernels& kernels, Coding coding, int64_t m, int64_t n, int64_t k,
                        int64_t group_size) {
  const int64_t depth = values_per_step(kernels, coding);
  const bool nibbles = coding != Coding::int8;
  const int64_t longest_run =
      nibbles && kernels.quads == simd::Quads::none ? 32 : stretch_steps * depth;
  return {nibbles ? Arithmetic::nibbles : Arithmetic::bytes, m, n, round_up(k, 8) / depth,
          std::gcd(longest_run, group_size) / depth};
}

void ByteLeft::pack(int64_t first_row, int64_t count, const LeftRows& to) const {
  const GemmKernels& kernels = gemm_kernels(isa_);
  const int64_t per_step = values_per_step(kernels, coding_);
  const int64_t stretch = stretch_steps * per_step;
  const int64_t run = product_.run_steps * per_step;
  const int64_t width = rows_.width;
  const int64_t padded = product_.steps * per_step;
  const Buffer buffer(padded);
  auto* bytes = buffer.data<int8_t>();
  std::fill(bytes + width, bytes + padded, 0);
  for (int64_t r = 0; r < count; ++r) {
    const int64_t row = first_row + r;
    if (size_of(rows_.dtype) > 1) {
      format_kernels(isa_).quantize_row(rows_, row, bytes, scales_ + row, zero_points_ + row);
    } else {
      const uint8_t flip = rows_.dtype == DType::uint8 ? 0x80 : 0;
      std::transform(rows_.at<uint8_t>(row), rows_.at<uint8_t>(row) + width, bytes,
                     [=](uint8_t byte) { return byte ^ flip; });
    }
    const LeftRows target = to.from_row(r);
    for (int64_t first = 0; first < padded; first += stretch) {
      kernels.arrange_bytes(coding_, bytes + first, std::min(stretch, padded - first), run, centre_,
                            target.data + first / stretch * to.stretch_stride,
                            target.starts + first / run * to.starts_stride, to.starts_stride);
    }
  }
}

}  // namespace opsmith::ops::gemm

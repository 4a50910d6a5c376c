#pragma once

// Stochastic rounding of 16-bit weights and optimizer state.

#include "gpu/dialect.h"

#include "gpu/embedding/occurrences.h"
#include "kernels/embedding/rounding_noise.h"

namespace opsmith::gpu {

/// Draws the random bytes that the CPU would.
OPSMITH_DEVICE void store_stochastically(const Columns& to, PhiloxKey key, int64_t row,
                                         NoisyArray array, Quad w) {
  using V = simd::Portable<1>;
  const PhiloxBlock block(key, row, first_noise_block(array, to.width) + to.first / 16);
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i == to.first / quad_columns % 4) word = block.words[i];
  }
  const auto byte = [&](int c) { return word >> (8 * c) & 255; };
#pragma unroll
  for (int c = 0; c < quad_columns; ++c) {
    const auto random = V::splat_bits(256 * byte(c) + byte(c ^ 1));
    w[c] = to.dtype == DType::float16
               ? add_rounding_noise<V, Float16>(V::splat(w[c]), random).lane[0]
               : add_rounding_noise<V, BFloat16>(V::splat(w[c]), random).lane[0];
  }
  to.store<Rounding::toward_zero>(w);
}

}  // namespace opsmith::gpu

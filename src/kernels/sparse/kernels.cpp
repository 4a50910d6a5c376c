#include "simd/target.h"

#include "kernels/sparse/column_softmax.h"
#include "kernels/sparse/combine.h"
#include "kernels/sparse/kernels.h"
#include "kernels/sparse/small_products.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V>
Totals totals32(const int32_t* values, int64_t count) {
  const auto* words = reinterpret_cast<const uint32_t*>(values);
  auto sums = V::splat_bits(0);
  auto bits = V::splat_bits(0);
  int64_t i = 0;
  for (; i + V::lanes() <= count; i += V::lanes()) {
    sums = V::add_bits(sums, V::load_bits(words + i));
    bits = V::bit_or(bits, V::load_bits(words + i));
  }
  uint32_t sum = 0;
  uint32_t any = 0;
  uint32_t lanes[simd::max_lanes];
  V::store_bits(lanes, sums);
  for (int64_t lane = 0; lane < V::lanes(); ++lane) sum += lanes[lane];
  V::store_bits(lanes, bits);
  for (int64_t lane = 0; lane < V::lanes(); ++lane) any |= lanes[lane];
  for (; i < count; ++i) {
    sum += words[i];
    any |= words[i];
  }
  return {sum, any};
}

template <class V>
void scan32(const int32_t* values, int64_t count, int32_t carry, int32_t* out) {
  const auto* words = reinterpret_cast<const uint32_t*>(values);
  auto* sums = reinterpret_cast<uint32_t*>(out);
  auto before = V::splat_bits(carry);
  int64_t i = 0;
  for (; i + V::lanes() <= count; i += V::lanes()) {
    // Scanning first keeps the shuffles off the chain that runs from vector to vector.
    const auto scanned = V::running_sum(V::load_bits(words + i));
    V::store_bits(sums + i, V::add_bits(scanned, before));
    before = V::add_bits(before, V::splat_last(scanned));
  }
  for (uint32_t sum = i > 0 ? sums[i - 1] : carry; i < count; ++i) sums[i] = sum += words[i];
}

}  // namespace

constinit const SparseKernels sparse_kernels_table{
    .totals32 = totals32<Vector>,
    .scan32 = scan32<Vector>,
    .combine = combine<Vector>,
    .multiply_small = multiply_small<Vector>,
    .dot_rows = dot_rows<Vector>,
    .column_softmax = column_softmax<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET

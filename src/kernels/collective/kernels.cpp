#include "simd/target.h"

#include "kernels/collective/compression.h"
#include "kernels/collective/kernels.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class T>
OPSMITH_INLINE const T* term(const Terms& terms, int64_t number) {
  return reinterpret_cast<const T*>(terms.first + number * terms.stride);
}

template <class V, class From, class To>
void sum_floats(const Terms terms, int64_t count, To* out) {
  simd::for_each_vector<V>(count, [=](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    auto sum = V::load(term<From>(terms, 0) + i, rest...);
    for (int64_t t = 1; t < terms.count; ++t)
      sum = V::add(sum, V::load(term<From>(terms, t) + i, rest...));
    // Other cores' lines come slowly, and the hardware prefetches only within a page.
    for (int64_t t = 0; t < terms.count; ++t)
      __builtin_prefetch(reinterpret_cast<const char*>(term<From>(terms, t) + i) + 2048, 0, 2);
    V::store(out + i, sum, rest...);
  });
}

// Integers are unsigned here, so that they wrap.
template <class T>
void sum_plainly(const Terms terms, int64_t count, std::byte* out) {
  constexpr int64_t most = 256;
  for (int64_t first = 0; first < count; first += most) {
    const int64_t length = count - first < most ? count - first : most;
    T sums[most];
    __builtin_memcpy(sums, term<T>(terms, 0) + first, length * sizeof(T));
    for (int64_t t = 1; t < terms.count; ++t) {
      for (int64_t i = 0; i < length; ++i) sums[i] += term<T>(terms, t)[first + i];
    }
    __builtin_memcpy(out + first * sizeof(T), sums, length * sizeof(T));
  }
}

template <class V>
void sum(const Terms& terms, DType dtype, int64_t count, std::byte* out, DType out_dtype) {
  if (dtype == DType::float64) return sum_plainly<double>(terms, count, out);
  if (dtype == DType::int32) return sum_plainly<uint32_t>(terms, count, out);
  if (dtype == DType::int64) return sum_plainly<uint64_t>(terms, count, out);
  with_float_type(dtype, [&]<class From>(From) {
    with_float_type(out_dtype, [&]<class To>(To) {
      sum_floats<V, From>(terms, count, reinterpret_cast<To*>(out));
    });
  });
}

}  // namespace

constinit const CollectiveKernels collective_kernels_table{
    .sum = sum<Vector>,
    .compress = compress<Vector>,
    .sum_compressed = sum_compressed<Vector>,
    .expand = expand<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET

#include "simd/target.h"

#include "kernels/formats/encode_values.h"
#include "kernels/formats/fingerprint.h"
#include "kernels/formats/kernels.h"
#include "kernels/formats/measure_grids.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V>
void convert(const void* from, DType from_dtype, int64_t count, void* to, DType to_dtype) {
  with_float_type(from_dtype, [=]<class From>(From) {
    with_float_type(to_dtype, [=]<class To>(To) {
      simd::for_each_vector<V>(count, [=](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        V::store(static_cast<To*>(to) + i, V::load(static_cast<const From*>(from) + i, rest...),
                 rest...);
      });
    });
  });
}

template <class V>
void widen_range(const void* values, DType dtype, int64_t count, float& low, float& high) {
  with_float_type(dtype, [&]<class Element>(Element) {
    widen_range_of<V>(static_cast<const Element*>(values), count, low, high);
  });
}

template <class V>
void encode_bytes(const void* values, DType dtype, int64_t count,
                  const DynamicQuantization& quantization, uint8_t flip, std::byte* codes) {
  if (__builtin_isnan(quantization.scale)) {
    __builtin_memset(codes, flip, count);
    return;
  }
  with_float_type(dtype, [&]<class Element>(Element) {
    encode_bytes_of<V>(static_cast<const Element*>(values), count, quantization, flip, codes);
  });
}

}  // namespace

constinit const FormatKernels format_kernels_table{
    .convert = convert<Vector>,
    .widen_range = widen_range<Vector>,
    .encode_values = encode_values<Vector>,
    .encode_bytes = encode_bytes<Vector>,
    .measure_grids = measure_grids<Vector>,
    .fingerprint = fingerprint<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET

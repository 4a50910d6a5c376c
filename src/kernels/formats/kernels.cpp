#include "simd/target.h"

#include "kernels/formats/encode_values.h"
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
void widen_range(const float* values, int64_t count, float& low, float& high) {
  widen_range_of<V>(values, count, low, high);
}

template <class V>
void quantize_row(const Rows& values, int64_t row, int8_t* codes, float* scale,
                  int32_t* zero_point) {
  with_float_type(values.dtype, [&]<class Element>(Element) {
    quantize_row_of<V>(values.at<Element>(row), values.width, codes, scale, zero_point);
  });
}

}  // namespace

constinit const FormatKernels format_kernels_table{
    .convert = convert<Vector>,
    .widen_range = widen_range<Vector>,
    .encode_values = encode_values<Vector>,
    .quantize_row = quantize_row<Vector>,
    .measure_grids = measure_grids<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET

#include "simd/target.h"

#include "kernels/serving/encode_rows.h"
#include "kernels/serving/row_codecs.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V, class Out, class Decoder>
void decode_rows_with(const Decoder decoder, const CodedRows coded, const Rows values,
                      int64_t first, int64_t last) {
  for (int64_t r = first; r < last; ++r) {
    const std::byte* row = coded.rows.at(r);
    decoder.open(row + coded.header_offset, row + coded.data_offset,
                 [&](const auto& load) OPSMITH_INLINE_LAMBDA {
                   simd::for_each_vector<V>(
                       values.width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
                         V::store(values.at<Out>(r) + i, load(i, rest...), rest...);
                       });
                 });
  }
}

template <class V>
void decode_rows(const CodedRows& coded, const Rows& values, int64_t first, int64_t last) {
  const auto decode = [&](auto decoder) {
    with_float_type(values.dtype, [&]<class Out>(Out) {
      decode_rows_with<V, Out>(decoder, coded, values, first, last);
    });
  };
  if (coded.type.format == RowFormat::float32) return decode(FloatDecoder<V, float>{});
  if (coded.type.format == RowFormat::float16) return decode(FloatDecoder<V, Float16>{});
  with_code_decoder<V>(coded.type, decode);
}

template <class V>
void decode_wide_rows(const CodedRows& coded, const Rows& values, int64_t first, int64_t last) {
  with_float_type(values.dtype, [&]<class Out>(Out) {
    decode_rows_with<V, Out>(IntegerDecoder<V, 8, WideRowHeader>{}, coded, values, first, last);
  });
}

template <class V>
OPSMITH_INLINE void round_vector(const float* values, BFloat16* out, auto... rest) {
  prefetch(values + 1024, 1);
  const auto given = V::load(values, rest...);
  const auto bits = V::as_bits(given);
  // A set last bit takes a tie past the half, and moves no other value across it. But it would
  // turn an infinity into a NaN.
  const auto nudged =
      V::if_less(V::as_float(V::bit_and(bits, V::splat_bits(0x7fffffff))),
                 V::splat(__builtin_inff()), V::as_float(V::bit_or(bits, V::splat_bits(1))), given);
  V::store(out, nudged, rest...);
}

template <class V>
void round_run(const float* values, int64_t count, BFloat16* out) {
  simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    round_vector<V>(values + i, out + i, rest...);
  });
}

template <class V>
void round_half_away(const float* values, int64_t count, BFloat16* out, bool streamed) {
  int64_t done = 0;
  if (streamed) {
    // Only floats can be streamed, so each block is rounded into a buffer first.
    constexpr int64_t block = 8 * simd::max_lanes;
    const auto to_line = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % cache_line) / 2;
    done = to_line < count ? to_line : count;
    round_run<V>(values, done, out);
    for (; done + block <= count; done += block) {
      BFloat16 rounded[block];
      float pairs[block / 2];
      for (int64_t i = 0; i < block; i += V::lanes())
        round_vector<V>(values + done + i, rounded + i);
      __builtin_memcpy(pairs, rounded, sizeof(pairs));
      for (int64_t i = 0; i < block / 2; i += V::lanes())
        V::stream(reinterpret_cast<float*>(out + done) + i, V::load(pairs + i));
    }
    V::finish_streams();
  }
  round_run<V>(values + done, count - done, out + done);
}

template <class V>
bool rows_within(const Rows& values, int64_t first, int64_t last, float limit) {
  // As integers, magnitudes keep their order, and NaNs come after infinity.
  auto largest = V::splat_bits(0);
  with_float_type(values.dtype, [&]<class Element>(Element) {
    for (int64_t r = first; r < last; ++r) {
      simd::for_each_vector<V>(values.width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        const auto bits = V::as_bits(V::load(values.at<Element>(r) + i, rest...));
        largest = V::max_bits(largest, V::bit_and(bits, V::splat_bits(0x7fffffff)));
      });
    }
  });
  uint32_t lanes[simd::max_lanes];
  V::store_bits(lanes, largest);
  for (int64_t lane = 0; lane < V::lanes(); ++lane) {
    if (lanes[lane] > bits_of(limit)) return false;
  }
  return true;
}

}  // namespace

constinit const RowCodecKernels row_codec_kernels_table{
    .encode_rows = encode_rows<Vector>,
    .decode_rows = decode_rows<Vector>,
    .encode_wide_rows = encode_wide_rows<Vector>,
    .decode_wide_rows = decode_wide_rows<Vector>,
    .round_half_away = round_half_away<Vector>,
    .rows_within = rows_within<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET

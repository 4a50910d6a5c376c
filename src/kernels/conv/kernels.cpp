#include "simd/target.h"

#include "kernels/conv/depthwise.h"
#include "kernels/conv/gather_taps.h"
#include "kernels/conv/kernels.h"
#include "kernels/conv/pool.h"
#include "kernels/conv/sliding_window.h"
#include "kernels/conv/winograd.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V, class Codec>
void resize_as(const ResizeRow row) {
  const Codec from(row.from), to(row.to);
  // Never fused, so that codes are the same on every level.
  const auto mix = [](auto a, auto b, float fraction) OPSMITH_INLINE_LAMBDA {
    return V::add(V::mul(a, V::splat(1 - fraction)), V::mul(b, V::splat(fraction)));
  };
  for (int64_t pixel = 0; pixel < row.pixels; ++pixel) {
    const Between columns = row.columns[pixel];
    simd::for_each_vector<V>(
        row.channels, [&](int64_t channel, auto... rest) OPSMITH_INLINE_LAMBDA {
          const auto along = [&](const std::byte* line) OPSMITH_INLINE_LAMBDA {
            return mix(from.load(line + columns.first, channel, rest...),
                       from.load(line + columns.second, channel, rest...), columns.fraction);
          };
          to.store(row.out + pixel * row.out_step, channel,
                   mix(along(row.image + row.rows.first), along(row.image + row.rows.second),
                       row.rows.fraction),
                   rest...);
        });
  }
}

template <class V>
void resize(const ResizeRow& row) {
  with_codec<V>(row.from, [&]<class Codec>(Codec) { resize_as<V, Codec>(row); });
}

template <class V, int... i>
void multiply_sparse(const SparseTile& given) {
  const SparseTile tile = given;
  constexpr int last = sizeof...(i) - 1;
  const auto add = [&](auto sum, int64_t entry, int vector) OPSMITH_INLINE_LAMBDA {
    const float* pixels =
        tile.input + (int64_t{tile.channels[entry]} * (last + 1) + vector) * V::lanes();
    return V::fma(V::splat(tile.values[entry]), V::load(pixels), sum);
  };
  for (int64_t n = tile.first; n < tile.last; ++n) {
    int64_t entry = tile.offsets[n];
    const int64_t end = tile.offsets[n + 1];
    [&](auto... sums) OPSMITH_INLINE_LAMBDA {
      // Odd entries have sums of their own, or each would wait out the latency of a multiply-add.
      [&](auto... odd) OPSMITH_INLINE_LAMBDA {
        for (; entry + 2 <= end; entry += 2)
          ((sums = add(sums, entry, i), odd = add(odd, entry + 1, i)), ...);
        if (entry < end) ((sums = add(sums, entry, i)), ...);
        ((sums = V::clamp(V::add(sums, odd), V::splat(tile.min), V::splat(tile.max))), ...);
      }((void(i), V::splat(0.0F))...);
      with_float_type(tile.dtype, [&]<class T>(T) OPSMITH_INLINE_LAMBDA {
        T* out = reinterpret_cast<T*>(tile.out + n * tile.out_step);
        const int64_t rest = tile.pixels - last * V::lanes();
        ((i < last || rest == V::lanes() ? V::store(out + i * V::lanes(), sums)
                                         : V::store(out + i * V::lanes(), sums, rest)),
         ...);
      });
    }((void(i), V::splat(tile.bias != nullptr ? tile.bias[n] : 0.0F))...);
  }
}

}  // namespace

constinit const ConvKernels conv_kernels_table{
    .gather_taps = gather_taps<Vector>,
    .depthwise_floats = depthwise<Vector, false>,
    .depthwise_halves = depthwise<Vector, true>,
    .pair_pixels = pair_pixels<Vector>,
    .slide_over_floats = slide_over_floats<Vector>,
    .winograd_inputs = transform_input_tile<Vector>,
    .winograd_filters = transform_filter_row<Vector>,
    .winograd_outputs = transform_output_tiles<Vector>,
    .pool = pool<Vector>,
    .resize = resize<Vector>,
    .multiply_sparse = {multiply_sparse<Vector, 0>, multiply_sparse<Vector, 0, 1>,
                        multiply_sparse<Vector, 0, 1, 2>, multiply_sparse<Vector, 0, 1, 2, 3>},
};

}  // namespace opsmith::OPSMITH_TARGET

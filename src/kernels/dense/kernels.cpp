#include "simd/target.h"

#include "kernels/dense/interaction.h"
#include "kernels/dense/kernels.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

/// `step(gradient, load)` gives a vector of the sums' gradient, where `load(rows)` reads the same
/// place of another array.
template <class V, class T>
OPSMITH_INLINE void through_step(const GradientRows& rows, const auto& step) {
  const int64_t width = rows.gradient.width;
  for (int64_t i = 0; i < width; i += V::lanes()) V::store(rows.column_sums + i, V::splat(0.0F));
  for (int64_t r = 0; r < rows.gradient.count; ++r) {
    simd::for_each_vector<V>(width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto load = [&](const Rows& array)
                            OPSMITH_INLINE_LAMBDA { return V::load(array.at<T>(r) + i, rest...); };
      const auto gradient = load(rows.gradient);
      const auto result = step(gradient, load);
      if (rows.factors.data != nullptr)
        V::store(rows.first_gradient.at<T>(r) + i, V::mul(gradient, load(rows.factors)), rest...);
      if (rows.out != nullptr) V::store(rows.out + r * rows.out_stride + i, result, rest...);
      V::store(rows.column_sums + i, V::add(V::load(rows.column_sums + i), result));
    });
  }
}

template <class V>
void through_last_step(const GradientRows& given) {
  const GradientRows rows = given;
  with_float_type(rows.gradient.dtype, [&]<class T>(T) {
    const auto with_slope = [&](const auto& times_slope) OPSMITH_INLINE_LAMBDA {
      through_step<V, T>(rows, [&](auto gradient, const auto& load) OPSMITH_INLINE_LAMBDA {
        return times_slope(gradient, load(rows.other));
      });
    };
    if (rows.factors.data != nullptr)
      return with_slope([](auto g, auto first) OPSMITH_INLINE_LAMBDA { return V::mul(g, first); });
    switch (rows.activation) {
      case DenseActivation::none:
        return through_step<V, T>(rows,
                                  [](auto g, const auto&) OPSMITH_INLINE_LAMBDA { return g; });
      case DenseActivation::relu:
        // A NaN passes its gradient on, as in PyTorch, and so the test is for a size of zero.
        return with_slope([](auto g, auto y) OPSMITH_INLINE_LAMBDA {
          return V::if_less(V::convert(V::as_bits(simd::abs<V>(y))), V::splat(1.0F), V::splat(0.0F),
                            g);
        });
      case DenseActivation::sigmoid:
        return with_slope([](auto g, auto y) OPSMITH_INLINE_LAMBDA {
          return V::mul(g, V::mul(y, V::sub(V::splat(1.0F), y)));
        });
      case DenseActivation::tanh:
        return with_slope([](auto g, auto y) OPSMITH_INLINE_LAMBDA {
          return V::mul(g, V::sub(V::splat(1.0F), V::mul(y, y)));
        });
    }
  });
}

template <class V>
void sum_dense_rows(const Rows& given, const Rows& out) {
  const Rows rows = given;
  with_float_type(out.dtype, [&]<class T>(T) {
    simd::for_each_vector<V>(out.width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      auto sum = V::splat(0.0F);
      for (int64_t r = 0; r < rows.count; ++r)
        sum = V::add(sum, V::load(rows.at<float>(r) + i, rest...));
      V::store(out.at<T>(0) + i, sum, rest...);
    });
  });
}

}  // namespace

constinit const DenseKernels dense_kernels_table{
    .interact = interact<Vector>,
    .interact_backward = interact_backward<Vector>,
    .through_last_step = through_last_step<Vector>,
    .sum_rows = sum_dense_rows<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET

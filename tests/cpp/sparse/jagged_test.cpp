#include "opsmith/jagged.h"

#include <cmath>

#include "support/testing.h"

namespace opsmith::test {
namespace {

// Calls `pair(row of values, row of the dense form)` for everything under a segment that fits.
void walk(const std::vector<std::vector<int64_t>>& offsets, const Dims& shape, int level,
          int64_t segment, int64_t place, FunctionRef<void(int64_t, int64_t)> pair) {
  if (level == std::ssize(offsets)) return pair(segment, place);
  const int64_t start = offsets[level][segment];
  for (int64_t i = 0; i < std::min(offsets[level][segment + 1] - start, shape[level + 1]); ++i) {
    walk(offsets, shape, level + 1, start + i, place * shape[level + 1] + i, pair);
  }
}

TEST(Jagged, BothDirectionsMatchARecursiveWalk) {
  for_each_trial(default_isa(), [](Random& random, const Context& context, int64_t size) {
    const int64_t levels = size > 100 ? random.pick({1, 1, 2}) : random.pick({1, 1, 2, 3, 5});
    const int64_t width = size > 100 ? 3 : random.pick({1, 3, 40});
    std::vector<std::vector<int64_t>> offsets;
    std::vector<Array> arrays;
    Dims shape{size};
    int64_t rows = size;
    for (int64_t level = 1; level <= levels; ++level) {
      const int64_t longest = level == levels ? 12 : 3;
      offsets.push_back(offsets_of(random.integers(rows, longest)));
      arrays.emplace_back(random.index_dtype(), offsets.back());
      shape.push_back(random.integer(0, longest));
      rows = offsets.back().back();
    }
    shape.push_back(width);
    const std::vector<ConstView> views(arrays.begin(), arrays.end());
    const Array values =
        random.uniform(random.pick({DType::float16, DType::float64}), {rows, width}, 1, 2);

    std::vector<double> padded(shape.product(), -3), kept(values.elements());
    for (int64_t b = 0; b < size; ++b) {
      walk(offsets, shape, 0, b, b, [&](int64_t row, int64_t place) {
        for (int64_t d = 0; d < width; ++d) {
          padded[place * width + d] = kept[row * width + d] = values.get(row * width + d);
        }
      });
    }
    const Array dense(values.dtype(), shape), back(values.dtype(), values.shape());
    jagged_to_padded_dense(context, values, views, dense, Array(values.dtype(), std::vector{-3}));
    ASSERT_HOLDS(dense, padded);
    dense_to_jagged(context, dense, views, back);
    ASSERT_HOLDS(back, kept);
  });
}

/// One level of segments, with rows before the first and after the last, and some cut short.
struct Segments {
  Segments(Random& random, int64_t size)
      : dtype(random.float_dtype()),
        starts(offsets_of(random.integers(size > 100 ? size / 8 : size, 11))),
        longest(random.pick({0, 4, 9, 20})),
        width(size > 100 ? 5 : random.pick({1, 3, 16, 37, 70})),
        other(size > 100 ? 3 : random.pick({1, 8, 33, 67})) {
    for (const int64_t before = random.pick({0, 0, 2}); int64_t& start : starts) start += before;
    rows = starts.back() + random.pick({0, 0, 3});
    offsets = Array(random.index_dtype(), starts);
  }

  int64_t count() const { return std::ssize(starts) - 1; }
  /// Calls `body(segment, place in it, row)` for the rows that count.
  void for_each(FunctionRef<void(int64_t, int64_t, int64_t)> body) const {
    for (int64_t s = 0; s < count(); ++s) {
      for (int64_t i = 0; i < std::min(starts[s + 1] - starts[s], longest); ++i)
        body(s, i, starts[s] + i);
    }
  }

  DType dtype;
  std::vector<int64_t> starts;
  int64_t longest, width, other, rows;
  Array offsets;
};

OPSMITH_TEST_EACH_ISA(JaggedArithmetic);

TEST_P(JaggedArithmetic, SumsAndProductsOfElementsMatchFloat64) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const Segments s(random, size);
    const std::array levels{ConstView(s.offsets)};
    const Dims shape{s.count(), s.longest, s.width};
    const Array x = random.uniform(s.dtype, {s.rows, s.width}),
                z = random.uniform(s.dtype, x.shape());
    const Array y = random.uniform(s.dtype, shape), second = random.uniform(s.dtype, shape);
    std::vector<double> sums = x.values(), products(x.elements()), padded(y.elements());
    s.for_each([&](int64_t segment, int64_t i, int64_t row) {
      for (int64_t d = 0; d < s.width; ++d) {
        const int64_t jagged = row * s.width + d, dense = (segment * s.longest + i) * s.width + d;
        sums[jagged] += y.get(dense) + second.get(dense);
        products[jagged] = x.get(jagged) * y.get(dense);
        padded[dense] = x.get(jagged) * z.get(jagged);
      }
    });
    const Array out(s.dtype, x.shape()), dense(s.dtype, shape);
    jagged_dense_add(context, x, levels, y, out, second);
    ASSERT_TRUE(near(out, sums));
    jagged_dense_mul(context, x, levels, y, out);
    ASSERT_TRUE(near(out, products));
    jagged_jagged_mul_to_dense(context, x, z, levels, dense);
    ASSERT_TRUE(near(dense, padded));
  });
}

TEST_P(JaggedArithmetic, MatrixProductsMatchFloat64) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const Segments s(random, size);
    const Array x = random.uniform(s.dtype, {s.rows, s.width}),
                y = random.uniform(s.dtype, {s.rows, s.other});
    const Array matrices = random.uniform(s.dtype, {s.count(), s.width, s.other});
    std::vector<double> jagged(y.elements()), dense(matrices.elements());
    s.for_each([&](int64_t segment, int64_t, int64_t row) {
      for (int64_t k = 0; k < s.width; ++k) {
        for (int64_t n = 0; n < s.other; ++n) {
          const int64_t place = (segment * s.width + k) * s.other + n;
          jagged[row * s.other + n] += x.get(row * s.width + k) * matrices.get(place);
          dense[place] += x.get(row * s.width + k) * y.get(row * s.other + n);
        }
      }
    });
    const Array of_rows(s.dtype, y.shape()), of_segments(s.dtype, matrices.shape());
    jagged_dense_bmm(context, x, s.offsets, matrices, s.longest, of_rows);
    ASSERT_TRUE(near(of_rows, jagged));
    jagged_jagged_bmm(context, x, y, s.offsets, s.longest, of_segments);
    ASSERT_TRUE(near(of_segments, dense));
  });
}

TEST_P(JaggedArithmetic, WeightedSumsAndTheirGradientsMatchFloat64) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const Segments s(random, size);
    const int64_t heads = size == 0 ? 1 : random.integer(1, 3);
    const Array v = random.uniform(s.dtype, {s.count() * heads, s.longest});
    const Array x = random.uniform(s.dtype, {s.rows, heads * s.width});
    const Array gradient = random.uniform(s.dtype, {s.count() * heads, s.width});
    std::vector<double> sums(gradient.elements()), of_v(v.elements()), of_x(x.elements());
    s.for_each([&](int64_t segment, int64_t i, int64_t row) {
      for (int64_t column = 0; column < heads * s.width; ++column) {
        const int64_t weight = (segment * heads + column / s.width) * s.longest + i;
        const int64_t value = row * heads * s.width + column,
                      sum = segment * heads * s.width + column;
        sums[sum] += v.get(weight) * x.get(value);
        of_v[weight] += gradient.get(sum) * x.get(value);
        of_x[value] = gradient.get(sum) * v.get(weight);
      }
    });
    const Array out(s.dtype, gradient.shape()), v_out(s.dtype, v.shape()),
        x_out(s.dtype, x.shape());
    dense_vec_jagged_mul(context, v, x, s.offsets, out);
    ASSERT_TRUE(near(out, sums));
    dense_vec_jagged_mul_backward(context, gradient, v, x, s.offsets, v_out, x_out);
    ASSERT_TRUE(near(v_out, of_v));
    ASSERT_TRUE(near(x_out, of_x));
  });
}

TEST_P(JaggedArithmetic, SoftmaxAndItsGradientMatchFloat64) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const Segments s(random, size);
    // Their exponentials are past the range of float32.
    const Array x = random.uniform(s.dtype, {s.rows, s.width}, 95, 105);
    const Array gradient = random.uniform(s.dtype, x.shape()), out(s.dtype, x.shape()),
                back(s.dtype, x.shape());
    jagged_softmax(context, x, s.offsets, s.longest, out);
    jagged_softmax_backward(context, gradient, out, s.offsets, s.longest, back);

    std::vector<double> totals(s.count() * s.width), means(totals), weights(x.elements()),
        slopes(weights);
    const auto for_each_element = [&](const auto& body) {
      s.for_each([&](int64_t segment, int64_t, int64_t row) {
        for (int64_t d = 0; d < s.width; ++d) body(segment * s.width + d, row * s.width + d);
      });
    };
    for_each_element([&](int64_t column, int64_t i) {
      totals[column] += std::exp(x.get(i));
      means[column] += gradient.get(i) * out.get(i);
    });
    for_each_element([&](int64_t column, int64_t i) {
      weights[i] = std::exp(x.get(i)) / totals[column];
      slopes[i] = out.get(i) * (gradient.get(i) - means[column]);
    });
    ASSERT_TRUE(near(out, weights));
    ASSERT_TRUE(near(back, slopes));
  });
}

}  // namespace
}  // namespace opsmith::test

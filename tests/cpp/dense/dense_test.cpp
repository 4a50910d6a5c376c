#include "opsmith/dense.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "opsmith/random.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Dense);

/// A float64 matrix for the formulas. A vector is one row.
struct Exact {
  Exact(int64_t m, int64_t n, const auto& entry) : rows(m), columns(n), values(m * n) {
    for (int64_t i = 0; i < m * n; ++i) values[i] = entry(i / n, i % n);
  }
  explicit Exact(const Array& array)
      : rows(array.rank() == 1 ? 1 : array.size(0)),
        columns(array.size(array.rank() - 1)),
        values(array.values()) {}

  double operator()(int64_t r, int64_t c) const { return values[r * columns + c]; }
  Exact transposed() const {
    return {columns, rows, [&](int64_t r, int64_t c) { return (*this)(c, r); }};
  }
  Exact operator*(const Exact& other) const {
    return {rows, other.columns, [&](int64_t r, int64_t c) {
              double sum = 0;
              for (int64_t k = 0; k < columns; ++k) sum += (*this)(r, k) * other(k, c);
              return sum;
            }};
  }
  Exact column_sums() const {
    return Exact(1, rows, [](int64_t, int64_t) { return 1.0; }) * *this;
  }
  Exact map(const auto& entry) const {
    return {rows, columns, [&](int64_t r, int64_t c) { return entry((*this)(r, c), r, c); }};
  }

  int64_t rows, columns;
  std::vector<double> values;
};

void expect_rounded(const Array& found, const std::vector<double>& expected) {
  ASSERT_EQ(found.elements(), std::ssize(expected));
  for (int64_t i = 0; i < found.elements(); ++i) {
    ASSERT_NEAR(found.get(i), expected[i],
                2 * unit_roundoff(found.dtype()) * std::abs(expected[i]) + 2e-4)
        << "at " << i;
  }
}

TEST_P(Dense, TheInteractionIsTheProductOfEachPair) {
  for (uint64_t trial = 0; trial < 40; ++trial) {
    SCOPED_TRACE(trial);
    Random random(trial);
    const int64_t samples = random.integer(0, trial % 8 == 0 ? 90 : 3);
    const int64_t count = random.integer(0, 29), width = random.integer(0, 75);
    const int64_t columns = width + count * (count + 1) / 2;
    const Array dense = random.uniform(random.float_dtype(), {samples, width});
    const Array sparse = random.uniform(random.float_dtype(), {samples, count, width});
    const Array gradient = random.uniform(random.float_dtype(), {samples, columns});
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937(trial));

    std::vector<double> products, slopes(dense.elements() + sparse.elements());
    const auto place = [&](int64_t s, int64_t f) {
      return f == 0 ? s * width : dense.elements() + (s * count + order[f - 1]) * width;
    };
    const auto at = [&](int64_t i) {
      return i < dense.elements() ? dense.get(i) : sparse.get(i - dense.elements());
    };
    for (int64_t s = 0; s < samples; ++s) {
      for (int64_t c = 0; c < width; ++c) {
        slopes[place(s, 0) + c] = gradient.get(std::ssize(products));
        products.push_back(at(place(s, 0) + c));
      }
      for (int64_t pair = 0; pair < (count + 1) * (count + 1); ++pair) {
        if (pair / (count + 1) >= pair % (count + 1)) continue;
        const int64_t i = place(s, pair / (count + 1)), j = place(s, pair % (count + 1));
        const double upstream = gradient.get(std::ssize(products));
        double& sum = products.emplace_back();
        for (int64_t c = 0; c < width; ++c) {
          sum += at(i + c) * at(j + c);
          slopes[i + c] += upstream * at(j + c);
          slopes[j + c] += upstream * at(i + c);
        }
      }
    }

    const BackwardsContext context(5, GetParam());
    const Array out(random.float_dtype(), {samples, columns});
    const Array of_dense(random.float_dtype(), dense.shape());
    const Array of_sparse(random.float_dtype(), sparse.shape());
    dot_interaction(context, {dense, sparse, order}, out);
    dot_interaction_backward(context, {dense, sparse, order}, gradient, of_dense, of_sparse);
    expect_rounded(out, products);
    expect_rounded(of_dense, {slopes.begin(), slopes.begin() + dense.elements()});
    expect_rounded(of_sparse, {slopes.begin() + dense.elements(), slopes.end()});
  }
}

TEST_P(Dense, AnOrderIsAPermutation) {
  const Array dense(DType::float32, {1, 2}), sparse(DType::float32, {1, 2, 2});
  const Array out(DType::float32, {1, 5});
  for (const std::vector<int64_t>& order : {std::vector<int64_t>{1, 1}, {0, 2}, {0, -1}})
    EXPECT_REFUSED(dot_interaction(context_, {dense, sparse, order}, out), "but entry 1 is");
}

TEST_P(Dense, ALayersGradientsFollowFromItsResult) {
  using enum DenseActivation;
  for (uint64_t trial = 0; trial < 40; ++trial) {
    SCOPED_TRACE(trial);
    Random random(trial);
    const int64_t m = random.integer(0, trial % 4 == 0 ? 300 : 9);
    const int64_t k = random.integer(0, 40), n = random.integer(0, 70);
    const Array x = random.uniform(random.float_dtype(), {m, k});
    const Array weight = random.uniform(random.float_dtype(), {n, k});
    const Array bias = random.uniform(random.float_dtype(), {n});
    const Array gradient = random.uniform(random.float_dtype(), {m, n});
    const DenseActivation kind = random.pick({none, relu, sigmoid, tanh});
    const BackwardsContext context(5, GetParam());

    const Array out(gradient.dtype(), {m, n});
    dense_layer(context, x, {weight, bias, kind}, out);
    const Exact activated =
        (Exact(x) * Exact(weight).transposed()).map([&](double sum, int64_t, int64_t c) {
          const double z = sum + bias.get(c);
          if (kind == sigmoid) return 1 / (1 + std::exp(-z));
          return kind == none ? z : kind == relu ? std::max(z, 0.0) : std::tanh(z);
        });
    expect_rounded(out, activated.values);

    const Exact sums = Exact(out).map([&](double y, int64_t r, int64_t c) {
      const double slope = kind == sigmoid ? y * (1 - y) : kind == tanh ? 1 - y * y : 1;
      return kind == relu && y == 0 ? 0 : slope * gradient.get(r * n + c);
    });
    const auto wanted = [&](const Array& like) {
      return random.one_in(4) ? Array() : Array(random.float_dtype(), like.shape());
    };
    const Array of_x = wanted(x), of_weight = wanted(weight), of_bias = wanted(bias);
    dense_layer_backward(context, x, {weight, {}, kind}, out, gradient, {of_x, of_weight, of_bias});
    if (of_x.present()) expect_rounded(of_x, (sums * Exact(weight)).values);
    if (of_weight.present()) expect_rounded(of_weight, (sums.transposed() * Exact(x)).values);
    if (of_bias.present()) expect_rounded(of_bias, sums.column_sums().values);
  }
}

TEST_P(Dense, ACrossLayerOfAnyRankFollowsItsFormula) {
  for (uint64_t trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    Random random(trial);
    const bool low = trial % 3 != 0;
    const int64_t m = random.integer(0, trial % 4 == 0 ? 150 : 9), n = random.integer(0, 50);
    const int64_t rank = low ? random.integer(0, 9) : n;
    const DType dtype = random.float_dtype();
    const Array first = random.uniform(dtype, {m, n}), x = random.uniform(dtype, {m, n});
    const Array gradient = random.uniform(dtype, {m, n});
    const Array down = low ? random.uniform(random.float_dtype(), {rank, n}) : Array();
    const Array up = random.uniform(random.float_dtype(), {n, rank});
    const Array bias = random.uniform(random.float_dtype(), {n});
    const auto like = [](const Array& given) {
      return given.present() ? Array(given.dtype(), given.shape()) : Array();
    };
    const BackwardsContext context(5, GetParam());

    const Array out = like(x), factors = like(x), hidden = low ? Array(dtype, {m, rank}) : Array();
    cross_layer(context, first, x, {down, up, bias}, {out, hidden, factors});
    if (low) expect_rounded(hidden, (Exact(x) * Exact(down).transposed()).values);
    const Exact inner(low ? hidden : x);
    const auto times = [&](const Array& a, const Array& b) {
      return Exact(a).map([&](double v, int64_t r, int64_t c) { return v * b.get(r * n + c); });
    };
    const auto plus = [&](const Exact& a, const Array& b) {
      return a
          .map([&](double v, int64_t r, int64_t c) {
            return v + b.get(b.rank() == 1 ? c : r * n + c);
          })
          .values;
    };
    expect_rounded(factors, plus(inner * Exact(up).transposed(), bias));
    expect_rounded(out, plus(times(first, factors), x));

    const Array of_first = like(x), of_x = like(x), of_down = like(down), of_up = like(up);
    const Array of_bias = like(bias);
    cross_layer_backward(context, first, x, {down, up, bias}, hidden, factors, gradient,
                         {of_first, of_x, of_down, of_up, of_bias});
    const Exact sums = times(gradient, first), of_inner = sums * Exact(up);
    expect_rounded(of_first, times(gradient, factors).values);
    expect_rounded(of_x, plus(low ? of_inner * Exact(down) : of_inner, gradient));
    if (low) expect_rounded(of_down, (of_inner.transposed() * Exact(x)).values);
    expect_rounded(of_up, (sums.transposed() * inner).values);
    expect_rounded(of_bias, sums.column_sums().values);
  }
}

TEST_P(Dense, DropoutFollowsTheWordsOfItsStream) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const Array x = random.uniform(random.float_dtype(), {size}), out(x.dtype(), {size});
    const Dropout options{random.pick({0.0, 0.25, 0.75, 1.0}),
                          static_cast<uint64_t>(random.integer(0, 99))};
    dropout(context, x, out, options);
    std::vector<int32_t> words(size);
    draw(context, {options.seed}, RandomBits{}, words);
    std::vector<double> expected(size);
    for (int64_t i = 0; i < size; ++i) {
      if ((static_cast<uint32_t>(words[i]) >> 8) * 0x1p-24 >= options.probability)
        expected[i] = x.get(i) / (1 - options.probability);
    }
    expect_rounded(out, expected);
  });
}

}  // namespace
}  // namespace opsmith::test

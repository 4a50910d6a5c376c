#include "opsmith/jagged.h"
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

}  // namespace
}  // namespace opsmith::test

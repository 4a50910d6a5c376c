#include "ops/attention/jagged_tile.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace opsmith::ops::attention {
namespace {

std::byte* as_bytes(const float* data) {
  return reinterpret_cast<std::byte*>(const_cast<float*>(data));
}

}  // namespace

JaggedTile::JaggedTile(const FloatKernels& kernels, const Sequence& sequence, const Range& queries,
                       const Range& keys)
    : kernels_(kernels), kernel_(kernels.float32), queries_(queries.count()) {
  Range* strip = strips_;
  for (int64_t first = 0; first < queries_; first += kernel_.rows, ++strip) {
    for (int64_t r = first; r < std::min(first + kernel_.rows, queries_); ++r) {
      const int64_t token = sequence.token_of(queries.first + r);
      const Range run = sequence.visibility.run_of(token).within(keys);
      const Range all = run.joined(Range{token, token + 1}.within(keys));
      seen_[r] = {};
      if (all.empty()) continue;
      const Range own{all.first - keys.first, all.end - keys.first};
      const bool has_gap = !run.empty() && run.end < all.end;
      seen_[r] = {own.first, has_gap ? run.end - keys.first : own.end - 1, own.end};
      *strip = strip->joined(own);
    }
    keys_ = std::max(keys_, strip->end);
  }
}

Range JaggedTile::queries_that_see(const Range& keys) const {
  Range found;
  const Range* strip = strips_;
  for (int64_t first = 0; first < queries_; first += kernel_.rows, ++strip) {
    if (strip->overlaps(keys)) found = found.joined({first, first + kernel_.rows});
  }
  return found.within({0, queries_});
}

// This calls the microkernel itself: a strip's work is too short to repay planning prefetches.
void JaggedTile::multiply(Tiles& tiles, int64_t columns) const {
  tiles.ahead = tiles.right;
  if (columns + kernel_.lanes <= kernel_.columns)
    return kernel_.by_vectors[divide_up(columns, kernel_.lanes) - 1](tiles);
  kernel_.by_rows[std::min(tiles.rows, kernel_.rows) - 1](tiles);
}

void JaggedTile::score(const Matrix& left, const Panels& right, float* scores) const {
  Tiles tiles{};
  tiles.left_stride = 4 * left.stride;
  tiles.steps = right.steps;
  tiles.sums_stride = 4 * scores_stride;
  for (int64_t first = 0; first < keys_; first += kernel_.columns) {
    const Range keys{first, std::min(first + kernel_.columns, keys_)};
    const Range rows = queries_that_see(keys);
    if (rows.empty()) continue;
    tiles.left = as_bytes(left.row(rows.first));
    tiles.rows = rows.count();
    tiles.right = as_bytes(right.data + first * right.steps);
    tiles.sums = as_bytes(scores + rows.first * scores_stride + first);
    multiply(tiles, keys.count());
  }
}

void JaggedTile::add_strips(const Matrix& left, int64_t rows, const Range* steps,
                            const Panels& right, const Matrix& sums) const {
  Tiles tiles{};
  tiles.left_stride = 4 * left.stride;
  tiles.sums_stride = tiles.earlier_stride = 4 * sums.stride;
  for (int64_t column = 0; column < right.columns; column += kernel_.columns) {
    const Range* strip = steps;
    for (int64_t first = 0, end = 0; first < rows; first = end) {
      const Range own = *strip;
      for (; end < rows && *strip == own; ++strip) end += kernel_.rows;
      if (own.empty()) continue;
      tiles.left = as_bytes(left.row(first) + own.first);
      tiles.rows = std::min(end, rows) - first;
      tiles.right = as_bytes(right.data + column * right.steps + own.first * kernel_.columns);
      tiles.steps = own.count();
      tiles.earlier = tiles.sums = as_bytes(sums.row(first) + column);
      multiply(tiles, right.columns - column);
    }
  }
}

void JaggedTile::add_to_queries(const float* weights, const Panels& right,
                                const Matrix& sums) const {
  add_strips({const_cast<float*>(weights), scores_stride}, queries_, strips_, right, sums);
}

void JaggedTile::add_to_keys(const float* weights, const Panels& right, const Matrix& sums,
                             float* spare) const {
  // Whole squares transpose fastest, and what lies beyond the tile is never multiplied.
  const int64_t rows = round_up(queries_, 8), columns = round_up(keys_, 8);
  kernels_.copy_block(
      transposed({as_bytes(weights), rows, columns, 4 * scores_stride, 4, DType::float32}),
      as_bytes(spare), 4 * transposed_scores_stride, rows);
  Range steps[tile_keys / 2];
  for (int64_t first = 0, strip = 0; first < keys_; first += kernel_.rows)
    steps[strip++] = queries_that_see({first, first + kernel_.rows});
  add_strips({spare, transposed_scores_stride}, keys_, steps, right, sums);
}

}  // namespace opsmith::ops::attention

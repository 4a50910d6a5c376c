#pragma once

// A block computes a square tile of the output, as 16 x 16 threads with their sums in registers.
// Slices of the operands pass through shared memory: while one is multiplied, the next is fetched.

#include "gpu/dialect.h"

#include "base/arithmetic.h"
#include "gpu/gemm/arguments.h"
#include "gpu/packets.h"
#include "gpu/threads.h"

namespace opsmith::gpu {

template <class Number, int tile>
struct TileShape {
  using Value = typename Number::Value;
  static constexpr int threads_across = 16;
  /// A thread's rows, and its columns, come in runs that are one wide load of shared memory.
  static constexpr int run = 4;
  static constexpr int runs = tile / threads_across / run;
  static constexpr int steps = sizeof(Value) > 8 ? 8 : 16;
  static constexpr int fetched = tile * steps / block_threads;

  using Run = Packet<Value, run>;
  /// One step of each of the tile's rows. The spare run spreads a row's steps over the banks.
  using Line = Run[tile / run + 1];
};

/// One thread's part in bringing an operand's slices to shared memory. Neighbouring threads read
/// neighbouring addresses, whichever way the matrix lies.
template <class Number, int tile>
class SliceFetcher {
  using Shape = TileShape<Number, tile>;

 public:
  OPSMITH_DEVICE SliceFetcher(const Matrices& matrices, int64_t number, int64_t first_row,
                              int64_t rows)
      : matrices_(matrices),
        along_rows_(matrices.row_stride == 1 && matrices.column_stride != 1),
        rows_(static_cast<int>(rows - first_row < tile ? rows - first_row : tile)),
        element_(number * matrices.batch_stride + first_row * matrices.row_stride +
                 distance(first_row_here(), first_step_here())) {}

  /// The next slice, from which on `left` columns remain.
  OPSMITH_DEVICE void fetch(int64_t left) {
    constexpr int slice_depth = Shape::steps * Number::depth;
    const int columns = static_cast<int>(left < slice_depth ? left : slice_depth);
    int64_t element = element_;
#pragma unroll
    for (int i = 0; i < Shape::fetched; ++i, element += distance(row_gap(), step_gap())) {
      const int here = columns - (first_step_here() + i * step_gap()) * Number::depth;
      held_[i] = first_row_here() + i * row_gap() < rows_ && here > 0
                     ? Number::read(matrices_, element, here)
                     : typename Shape::Value{};
    }
    element_ += distance(0, Shape::steps);
  }

  OPSMITH_DEVICE void store(typename Shape::Line* slice) const {
    constexpr int line = tile + Shape::run;
    auto* to =
        reinterpret_cast<typename Shape::Value*>(slice[first_step_here()]) + first_row_here();
#pragma unroll
    for (int i = 0; i < Shape::fetched; ++i, to += step_gap() * line + row_gap()) *to = held_[i];
  }

 private:
  OPSMITH_DEVICE int first_row_here() const {
    return along_rows_ ? threadIdx.x % tile : threadIdx.x / Shape::steps;
  }
  OPSMITH_DEVICE int first_step_here() const {
    return along_rows_ ? threadIdx.x / tile : threadIdx.x % Shape::steps;
  }
  OPSMITH_DEVICE int row_gap() const { return along_rows_ ? 0 : block_threads / Shape::steps; }
  OPSMITH_DEVICE int step_gap() const { return along_rows_ ? block_threads / tile : 0; }
  OPSMITH_DEVICE int64_t distance(int64_t rows, int64_t steps) const {
    return rows * matrices_.row_stride + steps * Number::depth * matrices_.column_stride;
  }

  const Matrices& matrices_;
  bool along_rows_;
  int rows_;
  int64_t element_;
  typename Shape::Value held_[Shape::fetched];
};

template <class Number, int tile>
class TileSums {
  using Shape = TileShape<Number, tile>;
  using Run = typename Shape::Run;
  static constexpr int side = Shape::runs * Shape::run;

 public:
  OPSMITH_DEVICE void add(const typename Shape::Line* a, const typename Shape::Line* b) {
#pragma unroll 4
    for (int step = 0; step < Shape::steps; ++step) {
      Run left[Shape::runs];
      Run right[Shape::runs];
#pragma unroll
      for (int r = 0; r < Shape::runs; ++r) {
        left[r] = a[step][run_of(down(), r)];
        right[r] = b[step][run_of(across(), r)];
      }
#pragma unroll
      for (int i = 0; i < side; ++i) {
#pragma unroll
        for (int j = 0; j < side; ++j) {
          sums_[i][j] = Number::add_product(sums_[i][j], left[i / Shape::run][i % Shape::run],
                                            right[j / Shape::run][j % Shape::run]);
        }
      }
    }
  }

  /// Goes through 16 lines of shared memory, so that neighbouring threads write neighbours.
  OPSMITH_DEVICE void finish(const Multiply& task, int64_t number, int64_t first_row,
                             int64_t first_column, typename Shape::Line* lines) const {
    const int place = thread_in_block() % tile;
    const int64_t column = first_column + place;
#pragma unroll
    for (int i = 0; i < side; ++i) {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < side; ++j) {
        lines[down()][run_of(across(), j / Shape::run)][j % Shape::run] = sums_[i][j];
      }
      __syncthreads();
#pragma unroll 1
      for (int line = thread_in_block() / tile; line < Shape::threads_across;
           line += block_threads / tile) {
        const int64_t row = first_row + place_of(line, i);
        if (row >= task.m || column >= task.n) continue;
        const auto in = [&](const Matrices& m) {
          return number * m.batch_stride + row * m.row_stride + column * m.column_stride;
        };
        Number::finish(task, lines[line][place / Shape::run][place % Shape::run], in(task.c),
                       in(task.d));
      }
    }
    __syncthreads();
  }

 private:
  OPSMITH_DEVICE static int down() { return threadIdx.x / Shape::threads_across; }
  OPSMITH_DEVICE static int across() { return threadIdx.x % Shape::threads_across; }
  OPSMITH_DEVICE static int run_of(int thread, int r) { return r * Shape::threads_across + thread; }
  OPSMITH_DEVICE static int place_of(int thread, int i) {
    return run_of(thread, i / Shape::run) * Shape::run + i % Shape::run;
  }

  typename Shape::Value sums_[side][side] = {};
};

template <class Number, int tile>
OPSMITH_DEVICE void multiply(const Multiply& task) {
  using Shape = TileShape<Number, tile>;
  __shared__ typename Shape::Line a_lines[2 * Shape::steps];
  __shared__ typename Shape::Line b_lines[2 * Shape::steps];
  constexpr int slice_depth = Shape::steps * Number::depth;
  const int64_t tiles_across = divide_up(task.n, tile);

  for_each_by_layer(task.batch, [&](int64_t number) {
    for_each_by_block(divide_up(task.m, tile) * tiles_across, [&](int64_t place) {
      const int64_t row = place / tiles_across * tile;
      const int64_t column = place % tiles_across * tile;
      SliceFetcher<Number, tile> a(task.a, number, row, task.m);
      SliceFetcher<Number, tile> b(task.b, number, column, task.n);
      TileSums<Number, tile> sums;
      a.fetch(task.k);
      b.fetch(task.k);
      int slice = 0;
      for (int64_t left = task.k; left > 0; slice ^= Shape::steps) {
        a.store(a_lines + slice);
        b.store(b_lines + slice);
        __syncthreads();
        left -= slice_depth;
        a.fetch(left);
        b.fetch(left);
        sums.add(a_lines + slice, b_lines + slice);
      }
      sums.finish(task, number, row, column, a_lines);
    });
  });
}

}  // namespace opsmith::gpu

#pragma once

// Finishing a tile. Its sums go through shared memory, because a thread holds only pairs of
// neighbours, and a warp should write whole lines of `d`.

#include "gpu/dialect.h"

#include "gpu/gemm/numbers.h"
#include "gpu/tensor_gemm/arguments.h"
#include "gpu/threads.h"

namespace opsmith::gpu {

template <class Number, int tile_columns>
class TileOutput {
  static constexpr int run = finished_run;
  using Run = Packet<typename Number::Value, run>;
  /// The spare columns put the pairs of four rows in different banks.
  static constexpr int line = tile_columns + 8;
  static constexpr int threads_across = tile_columns / run;
  static constexpr int rows_at_once = block_threads / threads_across;
  static_assert(tensor_tile_rows * line * 4 <= shared_bytes_for(tile_columns));

 public:
  OPSMITH_DEVICE TileOutput(const Multiply& task, std::byte* shared, int64_t number,
                            int64_t first_row, int64_t first_column)
      : task_(task),
        sums_(reinterpret_cast<uint32_t*>(shared)),
        number_(number),
        first_row_(first_row),
        first_column_(first_column) {}

  OPSMITH_DEVICE void put_pair(int row, int column, const uint32_t* pair) const {
    *reinterpret_cast<Packet<uint32_t, 2>*>(&sums_[row * line + column]) = {{pair[0], pair[1]}};
  }

  /// Follows a barrier after the last `put_pair`.
  OPSMITH_DEVICE void write(bool in_packets) const {
    const int column = threadIdx.x % threads_across * run;
    const int64_t columns = task_.n - first_column_ - column;
    const int rows = static_cast<int>(task_.m - first_row_ < tensor_tile_rows ? task_.m - first_row_
                                                                              : tensor_tile_rows);
    if (in_packets && columns >= run) return write_runs(rows, column);
#pragma unroll 1
    for (int row = threadIdx.x / threads_across; row < rows; row += rows_at_once) {
#pragma unroll 1
      for (int i = 0; i < run && i < columns; ++i) {
        Number::finish(task_, run_at(row, column)[i], element_in(task_.c, row, column + i),
                       element_in(task_.d, row, column + i));
      }
    }
  }

 private:
  OPSMITH_DEVICE const Run& run_at(int row, int column) const {
    return *reinterpret_cast<const Run*>(&sums_[row * line + column]);
  }
  OPSMITH_DEVICE int64_t element_in(const Matrices& matrices, int row, int column) const {
    return number_ * matrices.batch_stride + (first_row_ + row) * matrices.row_stride +
           (first_column_ + column) * matrices.column_stride;
  }

  OPSMITH_DEVICE void write_runs(int rows, int column) const {
    // `c` may be `d`, so the compiler would not start a load before the last store by itself.
    constexpr int ahead = 4;
#pragma unroll 1
    for (int first = threadIdx.x / threads_across; first < rows; first += ahead * rows_at_once) {
      Run addends[ahead] = {};
      if (task_.c.data != nullptr) {
#pragma unroll
        for (int i = 0; i < ahead; ++i) {
          const int row = first + i * rows_at_once;
          if (row < rows) addends[i] = Number::read_run(task_.c, element_in(task_.c, row, column));
        }
      }
#pragma unroll
      for (int i = 0; i < ahead; ++i) {
        const int row = first + i * rows_at_once;
        if (row >= rows) break;
        Number::finish_run(task_, run_at(row, column), addends[i],
                           element_in(task_.d, row, column));
      }
    }
  }

  const Multiply& task_;
  uint32_t* sums_;
  int64_t number_;
  int64_t first_row_;
  int64_t first_column_;
};

}  // namespace opsmith::gpu

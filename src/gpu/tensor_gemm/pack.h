#pragma once

// Packing an operand that the tensor cores' copies cannot read where it lies. Each square goes
// through shared memory, so that both the reads and the writes are of neighbouring addresses.

#include "gpu/dialect.h"

#include "base/arithmetic.h"
#include "gpu/gemm/numbers.h"
#include "gpu/tensor_gemm/arguments.h"
#include "gpu/threads.h"

namespace opsmith::gpu {

template <class Unit>
OPSMITH_DEVICE void pack_square(const PackOperand& task, int64_t number, int64_t first_row,
                                int64_t first_column) {
  constexpr int per_word = sizeof(uint32_t) / sizeof(Unit);
  constexpr int row_words = packed_tile / per_word;
  constexpr int lines_at_once = block_threads / packed_tile;
  // The spare word spreads a column over the banks.
  __shared__ Packet<Unit, per_word> square[packed_tile][row_words + 1];
  const auto element_in = [&](const Matrices& matrices, int row, int column) {
    return number * matrices.batch_stride + (first_row + row) * matrices.row_stride +
           (first_column + column) * matrices.column_stride;
  };
  const auto inside = [&](int row, int column) {
    return first_row + row < task.rows && first_column + column < task.columns;
  };

  const bool by_columns = task.from.row_stride < task.from.column_stride;
  const auto for_each_element = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < packed_tile / lines_at_once; ++i) {
      const int along = threadIdx.x % packed_tile;
      const int line = threadIdx.x / packed_tile + i * lines_at_once;
      visit(i, by_columns ? along : line, by_columns ? line : along);
    }
  };
  Unit held[packed_tile / lines_at_once];
  for_each_element([&](int i, int row, int column) {
    held[i] = inside(row, column) ? element_of<Unit>(task.from, element_in(task.from, row, column))
                                  : Unit{};
  });
  for_each_element([&](int i, int row, int column) {
    square[row][column / per_word][column % per_word] = held[i];
  });
  __syncthreads();
  // The rows of `to` are padded, so a word may reach past the last column.
  for (int word = thread_in_block(); word < packed_tile * row_words; word += block_threads) {
    const int row = word / row_words, column = word % row_words * per_word;
    if (!inside(row, column)) continue;
    auto* to = &element_of<Unit>(task.to, element_in(task.to, row, column));
    *reinterpret_cast<Packet<Unit, per_word>*>(to) = square[row][word % row_words];
  }
  __syncthreads();
}

template <class Unit>
OPSMITH_DEVICE void pack(const PackOperand& task) {
  const int64_t across = divide_up(task.columns, packed_tile);
  for_each_by_layer(task.batch, [&](int64_t number) {
    for_each_by_block(divide_up(task.rows, packed_tile) * across, [&](int64_t square) {
      pack_square<Unit>(task, number, square / across * packed_tile, square % across * packed_tile);
    });
  });
}

}  // namespace opsmith::gpu

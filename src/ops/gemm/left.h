#pragma once

// The left operand of a product: a source of rows, and their conversion to a microkernel's words.

#include <cstdint>
#include <memory>

#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

/// Rows of one type. They lie in a matrix, or are gathered or decoded on demand.
class RowSource {
 public:
  RowSource(DType element, int64_t most_columns) : dtype(element), width(most_columns) {}
  virtual ~RowSource() = default;

  /// The matrix that holds the rows, if there is one.
  virtual const Array* matrix() const { return nullptr; }
  /// Returns the block's rows: in the matrix, or else written to `buffer`, `stride` bytes apart.
  virtual Block fetch(const Frame& frame, const LeftBlock& block, std::byte* buffer,
                      int64_t stride) const = 0;
  /// For codes: which scale and zero point a row has, and how many rows from it on share them.
  struct Entry {
    int64_t number;
    int64_t rows;
  };
  virtual Entry entry_of(int64_t /*part*/, int64_t /*row*/) const { return {0, INT64_MAX}; }

  const DType dtype;
  const int64_t width;  ///< The most elements that a row has.
};

/// A matrix with any strides, or a batch of them.
class MatrixSource final : public RowSource {
 public:
  /// The product begins at `first_row`. Each `rows_per_entry` rows of codes share a quantization.
  explicit MatrixSource(const Array& matrix, int64_t first_row = 0,
                        int64_t rows_per_entry = INT64_MAX)
      : RowSource(matrix.dtype(), matrix.size(matrix.rank() - 1)),
        matrix_(matrix),
        first_row_(first_row),
        rows_per_entry_(rows_per_entry) {}

  const Array* matrix() const override { return &matrix_; }
  Block fetch(const Frame& frame, const LeftBlock& block, std::byte* buffer,
              int64_t stride) const override;
  Entry entry_of(int64_t /*part*/, int64_t row) const override {
    return {(first_row_ + row) / rows_per_entry_,
            rows_per_entry_ - (first_row_ + row) % rows_per_entry_};
  }

 private:
  Array matrix_;
  int64_t first_row_;
  int64_t rows_per_entry_;
};

/// Matrix `batch` of an array that is a matrix or a batch of them.
Block block_of(const Frame& frame, const Array& array, int64_t batch);

/// For a float product. With a bfloat16 microkernel, a matrix's rows must be contiguous. Zeros
/// follow each row, up to a multiple of `padding` elements.
std::shared_ptr<const Left> float_left(Isa isa, const Product& product,
                                       std::shared_ptr<const RowSource> source,
                                       int64_t padding = 1);

/// What left codes stand for: (code - zero point) * scale. Floats have none, and get their own.
struct CodeMeaning {
  int32_t zero_point = 0;
  Array zero_points{};  ///< int32, contiguous. If they are present, they replace `zero_point`.
  Array scales{};       ///< Contiguous, or absent for 1.
};

/// What an integer product needs of its left rows.
struct IntegerNeeds {
  Words words;
  int64_t run = 0;      ///< If this is not zero, the rows' sums over runs of so many k.
  bool totals = false;  ///< The rows' whole sums.
  /// Whether those are of the codes less their zero point, which the column sums then leave out.
  bool centres_totals = false;
  bool zero_points = false;
  bool scales = false;
};

/// What a code gains when it becomes a left word, and so does its zero point. Floats become int8.
int32_t shift_in_words(DType dtype, Words words);

/// For an integer product. The rows of a matrix must be contiguous, and are int8, uint8, or floats,
/// which are quantized one by one.
std::shared_ptr<const Left> integer_left(Isa isa, const Product& product,
                                         std::shared_ptr<const RowSource> source,
                                         const CodeMeaning& meaning, const IntegerNeeds& needs);

}  // namespace opsmith::ops::gemm

#include "ops/gemm/left.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/prefetch.h"
#include "ops/formats/dynamic.h"
#include "ops/formats/scaled_matrix.h"
#include "runtime/caches.h"

namespace opsmith::ops::gemm {
namespace {

// Rows that pass through a buffer do so this many at a time, while it is in the first-level cache.
// It is also enough for whole squares of a matrix that has to be transposed.
constexpr int64_t rows_together = 16;

/// Long rows start on a cache line, and never lie a power of two apart, or they would evict each
/// other. Short ones have no gaps, so that many can be converted as one.
int64_t stride_for(int64_t row_bytes) {
  if (row_bytes <= 4 * cache_line) return row_bytes;
  const int64_t lines = divide_up(row_bytes, cache_line);
  return (lines % 8 == 0 ? lines + 1 : lines) * cache_line;
}

/// Whether a matrix's rows, which need no conversion, are better read where they are.
bool reads_in_place(const Product& product, const RowSource& source) {
  const Array* matrix = source.matrix();
  if (matrix == nullptr || !matrix->contiguous(matrix->rank() - 1)) return false;
  const int64_t stride = matrix->byte_stride(matrix->rank() - 2);
  const bool compact =
      std::min<int64_t>(product.rows, 256) * std::abs(stride) <= cache_sizes().second / 2;
  // Rows far apart evict each other, which matters only if several panels pass over them.
  return compact || product.columns <= 2 * product.kernel->columns;
}

LeftBlock part_of(LeftBlock block, int64_t first, int64_t most) {
  block.first_row += first;
  block.rows = std::min(most, block.rows - first);
  return block;
}

class FloatLeft final : public Left {
 public:
  FloatLeft(Isa isa, const Product& product, std::shared_ptr<const RowSource> source,
            int64_t padding)
      : kernels_(float_kernels(isa)),
        source_(std::move(source)),
        halves_(product.kernel->words == Words::bfloat16_pairs),
        converts_(size_of(source_->dtype) == 2 && !halves_),
        element_bytes_(converts_ ? 4 : size_of(source_->dtype)),
        padding_(halves_ ? 2 : padding),
        in_place_(!converts_ && source_->width % padding_ == 0 &&
                  reads_in_place(product, *source_)),
        stride_(stride_for(round_up(source_->width, padding_) * element_bytes_)),
        buffer_stride_(converts_ && source_->matrix() == nullptr ? 2 * source_->width : 0) {}

  int64_t bytes(int64_t rows) const override {
    return in_place_ ? 0 : rows * stride_ + rows_together * buffer_stride_;
  }

  LeftRows pack(const Frame& frame, const LeftBlock& block, std::byte* memory) const override {
    if (in_place_) {
      const Block rows = source_->fetch(frame, block, nullptr, 0);
      return {rows.data, rows.row_stride};
    }
    const bool direct = source_->matrix() == nullptr && !converts_;
    const int64_t together = direct ? block.rows : rows_together;
    for (int64_t first = 0; first < block.rows; first += together) {
      std::byte* to = memory + first * stride_;
      const Block rows = source_->fetch(frame, part_of(block, first, together),
                                        direct ? to : memory + block.rows * stride_,
                                        direct ? stride_ : buffer_stride_);
      if (!halves_ && !direct) kernels_.copy_block(rows, to, stride_, rows.columns);
      for (int64_t r = 0; halves_ && !direct && r < rows.rows; ++r)
        std::memcpy(to + r * stride_, rows.data + r * rows.row_stride, 2 * rows.columns);
      const int64_t zeros = round_up(rows.columns, padding_) - rows.columns;
      for (int64_t r = 0; zeros > 0 && r < rows.rows; ++r)
        std::memset(to + r * stride_ + rows.columns * element_bytes_, 0, zeros * element_bytes_);
    }
    return {memory, stride_};
  }

 private:
  const FloatKernels& kernels_;
  std::shared_ptr<const RowSource> source_;
  bool halves_;    ///< The microkernel reads bfloat16 as it is.
  bool converts_;  ///< From 16 bits to float32.
  int64_t element_bytes_;
  int64_t padding_;
  bool in_place_;
  int64_t stride_;
  int64_t buffer_stride_;
};

class IntegerLeft final : public Left {
 public:
  IntegerLeft(Isa isa, const Product& product, std::shared_ptr<const RowSource> source,
              const CodeMeaning& meaning, const IntegerNeeds& needs)
      : kernels_(integer_kernels(isa)),
        formats_(format_kernels(isa)),
        source_(std::move(source)),
        meaning_(meaning),
        needs_(needs),
        quantizes_(is_kernel_float(source_->dtype)),
        halves_(needs.words == Words::halves),
        sums_(needs.run > 0 || needs.totals),
        shift_(shift_in_words(source_->dtype, needs.words)),
        is_signed_(source_->dtype != DType::uint8),
        padded_(round_up(source_->width, 8)),
        in_place_(!quantizes_ && !halves_ && shift_ == 0 && padded_ == source_->width &&
                  reads_in_place(product, *source_)),
        stride_(in_place_ ? 0 : stride_for(padded_ * (halves_ ? 2 : 1))),
        runs_(needs.run > 0 ? divide_up(padded_, needs.run) : 0) {}

  int64_t bytes(int64_t rows) const override {
    return rows * (stride_ + 4 * (runs_ + 3)) + (halves_ ? rows_together * padded_ : 0);
  }

  LeftRows pack(const Frame& frame, const LeftBlock& block, std::byte* memory) const override {
    auto* scales = reinterpret_cast<float*>(memory + block.rows * stride_);
    auto* zero_points = reinterpret_cast<int32_t*>(scales + block.rows);
    int32_t* totals = zero_points + block.rows;
    auto* run_totals = reinterpret_cast<float*>(totals + block.rows);
    auto* buffer = reinterpret_cast<std::byte*>(run_totals + block.rows * runs_);
    LeftRows packed{memory,
                    stride_,
                    runs_ > 0 ? run_totals : nullptr,
                    runs_,
                    {zero_points, totals, scales, nullptr}};
    if (!quantizes_) describe_codes(frame, block, scales, zero_points);

    // Bytes are made where they belong. Halves are widened from bytes in the buffer.
    const Words bytes_form = !halves_     ? needs_.words
                             : is_signed_ ? Words::signed_bytes
                                          : Words::unsigned_bytes;
    const bool signed_form = bytes_form == Words::signed_bytes;
    const int64_t together = halves_ ? rows_together : block.rows;
    const int64_t bytes_stride = halves_ ? padded_ : stride_;
    for (int64_t first = 0; first < block.rows; first += together) {
      std::byte* const words = memory + first * stride_;
      std::byte* const bytes = halves_ ? buffer : words;
      const Block rows =
          source_->fetch(frame, part_of(block, first, together), bytes, bytes_stride);
      if (in_place_) {
        packed.data = rows.data;
        packed.stride = rows.row_stride;
        if (!sums_) break;
      }
      if (converts_as_one(rows)) {
        kernels_.arrange_left(rows.data, rows.rows * padded_, is_signed_, needs_.words, words);
        continue;
      }
      if (quantizes_) {
        measure_rows(formats_, rows.data, rows.row_stride, rows.dtype, rows.rows, rows.columns,
                     [&](int64_t r, const DynamicQuantization& chosen) {
                       std::byte* const own = bytes + r * bytes_stride;
                       formats_.encode_bytes(rows.data + r * rows.row_stride, rows.dtype,
                                             rows.columns, chosen, signed_form ? 0 : 128, own);
                       std::fill(own + rows.columns, own + padded_, std::byte{0});
                       scales[first + r] = chosen.scale;
                       zero_points[first + r] = chosen.zero_point + shift_;
                     });
      }
      for (int64_t r = 0, row = first; r < rows.rows; ++r, ++row) {
        const std::byte* codes = rows.data + r * rows.row_stride;
        std::byte* const own = bytes + r * bytes_stride;
        if (quantizes_) {
          codes = own;
        } else if (!in_place_ && (!halves_ || sums_)) {
          kernels_.arrange_left(codes, rows.columns, is_signed_, bytes_form, own);
          codes = own;
        }
        if (sums_) {
          totals[row] = kernels_.sum_runs(codes, round_up(rows.columns, 8), signed_form,
                                          runs_ > 0 ? needs_.run : 256,
                                          runs_ > 0 ? run_totals + row * runs_ : nullptr);
          if (needs_.centres_totals)
            totals[row] -= static_cast<int32_t>(rows.columns) * zero_points[row];
        }
        if (halves_)
          kernels_.arrange_left(codes, rows.columns, is_signed_, Words::halves,
                                words + r * stride_);
      }
    }
    return packed;
  }

 private:
  /// Rows with no gaps are converted in one call. The padding of gathered rows then holds anything,
  /// but gathering is for 8-bit weights, whose padding is zero.
  bool converts_as_one(const Block& rows) const {
    return !quantizes_ && !sums_ && rows.row_stride == padded_ &&
           stride_ == padded_ * (halves_ ? 2 : 1) &&
           (source_->matrix() == nullptr || rows.columns == padded_);
  }

  void describe_codes(const Frame& frame, const LeftBlock& block, float* scales,
                      int32_t* zero_points) const {
    if (!needs_.scales && !needs_.zero_points && !needs_.totals) return;
    for (int64_t row = 0; row < block.rows;) {
      const auto [number, sharing] = source_->entry_of(block.part, block.first_row + row);
      const int64_t count = std::min(sharing, block.rows - row);
      const Array& given = meaning_.scales;
      if (needs_.scales)
        std::fill_n(scales + row, count, scale_value(frame.at(given.place), given.dtype(), number));
      const int32_t zero = meaning_.zero_points.present()
                               ? frame.at<int32_t>(meaning_.zero_points.place)[number]
                               : meaning_.zero_point;
      std::fill_n(zero_points + row, count, zero + shift_);
      row += count;
    }
  }

  const IntegerKernels& kernels_;
  const FormatKernels& formats_;
  std::shared_ptr<const RowSource> source_;
  CodeMeaning meaning_;
  IntegerNeeds needs_;
  bool quantizes_, halves_, sums_;
  int32_t shift_;
  bool is_signed_;  ///< Whether the codes are int8, as quantized floats are too.
  int64_t padded_;
  bool in_place_;
  int64_t stride_;
  int64_t runs_;
};

}  // namespace

Block block_of(const Frame& frame, const Array& array, int64_t batch) {
  const int rows = array.rank() - 2;
  const int64_t offset = rows == 1 && array.size(0) > 1 ? batch * array.byte_stride(0) : 0;
  return {frame.at(array.place + offset), array.size(rows),
          array.size(rows + 1),           array.byte_stride(rows),
          array.byte_stride(rows + 1),    array.dtype()};
}

Block MatrixSource::fetch(const Frame& frame, const LeftBlock& block, std::byte* /*buffer*/,
                          int64_t /*stride*/) const {
  Block rows = block_of(frame, matrix_, block.batch);
  if (rows.columns > 0) rows.data += (first_row_ + block.first_row) * rows.row_stride;
  rows.rows = block.rows;
  return rows;
}

int32_t shift_in_words(DType dtype, Words words) {
  if (dtype == DType::uint8) return words == Words::signed_bytes ? -128 : 0;
  return words == Words::unsigned_bytes ? 128 : 0;
}

std::shared_ptr<const Left> float_left(Isa isa, const Product& product,
                                       std::shared_ptr<const RowSource> source, int64_t padding) {
  return std::make_shared<FloatLeft>(isa, product, std::move(source), padding);
}

std::shared_ptr<const Left> integer_left(Isa isa, const Product& product,
                                         std::shared_ptr<const RowSource> source,
                                         const CodeMeaning& meaning, const IntegerNeeds& needs) {
  return std::make_shared<IntegerLeft>(isa, product, std::move(source), meaning, needs);
}

}  // namespace opsmith::ops::gemm

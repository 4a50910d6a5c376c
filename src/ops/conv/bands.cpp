#include "ops/conv/bands.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "kernels/formats/kernels.h"

namespace opsmith::ops::conv {

Epilogue Pass::epilogue_at(int64_t image, int64_t row, int64_t column) const {
  const int64_t pixel =
      (image * out.size(1) + rows.first_output + row * rows.output_step) * out.size(2) +
      columns.first_output + column * columns.output_step;
  Epilogue moved = epilogue;
  for (Rows* pixels : {&moved.out, &moved.addend}) {
    if (pixels->data != nullptr) pixels->data = pixels->at(pixel);
    pixels->stride *= columns.output_step;
  }
  if (scales != nullptr) moved.alpha[0] = scales[image];
  return moved;
}

Bands::Bands(const Pass& pass, Isa isa, Words words, bool pads, int64_t pixels, int64_t room)
    : pass_(pass),
      isa_(isa),
      words_(words),
      staged_(pass.x.dtype() != DType::float32 ||
              (pads && !(pass.rows.stays_inside() && pass.columns.stays_inside()))),
      rows_(std::clamp<int64_t>(pixels / pass.columns.outputs, 1, pass.rows.outputs)),
      columns_(std::clamp<int64_t>(pixels, 1, pass.columns.outputs)) {
  while (staged_bytes() > room && most_pixels() > 1) {
    int64_t& side = rows_ > 1 ? rows_ : columns_;
    side = side * 3 / 4;
  }
  down_ = divide_up(pass.rows.outputs, rows_);
  across_ = divide_up(pass.columns.outputs, columns_);
  rows_ = divide_up(pass.rows.outputs, down_);
  columns_ = std::min(round_up(divide_up(pass.columns.outputs, across_), most_tile_rows), columns_);
  across_ = divide_up(pass.columns.outputs, columns_);
}

Band Bands::operator[](int64_t number) const {
  const int64_t row = number / across_ % down_ * rows_;
  const int64_t column = number % across_ * columns_;
  return {number / (across_ * down_), row, std::min(rows_, pass_.rows.outputs - row), column,
          std::min(columns_, pass_.columns.outputs - column)};
}

std::span<const std::byte> Bands::input_of(int64_t number) const {
  const ConstView& x = pass_.x;
  const Band band = (*this)[std::min(number, count() - 1)];
  const auto at = [&](int64_t rows, int64_t columns) {
    const int64_t row = std::clamp<int64_t>(pass_.rows.start(band.row) + rows, 0, x.size(1) - 1);
    const int64_t column =
        std::clamp<int64_t>(pass_.columns.start(band.column) + columns, 0, x.size(2));
    return x.as<std::byte>() +
           ((band.image * x.size(1) + row) * x.size(2) + column) * x.size(3) * size_of(x.dtype());
  };
  return {at(0, 0),
          std::max(at(0, 0), at(pass_.rows.span(band.rows) - 1, pass_.columns.span(band.columns)))};
}

void Bands::stage_row(const Band& band, int64_t input_row, std::byte* to) const {
  const ConstView& x = pass_.x;
  const int64_t start = pass_.columns.start(band.column);
  const int64_t span = pass_.columns.span(band.columns);
  const int64_t first = std::clamp<int64_t>(-start, 0, span);
  const int64_t last = below(input_row, pass_.rows.inputs)
                           ? std::clamp(pass_.columns.inputs - start, first, span)
                           : first;
  const int flip = gemm_kernels(isa_).quads == simd::Quads::all_signed ? 0x80 : 0;
  const int padding = words_ == Words::quads ? pass_.unsigned_zero(band.image) ^ flip : 0;
  std::memset(to, padding, first * pixel_bytes());
  std::memset(to + last * pixel_bytes(), padding, (span - last) * pixel_bytes());
  if (first == last) return;
  const int64_t pixel = (band.image * x.size(1) + input_row) * x.size(2) + start + first;
  const uint8_t* from = x.as<uint8_t>() + pixel * x.size(3) * size_of(x.dtype());
  const int64_t count = (last - first) * x.size(3);
  to += first * pixel_bytes();
  if (pass_.integers()) {
    indirect_kernels(isa_).arrange_codes(words_, from, count, x.dtype() == DType::int8 ? 0x80 : 0,
                                         pass_.unsigned_zero(band.image), to);
  } else {
    format_kernels(isa_).convert(from, x.dtype(), count, to, DType::float32);
  }
}

const std::byte* Bands::open(const Band& band, std::byte* buffer) const {
  const Axis& rows = pass_.rows;
  if (rows.taps == 0 || pass_.columns.taps == 0) return buffer;
  if (!staged_) {
    return pass_.x.as<std::byte>() +
           (band.image * rows.inputs + rows.start(band.row)) * row_bytes() +
           pass_.columns.start(band.column) * pixel_bytes();
  }
  for (int64_t tap = 0; tap < rows.taps; ++tap) {
    for (int64_t r = 0; r < band.rows; ++r) {
      // An earlier tap of a later output may have brought this row already.
      const int64_t period = rows.stride / std::gcd(rows.stride, pitch());
      if (tap >= period && r + period * pitch() / rows.stride < band.rows) continue;
      stage_row(band, rows.start(band.row + r) + tap * rows.dilation,
                buffer + (r * rows.stride + tap * pitch()) * row_bytes());
    }
  }
  return buffer;
}

}  // namespace opsmith::ops::conv

#pragma once

// Packing parts of matrices that have any strides.

#include <cstdint>

#include "base/unaligned.h"
#include "kernels/gemm/panel.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

struct ComplexDouble {
  double parts[2];
};

/// Copies what whole squares did not: all but the first `rows` x `columns`.
template <class From, class To>
OPSMITH_INLINE void copy_rest(const Block& from, int64_t rows, int64_t columns, std::byte* to,
                              int64_t stride) {
  for (int64_t r = columns == from.columns ? rows : 0; r < from.rows; ++r) {
    for (int64_t c = r < rows ? columns : 0; c < from.columns; ++c) {
      const auto value =
          read_unaligned<From>(from.data + r * from.row_stride + c * from.column_stride);
      if constexpr (sizeof(From) == 2) {
        write_unaligned(to + r * stride + c * sizeof(To), to_float(value));
      } else {
        write_unaligned(to + r * stride + c * sizeof(To), value);
      }
    }
  }
}

// `F` is V or its doubles.
template <class F, int vectors, class From, class To>
void copy_elements(const Block from, std::byte* to, int64_t stride) {
  int64_t rows = 0;
  int64_t columns = 0;
  const auto source = [&](int64_t r, int64_t c) OPSMITH_INLINE_LAMBDA {
    return reinterpret_cast<const From*>(from.data + r * from.row_stride + c * from.column_stride);
  };
  const auto target = [&](int64_t r, int64_t c) OPSMITH_INLINE_LAMBDA {
    return reinterpret_cast<To*>(to + r * stride) + c;
  };
  if (from.column_stride == sizeof(From)) {
    rows = from.rows;
    columns = from.columns / F::lanes() * F::lanes();
    const auto copy_rows = [&](int64_t width) OPSMITH_INLINE_LAMBDA {
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < width; c += F::lanes())
          F::store(target(r, c), F::load(source(r, 0) + c));
      }
    };
    // A whole panel's rows are so short that the inner loop has to be unrolled.
    columns == vectors* F::lanes() ? copy_rows(vectors * F::lanes()) : copy_rows(columns);
  } else if (from.row_stride == sizeof(From) && from.column_stride % sizeof(From) == 0) {
    constexpr int64_t side = F::square_side;
    rows = from.rows / side * side;
    columns = from.columns / side * side;
    const int64_t from_stride = from.column_stride / static_cast<int64_t>(sizeof(From));
    for (int64_t c = 0; c < columns; c += side) {
      for (int64_t r = 0; r < rows; r += side) {
        F::transpose_square(source(r, c), from_stride, target(r, c),
                            stride / static_cast<int64_t>(sizeof(To)));
      }
    }
  }
  copy_rest<From, To>(from, rows, columns, to, stride);
}

template <class V>
void copy_block(const Block& from, std::byte* to, int64_t stride, int64_t columns) {
  int64_t size = sizeof(float);
  if (from.dtype == DType::complex128) {
    size = sizeof(ComplexDouble);
    const Block pairs{from.data,       from.rows, 2 * from.columns,
                      from.row_stride, size / 2,  DType::float64};
    from.column_stride == size
        ? copy_elements<typename V::Doubles, panel_vectors<V>, double, double>(pairs, to, stride)
        : copy_rest<ComplexDouble, ComplexDouble>(Block(from), 0, 0, to, stride);
  } else if (from.dtype == DType::float64 || from.dtype == DType::complex64) {
    size = sizeof(double);
    copy_elements<typename V::Doubles, panel_vectors<V>, double, double>(from, to, stride);
  } else {
    with_float_type(from.dtype == DType::int32 ? DType::float32 : from.dtype,
                    [&]<class From>(From) {
                      copy_elements<V, panel_vectors<V>, From, float>(from, to, stride);
                    });
  }
  for (int64_t r = 0; r < from.rows && columns > from.columns; ++r) {
    __builtin_memset(to + r * stride + from.columns * size, 0, (columns - from.columns) * size);
  }
}

template <class V>
void complete_complex_panel(DType dtype, std::byte* panel, int64_t count, bool conjugate_left,
                            bool conjugate) {
  const auto complete = [=]<class T>(T* rows, int64_t width) OPSMITH_INLINE_LAMBDA {
    const T sign = conjugate_left ? -1 : 1;
    for (int64_t i = 1; conjugate && i < 2 * count * width; i += 2) rows[i] = -rows[i];
    for (int64_t r = 0; r < count; ++r) {
      const T* __restrict row = rows + 2 * r * width;
      T* __restrict next = rows + (2 * r + 1) * width;
      for (int64_t i = 0; i < width; i += 2) {
        next[i] = row[i + 1] * -sign;
        next[i + 1] = row[i] * sign;
      }
    }
  };
  if (dtype == DType::complex64)
    return complete(reinterpret_cast<float*>(panel), panel_columns<V>());
  complete(reinterpret_cast<double*>(panel), panel_vectors<V> * V::Doubles::lanes());
}

template <class V>
void gather_bytes(const Block& given, uint32_t* words) {
  const Block from = given;
  constexpr int64_t width = panel_columns<V>();
  const auto* bytes = reinterpret_cast<const uint8_t*>(from.data);
  int64_t done = 0;
  if (from.row_stride == 1 && from.column_stride % 4 == 0) {
    done = from.rows / 4;
    copy_block<V>({from.data, done, from.columns, 4, from.column_stride, DType::int32},
                  reinterpret_cast<std::byte*>(words), 4 * width, width);
  } else if (from.column_stride == 1 && from.columns == width) {
    for (; done < from.rows / 4; ++done) {
      for (int64_t c = 0; c < width; c += V::lanes()) {
        auto word = V::splat_bits(0);
        simd::unrolled<4>([&](auto k) OPSMITH_INLINE_LAMBDA {
          word = V::bit_or(word, V::shift_left(V::template load_codes<8>(
                                                   bytes + (4 * done + k) * from.row_stride, c),
                                               8 * k));
        });
        V::store_bits(words + done * width + c, word);
      }
    }
  }
  __builtin_memset(words + done * width, 0, ((from.rows + 7) / 8 * 2 - done) * width * 4);
  for (int64_t c = 0; c < from.columns; ++c) {
    for (int64_t k = 4 * done; k < from.rows; ++k) {
      reinterpret_cast<uint8_t*>(words + (k >> 2) * width + c)[k & 3] =
          bytes[k * from.row_stride + c * from.column_stride];
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET

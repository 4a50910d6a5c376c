#include "opsmith/gemm.h"

#include "sizes/sizes.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(GemmSizes);

constexpr DType gemm_dtypes[] = {DType::float32, DType::float16,   DType::bfloat16,
                                 DType::float64, DType::complex64, DType::complex128,
                                 DType::int8};

int64_t parts_of(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128 ? 2 : 1;
}

DType part_type(DType dtype) {
  return dtype == DType::complex64    ? DType::float32
         : dtype == DType::complex128 ? DType::float64
                                      : dtype;
}

/// In elements of the right operand.
int64_t panel_width(Isa isa, DType dtype) {
  const FloatKernels& kernels = float_kernels(isa);
  const bool doubles = part_type(dtype) == DType::float64;
  return (doubles ? kernels.float64 : kernels.float32).columns / parts_of(dtype);
}

/// A matrix of whole numbers, stored both by rows and by columns.
class Operand {
 public:
  Operand(Random& random, DType dtype, int64_t rows, int64_t columns)
      : dtype_(dtype),
        parts_(parts_of(dtype)),
        by_rows_(whole_numbers(random, part_type(dtype), {rows, columns, parts_},
                               dtype == DType::int8 ? 127 : 8)),
        by_columns_(part_type(dtype), Dims{columns, rows, parts_}),
        values_(by_rows_.values()) {
    for (int64_t i = 0; i < by_rows_.elements(); ++i) {
      const int64_t at = i / parts_;
      by_columns_.set((at % columns * rows + at / columns) * parts_ + i % parts_, values_[i]);
    }
  }

  /// The bottom right corner, which ends at an unreadable page.
  ConstView corner(int64_t rows, int64_t columns, bool by_columns) const {
    const Array& array = by_columns ? by_columns_ : by_rows_;
    const Dims strides = by_columns ? Dims{1, by_rows_.size(0)} : Dims{by_rows_.size(1), 1};
    const int64_t skipped =
        (by_rows_.size(0) - rows) * strides[0] + (by_rows_.size(1) - columns) * strides[1];
    const void* data =
        array.as<std::byte>() + (rows * columns == 0 ? 0 : skipped * size_of(dtype_));
    return {data, dtype_, {rows, columns}, strides};
  }

  const std::vector<double>& values() const { return values_; }

 private:
  DType dtype_;
  int64_t parts_;
  Array by_rows_, by_columns_;
  std::vector<double> values_;
};

/// How the operands of one call lie, and what follows the product.
struct Form {
  bool a_by_columns;
  bool b_by_columns;
  int64_t gap;  ///< Between the output's rows.
  bool scaled;  ///< 2ab + 3c goes through the epilogue, which a plain product may bypass.
};

/// Every product of one depth, up to a number of rows and columns, is a corner of the largest.
class Products {
 public:
  Products(DType dtype, int64_t rows, int64_t columns, int64_t depth)
      : random_(depth),
        rows_(rows),
        columns_(columns),
        depth_(depth),
        parts_(parts_of(dtype)),
        out_dtype_(dtype == DType::int8  ? DType::int32
                   : size_of(dtype) == 2 ? DType::float32
                                         : dtype),
        a_(random_, dtype, rows, depth),
        b_(random_, dtype, depth, columns),
        c_(random_, out_dtype_, rows, columns),
        exact_(rows * columns * parts_),
        out_(part_type(out_dtype_), rows * (columns + 1) * parts_) {
    for (int64_t i = 0; i < rows * depth; ++i) {
      const double* x = &a_.values()[i * parts_];
      const double* y = b_.values().data() + i % depth * columns * parts_;
      double* sums = exact_.data() + i / depth * columns * parts_;
      for (int64_t j = 0; j < columns * parts_; ++j) sums[j] += x[0] * y[j];
      for (int64_t j = 0; parts_ == 2 && j < 2 * columns; j += 2) {
        sums[j] -= x[1] * y[j + 1];
        sums[j + 1] += x[1] * y[j];
      }
    }
  }

  testing::AssertionResult right(const Context& context, int64_t m, int64_t n, const Form& form) {
    const int64_t stride = n + form.gap;
    void* data = out_.next((m * stride - form.gap) * parts_);
    const ConstView a = a_.corner(m, depth_, form.a_by_columns);
    gemm(context, a, b_.corner(depth_, n, form.b_by_columns), c_.corner(m, n, false),
         {data, out_dtype_, {m, n}, {stride, 1}}, form.scaled ? GemmOptions{2, 3} : GemmOptions{});
    bool all = out_.margin_is_intact();
    for (int64_t row = 0; row < m; ++row) {
      const int64_t from = ((rows_ - m + row) * columns_ + columns_ - n) * parts_;
      for (int64_t j = 0; j < n * parts_; ++j) {
        const double sum = exact_[from + j];
        all &= out_.get(row * stride * parts_ + j) ==
               (form.scaled ? 2 * sum + 3 * c_.values()[from + j] : sum);
      }
      all &= out_.marked((row * stride - form.gap) * parts_, row * stride * parts_);
    }
    if (all) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << name_of(a.dtype()) << " " << m << "x" << n << "x" << depth_ << " in form "
           << form.a_by_columns << form.b_by_columns << form.gap << form.scaled << " on "
           << context.threads() << " threads";
  }

 private:
  Random random_;
  int64_t rows_, columns_, depth_, parts_;
  DType out_dtype_;
  Operand a_, b_, c_;
  std::vector<double> exact_;
  Outputs out_;
};

constexpr Form forms[] = {{false, false, 0, false},
                          {false, true, 0, false},
                          {true, false, 1, true},
                          {true, true, 1, false}};

void check_grid(Isa isa, DType dtype, const std::set<int64_t>& rows,
                const std::set<int64_t>& columns, const std::set<int64_t>& depths) {
  const SerialContext context(isa);
  for (const int64_t k : depths) {
    Products products(dtype, *rows.rbegin(), *columns.rbegin(), k);
    for (const int64_t m : rows) {
      for (const int64_t n : columns) {
        for (const Form& form : forms) ASSERT_TRUE(products.right(context, m, n, form));
      }
    }
  }
}

// Tiles have one to six rows. Dot products take two or four columns, and a row for each 8 of depth.
TEST_P(GemmSizes, ShallowProducts) {
  for (const DType dtype : gemm_dtypes) {
    const int64_t panel = panel_width(GetParam(), dtype);
    const auto columns = sizes(1, 6, {lanes_of(GetParam()), panel});
    check_grid(GetParam(), dtype, sizes(1, 7, {}), columns, sizes(0, 5, {8}));
    check_grid(GetParam(), dtype, {1, 2, 3}, {2 * panel - 1, 2 * panel, 2 * panel + 1}, {7, 16});
    if (dtype == DType::float32 || dtype == DType::int8)
      check_grid(GetParam(), dtype, sizes(1, 5, {}), columns, sizes(1, 0, {16, 24, 32, 64}));
    if (size_of(dtype) == 2)
      check_grid(GetParam(), dtype, {1, 2, 3}, columns, {15, 16, 17, 24, 33});
  }
}

// Depth goes in stretches of 256 words, and up to two are summed straight into the output.
TEST_P(GemmSizes, DeepProducts) {
  for (const DType dtype : gemm_dtypes) {
    const int64_t panel = panel_width(GetParam(), dtype);
    const int64_t stretch = float_kernels(GetParam()).float32.stretch_steps / parts_of(dtype) *
                            (dtype == DType::int8 ? 2 : 1);
    std::set<int64_t> depths = sizes(0, -1, {stretch, 2 * stretch});
    depths.insert(2 * stretch + 4);
    check_grid(GetParam(), dtype, {1, 2}, {3, panel, panel + 1}, depths);
  }
}

// Several passes of dot products, up to their limit of 24 rows. Bytes count in fours.
TEST_P(GemmSizes, TheMostRowsForDotProducts) {
  check_grid(GetParam(), DType::float32, {6, 7, 12, 13, 19, 24, 25}, {2, 5, 6}, {96, 191, 192});
  check_grid(GetParam(), DType::int8, {7, 24, 25}, {5}, {764, 768});
}

// Rows go in blocks of 256, panels are kept for more than two blocks, and threads split either
// axis.
TEST_P(GemmSizes, BlocksAndThreads) {
  const auto check = [&](DType dtype, std::initializer_list<int64_t> rows, int64_t n, int64_t k) {
    Products products(dtype, std::max(rows), n + 1, k);
    int turn = 0;
    for (const int64_t m : rows) {
      for (const int threads : {1, 2, 3, 64}) {
        // The turns give each count of threads each form, and whole panels as well as a partial
        // one.
        const Form& form = forms[(turn + turn / 4) % 4];
        ASSERT_TRUE(
            products.right(BackwardsContext(threads, GetParam()), m, n + turn / 2 % 2, form));
        ++turn;
      }
    }
  };
  for (const DType dtype : {DType::float32, DType::complex64, DType::int8}) {
    const int64_t panel = panel_width(GetParam(), dtype);
    check(dtype, {256, 257, 513}, 2 * panel, 5);
    check(dtype, {1, 2}, 65 * panel, 32);
  }
  check(DType::float32, {513}, 2, 257);
  check(DType::float32, {2, 3, 4}, 2050, 32);
  check(DType::bfloat16, {13, 24}, 6, 4100);
}

}  // namespace
}  // namespace opsmith::test

// Works out which product the arguments of `matmul_all_reduce` describe. docs/collective.md has a
// table of the modes.

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/arithmetic.h"
#include "formats/table.h"
#include "ops/collective/scale_layouts.h"
#include "opsmith/collective.h"

namespace opsmith {
namespace ops::collective {
namespace {

NumberFormat format_held(const Check& check, std::string_view name, const ConstView& view,
                         std::optional<NumberFormat> declared) {
  const DType dtype = view.dtype();
  std::optional<NumberFormat> own;
  if (is_kernel_float(dtype)) own = format_of(dtype);
  if (dtype == DType::int8) own = NumberFormat::int8;
  if (dtype == DType::int32) own = NumberFormat::int4;
  check.that(declared || own, "{} is {}, which needs {}_format to give its format", name, dtype,
             name);
  const NumberFormat format = declared ? *declared : *own;
  check.that(format == own || (size_of(dtype) == 1 && !traits_of(format).is_float()),
             "{} is {}, which cannot hold {}", name, dtype, name_of(format));
  return format;
}

/// One rank's term of the sum, as `linear_all_reduce` takes it.
class Term {
 public:
  Term(const Check& check, const Context& context, const ConstView& x1, const ConstView& x2,
       const View& out, const MatmulAllReduceOptions& given)
      : check_(check), given_(given), reader_(check, context), x1_shape_(x1.shape()) {
    read_operands(x1, x2, out);
    if (given.bias.present()) reader_.require_shape("bias", given.bias, {{n_}});
    options.bias = given.bias;
    if (traits_of(x.format).is_float()) {
      read_floats_mode();
    } else {
      read_codes_mode();
    }
    if (given.layer_bias.present()) {
      check.that(!given.bias.present(), "x2 has a bias of its own, and another is given");
      options.bias = given.layer_bias;
    }
    if (given.x3.present()) reader_.require_shape("x3", given.x3, {out.shape()});
    options.residual = reader_.as_rows(given.x3);
    read_compression();
  }

  ConstScaledMatrix x;
  ConstView weights;
  View rows_out;
  LinearOptions options;
  Compression compression;

 private:
  void read_operands(const ConstView& x1, const ConstView& x2, const View& out) {
    check_.that(x1.rank() > 0, "x1 needs at least one axis");
    const NumberFormat format = format_held(check_, "x1", x1, given_.x1_format);
    check_.that(!traits_of(format).is_integer() || format == NumberFormat::int8,
                "x1 must be floats or int8, got {}", name_of(format));
    x = {reader_.as_rows(x1), format};
    m_ = x.codes.size(0);
    k_ = traits_of(format).codes_in(x.codes.size(1) * size_of(x1.dtype()));

    check_.that(out.rank() == x1.rank(), "out must have as many axes as x1 ({}), got shape {}",
                x1.rank(), out.shape());
    Dims shape = x1.shape();
    n_ = shape[x1.rank() - 1] = out.size(x1.rank() - 1);
    check_.output("out", out, out.dtype(), shape);
    rows_out = {out.data(), out.dtype(), {m_, n_}};

    if (x2.rank() == 1) {
      check_.that(!given_.x2_format, "x2_format does not apply, because x2 is packed");
      refuse_antiquant("x2 has its own");
      weights = x2;
      return;
    }
    check_.that(x2.rank() == 2, "x2 must be a matrix or packed weights, got shape {}", x2.shape());
    check_.that(!given_.layer_bias.present() && !given_.quantize_input,
                "layer_bias and quantize_input apply only to a packed x2");
    matrix_ = reader_.weights(x2, format_held(check_, "x2", x2, given_.x2_format), n_, k_);
  }

  void refuse(std::string_view name, bool is_given, std::string_view reason) const {
    check_.that(!is_given, "{} does not apply, because {}", name, reason);
  }

  void refuse_antiquant(std::string_view reason) const {
    refuse("antiquant_scale", given_.antiquant_scale.present(), reason);
    refuse("antiquant_offset", given_.antiquant_offset.present(), reason);
    refuse("antiquant_group_size", given_.antiquant_group_size != 0, reason);
  }

  void require_group_sizes(std::initializer_list<Dims> allowed) const {
    const auto fits = [&](const Dims& sizes) {
      return std::ranges::equal(given_.group_sizes, sizes, [](int64_t size, int64_t known) {
        return size == 0 || size == known;
      });
    };
    check_.that(std::ranges::any_of(allowed, fits), "with these scales group_sizes is {}, got {}",
                *allowed.begin(), Dims(given_.group_sizes));
  }

  /// Whether the caller stores a row per output.
  static bool is_transposed(const ConstScaledMatrix& matrix) { return matrix.codes.stride(1) == 1; }

  void read_floats_mode() {
    const std::string reason = format_text("x1 is {}", name_of(x.format));
    refuse("dequant_scale", given_.dequant_scale.present(), reason);
    refuse("pertoken_scale", given_.pertoken_scale.present(), reason);
    require_group_sizes({{0, 0, 0}});
    options.quantize_input = given_.quantize_input;
    if (!matrix_) return;
    if (!traits_of(matrix_->format).is_float()) return read_antiquant_scales(*matrix_);
    check_.that(matrix_->format == x.format, "{}, but x2 is {}", reason, name_of(matrix_->format));
    refuse_antiquant("x2 is floats");
    weights = matrix_->codes;
  }

  void read_antiquant_scales(ConstScaledMatrix& matrix) {
    const ConstView &scale = given_.antiquant_scale, &offset = given_.antiquant_offset;
    const std::string reason = format_text("x2 is {}", name_of(matrix.format));
    check_.that(scale.present(), "{}, so antiquant_scale is needed", reason);
    refuse("antiquant_offset", offset.present() && !traits_of(matrix.format).is_integer(), reason);
    const int64_t group = given_.antiquant_group_size;
    check_.that(group >= 0 && group % 8 == 0,
                "antiquant_group_size must be 0 or a multiple of 8, got {}", group);
    if (k_ == 0) {
      weights = {nullptr, x.codes.dtype(), {n_, 0}};
      return;
    }
    const auto arranged = [&](std::string_view name, const ConstView& array) -> ConstView {
      if (group > 0)
        return reader_.by_output(name, array, n_, divide_up(k_, group), is_transposed(matrix));
      const ConstView column = reader_.per_channel(name, array, n_);
      return {column.data(), column.dtype(), {n_, 1}, {column.stride(0), 1}};
    };
    if (offset.present()) reader_.require_shape("antiquant_offset", offset, {scale.shape()});
    matrix.scales = arranged("antiquant_scale", scale);
    if (offset.present()) matrix.offsets = arranged("antiquant_offset", offset);
    matrix.block_columns = group;
    weights = reader_.packed(matrix);
  }

  void read_codes_mode() {
    refuse_antiquant(format_text("x1 is {}", name_of(x.format)));
    const ConstView &of_weights = given_.dequant_scale, &of_x = given_.pertoken_scale;
    if (matrix_) {
      check_.that(matrix_->format == x.format || (is_fp8(x.format) && is_fp8(matrix_->format)),
                  "x1 is {}, which does not pair with x2 of {}", name_of(x.format),
                  name_of(matrix_->format));
      check_.that(of_weights.present(), "x1 and x2 are {}, so dequant_scale is needed",
                  name_of(x.format));
    }
    const auto is_e8m0 = [](const ConstView& scales) {
      return scales.present() && size_of(scales.dtype()) == 1;
    };
    const bool mx = is_e8m0(of_weights) || is_e8m0(of_x) || traits_of(x.format).bits < 8;
    if (!mx && of_x.rank() <= 1) return read_outer_scales();
    check_.that(of_x.present() && x.format != NumberFormat::int8,
                "scales by block need x1 in 8-bit or 4-bit floats, and pertoken_scale");
    if (!matrix_) refuse("dequant_scale", of_weights.present(), "x2 has its own");
    if (mx) {
      read_mx_scales();
    } else {
      read_block_scales();
    }
    if (matrix_) weights = reader_.packed(*matrix_);
  }

  /// Outer scales are those of whole rows and columns, which the epilogue applies.
  void read_outer_scales() {
    require_group_sizes({{0, 0, 0}});
    if (given_.dequant_scale.present()) {
      options.column_scales =
          reader_.per_channel("dequant_scale", reader_.unpacked(given_.dequant_scale), n_);
    }
    options.row_scales = given_.pertoken_scale;
    if (options.row_scales.present())
      reader_.require_shape("pertoken_scale", options.row_scales, {{m_}});
    if (x.format != NumberFormat::int8) {
      options.inner_bias = std::exchange(options.bias, {});
      if (matrix_) weights = reader_.packed(*matrix_);
      return;
    }
    check_.that(!options.bias.present() || options.bias.dtype() == DType::int32,
                "x1 is int8, so bias must be int32, got {}", options.bias.dtype());
    if (!matrix_) return;
    const auto as_int8 = [](const ConstView& codes) {
      return ConstView(codes.data(), DType::int8, codes.shape(), codes.strides());
    };
    x.codes = as_int8(x.codes);
    weights = as_int8(matrix_->codes);
  }

  void read_mx_scales() {
    require_group_sizes({{1, 1, mx_block}});
    x.scales = reader_.mx_scales("pertoken_scale", given_.pertoken_scale, m_, k_);
    x.block_columns = mx_block;
    if (!matrix_) return;
    matrix_->scales = reader_.mx_scales("dequant_scale", given_.dequant_scale, n_, k_);
    matrix_->block_columns = mx_block;
  }

  void read_block_scales() {
    constexpr int64_t side = square_block;
    require_group_sizes({{side, side, side}, {1, side, side}});
    check_.that(!options.bias.present(), "bias does not apply with scales in blocks of {}", side);
    x.scales = reader_.block_scales_by_row(given_.pertoken_scale, x1_shape_, k_);
    x.block_columns = side;
    if (!matrix_) return;
    matrix_->scales = reader_.by_output("dequant_scale", given_.dequant_scale, divide_up(n_, side),
                                        divide_up(k_, side), is_transposed(*matrix_));
    matrix_->block_rows = matrix_->block_columns = side;
  }

  void read_compression() {
    const ConstView &first = given_.comm_quant_scale_1, &second = given_.comm_quant_scale_2;
    const int64_t mode = given_.comm_quant_mode;
    check_.that(mode == 0 || mode == 1, "comm_quant_mode must be 0 or 1, got {}", mode);
    if (!first.present() && !second.present()) {
      if (mode == 0) return;
      check_.that(is_fp8(x.format) && options.row_scales.present(),
                  "comm_quant_mode=1 needs x1 in e4m3fn or e5m2, with a scale per token");
      compression = {x.format};
      return;
    }
    check_.that(first.present() && second.present() && x.format == NumberFormat::int8 && mode == 0,
                "comm_quant_scale_1 and comm_quant_scale_2 go together, with int8 x1 and "
                "comm_quant_mode=0");
    reader_.require_shape("comm_quant_scale_1", first, {{n_}, {1, n_}});
    reader_.require_shape("comm_quant_scale_2", second, {first.shape()});
    compression = {NumberFormat::int8, reader_.per_channel("comm_quant_scale_1", first, n_),
                   reader_.per_channel("comm_quant_scale_2", second, n_)};
  }

  static bool is_fp8(NumberFormat format) {
    return format == NumberFormat::fp8_e4m3 || format == NumberFormat::fp8_e5m2;
  }

  const Check& check_;
  const MatmulAllReduceOptions& given_;
  LayoutReader reader_;
  Dims x1_shape_;
  int64_t m_ = 0;
  int64_t n_ = 0;
  int64_t k_ = 0;
  std::optional<ConstScaledMatrix> matrix_;  ///< x2 as [n, k], unless it came packed.
};

}  // namespace
}  // namespace ops::collective

void Communicator::matmul_all_reduce(const Context& context, ConstView x1, ConstView x2, View out,
                                     const MatmulAllReduceOptions& options) {
  const Check check("matmul_all_reduce");
  const auto term = [&] {
    try {
      return ops::collective::Term(check, context, x1, x2, out, options);
    } catch (const std::exception& error) {
      refuse(error.what());
      throw;
    }
  }();
  linear_all_reduce(context, term.x, term.weights, term.rows_out, term.options,
                    options.compress ? term.compression : Compression{});
}

}  // namespace opsmith

#include "ops/gemm/packed_product.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "base/prefetch.h"

namespace opsmith::ops::gemm {
namespace {

class PackedRight : public Right {
 public:
  PackedRight(const PackedWeights& weights, const Microkernel& kernel)
      : weights_(weights), kernel_(kernel) {}

  Region upcoming(const Frame& /*frame*/, const PanelStretch& stretch) const override {
    if (stretch.panel >= weights_.panels) return {};
    const StoredPanel codes = stored(stretch);
    if (weights_.groups > 1) {
      const int64_t group_bytes = weights_.width * size_of(weights_.scale_dtype);
      for (const std::byte* array : {codes.scales.scales, codes.scales.offsets}) {
        if (array == nullptr) continue;
        prefetch(array + codes.first / codes.scales.group_size * group_bytes,
                 divide_up(codes.count, codes.scales.group_size) * group_bytes);
      }
    }
    return {reinterpret_cast<const std::byte*>(codes.words), 1,
            codes.count * weights_.traits().word_bits() / 8 * weights_.width, 0};
  }

 protected:
  StoredPanel stored(const PanelStretch& stretch) const {
    const int64_t per_step = values_per_word(kernel_.words);
    return weights_.stored(stretch.panel, stretch.first_step * per_step, stretch.steps * per_step);
  }

  PackedWeights weights_;
  const Microkernel& kernel_;
};

class PackedFloats final : public PackedRight {
 public:
  using PackedRight::PackedRight;

  void prepare(const Frame& /*frame*/, const PanelStretch& stretch, Tiles& tiles,
               std::byte* buffer) const override {
    tiles.right = kernel_.words == Words::bfloat16_pairs
                      ? reinterpret_cast<const std::byte*>(stored(stretch).words)
                      : reinterpret_cast<const std::byte*>(
                            weights_.floats(stretch.panel, stretch.first_step, stretch.steps,
                                            reinterpret_cast<float*>(buffer)));
  }

  void multiply_rows(const Frame& /*frame*/, int64_t /*batch*/, const LeftRows& left,
                     int64_t first_panel, const Rows& sums) const override {
    std::memset(sums.data, 0, sums.stride);
    for (int64_t column = 0, panel = first_panel; column < sums.width;
         column += weights_.width, ++panel) {
      decoding_kernels(weights_.isa)
          .multiply_row(weights_.stored(panel, 0, weights_.k),
                        reinterpret_cast<const float*>(left.data), sums.at<float>(0) + column);
    }
  }
};

/// How an integer product with some weights is done.
struct IntegerMethod {
  IntegerMethod(const PackedWeights& weights, bool one_row)
      : scaled(weights.sums_floats()), nibbles(weights.traits().bits == 4), shift(weights.shift()) {
    const IntegerKernels& kernels = integer_kernels(weights.isa);
    const bool small = weights.small_codes;
    kernel = !scaled   ? (small ? &kernels.small_bytes : &kernels.bytes)
             : nibbles ? &kernels.scaled_nibbles
                       : (small ? &kernels.scaled_small_bytes : &kernels.scaled_bytes);
    words = kernel->words;
    int64_t longest = 256;
    if (one_row && nibbles) {
      words = Words::signed_bytes;
      shift -= weights.traits().unsigned_centre;
      if (kernels.multiply_dots == nullptr) longest = 32;
    } else if (kernel->sums_in_int16) {
      // Each half of a lane sums half of a run's products.
      while (longest / 2 * 255 * weights.traits().largest_integer > INT16_MAX) longest /= 2;
    }
    run = std::gcd(longest, weights.group_size);
    needs_totals = shift != 0 || weights.has_offsets;
  }

  bool scaled;
  bool nibbles;
  int32_t
      shift;  ///< What to add to a code as the kernel reads it, for the code less its zero point.
  const Microkernel* kernel;
  Words words;  ///< Of the left rows.
  int64_t run;
  bool needs_totals;
};

class PackedIntegers final : public PackedRight {
 public:
  PackedIntegers(const PackedWeights& weights, const IntegerMethod& method)
      : PackedRight(weights, *method.kernel),
        kernels_(integer_kernels(weights.isa)),
        method_(method) {}

  void prepare(const Frame& /*frame*/, const PanelStretch& stretch, Tiles& tiles,
               std::byte* buffer) const override {
    const StoredPanel codes = stored(stretch);
    const FormatTraits& format = weights_.traits();
    tiles.right = reinterpret_cast<const std::byte*>(codes.words);
    if (method_.nibbles || kernel_.words == Words::halves || kernel_.pairs_steps) {
      kernels_.expand_codes(codes.packed_as, codes.words, codes.count * format.bits / 32, kernel_,
                            reinterpret_cast<uint32_t*>(buffer));
      tiles.right = buffer;
    }
    if (!method_.scaled) return;
    // A run has at least two steps, so its scales and shifts fit in the buffer's second half.
    float* scales = reinterpret_cast<float*>(buffer) + stretch.steps * weights_.width;
    float* shifts = method_.needs_totals ? scales + stretch.steps / 2 * weights_.width : nullptr;
    kernels_.expand_scales(codes, method_.run, format.unit, scales, shifts);
    tiles.scales = scales;
    tiles.shifts = shifts;
  }

  const std::byte* column_sums() const override { return weights_.column_sums(); }

  void multiply_rows(const Frame& /*frame*/, int64_t /*batch*/, const LeftRows& left,
                     int64_t first_panel, const Rows& sums) const override {
    for (int64_t column = 0, panel = first_panel; column < sums.width;
         column += weights_.width, ++panel) {
      IntegerRow row{weights_.stored(panel, 0, weights_.k),
                     left.data,
                     method_.words,
                     method_.run,
                     left.run_totals,
                     sums.data + 4 * column};
      row.right.shift = static_cast<float>(method_.shift);
      if (!method_.scaled) row.right.scales.scales = nullptr;
      kernels_.multiply_row(row);
    }
  }

 private:
  const IntegerKernels& kernels_;
  IntegerMethod method_;
};

Product product_of(PackedProduct& operands, const Microkernel& kernel, bool one_row) {
  return {.kernel = &kernel,
          .rows = operands.rows,
          .columns = operands.columns,
          .depth = operands.weights.k,
          .first_column = operands.first_column,
          .groups = operands.groups,
          .parts = std::move(operands.parts),
          .few_rows = one_row};
}

bool is_one_row(const PackedProduct& operands) {
  return operands.rows == 1 && operands.parts.empty() && operands.weights.k > 0;
}

/// The product, its needs and the steps that make its sums those of the left words times the codes
/// less their zero point.
struct IntegerProduct {
  explicit IntegerProduct(PackedProduct& given)
      : operands(given),
        method(given.weights, is_one_row(given)),
        product(product_of(given, *method.kernel, is_one_row(given))),
        needs{.words = method.words,
              .run = method.scaled && method.needs_totals ? method.run : 0,
              .totals = !method.scaled && method.needs_totals} {
    product.run = method.scaled ? method.run : 0;
    if (needs.totals)
      steps.push_back(
          {{.kind = StepKind::add_left_totals, .factor = {static_cast<double>(method.shift), 0}}});
  }

  void add_to(Planner& planner, const StepOperand& out) {
    add_product(
        planner, product,
        integer_left(planner.isa(), product, operands.source, operands.meaning, needs),
        std::make_shared<PackedIntegers>(operands.weights, method),
        {planner.isa(), method.scaled ? DType::float32 : DType::int32, std::move(steps), out});
  }

  const PackedProduct& operands;
  IntegerMethod method;
  Product product;
  IntegerNeeds needs;
  std::vector<PlannedStep> steps;
};

void add_integer_product(Planner& planner, PackedProduct& operands, const Finishing& finishing,
                         const LayerArrays& arrays) {
  const PackedWeights& weights = operands.weights;
  IntegerProduct integers(operands);
  const bool quantizes = is_kernel_float(operands.source->dtype);
  const bool zero_varies = quantizes || operands.meaning.zero_points.present();
  const int32_t zero =
      operands.meaning.zero_point + shift_in_words(operands.source->dtype, integers.method.words);
  SumsMeaning sums{.integers = !integers.method.scaled,
                   .left_scales = quantizes || operands.meaning.scales.elements() > 0};
  if (sums.integers) sums.weight_scales = weights.column_scales() + operands.first_column;

  if (!integers.product.parts.empty()) {
    // A part sums only some of k, and the stored sums of the columns are over all of it.
    integers.needs.zero_points = integers.product.sums_columns = zero_varies || zero != 0;
    integers.needs.centres_totals = true;
  } else if (zero_varies || (zero != 0 && !sums.integers)) {
    integers.needs.zero_points = true;
  } else if (zero != 0) {
    // One zero point for all the rows is folded into the integer bias, once.
    const auto* column_sums =
        reinterpret_cast<const uint32_t*>(weights.column_sums()) + operands.first_column;
    sums.integer_terms.resize(finishing.outputs());
    for (size_t n = 0; n < sums.integer_terms.size(); ++n)
      sums.integer_terms[n] = -zero * column_sums[n];
  }
  if (integers.needs.zero_points) integers.steps.push_back({{StepKind::subtract_zero_points}});
  integers.needs.scales = sums.left_scales;
  finishing.append_steps(planner, std::move(sums), arrays, integers.steps);
  integers.add_to(planner, StepOperand::matrix(arrays.out));
}

void add_float_product(Planner& planner, PackedProduct& operands, const Finishing& finishing,
                       const LayerArrays& arrays) {
  const bool one_row = is_one_row(operands);
  // Products of two bfloat16 are exact in float32, so the instruction for them loses nothing.
  const Microkernel& pairs = bfloat16_kernels(planner.isa()).pairs;
  const Array* matrix = operands.source->matrix();
  const bool in_pairs =
      pairs.rows > 0 && !one_row && operands.weights.format == NumberFormat::bfloat16 &&
      operands.source->dtype == DType::bfloat16 && (matrix == nullptr || matrix->contiguous(1));
  const Microkernel& kernel = in_pairs ? pairs : float_kernels(planner.isa()).float32;
  const Product product = product_of(operands, kernel, one_row);
  std::vector<PlannedStep> steps;
  finishing.append_steps(planner, {}, arrays, steps);
  // The kernel for one row decodes whole words, so it reads the left row up to the padded depth.
  add_product(planner, product,
              float_left(planner.isa(), product, operands.source, one_row ? 8 : 1),
              std::make_shared<PackedFloats>(operands.weights, kernel),
              {planner.isa(), DType::float32, std::move(steps), StepOperand::matrix(arrays.out)});
}

}  // namespace

void add_packed_product(Planner& planner, PackedProduct operands, const Finishing& finishing,
                        const LayerArrays& arrays) {
  (operands.integers ? add_integer_product : add_float_product)(planner, operands, finishing,
                                                                arrays);
}

void sum_columns(const Context& context, const View& packed) {
  Planner planner(context, "pack_weights");
  const PackedWeights weights(planner.check(), context.isa(), packed);
  const std::vector<uint8_t> ones(weights.k, 1);
  // The row has the type that the kernel reads as it is, so that its words are ones too.
  const DType dtype =
      IntegerMethod(weights, true).words == Words::unsigned_bytes ? DType::uint8 : DType::int8;
  const auto source =
      std::make_shared<MatrixSource>(Array(Place::of(ones.data()), dtype, {1, weights.k}));
  PackedProduct operands{
      .weights = weights, .source = source, .integers = true, .rows = 1, .columns = weights.n};
  IntegerProduct integers(operands);
  integers.steps.push_back({{StepKind::store}});
  integers.add_to(planner,
                  StepOperand::matrix({Place::of(weights.column_sums()),
                                       weights.sums_floats() ? DType::float32 : DType::int32,
                                       {1, weights.n}}));
  planner.run_once();
}

}  // namespace opsmith::ops::gemm

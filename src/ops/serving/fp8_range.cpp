#include "ops/serving/fp8_range.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>
#include <type_traits>

#include "base/half.h"
#include "base/rows.h"
#include "ops/common/contiguous.h"
#include "ops/serving/tables.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

// A row's peak is its largest magnitude. Magnitudes are ordered as their bits are, and compilers
// vectorize the maximum of integers, which they may not do for floats.
float peak_of(const Rows& rows, int64_t row) {
  return with_float_type(rows.dtype, [&]<class Element>(Element) {
    using Bits = std::conditional_t<sizeof(Element) == 4, int32_t, int16_t>;
    const Element* values = rows.at<Element>(row);
    Bits peak = 0;
    for (int64_t i = 0; i < rows.width; ++i) {
      const Bits magnitude = std::bit_cast<Bits>(values[i]) & std::numeric_limits<Bits>::max();
      peak = std::max(peak, magnitude);
    }
    return to_float(std::bit_cast<Element>(peak));
  });
}

struct PeakRange {
  float least = std::numeric_limits<float>::max();
  float greatest = 0;
  int64_t rows = 0;
  int64_t small_rows = 0;

  void include(const PeakRange& other) {
    least = std::min(least, other.least);
    greatest = std::max(greatest, other.greatest);
    rows += other.rows;
    small_rows += other.small_rows;
  }
};

// It leaves out pruned rows, rows of zeros, and rows that encoding will refuse as not finite.
// A row is small if its peak is no more than `small`.
PeakRange peak_range(const Context& context, const ConstView& values, const ConstView& remapping,
                     double small = 0) {
  const Contiguous input(context, values, 1);
  const Rows rows = rows_of(input);
  const Contiguous kept = remapping.present() ? Contiguous(context, remapping) : Contiguous();
  PeakRange all;
  std::mutex mutex;
  for_each_range(context, rows.count, 4 * rows.width, [&](int64_t first, int64_t last) {
    PeakRange part;
    for (int64_t r = first; r < last; ++r) {
      if (remapping.present() && kept.indices()[r] == no_row) continue;
      if (const float peak = peak_of(rows, r); peak > 0 && std::isfinite(peak))
        part.include({peak, peak, 1, peak <= small});
    }
    const std::scoped_lock lock(mutex);
    all.include(part);
  });
  return all;
}

// Magnitudes below this are within half a step of a code.
double saturation_of(const RowType& type) {
  const auto bits = static_cast<int>(type.fp8_exponent_bits);
  const double half_step = std::ldexp(0.5, bits - 7);
  return std::ldexp(2 - half_step, (1 << bits) - 1 - static_cast<int>(type.fp8_exponent_bias));
}

}  // namespace

void ops::serving::check_fp8_range(const Check& check, const Context& context,
                                   const ConstView& values, const RowType& type) {
  const float peak = peak_range(context, values, {}).greatest;
  check.that(peak < saturation_of(type),
             "the values reach {}, but this table's range, {}, ends below {}. Clamp them, or "
             "quantize the table again with a type that names a lower bias",
             peak, name_of(type), saturation_of(type));
}

RowType choose_fp8_type(const Context& context, ConstView values, ConstView remapping) {
  const Check check("choose_fp8_type");
  check.rank("values", values, 2);
  check.kernel_float("values", values);
  if (remapping.present()) {
    check.index_vector("remapping", remapping);
    check.shape("remapping", remapping, {values.size(0)});
  }
  const PeakRange peaks = peak_range(context, values, remapping);
  const float least = peaks.least;
  const float greatest = peaks.greatest;

  RowType type{RowFormat::fp8};
  int64_t& bias = type.fp8_exponent_bias;
  // With its peak at eight times the smallest normal number, a row loses almost nothing to
  // subnormals. Raising the bias further would only take room from updates.
  while (bias < 126 && least < std::ldexp(8.0, 1 - static_cast<int>(bias))) ++bias;
  while (bias > 1 && 2.0 * greatest >= saturation_of(type)) --bias;
  check.that(greatest < saturation_of(type),
             "the values reach {}, and fp8 ends below {}. Use a type with more exponent bits, "
             "such as fp8_e5b15",
             greatest, saturation_of(type));

  // Rows that have decayed to nothing may become zeros, but an outlier must not blank the table.
  const double rounds_to_zero = std::ldexp(1.0, -3 - static_cast<int>(bias));
  if (least <= rounds_to_zero) {
    const int64_t lost = peak_range(context, values, remapping, rounds_to_zero).small_rows;
    check.that(2 * lost <= peaks.rows,
               "with a range that holds the largest value, {}, fp8 would turn {} of {} rows into "
               "zeros. Clamp the outliers, or use int8, which scales each row. To accept the "
               "zeros, ask for {}",
               greatest, lost, peaks.rows, name_of(type));
  }
  return type;
}

}  // namespace opsmith

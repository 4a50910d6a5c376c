#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numbers>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ops/common/contiguous.h"
#include "opsmith/random.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

/// For 0 < p <= 1/2. The tail's asymptote is the start for Halley's steps, which triple the digits.
double inverse_normal(double p) {
  const double square = -2 * std::log(p);
  double x = -std::sqrt(std::max(square - std::log(2 * std::numbers::pi * square), 0.0));
  for (int step = 0; step < 4; ++step) {
    const double excess = std::erfc(-x / std::numbers::sqrt2) / 2 - p;
    const double newton =
        excess * std::exp(x * x / 2) * std::numbers::sqrt2 / std::numbers::inv_sqrtpi;
    x -= newton / (1 + x * newton / 2);
  }
  return x;
}

/// The transpose of a matrix, or a vector.
std::vector<uint64_t> fractions_of(const Check& check, std::string_view name, const ConstView& view,
                                   int bits) {
  check.index_dtype(name, view);
  std::vector<uint64_t> fractions(view.elements());
  for (int64_t i = 0; i < view.elements(); ++i) {
    const int64_t at =
        i % view.size(0) * view.stride(0) + i / view.size(0) * view.stride(view.rank() - 1);
    fractions[i] = view.dtype() == DType::int64 ? view.as<uint64_t>()[at] : view.as<uint32_t>()[at];
    check.that(std::cmp_less_equal(std::bit_width(fractions[i]), bits),
               "{} holds {}, which has more than {} bits", name, fractions[i], bits);
  }
  return fractions;
}

template <class T>
void store_point(const std::vector<uint64_t>& point, const SobolOptions& options, double unit,
                 T* out) {
  if constexpr (std::is_integral_v<T>) {
    std::ranges::transform(point, out, [](uint64_t x) { return static_cast<T>(x); });
  } else if (options.normal) {
    // From the middle of its cell, and from the nearer end, so that neither tail is infinite.
    std::ranges::transform(point, out, [&](uint64_t x) {
      const uint64_t mirror = x ^ UINT64_MAX >> (64 - options.bits);
      const double lower = inverse_normal((static_cast<double>(std::min(x, mirror)) + 0.5) * unit);
      return static_cast<T>(x < mirror ? lower : -lower);
    });
  } else if (options.bits <= 32) {
    std::ranges::transform(
        point, out, [&](uint64_t x) { return static_cast<T>(static_cast<uint32_t>(x) * unit); });
  } else {
    std::ranges::transform(
        point, out, [&](uint64_t x) { return static_cast<T>(static_cast<double>(x) * unit); });
  }
}

}  // namespace

void sobol(const Context& context, ConstView directions, View out, const SobolOptions& options) {
  const Check check("sobol");
  check.that(options.bits >= 1 && options.bits <= 64, "bits must be from 1 to 64, got {}",
             options.bits);
  check.rank("directions", directions, 2);
  check.rank("out", out, 2);
  const int64_t dimensions = directions.size(0), count = directions.size(1), points = out.size(0);
  check.that(count >= 1 && count <= 64, "directions must have 1 to 64 columns, got {}", count);
  check.shape("out", out, {points, dimensions});
  check.writable("out", out);
  const bool holds_bits =
      is_index(out.dtype()) && !options.normal && 8 * size_of(out.dtype()) >= options.bits;
  check.that(holds_bits || out.dtype() == DType::float32 || out.dtype() == DType::float64,
             "out cannot be {} for these points", out.dtype());
  const uint64_t last = UINT64_MAX >> (64 - count);
  check.that(points == 0 || (options.first <= last &&
                             static_cast<uint64_t>(points - 1) <= last - options.first),
             "{} points from number {} on need more than {} direction numbers", points,
             options.first, count);
  const std::vector<uint64_t> columns = fractions_of(check, "directions", directions, options.bits);
  std::vector<uint64_t> shifts(dimensions);
  if (options.shifts.present()) {
    check.shape("shifts", options.shifts, {dimensions});
    shifts = fractions_of(check, "shifts", options.shifts, options.bits);
  }
  if (out.elements() == 0) return;

  const ContiguousOutput output(out);
  const double unit = std::ldexp(1, -options.bits);
  for_each_range(context, points, dimensions * (options.normal ? 2000 : 16),
                 [&](int64_t begin, int64_t end) {
                   std::vector<uint64_t> point = shifts;
                   uint64_t earlier = 0;
                   for (int64_t i = begin; i < end; ++i) {
                     // Each point's Gray code differs from the one before it in one bit.
                     const uint64_t gray = (options.first + i) ^ (options.first + i) >> 1;
                     for (uint64_t changed = gray ^ std::exchange(earlier, gray); changed != 0;
                          changed &= changed - 1)
                       std::transform(point.begin(), point.end(),
                                      &columns[std::countr_zero(changed) * dimensions],
                                      point.begin(), std::bit_xor());
                     const auto store = [&]<class T>(T* rows) {
                       store_point(point, options, unit, rows + i * dimensions);
                     };
                     if (out.dtype() == DType::float32) store(output.as<float>());
                     if (out.dtype() == DType::float64) store(output.as<double>());
                     if (out.dtype() == DType::int32) store(output.as<uint32_t>());
                     if (out.dtype() == DType::int64) store(output.as<uint64_t>());
                   }
                 });
  output.commit(context);
}

}  // namespace opsmith

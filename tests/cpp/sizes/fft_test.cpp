#include "opsmith/fft.h"

#include <complex>
#include <numbers>

#include "sizes/sizes.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(FftSizes);

/// Transforms each of `counts` lines, complex and real. A line has a few samples that are not zero,
/// which touch every bin and keep the plain sum short.
void check_transforms(const Context& context, DType real, int64_t length,
                      const std::set<int64_t>& counts) {
  Random random(length);
  const int64_t most = *counts.rbegin(), half = length / 2 + 1;
  const DType complex = real == DType::float32 ? DType::complex64 : DType::complex128;
  const Array x = whole_numbers(random, real, {most, 2 * length}, 0),
              samples = whole_numbers(random, real, {most, length}, 0);
  std::vector<std::complex<double>> roots(length);
  for (int64_t j = 0; j < length; ++j)
    roots[j] = std::polar(
        1.0, -2 * std::numbers::pi * static_cast<double>(j) / static_cast<double>(length));
  std::vector<double> spectra(most * 2 * length), real_spectra(most * 2 * half);
  for (int64_t line = 0; line < most; ++line) {
    for (const int64_t j : std::set{int64_t{0}, length - 1, random.integer(0, length - 1),
                                    random.integer(0, length - 1)}) {
      const auto a = static_cast<double>(random.integer(1, 4)),
                 b = static_cast<double>(random.integer(-4, -1));
      x.set(2 * (line * length + j), a);
      x.set(2 * (line * length + j) + 1, b);
      samples.set(line * length + j, a);
      for (int64_t k = 0; k < length; ++k) {
        const double cosine = roots[j * k % length].real(), sine = roots[j * k % length].imag();
        spectra[2 * (line * length + k)] += a * cosine - b * sine;
        spectra[2 * (line * length + k) + 1] += a * sine + b * cosine;
        if (k >= half) continue;
        real_spectra[2 * (line * half + k)] += a * cosine;
        real_spectra[2 * (line * half + k) + 1] += a * sine;
      }
    }
  }
  const FftPlan plan({length}, complex, context.isa()), real_plan({length}, real, context.isa());
  Outputs out(real, most * 2 * length), back(real, most * length);
  const auto originals = samples.values();
  const double error = 600 * unit_roundoff(real);
  for (const int64_t lines : counts) {
    SCOPED_TRACE(testing::Message() << lines << " lines of " << length << " " << name_of(real));
    plan.run(context, {last_rows(x, lines).data(), complex, {lines, length}},
             {out.next(lines * 2 * length), complex, {lines, length}});
    ASSERT_TRUE(out.holds(std::span(spectra).last(lines * 2 * length), error));
    const View bins(out.next(lines * 2 * half), complex, {lines, half});
    real_plan.run(context, last_rows(samples, lines), bins);
    ASSERT_TRUE(out.holds(std::span(real_spectra).last(lines * 2 * half), error));
    real_plan.run(context, bins, back.next(Dims{lines, length}), {.inverse = true});
    ASSERT_TRUE(back.holds(std::span(originals).last(lines * length), error));
  }
}

// Each radix has a pass of its own, and lines may share a vector.
TEST_P(FftSizes, EveryShortLength) {
  const SerialContext context(GetParam());
  const int64_t lanes = lanes_of(GetParam());
  for (const DType real : {DType::float32, DType::float64}) {
    for (int64_t length = 1; length <= 130; ++length)
      check_transforms(
          context, real, length,
          length <= 20 ? sizes(1, 2 * lanes + 1, {}) : std::set{int64_t{1}, lanes + 1});
  }
}

// A line of more than 32 KiB is split into two shorter transforms.
TEST_P(FftSizes, LongLines) {
  for (const DType real : {DType::float32, DType::float64}) {
    for (const int64_t length : sizes(1, 0, {256, 1024, 2048, 4096, 8192}))
      check_transforms(BackwardsContext(3, GetParam()), real, length, {1});
  }
}

}  // namespace
}  // namespace opsmith::test

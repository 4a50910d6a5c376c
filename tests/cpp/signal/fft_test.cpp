#include "opsmith/fft.h"

#include <complex>
#include <numbers>

#include "opsmith/audio.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Fft);

using Exact = std::complex<long double>;

/// An array of complex numbers is made as one of their parts.
View as_complex(const Array& parts) {
  return {parts.data(),
          parts.dtype() == DType::float32 ? DType::complex64 : DType::complex128,
          {parts.size(0), parts.size(1)}};
}

/// The error relative to the stated bound, over up to 40 bins of the last line.
double relative_error(const Array& x, const Array& out, int64_t length, int sign) {
  const auto number = [](const Array& parts, int64_t j) {
    const int64_t i = (parts.size(0) - 1) * parts.size(1) + j;
    return parts.rank() == 2 ? Exact(parts.get(i)) : Exact(parts.get(2 * i), parts.get(2 * i + 1));
  };
  std::vector<Exact> roots(length), signal(length);
  long double power = 0, errors = 0, count = 0;
  for (int64_t j = 0; j < length; ++j) {
    roots[j] = std::polar(1.0L, sign * 2 * std::numbers::pi_v<long double> * j / length);
    power += std::norm(signal[j] = number(x, j));
  }
  for (int64_t k = out.size(1) - 1; k >= 0; k -= out.size(1) / 40 + 1, ++count) {
    Exact sum = 0;
    for (int64_t j = 0; j < length; ++j) sum += signal[j] * roots[j * k % length];
    errors += std::norm(sum - number(out, k));
  }
  // Where long double is only a double, the plain sum has an error of its own.
  const double own =
      std::sqrt(length) * static_cast<double>(std::numeric_limits<long double>::epsilon());
  return static_cast<double>(std::sqrt(errors / count / power)) /
         (8 * unit_roundoff(x.dtype()) * std::sqrt(std::max(1.0, std::log2(length))) + own);
}

TEST_P(Fft, IsWithinTheBoundOfALongDoubleDft) {
  Random random(1);
  for (const int64_t length :
       {1, 2, 3, 7, 16, 30, 47, 53, 64, 106, 143, 256, 512, 1000, 1031, 4200}) {
    for (const DType real : {DType::float32, DType::float64}) {
      SCOPED_TRACE(std::to_string(length) + std::string(name_of(real)));
      const int64_t lines = random.pick({1, 5, length < 300 ? 33 : 2});
      const Array x = random.uniform(real, {lines, length, 2}), out(real, x.shape());
      const FftPlan plan({length}, as_complex(x).dtype(), GetParam());
      const bool inverse = random.one_in(2);
      plan.run(context_, as_complex(x), as_complex(out),
               {inverse, inverse ? FftNorm::forward : FftNorm::backward});
      EXPECT_LT(relative_error(x, out, length, inverse ? 1 : -1), 1);

      const Array samples = random.uniform(real, {lines, length}),
                  bins(real, {lines, length / 2 + 1, 2});
      const FftPlan real_plan({length}, real, GetParam());
      real_plan.run(context_, samples, as_complex(bins));
      EXPECT_LT(relative_error(samples, bins, length, -1), 1);
      // In place, with each row of samples at the start of its bins.
      real_plan.run(context_, as_complex(bins),
                    {bins.data(), real, samples.shape(), {bins.stride(0), 1}}, {.inverse = true});
      for (int64_t i = 0; i < samples.elements(); ++i)
        ASSERT_NEAR(bins.get(i / length * bins.stride(0) + i % length), samples.get(i),
                    40 * unit_roundoff(real));
    }
  }
}

TEST_P(Fft, GivesTheSameBitsOnAnyNumberOfThreads) {
  Random random(2);
  for (const Dims& shape : {Dims{1, 35000}, Dims{1, 9001}, Dims{70, 300}, Dims{2100, 5}}) {
    const Array x = random.uniform(DType::float32, {shape[0], shape[1], 2}), in_place = x.clone(),
                out(x.dtype(), x.shape());
    const FftPlan plan(shape, DType::complex64, GetParam());
    plan.run(SerialContext(), as_complex(x), as_complex(out));
    plan.run(BackwardsContext(7, GetParam()), as_complex(in_place), as_complex(in_place));
    ASSERT_TRUE(out.same_bits(in_place));
    plan.run(context_, as_complex(out), as_complex(out), {.inverse = true});
    for (int64_t i = 0; i < x.elements(); i += 7) ASSERT_NEAR(out.get(i), x.get(i), 3e-6);
  }
}

TEST_P(Fft, FixedPointGivesTheKnownAnswer) {
  // From tflite-micro's fft_test.cc.
  std::vector<int16_t> samples{0, 1151,  0, -5944,  0, 13311, 0, -21448, 0, 28327, 0, -32256,
                               0, 32255, 0, -28328, 0, 21447, 0, -13312, 0, 5943,  0, -1152};
  samples.resize(32);
  const std::vector<int> expected{0,    0,  -10,  9,    -20, 0,     -9,    -10,  0,   25, -119, 119,
                                  -887, 0,  3000, 3000, 0,   -6401, -3000, 3000, 886, 0,  118,  119,
                                  0,    25, 9,    -10,  19,  0,     9,     9,    0,   0};
  const Array bins(DType::int16, {1, 17, 2});
  fixed_point_rfft(context_, {samples.data(), {1, 32}}, bins);
  ASSERT_HOLDS(bins, expected);
}

TEST_P(Fft, MelEnergiesAreThoseOfTheScalarLevel) {
  const Array samples = Random(3).uniform(DType::int16, {2, 1040}, -32768, 32767);
  const Array energies(DType::int64, {2, 5, 32}), expected = energies.clone(),
                                                  shifts(DType::int32, {2, 5});
  mel_filterbank(context_, samples, energies, shifts);
  mel_filterbank(SerialContext(Isa::scalar), samples, expected, shifts);
  EXPECT_GT(energies.get(31), 0);
  EXPECT_TRUE(energies.same_bits(expected));
}

}  // namespace
}  // namespace opsmith::test

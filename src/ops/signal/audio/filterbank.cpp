#include <cmath>
#include <numbers>
#include <numeric>

#include "base/check.h"
#include "base/overlap.h"
#include "ops/common/contiguous.h"
#include "ops/signal/audio/fixed_fft.h"
#include "opsmith/audio.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

void check_options(const Check& check, const MelOptions& o) {
  check.that(o.window >= 1 && o.window <= 32768 && o.step >= 1,
             "window must be from 1 to 32768 and step positive, got {} and {}", o.window, o.step);
  check.that(o.channels >= 1 && o.channels <= 32768, "channels must be from 1 to 32768, got {}",
             o.channels);
  check.that(o.low >= 0 && o.low < o.high && 2 * o.high <= static_cast<double>(o.sample_rate),
             "the band from {} to {} Hz must lie within half the sample rate of {}", o.low, o.high,
             o.sample_rate);
}

struct MelFilters {
  MelFilters(const MelOptions& options, int64_t pairs) {
    const auto mel = [](double hertz) { return 1127 * std::log1p(hertz / 700); };
    const double bin_width =
        static_cast<double>(options.sample_rate) / static_cast<double>(2 * pairs);
    const double spacing =
        (mel(options.high) - mel(options.low)) / static_cast<double>(options.channels + 1);
    first_bin = static_cast<int64_t>(1.5 + options.low / bin_width);
    for (int64_t band = 0, bin = first_bin; band <= options.channels; ++band) {
      const double edge = mel(options.low) + static_cast<double>(band + 1) * spacing;
      for (; bin <= pairs && mel(static_cast<double>(bin) * bin_width) <= edge; ++bin) {
        const double share = (edge - mel(static_cast<double>(bin) * bin_width)) / spacing;
        for (const double weight : {share, 1 - share})
          weights.push_back(static_cast<uint16_t>(std::floor(4096 * weight + 0.5)));
      }
      ends.push_back(bin - first_bin);
    }
  }

  int64_t first_bin;
  std::vector<uint16_t> weights;
  std::vector<int64_t> ends;
};

}  // namespace

void filterbank_accumulate(const Context& context, ConstView x, ConstView widths, ConstView weights,
                           View out) {
  const Check check("filterbank_accumulate");
  check.rank("x", x, 2);
  check.dtype("x", x, DType::int32);
  check.rank("widths", widths, 1);
  check.dtype("widths", widths, DType::uint8);
  check.dtype("weights", weights, DType::int16);
  check.shape("weights", weights, {x.size(1), 2});
  const int64_t rows = widths.size(0) - 1;
  check.that(rows >= 0, "widths is empty");
  check.dtype("out", out, DType::int64);
  check.shape("out", out, {x.size(0), rows});
  check.writable("out", out);
  check_apart(check, {{"out", out}}, {{"x", x}, {"weights", weights}});
  const Contiguous input(context, x), sizes(context, widths), pairs(context, weights);
  std::vector<int64_t> ends(rows + 1);
  std::inclusive_scan(sizes.as<uint8_t>(), sizes.as<uint8_t>() + rows + 1, ends.begin(),
                      std::plus(), int64_t{0});
  check.that(ends.back() == x.size(1), "the widths sum to {}, but x has {} columns", ends.back(),
             x.size(1));
  const ContiguousOutput output(out);
  for_each_range(context, x.size(0), 16 * (x.size(1) + rows), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      audio_kernels(context.isa())
          .accumulate(input.as<uint32_t>() + i * x.size(1), pairs.as<uint16_t>(), ends.data(), rows,
                      output.as<uint64_t>() + i * rows);
  });
  output.commit(context);
}

int64_t mel_frames(int64_t samples, const MelOptions& options) {
  check_options(Check("mel_filterbank"), options);
  return samples < options.window ? 0 : (samples - options.window) / options.step + 1;
}

void mel_filterbank(const Context& context, ConstView samples, View energies, View shifts,
                    const MelOptions& options) {
  const Check check("mel_filterbank");
  check.rank("samples", samples, 2);
  check.dtype("samples", samples, DType::int16);
  const int64_t frames = mel_frames(samples.size(1), options);
  check.dtype("energies", energies, DType::int64);
  check.shape("energies", energies, {samples.size(0), frames, options.channels});
  check.writable("energies", energies);
  check.dtype("shifts", shifts, DType::int32);
  check.shape("shifts", shifts, {samples.size(0), frames});
  check.writable("shifts", shifts);
  check_apart(check, {{"energies", energies}, {"shifts", shifts}}, {{"samples", samples}});

  int64_t pairs = 4;
  while (2 * pairs < options.window) pairs *= 4;
  std::vector<int16_t> window(options.window);
  for (int64_t i = 0; i < options.window; ++i) {
    const double angle =
        2 * std::numbers::pi * (static_cast<double>(i) + 0.5) / static_cast<double>(options.window);
    window[i] = static_cast<int16_t>(std::floor(4096 * (0.5 - 0.5 * std::cos(angle)) + 0.5));
  }
  const ops::signal::FixedFft fft(pairs, context.isa());
  const MelFilters filters(options, pairs);
  const Contiguous input(context, samples);
  const ContiguousOutput all_energies(energies), all_shifts(shifts);
  const AudioKernels& kernels = audio_kernels(context.isa());
  for_each_range(context, shifts.elements(), 128 * pairs, [&](int64_t begin, int64_t end) {
    std::vector<int16_t> frame(2 * pairs);
    std::vector<FixedComplex> bins(pairs + 1);
    std::vector<uint32_t> powers(filters.ends.back());
    for (int64_t i = begin; i < end; ++i) {
      const int16_t* first =
          input.as<int16_t>() + i / frames * samples.size(1) + i % frames * options.step;
      all_shifts.as<int32_t>()[i] =
          kernels.window(first, window.data(), options.window, frame.data());
      fft.run(frame.data(), bins.data());
      kernels.energies(bins.data() + filters.first_bin, filters.ends.back(), powers.data());
      kernels.accumulate(powers.data(), filters.weights.data(), filters.ends.data(),
                         options.channels, all_energies.as<uint64_t>() + i * options.channels);
    }
  });
  all_energies.commit(context);
  all_shifts.commit(context);
}

}  // namespace opsmith

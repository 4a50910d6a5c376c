#include "ops/signal/audio/fixed_fft.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "base/check.h"
#include "base/overlap.h"
#include "base/unaligned.h"
#include "ops/common/contiguous.h"
#include "opsmith/audio.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::signal {
namespace {

FixedComplex twiddle(double half_turns) {
  const auto part = [](double value) {
    return static_cast<uint16_t>(static_cast<int>(std::floor(0.5 + 32767 * value)));
  };
  return part(std::cos(-std::numbers::pi * half_turns)) |
         FixedComplex{part(std::sin(-std::numbers::pi * half_turns))} << 16;
}

std::vector<FixedComplex> real_twiddles(int64_t pairs) {
  std::vector<FixedComplex> twiddles;
  for (int64_t k = 1; k <= pairs / 2; ++k)
    twiddles.push_back(twiddle(static_cast<double>(k) / static_cast<double>(pairs) + 0.5));
  return twiddles;
}

void check_complex(const Check& check, std::string_view name, const ConstView& view, int rank) {
  check.rank(name, view, rank);
  check.dtype(name, view, DType::int16);
  check.that(view.size(rank - 1) == 2, "the last axis of {} must have size 2, got shape {}", name,
             view.shape());
}

/// Calls `body(row, its numbers)` on a copy of each row, which is then written back.
void change_rows(const Check& check, const Context& context, const View& data, bool reads,
                 FunctionRef<void(int64_t, FixedComplex*)> body) {
  check.writable("data", data);
  const ContiguousOutput rows(data);
  if (reads && rows.data() != data.data()) copy_elements(context, data, rows);
  const int64_t count = data.size(1);
  for_each_range(context, data.size(0), 64 * count, [&](int64_t begin, int64_t end) {
    std::vector<FixedComplex> numbers(count);
    for (int64_t row = begin; row < end; ++row) {
      if (reads) std::memcpy(numbers.data(), rows.as<int16_t>() + 2 * row * count, 4 * count);
      body(row, numbers.data());
      std::memcpy(rows.as<int16_t>() + 2 * row * count, numbers.data(), 4 * count);
    }
  });
  rows.commit(context);
}

}  // namespace

FixedFft::FixedFft(int64_t pairs, Isa isa)
    : kernels_(audio_kernels(isa)), reversed_(pairs), real_twiddles_(real_twiddles(pairs)) {
  for (int64_t quarter = 1; quarter < pairs; quarter *= 4) {
    for (int64_t i = 0; i < pairs; ++i)
      reversed_[i] = static_cast<int32_t>(4 * int64_t{reversed_[i]} + i / quarter % 4);
    for (int64_t i = quarter; i < 4 * quarter; ++i) {
      const int64_t power = i / quarter * (i % quarter);
      pass_twiddles_.push_back(
          twiddle(static_cast<double>(power) / static_cast<double>(2 * quarter)));
    }
  }
}

void FixedFft::run(const int16_t* samples, FixedComplex* bins) const {
  const int64_t pairs = std::ssize(reversed_);
  for (int64_t i = 0; i < pairs; ++i)
    bins[i] = read_unaligned<FixedComplex>(samples + 2 * int64_t{reversed_[i]});
  for (int64_t quarter = 1; quarter < pairs; quarter *= 4)
    kernels_.bfly4(bins, pairs / (4 * quarter), quarter, &pass_twiddles_[quarter - 1]);
  kernels_.fftr(bins, pairs, real_twiddles_.data());
}

}  // namespace ops::signal

void bfly4(const Context& context, View data, ConstView twiddles, int64_t stride) {
  const Check check("bfly4");
  ops::signal::check_complex(check, "data", data, 3);
  ops::signal::check_complex(check, "twiddles", twiddles, 2);
  const int64_t quarter = data.size(1) / 4;
  check.that(quarter > 0 && data.size(1) % 4 == 0,
             "a row must have a multiple of 4 numbers, got {}", data.size(1));
  check.that(stride >= 0 && twiddles.size(0) > 0 &&
                 (stride == 0 || 3 * (quarter - 1) <= (twiddles.size(0) - 1) / stride),
             "{} twiddles are too few for rows of {} at stride {}", twiddles.size(0), data.size(1),
             stride);
  const Contiguous table(context, twiddles);
  std::vector<FixedComplex> gathered;
  for (int64_t i = quarter; i < 4 * quarter; ++i)
    gathered.push_back(read_unaligned<FixedComplex>(table.as<int16_t>() +
                                                    2 * (i / quarter) * (i % quarter) * stride));
  ops::signal::change_rows(check, context, data, true, [&](int64_t, FixedComplex* row) {
    audio_kernels(context.isa()).bfly4(row, 1, quarter, gathered.data());
  });
}

void fftr(const Context& context, View data) {
  const Check check("fftr");
  ops::signal::check_complex(check, "data", data, 3);
  const int64_t pairs = data.size(1) - 1;
  check.that(pairs > 0 && pairs % 2 == 0,
             "a row must have an odd number of bins, from 3 on, got {}", data.size(1));
  const std::vector<FixedComplex> twiddles = ops::signal::real_twiddles(pairs);
  ops::signal::change_rows(check, context, data, true, [&](int64_t, FixedComplex* row) {
    audio_kernels(context.isa()).fftr(row, pairs, twiddles.data());
  });
}

void fixed_point_rfft(const Context& context, ConstView samples, View bins) {
  const Check check("fixed_point_rfft");
  check.rank("samples", samples, 2);
  check.dtype("samples", samples, DType::int16);
  const int64_t length = samples.size(1);
  const auto bits = static_cast<uint64_t>(length);
  check.that(length >= 8 && length < int64_t{1} << 32 && std::has_single_bit(bits) &&
                 std::countr_zero(bits) % 2 == 1,
             "a row must have 8, 32, 128, 512 or another 2 * 4^n samples, got {}", length);
  check.dtype("bins", bins, DType::int16);
  check.shape("bins", bins, {samples.size(0), length / 2 + 1, 2});
  check_apart(check, {{"bins", bins}}, {{"samples", samples}});
  if (samples.elements() == 0) return;
  const Contiguous input(context, samples);
  const ops::signal::FixedFft fft(length / 2, context.isa());
  ops::signal::change_rows(check, context, bins, false, [&](int64_t row, FixedComplex* out) {
    fft.run(input.as<int16_t>() + row * length, out);
  });
}

}  // namespace opsmith

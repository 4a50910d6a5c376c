#include <string>
#include <vector>

#include "gpu/signal/arguments.h"
#include "ops/signal/fft/problem.h"
#include "opsmith/gpu.h"
#include "runtime/gpu/call.h"

namespace opsmith {
namespace ops::signal {
namespace {

using gpu::FftEnd;

/// Fours in place of eights, which would take too many registers. Empty if there is a large prime.
std::vector<int64_t> gpu_radices_of(int64_t length) {
  int fours = 0;
  for (; length % 4 == 0; length /= 4) ++fours;
  std::vector<int64_t> radices = radices_of(length, gpu::largest_gpu_radix);
  if (length == 1 || !radices.empty()) radices.insert(radices.begin(), fours, 4);
  return radices;
}

class AxisTransform {
 public:
  AxisTransform(gpu::Call& call, bool single, int64_t length)
      : call_(call),
        suffix_(single ? "float32" : "float64"),
        size_(single ? 8 : 16),
        length_(length),
        padded_(length == 1 || !gpu_radices_of(length).empty() ? length
                                                               : smooth_length(2 * length - 1, 16)),
        tables_{numbers(padded_), padded_, nullptr, nullptr, length} {
    if (padded_ != length) {
      tables_.chirp = numbers(length);
      tables_.filter = numbers(padded_);
    }
    call.launch("signal", "tables_" + suffix_, {padded_}, tables_);
  }

  void run(FftEnd from, FftEnd to, double scale) {
    if (padded_ == length_) return passes(from, to, scale);
    const FftEnd spectrum = dense(numbers(padded_), 1);
    passes(dense(tables_.filter, 1), spectrum, 1 / static_cast<double>(padded_));
    // The inverse of the convolution's transform is a forward one between two conjugations.
    FftEnd middle = dense(numbers(from.lines.elements * padded_), from.lines.elements);
    middle.factors = spectrum.data;
    middle.conjugate = true;
    from.factors = tables_.chirp;
    passes(from, middle, 1);
    to.conjugate = !to.conjugate;
    to.factors = tables_.filter;  // Which starts with the chirp's conjugates.
    passes(dense(middle.data, from.lines.elements), to, scale);
  }

 private:
  std::byte* numbers(int64_t count) { return call_.scratch<std::byte>(count * size_); }

  FftEnd dense(void* data, int64_t lines) const {
    return {static_cast<std::byte*>(data),
            {{lines}, {padded_ * size_}, lines, 1, 0},
            size_,
            padded_,
            gpu::Numbers::complex,
            false,
            nullptr};
  }

  void passes(const FftEnd& from, const FftEnd& to, double scale) {
    const std::vector<int64_t> radices = gpu_radices_of(padded_);
    const int64_t lines = from.lines.elements;
    gpu::FftPasses pass{
        from, to, scale, padded_, tables_.roots, 1, static_cast<int>(radices.size()), {}};
    if (const int64_t together = gpu::fft_shared_bytes / size_ / padded_; together > 0) {
      for (int i = 0; i < pass.count; ++i) pass.radices[i] = static_cast<int>(radices[i]);
      return call_.launch("signal", "whole_" + suffix_,
                          {divide_up(lines, together) * gpu::block_threads}, pass);
    }
    // There are at least two passes, so the first has read all before the last writes.
    const FftEnd halves[] = {dense(numbers(lines * padded_), lines),
                             dense(numbers(lines * padded_), lines)};
    for (size_t i = 0; i < radices.size(); pass.done *= radices[i++], pass.from = pass.to) {
      const bool last = i + 1 == radices.size();
      pass.to = last ? to : halves[i % 2];
      pass.scale = last ? scale : 1;
      pass.radices[0] = static_cast<int>(radices[i]);
      call_.launch("signal", "pass_" + suffix_, {lines * padded_ / radices[i]}, pass);
    }
  }

  gpu::Call& call_;
  std::string suffix_;
  int64_t size_, length_, padded_;
  gpu::FftTables tables_;
};

bool is_real(const ConstView& view) {
  return view.dtype() == DType::float32 || view.dtype() == DType::float64;
}

FftEnd end_of(const ConstView& view, const ConstView& other, int axis, int64_t length,
              bool inverse) {
  const gpu::StridedLayout lines = gpu::layout_of(first_of_each_line(view, axis));
  const auto numbers = is_real(view)    ? gpu::Numbers::real
                       : is_real(other) ? gpu::Numbers::bins
                                        : gpu::Numbers::complex;
  return {const_cast<std::byte*>(view.as<std::byte>()),
          lines,
          view.byte_stride(axis),
          length,
          numbers,
          inverse,
          nullptr};
}

}  // namespace
}  // namespace ops::signal

void fft(const gpu::Stream& stream, const Dims& lengths, ConstView x, View out,
         const FftOptions& options) {
  const ops::signal::Problem problem(lengths, options.inverse ? out.dtype() : x.dtype());
  gpu::Call call("fft", stream);
  const auto allocate = [&](int64_t bytes) -> void* { return call.scratch<std::byte>(bytes); };
  problem.for_each_axis(x, out, options, allocate, [&](const ops::signal::AxisStep& step) {
    const int64_t length = lengths[step.number];
    ops::signal::AxisTransform(call, problem.single(), length)
        .run(ops::signal::end_of(step.from, step.to, step.axis, length, options.inverse),
             ops::signal::end_of(step.to, step.from, step.axis, length, options.inverse),
             step.scale);
  });
}

}  // namespace opsmith

// Transforms that go through a complex one of another length.

#include <algorithm>

#include "base/arithmetic.h"
#include "ops/signal/fft/line_transform.h"
#include "ops/signal/fft/problem.h"
#include "ops/signal/fft/roots.h"
#include "opsmith/memory.h"

namespace opsmith::ops::signal {
namespace {

// A lane buffer of this size stays in the first-level cache.
constexpr int64_t most_direct_bytes = 32 << 10;

/// Its lines are copied to the start of the work memory, where the inner transform works in place.
template <class T>
class Composite : public LineTransform<T> {
 protected:
  Composite(int64_t inner_length, Isa isa)
      : kernels_(kernels_of<T>(isa)),
        inner_(complex_transform<T>(inner_length, isa)),
        pitch_(round_up(2 * inner_length + 2, 16)) {
    this->group = inner_->group;
    this->work_size = this->group * pitch_ + inner_->work_size;
    this->bytes = inner_->bytes + 4 * inner_length * int64_t{sizeof(T)};
  }

  Lines<T> copies(const LineJob<T>& job) const { return {job.work, pitch_}; }
  void run_inner(const Context& context, LineJob<T> job, const Lines<const T>& in,
                 const Lines<T>& out, bool inverse, T scale) const {
    inner_->run(context, {in, out, job.lines, inverse, scale, job.work + this->group * pitch_,
                          job.upcoming, job.upcoming_size});
  }
  void run_on_copies(const Context& context, const LineJob<T>& job, bool inverse, T scale) const {
    run_inner(context, job, {job.work, pitch_}, copies(job), inverse, scale);
  }
  /// Calls `body(the input's line, its copy, the output's line)`.
  void for_each_line(const LineJob<T>& job, const auto& body) const {
    for (int64_t l = 0; l < job.lines; ++l)
      body(job.in.data + l * job.in.stride, job.work + l * pitch_,
           job.out.data + l * job.out.stride);
  }

  const FftKernelsOf<T>& kernels_;
  SharedTransform<T> inner_;
  int64_t pitch_;
};

/// Any length, as a cyclic convolution with a chirp. The inverse conjugates both ends.
template <class T>
class Bluestein final : public Composite<T> {
 public:
  Bluestein(int64_t length, int64_t padded, Isa isa)
      : Composite<T>(padded, isa), chirp_(length), spectrum_(padded) {
    // In float64, so that float32 pays for the rounding of two transforms and not three.
    const Roots<T> roots(2 * length);
    std::vector<std::complex<double>> filter(padded);
    for (int64_t k = 0; k < length; ++k) {
      chirp_[k] = roots[k * k];
      filter[k] = filter[(padded - k) % padded] =
          std::conj(std::complex<double>(roots.wide(k * k)));
    }
    const auto exact = complex_transform<double>(padded, isa);
    const Buffer work(8 * exact->work_size);
    auto* data = reinterpret_cast<double*>(filter.data());
    exact->run(
        SerialContext(isa),
        {{data, 0}, {data, 0}, 1, false, 1 / static_cast<double>(padded), work.data<double>()});
    std::ranges::transform(filter, spectrum_.begin(),
                           [](auto number) { return std::complex<T>(number); });
  }

  void run(const Context& context, const LineJob<T>& job) const override {
    const int64_t length = std::ssize(chirp_), padded = std::ssize(spectrum_);
    const auto multiply = this->kernels_.multiply;
    const T sign = job.inverse ? -1 : 1;
    this->for_each_line(job, [&](const T* in, T* copy, T*) {
      multiply(in, parts_of(chirp_), length, {.before = sign}, copy);
      std::fill(copy + 2 * length, copy + 2 * padded, 0);
    });
    this->run_on_copies(context, job, false, 1);
    this->for_each_line(
        job, [&](const T*, T* copy, T*) { multiply(copy, parts_of(spectrum_), padded, {}, copy); });
    this->run_on_copies(context, job, true, 1);
    this->for_each_line(job, [&](const T*, T* copy, T* out) {
      multiply(copy, parts_of(chirp_), length, {job.scale, sign * job.scale}, out);
    });
  }

 private:
  std::vector<std::complex<T>> chirp_, spectrum_;
};

/// Neighbouring reals are the parts of half as many complex numbers.
template <class T>
class EvenReal final : public Composite<T> {
 public:
  EvenReal(int64_t length, Isa isa) : Composite<T>(length / 2, isa), factors_(length / 2) {
    const Roots<T> roots(length);
    for (int64_t k = 0; k < length / 2; ++k)
      factors_[k] = {static_cast<T>((1 + roots.wide(k).imag()) / 2),
                     static_cast<T>(-roots.wide(k).real() / 2)};
  }

  void run(const Context& context, const LineJob<T>& job) const override {
    const int64_t half = std::ssize(factors_);
    const auto mix = this->kernels_.mix_mirrored;
    if (job.inverse) {
      this->for_each_line(job, [&](const T* bins, T* copy, T*) {
        mix(bins, parts_of(factors_), half, true, 2, copy);
        copy[0] = bins[0] + bins[2 * half];
        copy[1] = bins[0] - bins[2 * half];
      });
      return this->run_inner(context, job, {job.work, this->pitch_}, job.out, true, job.scale);
    }
    this->run_inner(context, job, job.in, this->copies(job), false, job.scale);
    this->for_each_line(job, [&](const T*, T* copy, T* bins) {
      mix(copy, parts_of(factors_), half, false, 1, bins);
      bins[0] = copy[0] + copy[1];
      bins[2 * half] = copy[0] - copy[1];
      bins[1] = bins[2 * half + 1] = 0;
    });
  }

 private:
  std::vector<std::complex<T>> factors_;
};

template <class T>
class OddReal final : public Composite<T> {
 public:
  OddReal(int64_t length, Isa isa) : Composite<T>(length, isa), length_(length) {}

  void run(const Context& context, const LineJob<T>& job) const override {
    const int64_t length = length_;
    this->for_each_line(job, [&](const T* __restrict in, T* __restrict copy, T*) {
      if (job.inverse) {
        // The real part of the result is the same with the upper bins left out and the lower
        // doubled.
        for (int64_t i = 0; i <= length; ++i) copy[i] = 2 * in[i];
        std::fill(copy + length + 1, copy + 2 * length, 0);
        copy[0] = in[0];
        copy[1] = 0;
        return;
      }
      for (int64_t j = 0; j < length; ++j) {
        copy[2 * j] = in[j];
        copy[2 * j + 1] = 0;
      }
    });
    this->run_on_copies(context, job, job.inverse, job.scale);
    this->for_each_line(job, [&](const T*, const T* __restrict copy, T* __restrict out) {
      if (job.inverse) {
        for (int64_t j = 0; j < length; ++j) out[j] = copy[2 * j];
        return;
      }
      std::copy_n(copy, length + 1, out);
      out[1] = 0;
    });
  }

 private:
  int64_t length_;
};

}  // namespace

template <class T>
SharedTransform<T> complex_transform(int64_t length, Isa isa) {
  const int64_t lanes = kernels_of<T>(isa).lanes;
  const auto fits = [&](int64_t points) {
    return 2 * points * lanes * int64_t{sizeof(T)} <= most_direct_bytes;
  };
  if (auto found = fits(length) ? nullptr : two_step_transform<T>(length, isa)) return found;
  if (auto found = direct_transform<T>(length, isa)) return found;
  const int64_t least = 2 * length - 1;
  return std::make_shared<Bluestein<T>>(length,
                                        smooth_length(least, fits(least) ? 8 : lanes * lanes), isa);
}

template <class T>
SharedTransform<T> real_transform(int64_t length, Isa isa) {
  if (length % 2 == 0) return std::make_shared<EvenReal<T>>(length, isa);
  return std::make_shared<OddReal<T>>(length, isa);
}

template SharedTransform<float> complex_transform(int64_t, Isa);
template SharedTransform<double> complex_transform(int64_t, Isa);
template SharedTransform<float> real_transform(int64_t, Isa);
template SharedTransform<double> real_transform(int64_t, Isa);

}  // namespace opsmith::ops::signal

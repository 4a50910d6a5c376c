// Transforms whose length has only small prime factors.

#include <algorithm>

#include "base/arithmetic.h"
#include "ops/signal/fft/line_transform.h"
#include "ops/signal/fft/problem.h"
#include "ops/signal/fft/roots.h"
#include "opsmith/memory.h"
#include "runtime/tasks.h"

namespace opsmith::ops::signal {
namespace {

bool is_smooth(int64_t length) { return length == 1 || !radices_of(length, largest_radix).empty(); }

template <class T>
class LanePlan : public LaneFft<T> {
 public:
  explicit LanePlan(int64_t points) : places_(points) {
    const Roots<T> roots(points);
    const std::vector<int64_t> radices = radices_of(points, largest_radix);
    numbers_.reserve(points + largest_radix * radices.size());  // So that they never move.
    int64_t span = points;
    for (const int64_t radix : radices) {
      const int64_t blocks = points / span;
      span /= radix;
      const T* twiddles = parts_of(numbers_) + 2 * numbers_.size();
      for (int64_t j = 0; j < span; ++j) {
        for (int64_t k = 1; k < radix; ++k) numbers_.push_back(roots[j * k * blocks]);
      }
      passes_.push_back({radix, span, twiddles, twiddles + 2 * span * (radix - 1)});
      for (int64_t k = 0; k < radix; ++k) numbers_.push_back(roots[k * blocks * span]);
      for (int64_t k = 0; k < points; ++k)
        places_[k] += static_cast<int32_t>(k / blocks % radix * span);
    }
    LaneFft<T>::operator=({points, passes_.data(), std::ssize(passes_), places_.data()});
  }
  LanePlan(const LanePlan&) = delete;

  int64_t bytes() const { return this->length * (2 * sizeof(T) + 4); }

 private:
  std::vector<std::complex<T>> numbers_;
  std::vector<FftPass<T>> passes_;
  std::vector<int32_t> places_;
};

template <class T>
class Direct final : public LineTransform<T> {
 public:
  Direct(int64_t length, Isa isa) : kernels_(kernels_of<T>(isa)), plan_(length) {
    this->group = kernels_.lanes;
    this->work_size = round_up(2 * length * kernels_.lanes, 16);
    this->bytes = plan_.bytes();
  }

  void run(const Context& /*context*/, const LineJob<T>& job) const override {
    const LaneTask<T> task{&plan_,
                           job.lines,
                           job.inverse,
                           job.scale,
                           job.work,
                           job.upcoming,
                           job.upcoming_size * int64_t{sizeof(T)}};
    kernels_.load(task, job.in);
    kernels_.transform(task);
    kernels_.store(task, job.out);
  }

 private:
  const FftKernelsOf<T>& kernels_;
  LanePlan<T> plan_;
};

/// A line is a matrix of `rows` by `columns`. Its columns are transformed a vector at a time, and
/// then, after twiddles and a transposition, its rows. That leaves the frequencies in order.
/// A last vector that is not whole overlaps the one before it.
template <class T>
class TwoStep final : public LineTransform<T> {
 public:
  TwoStep(int64_t rows, int64_t columns, Isa isa)
      : kernels_(kernels_of<T>(isa)),
        lanes_(kernels_.lanes),
        down_(rows),
        across_(columns),
        // Not a power of two, or the buffers would compete for a few sets of the cache.
        buffer_stride_(2 * lanes_ * (columns | 1)),
        by_lane_(2 * rows * lanes_ * int64_t{sizeof(T)}) {
    const Roots<T> roots(rows * columns);
    for (int64_t block = 0; block < divide_up(columns, lanes_); ++block) {
      for (int64_t k = 0; k < rows; ++k) common_.push_back(roots[k * first_of(block, columns)]);
    }
    for (int64_t k = 0; k < rows; ++k) {
      for (int64_t l = 0; l < lanes_; ++l) {
        by_lane_.data<T>()[2 * k * lanes_ + l] = roots[k * l].real();
        by_lane_.data<T>()[(2 * k + 1) * lanes_ + l] = roots[k * l].imag();
      }
    }
    this->work_size = round_up(divide_up(rows, lanes_) * buffer_stride_ + 2 * rows * lanes_, 16);
    this->bytes =
        down_.bytes() + across_.bytes() + by_lane_.bytes() + std::ssize(common_) * 2 * sizeof(T);
  }

  void run(const Context& context, const LineJob<T>& job) const override {
    const int64_t rows = down_.length, columns = across_.length;
    const int64_t row_blocks = divide_up(rows, lanes_), column_blocks = divide_up(columns, lanes_);
    const int64_t share = job.upcoming_size / (row_blocks + column_blocks);
    const auto task_of = [&](const LanePlan<T>& plan, T* buffer, int64_t turn) {
      return LaneTask<T>{&plan,
                         lanes_,
                         job.inverse,
                         job.scale,
                         buffer,
                         job.upcoming + turn * share,
                         share * int64_t{sizeof(T)}};
    };
    for_each_block(context, columns, rows, [&](int64_t begin, int64_t end) {
      const Buffer own = begin == 0 ? Buffer() : Buffer(by_lane_.bytes());
      T* buffer = begin == 0 ? job.work + row_blocks * buffer_stride_ : own.data<T>();
      for (int64_t block = begin; block < end; ++block) {
        const LaneTask<T> task = task_of(down_, buffer, block);
        const int64_t first = first_of(block, columns);
        kernels_.load(task, {job.in.data + 2 * first, 2, 2 * columns});
        kernels_.transform(task);
        kernels_.exchange(task, {parts_of(common_) + 2 * block * rows, by_lane_.data<T>(),
                                 job.work + 2 * first * lanes_, buffer_stride_});
      }
    });
    for_each_block(context, rows, columns, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        const LaneTask<T> task =
            task_of(across_, job.work + block * buffer_stride_, column_blocks + block);
        kernels_.transform(task);
        kernels_.store(task, {job.out.data + 2 * first_of(block, rows), 2, 2 * rows});
      }
    });
  }

 private:
  int64_t first_of(int64_t block, int64_t count) const {
    return std::min(block * lanes_, count - lanes_);
  }

  /// Two blocks that overlap go to one thread, so the later one's numbers always stay.
  void for_each_block(const Context& context, int64_t count, int64_t length,
                      const auto& body) const {
    const int64_t whole = count / lanes_;
    if (context.threads() == 1) return body(0, divide_up(count, lanes_));
    for_each_share(context, whole, 16 * length * lanes_ * int64_t{sizeof(T)},
                   [&](int64_t begin, int64_t end) {
                     body(begin, end == whole ? divide_up(count, lanes_) : end);
                   });
  }

  const FftKernelsOf<T>& kernels_;
  int64_t lanes_;
  LanePlan<T> down_, across_;
  int64_t buffer_stride_;
  std::vector<std::complex<T>> common_;
  Buffer by_lane_;
};

}  // namespace

template <class T>
SharedTransform<T> direct_transform(int64_t length, Isa isa) {
  return is_smooth(length) ? std::make_shared<Direct<T>>(length, isa) : nullptr;
}

template <class T>
SharedTransform<T> two_step_transform(int64_t length, Isa isa) {
  const int64_t lanes = kernels_of<T>(isa).lanes;
  int64_t best = 0;
  double least = 0;
  for (int64_t rows = lanes; rows * rows <= length && is_smooth(length); ++rows) {
    if (length % rows != 0) continue;
    // Whole vectors matter most, and then a square shape, whose buffers are the smallest.
    const int64_t columns = length / rows;
    const auto waste =
        static_cast<double>(round_up(rows, lanes) * columns + round_up(columns, lanes) * rows);
    const double cost =
        waste * (1 + 0.01 * static_cast<double>(columns) / static_cast<double>(rows));
    if (best == 0 || cost < least) {
      best = rows;
      least = cost;
    }
  }
  return best == 0 ? nullptr : std::make_shared<TwoStep<T>>(best, length / best, isa);
}

template SharedTransform<float> direct_transform(int64_t, Isa);
template SharedTransform<double> direct_transform(int64_t, Isa);
template SharedTransform<float> two_step_transform(int64_t, Isa);
template SharedTransform<double> two_step_transform(int64_t, Isa);

}  // namespace opsmith::ops::signal

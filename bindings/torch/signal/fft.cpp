#include "opsmith/fft.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "base/loop_nest.h"
#include "ops/elementwise/operands.h"
#include "ops/signal/fft/problem.h"
#include "placement.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

/// The plans last used. Each is made outside the lock, so that a long one holds up nobody.
FftPlan plan_for(const Dims& lengths, DType signal) {
  constexpr size_t most_plans = 64;
  constexpr int64_t most_bytes = int64_t{256} << 20;
  struct Entry {
    Dims lengths;
    DType signal;
    FftPlan plan;
  };
  static std::mutex mutex;
  static std::list<Entry> recent;
  std::unique_lock lock(mutex);
  const auto found = std::ranges::find_if(
      recent, [&](const Entry& e) { return e.lengths == lengths && e.signal == signal; });
  if (found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
    return found->plan;
  }
  lock.unlock();
  FftPlan plan(lengths, signal);
  int64_t bytes = plan.bytes();
  if (bytes > most_bytes) return plan;
  lock.lock();
  size_t count = 1;
  recent.remove_if([&](const Entry& e) {
    return ++count > most_plans || (bytes += e.plan.bytes()) > most_bytes;
  });
  recent.push_front({lengths, signal, plan});
  return plan;
}

void fft(const Context& context, const Dims& lengths, const ConstView& x, const View& out,
         const FftOptions& options) {
  const DType signal = options.inverse ? out.dtype() : x.dtype();
  if (out.elements() == 0) return ops::signal::Problem(lengths, signal).check(x, out, options);
  plan_for(lengths, signal).run(context, x, out, options);
}

/// Transforms `axes`, of which the last is the real one, if there is a `real_length`.
template <class On>
struct FftCall {
  FftCall(const Tensor& x, const Ints& axes, bool inverse, const std::string& norm,
          std::optional<int64_t> real_length)
      : on(check, x),
        options{inverse, choose<FftNorm>(check, "norm", norm,
                                         {{"backward", FftNorm::backward},
                                          {"ortho", FftNorm::ortho},
                                          {"forward", FftNorm::forward}})},
        input(view_of(x)),
        shape(input.shape()) {
    Dims chosen;
    for (const int64_t given : axes) {
      const int axis = ops::elementwise::checked_axis(check, given, input.rank());
      check.that(std::ranges::count(chosen, axis) == 0, "axis {} is named twice", given);
      chosen.push_back(axis);
      lengths.push_back(input.size(axis));
    }
    check.that(!axes.empty(), "a transform needs at least one axis");
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (std::ranges::count(chosen, axis) == 0) order.push_back(axis);
    }
    for (const int64_t axis : chosen) order.push_back(axis);
    const bool single = input.dtype() == DType::float32 || input.dtype() == DType::complex64;
    const bool real = input.dtype() == DType::float32 || input.dtype() == DType::float64;
    check.that(real == (real_length && !inverse), "x cannot be {} in this transform",
               input.dtype());
    dtype = single ? ScalarType::ComplexFloat : ScalarType::ComplexDouble;
    if (!real_length) return;
    check.that(*real_length >= 1 && *real_length <= longest_fft,
               "real_length must be from 1 to {}, got {}", longest_fft, *real_length);
    lengths[lengths.rank() - 1] = *real_length;
    shape[static_cast<int>(chosen[chosen.rank() - 1])] =
        inverse ? *real_length : *real_length / 2 + 1;
    if (inverse) dtype = single ? ScalarType::Float : ScalarType::Double;
  }

  void run(const Tensor& out) const {
    const View view = mutable_view_of(out);
    check.shape("out", view, shape);
    fft(on.executor(), lengths, permuted(input, order), permuted(view, order), options);
  }

  Check check{"fft"};
  On on;
  FftOptions options;
  ConstView input;
  Dims shape, lengths, order;
  ScalarType dtype;
};

template <class On>
Tensor transformed(const Tensor& x, const Ints& axes, bool inverse, const std::string& norm,
                   std::optional<int64_t> real_length) {
  const FftCall<On> call(x, axes, inverse, norm, real_length);
  Tensor out = call.on.new_tensor(call.shape, call.dtype);
  call.run(out);
  return out;
}

template <class On>
void transform_in_place(const Tensor& x, const Ints& axes, bool inverse, const std::string& norm) {
  FftCall<On>(x, axes, inverse, norm, {}).run(x);
}

const Family fft_family{
    bind<transformed<OnCpu>, transformed<OnGpu>>("fft(Tensor x, int[] axes, bool inverse, "
                                                 "str norm, SymInt? real_length=None) -> Tensor"),
    bind<transform_in_place<OnCpu>, transform_in_place<OnGpu>>(
        "fft_in_place(Tensor(a!) x, int[] axes, bool inverse, str norm) -> ()"),
};

}  // namespace
}  // namespace opsmith::bindings

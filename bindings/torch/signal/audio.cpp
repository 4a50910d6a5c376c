#include "opsmith/audio.h"

#include <tuple>

#include "bridge.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

void apply_bfly4(const Tensor& data, const Tensor& twiddles, int64_t stride) {
  bfly4(torch_context(), mutable_view_of(data), view_of(twiddles), stride);
}

void apply_fftr(const Tensor& data) { fftr(torch_context(), mutable_view_of(data)); }

Tensor transformed(const Tensor& samples) {
  Check("fixed_point_rfft").rank("samples", view_of(samples), 2);
  Tensor bins = new_tensor({samples.size(0), samples.size(1) / 2 + 1, 2}, ScalarType::Short);
  fixed_point_rfft(torch_context(), view_of(samples), mutable_view_of(bins));
  return bins;
}

Tensor accumulated(const Tensor& x, const Tensor& widths, const Tensor& weights) {
  Check("filterbank_accumulate").rank("x", view_of(x), 2);
  Tensor out = new_tensor({x.size(0), std::max<int64_t>(widths.numel() - 1, 0)}, ScalarType::Long);
  filterbank_accumulate(torch_context(), view_of(x), view_of(widths), view_of(weights),
                        mutable_view_of(out));
  return out;
}

std::tuple<Tensor, Tensor> mel_energies(const Tensor& samples, int64_t sample_rate, int64_t window,
                                        int64_t step, int64_t channels, double low, double high) {
  Check("mel_filterbank").rank("samples", view_of(samples), 2);
  const MelOptions options{sample_rate, window, step, channels, low, high};
  const int64_t frames = mel_frames(samples.size(1), options);
  Tensor energies = new_tensor({samples.size(0), frames, channels}, ScalarType::Long);
  Tensor shifts = new_tensor({samples.size(0), frames}, ScalarType::Int);
  mel_filterbank(torch_context(), view_of(samples), mutable_view_of(energies),
                 mutable_view_of(shifts), options);
  return {energies, shifts};
}

const Family audio_family{
    bind<apply_bfly4>("bfly4(Tensor(a!) data, Tensor twiddles, int stride) -> ()"),
    bind<apply_fftr>("fftr(Tensor(a!) data) -> ()"),
    bind<transformed>("fixed_point_rfft(Tensor samples) -> Tensor"),
    bind<accumulated>("filterbank_accumulate(Tensor x, Tensor widths, Tensor weights) -> Tensor"),
    bind<mel_energies>("mel_filterbank(Tensor samples, int sample_rate, int window, int step, int "
                       "channels, float low, float high) -> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace opsmith::bindings

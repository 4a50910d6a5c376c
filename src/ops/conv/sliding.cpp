#include "ops/conv/sliding.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "base/prefetch.h"
#include "kernels/conv/kernels.h"
#include "runtime/caches.h"

namespace opsmith::ops::conv {
namespace {

class SlidingPhase {
 public:
  SlidingPhase(const Context& context, const DepthwiseCall& call, const DepthwiseFilter& filter,
               const gemm::Epilogue& epilogue)
      : kernel_(filter.integers ? conv_code_kernels(context.isa()).slide_over_codes
                                : conv_kernels(context.isa()).slide_over_floats),
        x_(call.x),
        meaning_(call.meaning),
        filter_(filter),
        epilogue_(epilogue),
        rows_(axis_of(call.convolution.window, 0, x_.size(1), call.out[1])),
        columns_(axis_of(call.convolution.window, 1, x_.size(2), call.out[2])),
        pairs_(divide_up(rows_.outputs, 2)),
        all_pairs_(x_.size(0) * pairs_) {
    const int64_t channels = x_.size(3);
    workers = workers_for(context, call.out.product() * 8);
    // Workers divide the channels only when there are too few rows to go round, in blocks that
    // share no cache line of codes.
    block_channels_ = std::min(
        round_up(divide_up(channels, divide_up(workers, all_pairs_)), cache_line), channels);
    blocks_ = divide_up(channels, block_channels_);
    const int64_t tasks_each = workers > 1 && all_pairs_ >= 128 * int64_t{workers} ? 8 : 1;
    bands_ = std::min(workers / std::gcd<int64_t>(workers, blocks_) * tasks_each, all_pairs_);
    tasks = bands_ * blocks_;
    prefetches_ = blocks_ == 1 && x_.bytes() / workers > cache_sizes().second / 2;
    // A line more, so that a channel's sums do not all fall into a few sets of the cache.
    sums_stride_ = round_up(4 * block_channels_, 2 * cache_line) + cache_line;
    scratch.take(4 * columns_.outputs);
    sums_at_ = scratch.take(2 * columns_.outputs * sums_stride_);
  }

  void run(const Task& task) const {
    const int64_t band = task.number / blocks_, channel = task.number % blocks_ * block_channels_;
    for (int64_t pair = part_start(all_pairs_, bands_, band);
         pair < part_start(all_pairs_, bands_, band + 1); ++pair)
      make_pair_of_rows(task, pair / pairs_, pair % pairs_ * 2, channel);
  }

  int workers = 1;
  int64_t tasks = 0;
  ScratchLayout scratch;

 private:
  SlidingRows inputs_of(const Frame& frame, int64_t image, int64_t row, int64_t channel) const {
    const Array& zeros = meaning_.zero_points;
    SlidingRows rows{};
    rows.stride = rows_.stride;
    rows.input_step = x_.size(3) * size_of(x_.dtype());
    rows.width = columns_.inputs;
    rows.first_column = columns_.start(0);
    rows.is_signed = x_.dtype() == DType::int8;
    rows.zero_point = zeros.present() ? frame.at<int32_t>(zeros.place)[image] : meaning_.zero_point;
    rows.weights = filter_.words.data() + 4 * channel;
    rows.tap_step = filter_.tap_bytes;
    rows.pixels = columns_.outputs;
    rows.channels = std::min(block_channels_, x_.size(3) - channel);
    const auto input_row = [&](int64_t r) -> const std::byte* {
      if (!below(r, rows_.inputs)) return nullptr;
      return frame.at(x_.place + ((image * rows_.inputs + r) * rows.width * rows.input_step +
                                  channel * size_of(x_.dtype())));
    };
    for (int64_t r = 0; r < rows.stride + 3; ++r) rows.inputs[r] = input_row(rows_.start(row) + r);
    if (prefetches_) rows.upcoming = input_row(rows_.start(row) + rows.stride + 3);
    return rows;
  }

  bool kernel_applies(const FusedEpilogue& steps) const {
    return steps.residual == nullptr && !meaning_.scales.present() &&
           steps.gives_codes == filter_.integers;
  }

  void make_pair_of_rows(const Task& task, int64_t image, int64_t row, int64_t channel) const {
    SlidingRows rows = inputs_of(task.frame, image, row, channel);
    const int64_t count = std::min<int64_t>(rows_.outputs - row, 2);
    gemm::OutputPosition position{0, (image * rows_.outputs + row) * rows.pixels, 1, channel};
    if (epilogue_.fused()) rows.epilogue = epilogue_.bind_fused(task.frame, position, {});
    const bool finishes = epilogue_.fused() && kernel_applies(rows.epilogue);
    if (!finishes) {
      rows.epilogue = {};
      rows.epilogue.out = task.scratch + sums_at_;
      rows.epilogue.out_stride = sums_stride_;
    }
    rows.second_row = (count - 1) * rows.pixels * rows.epilogue.out_stride;
    kernel_(rows);
    if (finishes) return;

    auto* scales = reinterpret_cast<float*>(task.scratch);
    if (meaning_.scales.present())
      std::fill_n(scales, rows.pixels, task.frame.at<float>(meaning_.scales.place)[image]);
    for (int64_t r = 0; r < count; ++r, position.row += rows.pixels) {
      epilogue_.finish(task.frame, position,
                       {rows.epilogue.out + r * rows.second_row, rows.pixels, rows.channels,
                        sums_stride_, epilogue_.sums()},
                       {nullptr, nullptr, scales, nullptr});
    }
  }

  void (*kernel_)(const SlidingRows&);
  Array x_;
  gemm::CodeMeaning meaning_;
  const DepthwiseFilter& filter_;
  const gemm::Epilogue& epilogue_;
  Axis rows_, columns_;
  int64_t pairs_, all_pairs_;  ///< Of rows of outputs: in an image, and in the batch.
  int64_t block_channels_, blocks_, bands_;
  bool prefetches_;
  int64_t sums_stride_, sums_at_;
};

}  // namespace

bool can_slide(const gemm::PackedWeights& weights, const Convolution& convolution, bool integers) {
  const Window& window = convolution.window;
  using Pair = std::array<int64_t, 2>;
  return !convolution.transposed && window.size == Pair{3, 3} && window.dilation == Pair{1, 1} &&
         (window.stride == Pair{1, 1} || window.stride == Pair{2, 2}) &&
         (!integers ||
          (weights.shift() == 0 && conv_code_kernels(weights.isa).slide_over_codes != nullptr));
}

void add_sliding(Planner& planner, const DepthwiseCall& call, const DepthwiseFilter& filter,
                 const gemm::Epilogue& epilogue) {
  const auto& phase =
      planner.keep(std::make_shared<const SlidingPhase>(planner.context(), call, filter, epilogue));
  planner.add_phase(phase.workers, phase.tasks, phase.scratch.bytes(),
                    [&phase](const Task& task) { phase.run(task); });
}

}  // namespace opsmith::ops::conv

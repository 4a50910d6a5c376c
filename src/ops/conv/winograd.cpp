#include "ops/conv/winograd.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/prefetch.h"
#include "kernels/conv/kernels.h"
#include "kernels/formats/kernels.h"
#include "ops/gemm/tiles.h"
#include "runtime/caches.h"

namespace opsmith::ops::conv {
namespace {

constexpr int64_t tile_side = winograd_outputs;
constexpr int64_t positions = int64_t{winograd_inputs} * winograd_inputs;
// Sums are visited once for so many channels, whose transformed filters for one row of positions
// fill about half of the first-level cache with AVX2. It is a constant, since rounding depends on
// it.
constexpr int64_t channels_together = 64;
constexpr float largest_input = 0x1p60F;

class WinogradPhase {
 public:
  WinogradPhase(const Context& context, const WinogradCall& call, gemm::Epilogue epilogue)
      : kernels_(conv_kernels(context.isa())),
        kernel_(float_kernels(context.isa()).float32),
        x_(call.x),
        weights_(call.weights),
        out_(call.out),
        padding_(call.window.padding_before),
        epilogue_(std::move(epilogue)),
        channels_(x_.size(3)),
        down_(divide_up(out_[1], tile_side)),
        across_(divide_up(out_[2], tile_side)),
        tiles_(out_[0] * down_ * across_),
        panel_bytes_(4 * kernel_.columns) {
    workers = workers_for(context, positions * channels_ * weights_.n * (tiles_ / 2 + 2));
    // A block's transformed inputs should stay in the second-level cache, but each block transforms
    // the filters again, which costs about as much as multiplying them by four tiles.
    const int64_t most =
        std::clamp<int64_t>(cache_sizes().second / 2 / (4 * positions * channels_), 30, 60);
    blocks_ = divide_up(tiles_, most);
    if (blocks_ > 1 || weights_.panels < workers)
      blocks_ = std::min(
          round_up(blocks_,
                   workers / std::gcd<int64_t>(workers, blocks_ >= workers ? 1 : weights_.panels)),
          tiles_);
    tasks = blocks_ * weights_.panels;

    const int64_t block_tiles = divide_up(tiles_, blocks_);
    // The extra lines keep the 36 positions of a tile from falling into one set of the cache.
    inputs_step_ = round_up(block_tiles * 4 * channels_together, cache_line) + cache_line;
    filters_step_ = channels_together * panel_bytes_ + cache_line;
    sums_step_ = round_up(block_tiles * panel_bytes_, cache_line) + cache_line;
    scratch.take(sizeof(int64_t));
    zeros_at_ = scratch.take(4 * channels_);
    decoded_at_ = scratch.take(
        weights_.format == NumberFormat::float32 ? 0 : 9 * channels_together * panel_bytes_);
    filters_at_ = scratch.take(winograd_inputs * filters_step_);
    sums_at_ = scratch.take(positions * sums_step_);
    outputs_at_ = scratch.take(
        tile_side * tile_side * std::min(block_tiles, across_) * panel_bytes_ + cache_line);
    inputs_at_ = scratch.take(divide_up(channels_, channels_together) * positions * inputs_step_);
  }

  void run(const Task& task) const {
    const int64_t block = task.number / weights_.panels, panel = task.number % weights_.panels;
    const Interval tiles{part_start(tiles_, blocks_, block),
                         part_start(tiles_, blocks_, block + 1)};
    auto& transformed_block = *reinterpret_cast<int64_t*>(task.scratch);
    if (task.first) std::memset(task.scratch + zeros_at_, 0, 4 * channels_);
    if (task.first || transformed_block != block) transform_inputs(task, tiles);
    transformed_block = block;
    for (int64_t channel = 0; channel < channels_; channel += channels_together)
      multiply(task.scratch, tiles.end - tiles.first, panel, channel);
    finish(task, tiles, panel);
  }

  int workers = 1;
  int64_t tasks = 0;
  ScratchLayout scratch;

 private:
  /// They lie by chunk of channels, then by position, then by tile.
  void transform_inputs(const Task& task, Interval tiles) const {
    const int64_t height = x_.size(1), width = x_.size(2);
    for (int64_t tile = tiles.first; tile < tiles.end; ++tile) {
      const int64_t image = tile / across_ / down_;
      const int64_t top = tile / across_ % down_ * tile_side - padding_[0],
                    left = tile % across_ * tile_side - padding_[1];
      const float* pixels[positions];
      for (int64_t i = 0; i < positions; ++i) {
        const int64_t row = top + i / winograd_inputs, column = left + i % winograd_inputs;
        pixels[i] = below(row, height) && below(column, width)
                        ? task.frame.at<float>(x_.place) +
                              ((image * height + row) * width + column) * channels_
                        : reinterpret_cast<const float*>(task.scratch + zeros_at_);
      }
      std::byte* to = task.scratch + inputs_at_ + (tile - tiles.first) * 4 * channels_together;
      for (int64_t channel = 0; channel < channels_;
           channel += channels_together, to += positions * inputs_step_)
        kernels_.winograd_inputs(pixels, channel, std::min(channels_together, channels_ - channel),
                                 to, inputs_step_);
    }
  }

  /// The packed weights that follow those of a tap and a chunk of channels.
  gemm::Region weights_after(int64_t panel, int64_t tap, int64_t channel) const {
    channel += channels_together;
    if (channel >= channels_) {
      channel = 0;
      panel = (panel + 1) % weights_.panels;
    }
    const int64_t count = std::min(channels_together, channels_ - channel);
    return {reinterpret_cast<const std::byte*>(
                weights_.stored(panel, tap * channels_ + channel, count).words),
            1, weights_.traits().bytes_for(count) * weights_.width, 0};
  }

  void multiply(std::byte* memory, int64_t tiles, int64_t panel, int64_t channel) const {
    const int64_t count = std::min(channels_together, channels_ - channel);
    const float* taps[9];
    for (int64_t tap = 0; tap < 9; ++tap) {
      auto* buffer =
          reinterpret_cast<float*>(memory + decoded_at_ + tap * channels_together * panel_bytes_);
      taps[tap] = weights_.floats(panel, tap * channels_ + channel, count, buffer);
    }
    const int64_t vectors =
        divide_up(std::min(weights_.width, weights_.n - panel * weights_.width), kernel_.lanes);
    for (int64_t position = 0; position < positions; ++position) {
      if (position % winograd_inputs == 0)
        kernels_.winograd_filters(taps, position / winograd_inputs, count * weights_.width,
                                  memory + filters_at_, filters_step_);
      Tiles work{};
      work.left =
          memory + inputs_at_ + (channel / channels_together * positions + position) * inputs_step_;
      work.left_stride = 4 * channels_together;
      work.left_ahead = inputs_step_;
      work.rows = tiles;
      work.right = memory + filters_at_ + position % winograd_inputs * filters_step_;
      work.steps = count;
      work.sums = memory + sums_at_ + position * sums_step_;
      work.earlier = channel == 0 ? nullptr : work.sums;
      work.sums_stride = work.earlier_stride = panel_bytes_;
      // Each tap's next weights arrive during four positions.
      gemm::Region next = weights_after(panel, position / 4, channel);
      next.run_bytes /= 4;
      next.data += position % 4 * next.run_bytes;
      gemm::multiply_tiles(kernel_, work, vectors, next);
    }
  }

  /// Neighbouring tiles are transformed back side by side, so that the epilogue gets long rows.
  void finish(const Task& task, Interval tiles, int64_t panel) const {
    const int64_t first_column = panel * weights_.width;
    std::byte* const outputs = task.scratch + outputs_at_;
    for (int64_t tile = tiles.first, count = 0; tile < tiles.end; tile += count) {
      const int64_t image = tile / across_ / down_, top = tile / across_ % down_ * tile_side,
                    left = tile % across_ * tile_side;
      count = std::min(tiles.end - tile, across_ - tile % across_);
      const int64_t row_bytes = count * tile_side * panel_bytes_;
      kernels_.winograd_outputs(task.scratch + sums_at_ + (tile - tiles.first) * panel_bytes_,
                                sums_step_, count, outputs, row_bytes);
      for (int64_t row = 0; row < std::min(tile_side, out_[1] - top); ++row) {
        epilogue_.finish(
            task.frame, {0, (image * out_[1] + top + row) * out_[2] + left, 1, first_column},
            {outputs + row * row_bytes, std::min(count * tile_side, out_[2] - left),
             std::min(weights_.width, weights_.n - first_column), panel_bytes_, DType::float32});
      }
    }
  }

  const ConvKernels& kernels_;
  const Microkernel& kernel_;
  Array x_;
  gemm::PackedWeights weights_;
  Dims out_;
  std::array<int64_t, 2> padding_;
  gemm::Epilogue epilogue_;
  int64_t channels_, down_, across_, tiles_, panel_bytes_;
  int64_t blocks_;
  int64_t inputs_step_, filters_step_, sums_step_;
  int64_t zeros_at_, decoded_at_, filters_at_, sums_at_, outputs_at_, inputs_at_;
};

/// Adds a phase that sets a flag for each of its tasks whose inputs are not all moderate, and
/// returns whether any is set.
std::function<bool(const Frame&)> add_scan(Planner& planner, const Array& x) {
  const int64_t count = x.elements();
  const int64_t tasks = workers_for(planner.context(), 4 * count);
  const Place flags = planner.reserve(tasks);
  planner.add_phase(
      static_cast<int>(tasks), tasks, 0,
      [=, values = x.place, widen = format_kernels(planner.isa()).widen_range](const Task& task) {
        const int64_t first = part_start(count, tasks, task.number);
        float low = 0, high = 0;
        widen(task.frame.at<float>(values) + first, DType::float32,
              part_start(count, tasks, task.number + 1) - first, low, high);
        task.frame.at<bool>(flags)[task.number] = !(high - low < largest_input);
      });
  return [=](const Frame& frame) {
    return std::ranges::count(std::span(frame.at<bool>(flags), tasks), true) > 0;
  };
}

}  // namespace

bool winograd_pays(const ConstView& x, const Dims& out, const Convolution& convolution) {
  const Window& window = convolution.window;
  const std::array<int64_t, 2> ones{1, 1};
  if (x.dtype() != DType::float32 || convolution.transposed || convolution.groups != 1 ||
      x.size(3) % 8 != 0 || window.size != std::array<int64_t, 2>{3, 3} || window.stride != ones ||
      window.dilation != ones)
    return false;
  // These are in multiply-adds. Transforming a number, there or back, costs about 48 of them, and a
  // filter's number about 4.
  const auto inputs = static_cast<double>(x.size(3)), outputs = static_cast<double>(out[3]);
  const auto tiles =
      static_cast<double>(out[0] * divide_up(out[1], tile_side) * divide_up(out[2], tile_side));
  const double transformed =
      positions * (tiles * (inputs * outputs + 12 * (inputs + outputs)) + 4 * inputs * outputs);
  return transformed < 0.8 * 9 * static_cast<double>(out.product()) * inputs;
}

void add_winograd(Planner& planner, const WinogradCall& call, const gemm::Finishing& finishing,
                  const gemm::LayerArrays& arrays, FunctionRef<void()> add_direct) {
  const auto extreme = add_scan(planner, call.x);
  std::vector<gemm::PlannedStep> steps;
  finishing.append_steps(planner, {}, arrays, steps);
  const auto& phase = planner.keep(std::make_shared<const WinogradPhase>(
      planner.context(), call,
      gemm::Epilogue(planner.isa(), DType::float32, std::move(steps),
                     gemm::StepOperand::matrix(arrays.out))));
  planner.add_phase(phase.workers, phase.tasks, phase.scratch.bytes(),
                    [&phase, extreme](const Task& task) {
                      if (!extreme(task.frame)) phase.run(task);
                    });
  planner.add_phases_if(extreme, add_direct);
}

}  // namespace opsmith::ops::conv

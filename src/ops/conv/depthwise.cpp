#include "ops/conv/depthwise.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "base/prefetch.h"
#include "base/unaligned.h"
#include "kernels/conv/kernels.h"
#include "ops/conv/sliding.h"
#include "runtime/caches.h"

namespace opsmith::ops::conv {
namespace {

// Sums that cannot be finished in registers are finished this many pixels at a time.
constexpr int64_t finished_pixels = 48;
// Blocks of channels are multiples of this, so that they share no cache line of 8-bit codes.
constexpr int64_t channel_grain = 64;

void copy_floats(const gemm::PackedWeights& weights, DepthwiseFilter& filter) {
  const Buffer buffer(4 * weights.depth * weights.width);
  for (int64_t panel = 0; panel < weights.panels; ++panel) {
    const float* from = weights.floats(panel, 0, weights.k, buffer.data<float>());
    for (int64_t tap = 0; tap < weights.k; ++tap) {
      std::memcpy(filter.words.data() + tap * filter.tap_bytes + 4 * panel * weights.width,
                  from + tap * weights.width, 4 * weights.width);
    }
  }
}

void pair_codes(const gemm::PackedWeights& weights, int64_t filter_width, DepthwiseFilter& filter) {
  const int32_t shift = weights.shift();
  for (int64_t tap = 0; tap < weights.k; ++tap) {
    const int64_t across = tap % filter_width;
    const int64_t word =
        tap / filter_width * filter.words_across + (filter.paired ? across / 2 : across);
    const int second = filter.paired && across % 2 == 1 ? 16 : 0;
    const auto to_top = static_cast<int>(24 - 8 * (tap % 4));
    auto* to = reinterpret_cast<uint32_t*>(filter.words.data() + word * filter.tap_bytes);
    for (int64_t panel = 0, width = weights.width; panel < weights.panels; ++panel, to += width) {
      const uint32_t* from = weights.words_of(panel) + tap / 4 * width;
      for (int64_t c = 0; c < width; ++c) {
        const uint32_t half = ((static_cast<int32_t>(from[c] << to_top) >> 24) + shift) & 0xffffU;
        to[c] = second == 0 ? half : to[c] | half << 16;
      }
    }
  }
}

void stack_codes(const gemm::PackedWeights& weights, DepthwiseFilter& filter) {
  for (int64_t tap = 0; tap < weights.k; ++tap) {
    auto* to = reinterpret_cast<uint32_t*>(filter.words.data() + tap % 3 * filter.tap_bytes);
    for (int64_t panel = 0, width = weights.width; panel < weights.panels; ++panel, to += width) {
      const uint32_t* from = weights.words_of(panel) + tap / 4 * width;
      for (int64_t c = 0; c < width; ++c) {
        const uint32_t code = from[c] >> (tap % 4 * 8) & 255;
        to[c] = tap < 3 ? code : to[c] | code << (tap / 3 * 8);
      }
    }
  }
}

/// How the columns of an image become the words of a staged row.
struct WordColumns {
  WordColumns(const Axis& pixels, bool paired) : axis(pixels), pixel_count(pixels.inputs) {
    if (!paired) return;
    // Word j holds pixels `first + j * step` and the next. With an even stride, only every other
    // such pair is ever read.
    step = std::gcd<int64_t>(pixels.stride, 2);
    first = step == 1 || pixels.padding % 2 != 0 ? -1 : 0;
    axis.inputs = divide_up(pixels.inputs - first, step);
    axis.stride /= step;
    axis.dilation = 2 / step;
    axis.padding = (pixels.padding + first) / step;
    axis.taps = divide_up(pixels.taps, 2);
  }

  Axis axis;  ///< Over words instead of pixels.
  int64_t pixel_count;
  int64_t first = 0;
  int64_t step = 1;
};

/// An ordinary convolution, or a phase of a transposed one.
class DepthwisePhase {
 public:
  DepthwisePhase(const Context& context, const DepthwiseCall& call, const DepthwiseFilter& filter,
                 const gemm::Epilogue& epilogue, const Axis& rows, const Axis& columns)
      : isa_(context.isa()),
        x_(call.x),
        meaning_(call.meaning),
        out_(call.out),
        filter_(filter),
        epilogue_(epilogue),
        rows_(rows),
        words_(columns, filter.paired),
        lines_(split_by_taps_inside(words_.axis)),
        staged_(x_.dtype() != DType::float32),
        slots_(std::clamp<int64_t>(divide_up(rows.inputs, rows.dilation), 1,
                                   std::max<int64_t>(rows.taps, 1))) {
    const int64_t channels = x_.size(3), all_rows = x_.size(0) * rows.outputs;
    workers = workers_for(context,
                          all_rows * columns.outputs * channels * (rows.taps * columns.taps + 4));
    // Workers that divided a pixel's channels would prefetch each other's outputs, which on two
    // cores halved the speed. So they do that only when there are too few rows to go round.
    int64_t blocks = divide_up(workers, std::max<int64_t>(all_rows / 2, 1));
    if (staged_)
      blocks = std::max(
          blocks, divide_up(4 * slots_ * words_.axis.inputs * channels, cache_sizes().second / 4));
    block_channels_ = std::min(round_up(divide_up(channels, blocks), channel_grain), channels);
    blocks_ = divide_up(channels, block_channels_);
    bands_ = std::min(workers / std::gcd<int64_t>(workers, blocks_) *
                          (workers > 1 && all_rows >= 256 * int64_t{workers} ? 8 : 1),
                      all_rows);
    tasks = bands_ * blocks_;

    sums_stride_ = round_up(4 * block_channels_, 2 * cache_line);
    slot_bytes_ =
        staged_ ? round_up(4 * words_.axis.inputs * block_channels_, cache_line) + cache_line : 0;
    scratch.take(8 * slots_);
    taps_at_ =
        scratch.take(rows.taps * words_.axis.taps * static_cast<int64_t>(sizeof(DepthwiseTap)));
    rows_at_ = scratch.take(8 * rows.taps);
    scales_at_ = scratch.take(4 * finished_pixels);
    sums_at_ = scratch.take(epilogue.fused() ? 0 : finished_pixels * sums_stride_);
    slots_at_ = scratch.take(slots_ * slot_bytes_);
  }

  void run(const Task& task) const {
    const int64_t band = task.number / blocks_, channel = task.number % blocks_ * block_channels_;
    const int64_t all_rows = x_.size(0) * rows_.outputs;
    std::fill_n(reinterpret_cast<int64_t*>(task.scratch), slots_, -1);
    for (int64_t number = part_start(all_rows, bands_, band);
         number < part_start(all_rows, bands_, band + 1); ++number)
      make_row(task, {number / rows_.outputs, number % rows_.outputs, channel,
                      std::min(block_channels_, x_.size(3) - channel)});
  }

  int workers = 1;
  int64_t tasks = 0;
  ScratchLayout scratch;

 private:
  struct OutputRow {
    int64_t image, row, channel, channels;
  };

  /// Returns an input row as words. A staged one stays in its slot for the next rows of outputs.
  const std::byte* input_row(const Task& task, const OutputRow& out, int64_t row) const {
    const int64_t number = out.image * rows_.inputs + row;
    const int64_t size = size_of(x_.dtype()), pixel_bytes = x_.size(3) * size;
    const std::byte* from =
        task.frame.at(x_.place + (number * words_.pixel_count * pixel_bytes + out.channel * size));
    if (!staged_) return from;
    const int64_t slot = row / rows_.dilation % slots_;
    std::byte* to = task.scratch + slots_at_ + slot * slot_bytes_;
    if (std::exchange(reinterpret_cast<int64_t*>(task.scratch)[slot], number) == number) return to;
    if (!filter_.integers) {
      float_kernels(isa_).copy_block(
          {from, words_.pixel_count, out.channels, pixel_bytes, size, x_.dtype()}, to,
          4 * out.channels, out.channels);
      return to;
    }
    const Array& zeros = meaning_.zero_points;
    conv_kernels(isa_).pair_pixels(
        {.codes = from,
         .pixels = words_.pixel_count,
         .pixel_step = pixel_bytes,
         .channels = out.channels,
         .is_signed = x_.dtype() == DType::int8,
         .zero_point =
             zeros.present() ? task.frame.at<int32_t>(zeros.place)[out.image] : meaning_.zero_point,
         .paired = filter_.paired,
         .first = words_.first,
         .step = words_.step,
         .words = words_.axis.inputs,
         .to = reinterpret_cast<uint32_t*>(to)});
    return to;
  }

  void make_row(const Task& task, const OutputRow& out) const {
    const Interval inside = rows_.taps_inside(out.row);
    auto* inputs = reinterpret_cast<const std::byte**>(task.scratch + rows_at_);
    for (int64_t r = inside.first; r < inside.end; ++r)
      inputs[r] = input_row(task, out, rows_.start(out.row) + r * rows_.dilation);
    auto* scales = reinterpret_cast<float*>(task.scratch + scales_at_);
    if (meaning_.scales.present())
      std::fill_n(scales, finished_pixels, task.frame.at<float>(meaning_.scales.place)[out.image]);

    const int64_t word_step = 4 * (staged_ ? out.channels : x_.size(3));
    const std::byte* origin = inside.empty() ? task.scratch : inputs[inside.first];
    auto* taps = reinterpret_cast<DepthwiseTap*>(task.scratch + taps_at_);
    for (const Axis& line : lines_) {
      int64_t count = 0;
      for (int64_t r = inside.first; r < inside.end; ++r) {
        for (int64_t c = 0; c < line.taps; ++c) {
          taps[count++] = {inputs[r] - origin + (line.start(0) + c * line.dilation) * word_step,
                           (rows_.tap_in_filter(r) * filter_.words_across + line.tap_in_filter(c)) *
                               filter_.tap_bytes};
        }
      }
      // The next row of outputs is the first to read the inputs of its last taps.
      std::array<int64_t, 4> upcoming{};
      int64_t upcoming_count = 0;
      const int64_t row_bytes = words_.pixel_count * word_step;
      for (int64_t r = 0; !staged_ && count > 0 && r < std::min<int64_t>(rows_.stride, 2); ++r) {
        for (int64_t c = 0; c < std::min<int64_t>(line.stride, 2); ++c)
          upcoming[upcoming_count++] =
              taps[count - 1].input + (rows_.stride - r) * row_bytes - c * word_step;
      }
      const int64_t first_pixel =
          (out.image * out_[1] + rows_.first_output + out.row * rows_.output_step) * out_[2] +
          line.first_output;
      const int64_t together =
          epilogue_.fused() && !meaning_.scales.present() ? line.outputs : finished_pixels;
      for (int64_t done = 0; done < line.outputs; done += together) {
        const int64_t pixel_step = count == 0 ? 0 : line.stride * word_step;
        DepthwiseLine work{.input = origin + done * pixel_step,
                           .pixel_step = pixel_step,
                           .pixels = std::min(together, line.outputs - done),
                           .channels = out.channels,
                           .weights = filter_.words.data() + 4 * out.channel,
                           .taps = taps,
                           .tap_count = count,
                           .epilogue = nullptr,
                           .sums = task.scratch + sums_at_,
                           .sums_stride = sums_stride_,
                           .upcoming = upcoming.data(),
                           .upcoming_count = upcoming_count};
        multiply(task.frame, work,
                 {0, first_pixel + done * line.output_step, line.output_step, out.channel},
                 {nullptr, nullptr, scales, nullptr});
      }
    }
  }

  void multiply(const Frame& frame, DepthwiseLine& work, const gemm::OutputPosition& position,
                const OperandSummaries& summaries) const {
    const auto kernel = filter_.integers ? conv_kernels(isa_).depthwise_halves
                                         : conv_kernels(isa_).depthwise_floats;
    if (epilogue_.fused()) {
      const FusedEpilogue fused = epilogue_.bind_fused(frame, position, summaries);
      work.epilogue = &fused;
      work.upcoming_out =
          fused.out + rows_.output_step * out_[2] * (fused.out_stride / position.row_step);
      return kernel(work);
    }
    kernel(work);
    epilogue_.finish(frame, position,
                     {work.sums, work.pixels, work.channels, work.sums_stride, epilogue_.sums()},
                     summaries);
  }

  Isa isa_;
  Array x_;
  gemm::CodeMeaning meaning_;
  Dims out_;
  const DepthwiseFilter& filter_;
  const gemm::Epilogue& epilogue_;
  Axis rows_;
  WordColumns words_;
  std::vector<Axis> lines_;  ///< The runs of a row's outputs that have the same taps in the image.
  bool staged_;
  int64_t slots_;
  int64_t block_channels_, blocks_, bands_;
  int64_t sums_stride_, slot_bytes_;
  int64_t taps_at_, rows_at_, scales_at_, sums_at_, slots_at_;
};

}  // namespace

DepthwiseFilter::DepthwiseFilter(const gemm::PackedWeights& weights, const Convolution& convolution,
                                 bool takes_codes)
    : integers(takes_codes),
      slides(can_slide(weights, convolution, integers)),
      paired(integers && !convolution.transposed && convolution.window.dilation[1] == 1),
      words_across(divide_up(convolution.window.size[1], paired ? 2 : 1)),
      // A line more, so that a channel's taps do not all fall into one set of the cache.
      tap_bytes(round_up(4 * weights.panels * weights.width, cache_line) + cache_line),
      words(convolution.window.size[0] * words_across * tap_bytes) {
  if (!integers) {
    copy_floats(weights, *this);
  } else if (slides) {
    stack_codes(weights, *this);
  } else {
    pair_codes(weights, convolution.window.size[1], *this);
  }
}

Array repeat_channels(Planner& planner, const Array& x, int64_t times) {
  if (times == 1) return x;
  const Array repeated =
      planner.temporary(x.dtype(), {x.size(0), x.size(1), x.size(2), x.size(3) * times});
  const auto add_for = [&]<class T>(T) {
    planner.add_ranges(
        x.elements(), 8 * times, 0,
        [times, from = x.place, to = repeated.place](const Task& task, int64_t begin, int64_t end) {
          const std::byte* const values = task.frame.at(from);
          T* const copies = task.frame.at<T>(to);
          for (int64_t i = begin; i < end; ++i) {
            const T value = read_unaligned<T>(values + i * sizeof(T));
            for (int64_t copy = 0; copy < times; ++copy) copies[i * times + copy] = value;
          }
        });
  };
  const int64_t size = size_of(x.dtype());
  size == 1 ? add_for(uint8_t{}) : size == 2 ? add_for(uint16_t{}) : add_for(uint32_t{});
  return repeated;
}

void add_depthwise(Planner& planner, const DepthwiseCall& call,
                   std::shared_ptr<const DepthwiseFilter> filter, const gemm::Finishing& finishing,
                   const gemm::LayerArrays& arrays) {
  const DepthwiseFilter& kept = planner.keep(std::move(filter));
  std::vector<gemm::PlannedStep> steps;
  finishing.append_steps(
      planner, {kept.integers, call.meaning.scales.present(), call.weight_scales}, arrays, steps);
  const auto& epilogue = planner.keep(std::make_shared<const gemm::Epilogue>(
      planner.isa(), kept.integers ? DType::int32 : DType::float32, std::move(steps),
      gemm::StepOperand::matrix(arrays.out)));
  if (kept.slides && (kept.integers || call.x.dtype() == DType::float32))
    return add_sliding(planner, call, kept, epilogue);
  const std::vector<Axis> column_phases =
      phases_of(call.convolution, 1, call.x.size(2), call.out[2]);
  for (const Axis& rows : phases_of(call.convolution, 0, call.x.size(1), call.out[1])) {
    for (const Axis& columns : column_phases) {
      const auto& phase = planner.keep(std::make_shared<const DepthwisePhase>(
          planner.context(), call, kept, epilogue, rows, columns));
      planner.add_phase(phase.workers, phase.tasks, phase.scratch.bytes(),
                        [&phase](const Task& task) { phase.run(task); });
    }
  }
}

}  // namespace opsmith::ops::conv

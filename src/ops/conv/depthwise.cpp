// Depthwise convolution in float32, which holds sums of 8-bit products exactly.

#include <algorithm>
#include <limits>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "kernels/conv/kernels.h"
#include "ops/conv/bands.h"
#include "runtime/cpu.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith::ops::conv {
namespace {

// Sums that go through the epilogue do so from the first-level cache.
constexpr int64_t sums_bytes_wanted = 16 << 10;

/// The weights as float32 panels: where they are stored, or else expanded into `buffer`.
const float* float_weights(const Pass& pass, Isa isa, float* buffer) {
  const gemm::PackedWeights& weights = pass.weights;
  if (weights.coding == Coding::float32) return reinterpret_cast<const float*>(weights.words_of(0));
  for (int64_t panel = 0; panel < weights.panels; ++panel) {
    float* to = buffer + panel * weights.depth * weights.width;
    if (pass.integers()) {
      indirect_kernels(isa).expand_codes_to_floats(
          {weights.words_of(panel), 0, weights.k, weights.centre()}, to);
    } else {
      Tile tile{};
      tile.steps = weights.depth;
      weights.prepare(panel, 0, tile, reinterpret_cast<std::byte*>(to));
    }
  }
  return buffer;
}

struct Depthwise {
  const Pass& pass;
  Isa isa;
  const Bands& bands;
  const float* weights;
  int64_t sums_stride;
  int64_t pixels_together;

  void make_row(const Band& band, int64_t r, const std::byte* staged, std::byte* sums) const {
    const Axis& rows = pass.rows;
    const Axis& columns = pass.columns;
    const int64_t width = pass.weights.width;
    const int64_t top = bands.staged() ? r * rows.stride : rows.start(band.row + r);
    const TapRange taps(top, rows.dilation, rows.taps,
                        bands.staged() ? std::numeric_limits<int64_t>::max() : rows.inputs);
    const std::byte* image =
        bands.staged() ? staged
                       : pass.x.as<std::byte>() + band.image * rows.inputs * bands.row_bytes();
    const int64_t first_tap = taps.count() > 0 ? taps.first : 0;
    const Epilogue epilogue = pass.epilogue_at(band.image, band.row + r, band.column);
    WindowRow row{.input = image + (taps.count() > 0 ? top + taps.first * rows.dilation : 0) *
                                       bands.row_bytes(),
                  .tap_rows = taps.count(),
                  .tap_row_step = bands.tap_row_bytes(),
                  .column_step = bands.pixel_bytes(),
                  .width = bands.staged() ? columns.span(band.columns) : columns.inputs,
                  .first_column = bands.staged() ? 0 : columns.start(band.column),
                  .stride = columns.stride,
                  .dilation = columns.dilation,
                  .taps = columns.taps,
                  .pixels = band.columns,
                  .channels = pass.weights.n,
                  .out = epilogue.out.data,
                  .out_step = epilogue.out.stride};
    DepthwiseFilter filter{
        .weights = weights + ((rows.first_tap + first_tap * rows.tap_step) * pass.filter_width +
                              columns.first_tap) *
                                 width,
        .tap_row_step = rows.tap_step * pass.filter_width * width,
        .tap_step = columns.tap_step * width,
        .panel_step = pass.weights.depth * width,
        .bias = epilogue.bias,
        .min = epilogue.min,
        .max = epilogue.max,
        .integers = pass.integers()};
    if (is_code(epilogue.out.dtype) && epilogue.requantization == Requantization::fp32) {
      filter.scales = epilogue.column_scales;
      filter.integer_bias = epilogue.integer_bias;
      filter.zero_point = epilogue.output_zero_point;
    }
    if (filter.scales != nullptr || (!pass.integers() && epilogue.out.dtype == DType::float32 &&
                                     epilogue.addend.data == nullptr))
      return conv_kernels(isa).depthwise(row, filter);

    filter.bias = nullptr;
    filter.min = Epilogue{}.min;
    filter.max = Epilogue{}.max;
    row.out = sums;
    row.out_step = sums_stride;
    for (int64_t first = 0; first < band.columns;
         first += row.pixels, row.first_column += row.pixels * row.stride) {
      row.pixels = std::min(pixels_together, band.columns - first);
      conv_kernels(isa).depthwise(row, filter);
      gemm_kernels(isa).finish(
          epilogue, {sums, row.pixels, row.channels, sums_stride, epilogue.sums}, first, 0);
    }
  }
};

}  // namespace

void convolve_depthwise(const Context& context, const Pass& pass) {
  const gemm::PackedWeights& weights = pass.weights;
  const int64_t pixels = pass.x.size(0) * pass.rows.outputs * pass.columns.outputs;
  const int workers =
      workers_for(context, pixels * weights.n * (pass.rows.taps * pass.columns.taps + 4));
  // Each band stages the rows at its edges again, so there are few.
  const Bands bands(pass, context.isa(), Words::floats, false,
                    round_up(divide_up(pixels, workers), pass.columns.outputs),
                    cache_sizes().second / 4);
  const int64_t sums_stride = round_up(4 * weights.n, 2 * cache_line);
  const int64_t together =
      std::min(round_up(divide_up(sums_bytes_wanted, sums_stride), depthwise_pixels_together),
               bands.most_columns());
  const int64_t staged_bytes = round_up(bands.staged_bytes(), cache_line);
  const int64_t worker_bytes =
      together * sums_stride + staged_bytes +
      round_up(4 * weights.panels * weights.depth * weights.width, cache_line);
  Scratch scratch(workers * worker_bytes);
  std::byte* memory = scratch.take<std::byte>(workers * worker_bytes);
  // Each thread expands its own, which costs less than fetching them from another core.
  std::vector<const float*> expanded(workers);
  run_tasks(context, workers, bands.count(), [&](int64_t number, int worker) {
    const Band band = bands[number];
    std::byte* sums = memory + worker * worker_bytes;
    std::byte* staged = sums + together * sums_stride;
    if (expanded[worker] == nullptr)
      expanded[worker] =
          float_weights(pass, context.isa(), reinterpret_cast<float*>(staged + staged_bytes));
    const Depthwise work{pass, context.isa(), bands, expanded[worker], sums_stride, together};
    if (bands.staged()) bands.open(band, staged);
    for (int64_t r = 0; r < band.rows; ++r) work.make_row(band, r, staged, sums);
  });
}

}  // namespace opsmith::ops::conv

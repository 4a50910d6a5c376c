// A sparse 1x1 convolution. A task copies a few vectors of pixels from every input channel to
// aligned rows, so that each weight costs one load for each multiply-add.

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "kernels/conv/kernels.h"
#include "kernels/gemm/kernels.h"
#include "ops/common/checked_indices.h"
#include "ops/formats/float_vector.h"
#include "opsmith/conv.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith {

void convolve_sparse(const Context& context, ConstView x, const SparseFilters& filters, View out,
                     const ConvolutionOptions& options) {
  const Check check("convolve_sparse");
  check.that(!options.residual.present() && !options.quantize_input &&
                 options.activation == Activation::none,
             "it takes no residual, quantize_input or activation");
  check.bounds(options.min, options.max);
  check.rank("x", x, 4);
  check.kernel_float("x", x);
  check.kernel_float("out", out);
  check.addresses(DType::int32, x.size(3));
  const Contiguous given_channels =
      checked_indices(check, context, "channels", filters.channels, x.size(3));
  const int64_t entries = given_channels.elements();
  const Contiguous given_offsets =
      checked_offsets(check, context, "offsets", filters.offsets, entries);
  const int64_t outputs = given_offsets.elements() - 1;
  check.shape("out", out, {x.size(0), x.size(1), x.size(2), outputs});
  check.writable("out", out);
  const FloatVector values(check, context, "values", filters.values, entries);
  std::optional<FloatVector> bias;
  if (options.bias.present()) bias.emplace(check, context, "bias", options.bias, outputs);
  if (out.elements() == 0) return;

  std::vector<int64_t> offsets;
  given_offsets.indices().visit(
      [&](const auto* first) { offsets.assign(first, first + outputs + 1); });
  std::vector<int32_t> narrowed;
  if (given_channels.dtype() == DType::int64)
    narrowed.assign(given_channels.as<int64_t>(), given_channels.as<int64_t>() + entries);
  const Dims channels_first{0, 3, 1, 2};
  const Contiguous input(context, permuted(x, channels_first));
  const ContiguousOutput output(permuted(out, channels_first));

  const int64_t pixels = x.size(1) * x.size(2);
  const int64_t lanes = float_kernels(context.isa()).float32.lanes;
  const int64_t vectors = divide_up(pixels, lanes);
  const int64_t tiles = divide_up(vectors, most_sparse_vectors);
  const int workers =
      workers_for(context, x.size(0) * vectors * lanes * (entries + 4 * (x.size(3) + outputs)));
  // Output channels are shared out too, if there are few tiles.
  const int64_t parts =
      std::min(workers == 1 ? 1 : divide_up(8 * int64_t{workers}, x.size(0) * tiles), outputs);
  const int64_t tile_floats = x.size(3) * most_sparse_vectors * lanes;
  Scratch scratch(4 * tile_floats * workers);
  float* memory = scratch.take<float>(tile_floats * workers);
  std::vector<int64_t> staged(workers, -1);
  run_tasks(context, workers, x.size(0) * tiles * parts, [&](int64_t task, int worker) {
    const int64_t image = task / parts / tiles;
    const int64_t tile = task / parts % tiles;
    const int64_t first = part_start(vectors, tiles, tile) * lanes;
    const int64_t width = part_start(vectors, tiles, tile + 1) * lanes - first;
    const int64_t count = std::min(width, pixels - first);
    float* rows = memory + worker * tile_floats;
    if (std::exchange(staged[worker], task / parts) != task / parts) {
      const int64_t size = size_of(x.dtype());
      const std::byte* from = input.as<std::byte>() + (image * x.size(3) * pixels + first) * size;
      float_kernels(context.isa())
          .copy_block({from, x.size(3), count, pixels * size, size, x.dtype()},
                      reinterpret_cast<std::byte*>(rows), 4 * width, width);
    }
    const int64_t size = size_of(out.dtype());
    conv_kernels(context.isa())
        .multiply_sparse[width / lanes - 1](
            {.input = rows,
             .pixels = count,
             .channels = narrowed.empty() ? given_channels.as<int32_t>() : narrowed.data(),
             .values = values.data(),
             .offsets = offsets.data(),
             .first = part_start(outputs, parts, task % parts),
             .last = part_start(outputs, parts, task % parts + 1),
             .bias = bias ? bias->data() : nullptr,
             .min = options.min,
             .max = options.max,
             .dtype = out.dtype(),
             .out = output.as<std::byte>() + (image * outputs * pixels + first) * size,
             .out_step = pixels * size});
  });
  output.commit(context);
}

}  // namespace opsmith

// The operators that write float tables on a GPU.

#include <algorithm>
#include <bit>
#include <utility>

#include "ops/embedding/gpu_batch.h"
#include "opsmith/gpu.h"

namespace opsmith {
namespace ops::embedding {
namespace {

int bits_for(int64_t largest) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(largest)));
}

gpu::OccurrenceList new_list(const Check& check, gpu::Call& call, Tables tables,
                             const EmbeddingOptimizer& optimizer, int64_t ids) {
  std::vector<gpu::TrainedTable> trained;
  int64_t rows = 0;
  for (const EmbeddingTable& table : tables) {
    trained.push_back({trained_rows(table), rows,
                       table_key(optimizer.seed, std::ssize(trained), optimizer.step)});
    rows += table.weights.size(0);
  }
  check.that(ids <= UINT32_MAX && bits_for(ids) + bits_for(rows) <= 64,
             "a step of {} ids on {} rows is past the limit: 2^32 ids, and 2^62 for their product",
             ids, rows);
  return {.keys = call.scratch<uint64_t>(ids),
          .sources = call.scratch<GradientSource>(ids),
          .count = ids,
          .source_bits = bits_for(ids),
          .tables = call.send(trained),
          .table_count = std::ssize(trained),
          .row_count = rows};
}

// The keys start in the order of their sources, so a stable sort of the row's bits is enough.
void sort_by_row(gpu::Call& call, gpu::OccurrenceList& list) {
  const int64_t tiles = divide_up(list.count, gpu::sort_tile_keys);
  auto* spare = call.scratch<uint64_t>(list.count);
  auto* counts = call.scratch<uint32_t>((tiles + 1) * gpu::digit_values);
  for (int bit = 0; bit < bits_for(list.row_count); bit += gpu::digit_bits) {
    const gpu::SortPass pass{
        list.keys, spare, list.count, list.source_bits + bit, counts + gpu::digit_values, counts};
    call.launch("embedding", "count_digits", {tiles * gpu::block_threads}, pass);
    call.launch("embedding", "sum_counts", {gpu::digit_values * gpu::block_threads}, pass);
    call.launch("embedding", "move_keys", {tiles * gpu::block_threads}, pass);
    std::swap(list.keys, spare);
  }
}

bool in_whole_packets(const Shapes& tables, const Layout& layout, const ConstView& gradient) {
  return std::ranges::all_of(layout.segments, [&](const Segment& segment) {
    const Rows rows = segment_rows(tables, segment, gradient);
    return rows.width % gpu::quad_columns == 0 &&
           rows_aligned(rows, gpu::quad_columns * size_of(rows.dtype));
  });
}

Rows new_stretch_sums(gpu::Call& call, const Shapes& tables, int64_t ids) {
  const int64_t width =
      round_up(std::ranges::max(tables, {}, &TableShape::width).width, gpu::quad_columns);
  const int64_t stride = width * static_cast<int64_t>(sizeof(float));
  const int64_t stretches = ids / gpu::stretch_length;
  return {call.scratch<std::byte>(stretches * stride), stretches, width, stride, DType::float32};
}

/// `counts_steps` says that what the call does depends on the optimizer's step and its settings.
void update(const char* name, bool counts_steps, const gpu::Stream& stream,
            std::span<const BatchGradient> gradients, Tables tables,
            const EmbeddingOptimizer& optimizer, const EmbeddingOptions& options,
            const View& refused_steps = {}) {
  const Check check(name);
  if (refused_steps.present()) check.output("refused_steps", refused_steps, DType::int64, {1});
  check_weights(check, tables, options);
  check_trainable(check, tables, optimizer, options);
  const Shapes shapes = shapes_of(tables);
  std::vector<Layout> layouts;
  int64_t ids = 0;
  for (const auto& [batch, gradient] : gradients) {
    layouts.emplace_back(check, shapes, batch, options).check_gradient(check, gradient);
    check.dtype("every gradient", gradient, gradients.front().gradient.dtype());
    ids += batch.indices.size(0);
  }
  if (gradients.empty()) return;

  const bool fatal = options.bounds_check == BoundsCheck::fatal;
  gpu::Call call(name, stream,
                 fatal ? gpu::FaultReaders::host_and_kernels : gpu::FaultReaders::nobody);
  if (counts_steps) call.refuse_capture("step count, learning rate and rounding");
  gpu::Update task{.list = new_list(check, call, tables, optimizer, ids),
                   .stretch_sums = new_stretch_sums(call, shapes, ids),
                   .gradient_dtype = gradients.front().gradient.dtype(),
                   .whole_packets = true,
                   .group_shift = trained_group_shift(tables),
                   .step = call.send(std::vector{step_of(optimizer, options.global_decay)}),
                   .refused_steps = refused_steps.as<int64_t>(),
                   .faults = call.faults()};
  int64_t listed = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const auto& [batch, given] = gradients[i];
    const ConstView gradient = call.contiguous(given, given.rank() - 1);
    task.whole_packets &= in_whole_packets(shapes, layouts[i], gradient);
    const gpu::SegmentedBatch sent =
        SentBatch(call, shapes, layouts[i], batch, gradient, for_backward(options)).with_segments();
    call.launch("embedding", "list_occurrences", {sent.id_count},
                gpu::ListOccurrences{sent, listed, task.list});
    listed += sent.id_count;
  }
  if (refused_steps.present()) call.launch("embedding", "renumber_step", {1}, task);
  if (ids > 0) sort_by_row(call, task.list);

  call.launch("embedding", "sum_stretches", {task.stretch_sums.count << task.group_shift}, task);
  call.launch("embedding", format_text("update_{}", traits_of(optimizer.kind).name),
              {ids << task.group_shift}, task);
  call.read_faults(ops::embedding::labels_of(shapes));
}

}  // namespace
}  // namespace ops::embedding

void embedding_update(const gpu::Stream& stream, std::span<const BatchGradient> gradients,
                      std::span<const EmbeddingTable> tables, const EmbeddingOptimizer& optimizer,
                      const EmbeddingOptions& options, View refused_steps) {
  ops::embedding::update("embedding_update", true, stream, gradients, tables, optimizer, options,
                         refused_steps);
}

void embedding_dense_gradient(const gpu::Stream& stream, const BatchGradient& gradient,
                              std::span<const EmbeddingTable> table_gradients,
                              const EmbeddingOptions& options) {
  ops::embedding::update("embedding_dense_gradient", false, stream, {&gradient, 1}, table_gradients,
                         ops::embedding::gradient_adder, options);
}

void embedding_initialize(const gpu::Stream& stream, View weights, double low, double high,
                          uint64_t seed, int64_t table) {
  const float range = ops::embedding::checked_range(weights, low, high);
  gpu::Call call("embedding_initialize", stream);
  call.refuse_capture("random numbers");
  call.launch(
      "embedding", "initialize", {weights.size(0) * divide_up(weights.size(1), 4)},
      gpu::Initialize{rows_of(weights), static_cast<float>(low), range, table_key(seed, table, 0)});
}

}  // namespace opsmith

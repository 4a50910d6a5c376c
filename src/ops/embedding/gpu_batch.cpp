#include "ops/embedding/gpu_batch.h"

#include <algorithm>
#include <bit>
#include <set>

namespace opsmith::ops::embedding {

gpu::Batch send_batch(gpu::Call& call, const Shapes& tables, const Layout& layout,
                      const EmbeddingBatch& batch, const ConstView& output,
                      const EmbeddingOptions& options, Pruning pruning) {
  std::vector<gpu::BagSegment> segments;
  segments.reserve(layout.segments.size());
  for (const Segment& segment : layout.segments) {
    Check("embedding")
        .that(tables[segment.table].padding_row == no_row,
              "{} has a padding row, for which there is no GPU kernel",
              TableLabel{tables, segment.table});
    const Rows rows = segment_rows(tables, segment, output);
    segments.push_back({segment.first_bag, segment.bags, segment.first_sample,
                        tables[segment.table].rows, rows.data, rows.stride,
                        static_cast<int32_t>(segment.feature),
                        static_cast<int32_t>(segment.table)});
  }
  const int64_t bags = batch.offsets.size(0) - 1;
  const gpu::CheckOffsets offsets{
      .given = call.indices(batch.offsets),
      .bags = bags,
      .id_count = batch.indices.size(0),
      .checked = call.scratch<int64_t>(bags + 1),
      .progress = call.send(std::vector<gpu::CheckOffsets::Progress>(1)),
      .mode = options.bounds_check,
      .faults = call.faults()};
  const bool pooled = options.pooling != Pooling::none;
  const gpu::Batch sent{
      .ids = call.indices(batch.indices),
      .id_count = offsets.id_count,
      .offsets = offsets.checked,
      .sample_weights = pooled ? call.contiguous(batch.per_sample_weights).as<float>() : nullptr,
      .segments = call.send(segments),
      .segment_count = std::ssize(segments),
      .output_dtype = output.dtype(),
      .pooling = options.pooling,
      .mode = options.bounds_check,
      .allows_no_row = options.bounds_check != BoundsCheck::fatal || pruning == Pruning::allowed,
      .faults = offsets.faults};
  call.launch("embedding", "check_offsets", {bags + 1}, offsets);
  return sent;
}

int group_shift_for(int64_t width, int columns, int most) {
  const auto threads = static_cast<uint64_t>(std::min<int64_t>(divide_up(width, columns), most));
  return static_cast<int>(std::bit_width(threads - 1));
}

int trained_group_shift(Tables tables) {
  int shift = 0;
  for (const EmbeddingTable& table : tables) {
    shift = std::max(shift,
                     group_shift_for(table.weights.size(1), gpu::trained_columns, gpu::warp_lanes));
  }
  return shift;
}

gpu::LookupTable lookup_table(const Rows& rows, gpu::Encoding encoding, int bits) {
  const int columns = gpu::columns_per_thread(encoding);
  // A header is read as one word.
  const int alignment = std::max(columns * bits / 8, 4);
  return {.rows = rows,
          .remapping = {},
          .fp8 = {},
          .encoding = encoding,
          .whole_packets = rows.width % columns == 0 && rows_aligned(rows, alignment),
          .group_shift =
              static_cast<uint8_t>(group_shift_for(rows.width, columns, gpu::block_threads))};
}

void launch_lookup(gpu::Call& call, const gpu::Batch& batch, const Layout& layout,
                   const std::vector<gpu::LookupTable>& tables,
                   const gpu::LookupTable* sent_tables) {
  constexpr const char* encodings[] = {"float32", "float16", "bfloat16", "int8",
                                       "int4",    "int2",    "fp8"};
  const bool pooled = batch.pooling != Pooling::none;
  const int64_t bags = layout.segments.back().first_bag + layout.segments.back().bags;
  const bool short_bags = !pooled || batch.id_count < bags * gpu::rows_ahead;
  const int share_shift = short_bags ? std::countr_zero(unsigned{gpu::rows_ahead}) : 0;

  std::set<std::pair<gpu::Encoding, bool>> kinds;
  int64_t threads = 0;
  for (const Segment& segment : layout.segments) {
    const gpu::LookupTable& table = tables[segment.table];
    kinds.emplace(table.encoding, table.whole_packets);
    // Only the device knows how the ids divide among the features.
    const int64_t rows = pooled ? segment.bags : divide_up(batch.id_count, batch.segment_count);
    threads = std::max(threads, divide_up(rows, 1 << share_shift) << table.group_shift);
  }
  for (const auto& [encoding, whole] : kinds) {
    call.launch(
        "embedding",
        format_text("lookup_{}_{}", encodings[static_cast<int>(encoding)], whole ? "whole" : "any"),
        {threads, batch.segment_count}, gpu::Lookup{batch, sent_tables, share_shift});
  }
}

}  // namespace opsmith::ops::embedding

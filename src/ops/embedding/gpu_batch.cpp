#include "ops/embedding/gpu_batch.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

namespace opsmith::ops::embedding {
namespace {

bool in_whole_quads(const EncodedTable& encoded, const gpu::BagSegment& bags, DType output_dtype) {
  const Rows& rows = encoded.table.rows;
  // An integer row's scale and bias are read as one word.
  const int alignment = std::max(gpu::quad_columns * encoded.bits / 8, 4);
  const auto output_bits = reinterpret_cast<intptr_t>(bags.output) | bags.output_stride;
  return rows.width % gpu::quad_columns == 0 && rows_aligned(rows, alignment) &&
         output_bits % (gpu::quad_columns * size_of(output_dtype)) == 0;
}

/// The segments that one kernel takes, which is the one for their encoding.
class LookupLaunches {
 public:
  explicit LookupLaunches(const gpu::Batch& batch, int64_t all_segments)
      : batch_(batch), all_segments_(all_segments) {}

  void add(const gpu::BagSegment& bags, const gpu::LookupTable& table, int quads) {
    const int columns = quads * gpu::quad_columns;
    const int group_shift = group_shift_for(table.rows.width, columns);
    const auto slices = static_cast<uint32_t>(divide_up(table.rows.width, columns << group_shift));
    segments_.push_back({bags, table, slices, static_cast<uint8_t>(group_shift), 0});
  }

  void launch(gpu::Call& call, const std::string& kernel) {
    choose_shares(call.traits());
    for (size_t done = 0; done < segments_.size(); done += gpu::Lookup::capacity) {
      const size_t count = std::min(segments_.size() - done, gpu::Lookup::capacity);
      gpu::Lookup task{batch_, {}, static_cast<int64_t>(count)};
      std::copy_n(&segments_[done], count, task.segments);
      int64_t tiles = 0;
      for (size_t i = 0; i < count; ++i) tiles = std::max(tiles, tiles_of(task.segments[i]));
      call.launch("embedding", kernel, {tiles * gpu::block_threads, task.segment_count}, task);
    }
  }

 private:
  bool pooled() const { return batch_.pooling != Pooling::none; }

  int64_t tiles_of(const gpu::LookupSegment& segment) const {
    // Only the device knows how the ids divide among the features. Offsets need checking even if
    // there are no ids.
    const int64_t bags = pooled() ? segment.bags.bags : batch_.id_count / all_segments_ + 1;
    return divide_up(bags, int64_t{1} << segment.tile_shift()) * segment.slices;
  }

  /// A group waits for its offsets and then for its ids before it reads any row, so it should have
  /// enough rows to make that worth it. But every multiprocessor should have a few tiles too.
  /// Both numbers are estimates, which no GPU has measured.
  void choose_shares(const gpu::DeviceTraits& device) {
    constexpr int64_t worthwhile_rows = 16;
    constexpr int64_t tiles_each = 3;
    const int64_t bags = pooled() ? batch_.bag_count : batch_.id_count;
    const auto rows_within = [&](int shift, int64_t rows) {
      return std::max(batch_.id_count, bags) << shift <= rows * bags;
    };
    int shift = 0;
    while (bags > 0 && rows_within(shift + 1, worthwhile_rows)) ++shift;
    while (set_shares(shift) < tiles_each * device.multiprocessors && shift > 0 &&
           !rows_within(shift, gpu::rows_ahead)) {
      --shift;
    }
  }

  /// Returns how many tiles that makes.
  int64_t set_shares(int shift) {
    constexpr int largest_tile_shift = std::countr_zero(unsigned{gpu::most_tile_bags});
    int64_t tiles = 0;
    for (gpu::LookupSegment& segment : segments_) {
      const int room = largest_tile_shift - gpu::block_shift + segment.group_shift;
      segment.share_shift = static_cast<uint8_t>(std::min(shift, room));
      tiles += tiles_of(segment);
    }
    return tiles;
  }

  const gpu::Batch& batch_;
  int64_t all_segments_;
  std::vector<gpu::LookupSegment> segments_;
};

}  // namespace

SentBatch::SentBatch(gpu::Call& call, const Shapes& tables, const Layout& layout,
                     const EmbeddingBatch& given, const ConstView& output,
                     const EmbeddingOptions& options, Pruning pruning)
    : call_(call) {
  const Check check("embedding");
  segments.reserve(layout.segments.size());
  for (const Segment& segment : layout.segments) {
    const TableShape& table = tables[segment.table];
    check.that(table.padding_row == no_row,
               "{} has a padding row, for which there is no GPU kernel",
               TableLabel{tables, segment.table});
    check.that(table.width <= gpu::most_columns, "{} has {} columns, and a GPU takes at most {}",
               TableLabel{tables, segment.table}, table.width, gpu::most_columns);
    const Rows rows = segment_rows(tables, segment, output);
    segments.push_back({segment.first_bag, segment.bags, segment.first_sample, table.rows,
                        rows.data, rows.stride, static_cast<int32_t>(segment.feature),
                        static_cast<int32_t>(segment.table)});
  }
  const bool pooled = options.pooling != Pooling::none;
  batch = {
      .ids = call.indices(given.indices),
      .id_count = given.indices.size(0),
      .offsets = call.indices(given.offsets),
      .bag_count = given.offsets.size(0) - 1,
      .sample_weights = pooled ? call.contiguous(given.per_sample_weights).as<float>() : nullptr,
      .output_dtype = output.dtype(),
      .pooling = options.pooling,
      .mode = options.bounds_check,
      .allows_no_row = options.bounds_check != BoundsCheck::fatal || pruning == Pruning::allowed,
      .faults = call.faults()};
}

void SentBatch::check_offsets() {
  if (std::exchange(offsets_checked_, true)) return;
  const gpu::CheckOffsets task{.given = batch.offsets,
                               .bags = batch.bag_count,
                               .id_count = batch.id_count,
                               .checked = call_.scratch<int64_t>(batch.bag_count + 1),
                               .progress = call_.send(std::vector<gpu::CheckOffsets::Progress>(1)),
                               .mode = batch.mode,
                               .faults = batch.faults};
  call_.launch("embedding", "check_offsets", {task.bags + 1}, task);
  batch.offsets = {task.checked, true};
}

gpu::SegmentedBatch SentBatch::with_segments() {
  const gpu::BagSegment* sent = call_.send(segments);
  check_offsets();
  return {batch, sent, std::ssize(segments)};
}

int group_shift_for(int64_t width, int columns) {
  const int64_t threads = std::min<int64_t>(divide_up(width, columns), gpu::warp_lanes);
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(threads - 1)));
}

int trained_group_shift(Tables tables) {
  int shift = 0;
  for (const EmbeddingTable& table : tables)
    shift = std::max(shift, group_shift_for(table.weights.size(1), gpu::quad_columns));
  return shift;
}

void launch_lookup(gpu::Call& call, SentBatch& sent, const std::vector<EncodedTable>& tables) {
  constexpr const char* encodings[] = {"float32", "float16", "bfloat16", "int8",
                                       "int4",    "int2",    "fp8"};
  const gpu::Batch& batch = sent.batch;
  Check("embedding")
      .that(batch.id_count <= gpu::most_lookup_ids, "a GPU looks up at most {} ids at once, got {}",
            gpu::most_lookup_ids, batch.id_count);
  // The lookup refuses bad offsets of its bags, but a repair depends on all the earlier ones.
  if (batch.mode != BoundsCheck::fatal || batch.bag_count == 0) sent.check_offsets();

  std::map<std::pair<gpu::Encoding, bool>, LookupLaunches> kinds;
  for (const gpu::BagSegment& bags : sent.segments) {
    const EncodedTable& encoded = tables[bags.table];
    const bool whole = in_whole_quads(encoded, bags, batch.output_dtype);
    kinds.try_emplace({encoded.encoding, whole}, batch, std::ssize(sent.segments))
        .first->second.add(bags, encoded.table, gpu::quads_per_thread(encoded.encoding, whole));
  }
  for (auto& [kind, launches] : kinds) {
    launches.launch(call, format_text("lookup_{}_{}", encodings[static_cast<int>(kind.first)],
                                      kind.second ? "whole" : "any"));
  }
}

}  // namespace opsmith::ops::embedding

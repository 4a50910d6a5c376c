#include "ops/embedding/padding.h"

namespace opsmith::ops::embedding {
namespace {

bool is_padding(int64_t id, const TableShape& table) {
  return table.padding_row != no_row && row_of(id, table.rows) == table.padding_row;
}

}  // namespace

UnpaddedBatch remove_padding(const Shapes& tables, const Layout& layout, IndexArray ids,
                             IndexArray offsets, const float* sample_weights, int64_t id_count) {
  const Segment& last = layout.segments.back();
  UnpaddedBatch result{
      .ids = std::vector<int64_t>(id_count),
      .offsets = std::vector<int64_t>(last.first_bag + last.bags + 1, id_count),
      .sample_weights = std::vector<float>(sample_weights != nullptr ? id_count : 0),
      .kept = std::vector<uint8_t>(id_count)};
  int64_t end = id_count;
  for (auto segment = layout.segments.rbegin(); segment != layout.segments.rend(); ++segment) {
    const TableShape table = tables[segment->table];
    for (int64_t bag = segment->first_bag + segment->bags - 1; bag >= segment->first_bag; --bag) {
      // Every id is written and only a real one is kept, since padding cannot be predicted.
      for (int64_t i = offsets[bag + 1] - 1, first = offsets[bag]; i >= first; --i) {
        const int64_t id = ids[i];
        const auto kept = static_cast<uint8_t>(!is_padding(id, table));
        result.ids[end - 1] = id;
        if (sample_weights != nullptr) result.sample_weights[end - 1] = sample_weights[i];
        result.kept[i] = kept;
        end -= kept;
      }
      result.offsets[bag] = end;
    }
  }
  return result;
}

std::vector<int64_t> blank_padding(const Shapes& tables, const Layout& layout, IndexArray ids,
                                   IndexArray offsets, int64_t id_count) {
  std::vector<int64_t> result(id_count);
  for (const Segment& segment : layout.segments) {
    const int64_t end = offsets[segment.first_bag + segment.bags];
    for (int64_t i = offsets[segment.first_bag]; i < end; ++i) {
      result[i] = is_padding(ids[i], tables[segment.table]) ? no_row : ids[i];
    }
  }
  return result;
}

}  // namespace opsmith::ops::embedding

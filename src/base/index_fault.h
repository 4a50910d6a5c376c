#pragma once

// What can be wrong with the values of an index array. A GPU kernel records the kind and its
// numbers, and the host then says it in the words that the CPU operator would use.

#include <cstdint>
#include <string_view>

namespace opsmith {

enum class IndexFault : uint8_t {
  id,
  remapping,
  last_offset,
  offset_order,
  source_block,
  destination_block,
  listed_source_block,
  cum_sum_order,
  last_cum_sum,
  repeated_destination,
  source_is_destination,
};

constexpr std::string_view pattern_of(IndexFault fault) {
  switch (fault) {
    case IndexFault::id:
      return "id {} at indices[{}] (feature {}, sample {}) is outside the {} rows of {}, "
             "so it is out of bounds";
    case IndexFault::remapping:
      return "the remapping of {} sends id {} to row {}, but there are {} rows";
    case IndexFault::last_offset:
      return "the last offset is {}, but there are {} ids";
    case IndexFault::offset_order:
      return "offsets must ascend within [0, {}], but offsets[{}] is {} and the next is {}";
    case IndexFault::source_block:
      return "the source of copy {} is block {}, but there are {} blocks";
    case IndexFault::destination_block:
      return "the destination of copy {} is block {}, but there are {} blocks";
    case IndexFault::listed_source_block:
      return "src_block_indices[{}] is {}, but there are {} blocks";
    case IndexFault::cum_sum_order:
      return "cum_sum[{}] is {}, but must be from {} to the number of destinations, {}";
    case IndexFault::last_cum_sum:
      return "cum_sum must end at the number of destinations, {}, but ends at {}";
    case IndexFault::repeated_destination:
      return "destination block {} is given twice, at positions {} and {}";
    case IndexFault::source_is_destination:
      return "block {} is both a source and a destination";
  }
  return {};
}

}  // namespace opsmith

#pragma once

// Weights in the order that the microkernels read them.
//
// After a header come the sums of each column, and then by panel the scales, the offsets, the
// factors, the codes, and the high bits of codes that are split into planes. A panel's codes are
// the transpose of its rows taken as 32-bit words, with k padded to a multiple of 8 by bytes of
// zero. Each format's traits say how its codes are recoded.

#include <cstdint>
#include <type_traits>

#include "base/check.h"
#include "formats/table.h"
#include "kernels/gemm/kernels.h"

namespace opsmith::ops::gemm {

/// All that decides the layout, and what packing noticed about the codes. It is also the header.
struct WeightsDescription {
  uint32_t magic;
  Isa isa;
  NumberFormat format;
  bool has_offsets;
  DType scale_dtype;  ///< As stored. With one group it is float32.
  uint8_t lanes;
  bool through_table;  ///< Some code is one that the format's decoder would misread.
  bool small_codes;    ///< No two neighbouring integers, times bytes, can overflow int16.
  /// They may be 3x3 filters, and no value is so large that Winograd's transforms could overflow.
  bool suits_winograd;
  int32_t zero_point;
  int64_t n;
  int64_t k;
  int64_t group_size;  ///< Zero if all of k is one group.
  /// A hash of the codes and scales, by which whoever keeps a plan can tell that they have changed.
  uint64_t digest;
  int32_t factor_groups;  ///< How many groups share a factor, or zero if there are no factors.
  int32_t adds_offsets;
};
// Padding would put whatever was on the stack into the packed bytes.
static_assert(std::has_unique_object_representations_v<WeightsDescription>);

struct WeightsLayout : WeightsDescription {
  explicit WeightsLayout(const WeightsDescription& description);

  const FormatTraits& traits() const { return traits_of(format); }
  bool takes_integers() const { return traits().largest_integer > 0; }
  /// Whether a block product can multiply them, and whether no other integer product can.
  bool takes_blocks() const { return traits().is_integer() && group_size % 16 == 0; }
  bool needs_blocks() const {
    return traits().has_planes() || factor_groups > 0 || adds_offsets != 0;
  }
  /// Whether an integer product has to scale its runs into floats, instead of staying in int32.
  bool sums_floats() const;
  /// What to add to a packed code's signed integer for the code less its zero point.
  int32_t shift() const;

  int64_t width;  ///< Of a panel.
  int64_t panels;
  int64_t depth;  ///< k, padded.
  int64_t groups;
  int64_t panel_scale_bytes;
  int64_t panel_factor_bytes;
  int64_t panel_code_bytes;
  int64_t panel_high_bytes;
  int64_t column_sums_at, scales_at, offsets_at, factors_at, codes_at, highs_at, bytes;
};

/// It borrows the bytes.
class PackedWeights : public WeightsLayout {
 public:
  /// Checks the header.
  PackedWeights(const Check& check, Isa level, const ConstView& packed);

  /// Checks that a plan for this level can read them.
  void check_level(const Check& check, Isa level) const;

  const std::byte* data() const { return data_; }
  /// int32, or float32 if `sums_floats`.
  const std::byte* column_sums() const { return data_ + column_sums_at; }
  /// If there is one group.
  const float* column_scales() const { return reinterpret_cast<const float*>(data_ + scales_at); }
  const uint32_t* words_of(int64_t panel) const {
    return reinterpret_cast<const uint32_t*>(data_ + codes_at + panel * panel_code_bytes);
  }
  const uint32_t* highs_of(int64_t panel) const {
    return reinterpret_cast<const uint32_t*>(data_ + highs_at + panel * panel_high_bytes);
  }
  /// `count` k from `first` on, which is a multiple of 8.
  StoredPanel stored(int64_t panel, int64_t first, int64_t count) const;
  /// Those k as a float32 panel: where they are stored, or else decoded into `buffer`.
  const float* floats(int64_t panel, int64_t first, int64_t count, float* buffer) const;

 private:
  const std::byte* data_;
};

inline constexpr uint32_t weights_magic = 0x6f737733;

}  // namespace opsmith::ops::gemm

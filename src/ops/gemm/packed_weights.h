#pragma once

// Weights in the order that the microkernels read them.
//
// After a header come the sums of each column, the scales, the offsets and the codes. The last
// three are by panel. A panel's codes are the transpose of its rows taken as 32-bit words, with k
// padded to a multiple of 8. Integer codes are stored unsigned.

#include <cstdint>
#include <type_traits>

#include "base/check.h"
#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

/// All that decides the layout. It is also the header.
struct WeightsDescription {
  uint32_t magic;
  Isa isa;
  NumberFormat format;
  Coding coding;
  bool has_offsets;
  DType scale_dtype;  ///< As stored. With one group it is float32.
  uint8_t lanes;
  int16_t zero_point;
  uint32_t unused;
  int64_t n;
  int64_t k;
  int64_t group_size;  ///< Zero if all of k is one group.
};
// Padding would put whatever was on the stack into the packed bytes.
static_assert(std::has_unique_object_representations_v<WeightsDescription>);

struct WeightsLayout : WeightsDescription {
  explicit WeightsLayout(const WeightsDescription& description);

  bool takes_integers() const {
    return coding == Coding::int8 || coding == Coding::int4 || coding == Coding::e2m1;
  }
  /// Whether an integer product has to scale its runs into floats, instead of staying in int32.
  bool sums_floats() const;
  /// The stored code whose value is zero.
  int32_t centre() const;

  int64_t width;  ///< Of a panel.
  int64_t panels;
  int64_t depth;  ///< k, padded.
  int64_t groups;
  int64_t panel_scale_bytes;
  int64_t panel_code_bytes;
  int64_t column_sums_at, scales_at, offsets_at, codes_at, bytes;
};

class PackedWeights final : public Right, public WeightsLayout {
 public:
  /// Checks the header. `integers` says which kind of product this is for.
  PackedWeights(const Check& check, Isa level, const ConstView& packed, bool integers = false);

  const std::byte* data() const { return data_; }
  const void* column_sums() const { return data_ + column_sums_at; }
  /// If there is one group.
  const float* column_scales() const { return reinterpret_cast<const float*>(data_ + scales_at); }
  const uint32_t* words_of(int64_t panel) const {
    return reinterpret_cast<const uint32_t*>(data_ + codes_at + panel * panel_code_bytes);
  }
  void use_integers() { integers_ = true; }
  /// The weights of `count` outputs from the first one of a panel on.
  PackedWeights slice(int64_t first_panel, int64_t count) const;

  void prepare(int64_t panel, int64_t first_step, Tile& tile, std::byte* buffer) const override;
  Region upcoming(int64_t panel, int64_t first_step, int64_t steps) const override;
  bool multiply_few(const FewRows& task) const override;

 private:
  StoredPanel stored(int64_t panel, int64_t first_step, int64_t steps) const;
  void set_scales(const StoredPanel& panel, Tile& tile) const;

  const GemmKernels& kernels_;
  const std::byte* data_;
  bool integers_;
};

inline constexpr uint32_t weights_magic = 0x6f737731;

/// Fills in the sums of the columns, by multiplying a row of ones.
void sum_columns(const Context& context, const View& packed);

}  // namespace opsmith::ops::gemm

#include "ops/gemm/packed_weights.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "base/unaligned.h"
#include "opsmith/linear.h"

namespace opsmith::ops::gemm {
namespace {

static_assert(sizeof(WeightsDescription) <= packed_header_bytes);

void check_packed_for(const Check& check, const WeightsDescription& header, Isa isa) {
  check.that(header.isa == isa && header.lanes == float_kernels(isa).float32.lanes,
             "the weights were packed for another instruction set than {}", name_of(isa));
}

WeightsDescription checked_header(const Check& check, Isa isa, const ConstView& packed) {
  check.that(packed.rank() == 1 && packed.dtype() == DType::uint8 && packed.contiguous() &&
                 packed.size(0) >= packed_header_bytes && packed.data() != nullptr &&
                 read_unaligned<uint32_t>(packed.data()) == weights_magic,
             "the weights are not packed ones: got {} {}", packed.dtype(), packed.shape());
  check.that(reinterpret_cast<uintptr_t>(packed.data()) % 4 == 0,
             "packed weights must be aligned to 4 bytes");
  const auto header = read_unaligned<WeightsDescription>(packed.data());
  check_packed_for(check, header, isa);
  return header;
}

}  // namespace

WeightsLayout::WeightsLayout(const WeightsDescription& description)
    : WeightsDescription(description),
      width(float_kernels(isa).float32.columns),
      panels(divide_up(n, width)),
      depth(round_up(k, 8)),
      groups(group_size == 0 ? 1 : divide_up(k, group_size)),
      panel_scale_bytes(traits().is_float() ? 0 : groups * width * size_of(scale_dtype)),
      panel_factor_bytes(factor_groups == 0
                             ? 0
                             : divide_up(groups, factor_groups) * width * (has_offsets ? 4 : 2)),
      panel_code_bytes(depth * traits().word_bits() / 8 * width),
      panel_high_bytes(round_up(depth * (traits().bits - traits().word_bits()), 32) / 8 * width),
      column_sums_at(packed_header_bytes),
      scales_at(column_sums_at + (takes_integers() && !needs_blocks()
                                      ? round_up(panels * width * 4, cache_line)
                                      : 0)),
      offsets_at(scales_at + round_up(panels * panel_scale_bytes, cache_line)),
      factors_at(offsets_at + (has_offsets ? offsets_at - scales_at : 0)),
      codes_at(factors_at + round_up(panels * panel_factor_bytes, cache_line)),
      highs_at(codes_at + panels * panel_code_bytes),
      bytes(highs_at + panels * panel_high_bytes) {}

bool WeightsLayout::sums_floats() const {
  if (groups > 1 || has_offsets || !traits().is_integer() || needs_blocks()) return true;
  // The deepest sum that int32 holds, with a zero point on the left.
  const int64_t half = traits().largest_integer;
  return k > INT32_MAX / (255 * std::max(half - shift(), half - 1 + shift()));
}

int32_t WeightsLayout::shift() const {
  return (traits().is_unsigned() ? traits().largest_integer : 0) - zero_point;
}

PackedWeights::PackedWeights(const Check& check, Isa level, const ConstView& packed)
    : WeightsLayout(checked_header(check, level, packed)), data_(packed.as<std::byte>()) {
  check.that(packed.size(0) == bytes, "the packed weights have {} bytes of their {}",
             packed.size(0), bytes);
}

void PackedWeights::check_level(const Check& check, Isa level) const {
  check_packed_for(check, *this, level);
}

StoredPanel PackedWeights::stored(int64_t panel, int64_t first, int64_t count) const {
  const std::byte* scales = data_ + panel * panel_scale_bytes;
  const FormatTraits& codes = traits();
  return {.packed_as = codes.packed_as,
          .words = words_of(panel) + first * codes.word_bits() / 32 * width,
          .highs = highs_of(panel),
          .first = first,
          .count = round_up(count, 8),
          .scales = {scales + scales_at, has_offsets ? scales + offsets_at : nullptr, scale_dtype,
                     group_size == 0 ? depth : group_size, adds_offsets != 0,
                     factor_groups > 0 ? reinterpret_cast<const Float16*>(
                                             data_ + factors_at + panel * panel_factor_bytes)
                                       : nullptr,
                     std::countr_zero(static_cast<uint32_t>(factor_groups))},
          .shift = static_cast<float>(shift()),
          .table = through_table ? code_values(format).data() : nullptr};
}

const float* PackedWeights::floats(int64_t panel, int64_t first, int64_t count,
                                   float* buffer) const {
  if (format == NumberFormat::float32)
    return reinterpret_cast<const float*>(words_of(panel)) + first * width;
  decoding_kernels(isa).expand_floats(stored(panel, first, count), buffer);
  return buffer;
}

}  // namespace opsmith::ops::gemm

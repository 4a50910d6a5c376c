#include <algorithm>
#include <array>
#include <cstring>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/loop_nest.h"
#include "base/overlap.h"
#include "base/unaligned.h"
#include "kernels/formats/kernels.h"
#include "ops/common/digest.h"
#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/arrangement.h"
#include "ops/gemm/packed_product.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::gemm {
namespace {

WeightsDescription describe(const Check& check, Isa isa, const ConstScaledMatrix& weights) {
  const MatrixShape shape(check, "the weights", weights);
  const bool has_factors = weights.factors.present();
  const int64_t group_size = shape.column_blocks > 1 || has_factors ? weights.block_columns : 0;
  const int64_t grain =
      traits_of(weights.format).has_planes() || has_foreign_scales(weights) ? 16 : 8;
  check.that(group_size % grain == 0,
             "along k, a block of the weights must be a multiple of {}, got {}", grain, group_size);
  check.that(!has_factors || weights.factor_columns <= INT32_MAX, "a factor covers {} columns",
             weights.factor_columns);
  WeightsDescription description{};
  description.magic = weights_magic;
  description.isa = isa;
  description.format = weights.format;
  description.has_offsets = weights.offsets.present();
  description.scale_dtype = group_size == 0 ? DType::float32 : weights.scales.dtype();
  description.lanes = static_cast<uint8_t>(float_kernels(isa).float32.lanes);
  description.zero_point = static_cast<int32_t>(weights.zero_point);
  description.n = shape.rows;
  description.k = shape.columns;
  description.group_size = group_size;
  if (has_factors)
    description.factor_groups = static_cast<int32_t>(weights.factor_columns / group_size);
  description.adds_offsets = weights.adds_offsets ? 1 : 0;
  return description;
}

/// Whether `test`, which gives 0 or 1, is zero for every code.
bool no_code(const Context& context, const Rows& codes, const auto& test) {
  return all_ranges(context, codes.count, codes.width, [&](int64_t first, int64_t last) {
    uint8_t found = 0;
    for (int64_t r = first; r < last; ++r) {
      for (const uint8_t code : std::span(codes.at<uint8_t>(r), codes.width)) found |= test(code);
    }
    return found == 0;
  });
}

/// Two products with bytes fit in int16 if their codes add up to at most 128 in size. Codes of
/// opposite signs always do.
bool all_pairs_are_small(const Context& context, const Rows& codes, bool is_unsigned) {
  const uint8_t flip = is_unsigned ? 128 : 0;
  return all_ranges(context, codes.count, codes.width, [&](int64_t first, int64_t last) {
    int found = 0;
    for (int64_t r = first; r < last; ++r) {
      const auto* row = codes.at<uint8_t>(r);
      for (int64_t k = 0; k + 1 < codes.width; k += 2) {
        const int sum = static_cast<int8_t>(row[k] ^ flip) + static_cast<int8_t>(row[k + 1] ^ flip);
        found |= int{sum < -128} | int{sum > 128};
      }
    }
    return found == 0;
  });
}

/// Notes in the header what the codes allow, so that no result depends on what a format is called.
void survey_codes(const Context& context, const Rows& codes, WeightsDescription& description) {
  const FormatTraits& format = traits_of(description.format);
  if (const auto misread = format.misread_codes; misread[0] != 0) {
    description.through_table = !no_code(context, codes, [misread](uint8_t code) {
      return int{code == misread[0]} | int{code == misread[1]} | int{code == misread[2]};
    });
  }
  if (format.largest_integer == 0) return;
  description.small_codes =
      format.largest_integer <= 64 || all_pairs_are_small(context, codes, format.is_unsigned());
}

/// Calls `body(block, offset)` for each group of a row: its number in the caller's scales, and
/// where it lies in the packed ones.
template <class Body>
void for_each_group(const WeightsLayout& layout, const MatrixShape& shape, int64_t row,
                    const Body& body) {
  for (int64_t group = 0; group < shape.column_blocks; ++group) {
    body(row / shape.block_rows * shape.column_blocks + group,
         row / layout.width * layout.panel_scale_bytes +
             (group * layout.width + row % layout.width) * size_of(layout.scale_dtype));
  }
}

void clear_panel(const WeightsLayout& layout, int64_t panel, std::byte* data) {
  std::memset(data + layout.codes_at + panel * layout.panel_code_bytes, 0, layout.panel_code_bytes);
  std::memset(data + layout.highs_at + panel * layout.panel_high_bytes, 0, layout.panel_high_bytes);
}

void pack_scales(const WeightsLayout& layout, const MatrixShape& shape, const ConstView& given,
                 int64_t row, std::byte* to) {
  const int64_t size = size_of(layout.scale_dtype);
  for_each_group(layout, shape, row, [&](int64_t block, int64_t offset) {
    if (layout.group_size > 0) {
      std::memcpy(to + offset, given.as<std::byte>() + block * size, size);
    } else {
      write_unaligned(to + offset, given.present()
                                       ? scale_value(given.as<std::byte>(), given.dtype(), block)
                                       : 1.0F);
    }
  });
}

void unpack_scales(const WeightsLayout& layout, const MatrixShape& shape, const std::byte* from,
                   int64_t row, const View& out) {
  if (!out.present() || row % shape.block_rows != 0) return;
  const int64_t size = size_of(out.dtype());
  for_each_group(layout, shape, row, [&](int64_t block, int64_t offset) {
    if (out.dtype() == layout.scale_dtype) {
      std::memcpy(out.as<std::byte>() + block * size, from + offset, size);
    } else if (const auto value = read_unaligned<float>(from + offset);
               out.dtype() == DType::uint8) {
      out.as<uint8_t>()[block] = bits_of(value) >> 23;
    } else {
      with_float_type(out.dtype(), [&]<class T>(T) { out.as<T>()[block] = from_float<T>(value); });
    }
  });
}

/// Whether every value is finite and below 2^30.
bool all_moderate(const Context& context, const PackedWeights& weights) {
  constexpr int64_t piece = 64;
  return all_ranges(context, weights.panels, 4 * weights.depth * weights.width,
                    [&](int64_t first, int64_t last) {
                      const Buffer decoded(4 * piece * weights.width);
                      float low = 0, high = 0;
                      for (int64_t panel = first; panel < last; ++panel) {
                        for (int64_t k = 0; k < weights.k && high - low < 0x1p30F; k += piece) {
                          const int64_t count = std::min(piece, weights.k - k);
                          format_kernels(weights.isa)
                              .widen_range(weights.floats(panel, k, count, decoded.data<float>()),
                                           DType::float32, count * weights.width, low, high);
                        }
                      }
                      return high - low < 0x1p30F;
                    });
}

}  // namespace
}  // namespace ops::gemm

int64_t packed_weights_bytes(Isa isa, const ConstScaledMatrix& weights) {
  return ops::gemm::WeightsLayout(ops::gemm::describe(Check("pack_weights"), isa, weights)).bytes;
}

void pack_weights(const Context& context, const ConstScaledMatrix& weights, View packed) {
  const Check check("pack_weights");
  ops::gemm::WeightsDescription description = ops::gemm::describe(check, context.isa(), weights);
  const MatrixShape shape(check, "the weights", weights);
  const ContiguousMatrix given(context, weights);
  const Rows codes = rows_of(given.codes);
  ops::gemm::survey_codes(context, codes, description);
  const ops::gemm::WeightsLayout layout(description);
  check.output("packed", packed, DType::uint8, {layout.bytes});
  check.that(reinterpret_cast<uintptr_t>(packed.data()) % 4 == 0,
             "packed must be aligned to 4 bytes");

  auto* data = packed.as<std::byte>();
  std::memset(data, 0, layout.codes_at);
  write_unaligned(data, description);
  const ops::gemm::Arrangement arrangement(layout);
  for_each_range(
      context, layout.panels, 16 * layout.panel_code_bytes, [&](int64_t first, int64_t last) {
        for (int64_t row = first * layout.width; row < std::min(last * layout.width, layout.n);
             ++row) {
          if (row % layout.width == 0) ops::gemm::clear_panel(layout, row / layout.width, data);
          arrangement.put(codes.at<uint8_t>(row), row, data);
          if (layout.traits().is_float()) continue;
          ops::gemm::pack_scales(layout, shape, given.scales, row, data + layout.scales_at);
          if (layout.has_offsets)
            ops::gemm::pack_scales(layout, shape, given.offsets, row, data + layout.offsets_at);
          ops::gemm::for_each_factor(layout, row, [&](int64_t entry, int64_t offset) {
            std::memcpy(data + offset, rows_of(given.factors).at(row) + 2 * entry, 2);
          });
        }
      });
  if (layout.takes_integers() && !layout.needs_blocks()) ops::gemm::sum_columns(context, packed);
  description.suits_winograd =
      layout.k % 72 == 0 && ops::gemm::all_moderate(context, {check, context.isa(), packed});
  description.digest = digest_of(context, data + layout.scales_at, layout.bytes - layout.scales_at);
  write_unaligned(data, description);
}

void unpack_weights(const Context& context, ConstView packed, const ScaledMatrix& out) {
  const Check check("unpack_weights");
  const ops::gemm::PackedWeights weights(check, context.isa(), packed);
  const MatrixShape shape(check, "out", out);
  const ops::gemm::WeightsDescription wanted = ops::gemm::describe(check, context.isa(), out);
  check.that(wanted.format == weights.format && wanted.n == weights.n && wanted.k == weights.k &&
                 wanted.group_size == weights.group_size &&
                 wanted.scale_dtype == weights.scale_dtype &&
                 wanted.has_offsets == weights.has_offsets &&
                 wanted.adds_offsets == weights.adds_offsets &&
                 wanted.factor_groups == weights.factor_groups,
             "out is not described like the packed weights, which are {} [{}, {}] in groups of {}",
             name_of(weights.format), weights.n, weights.k, weights.group_size);
  check.that(out.codes.contiguous() && out.scales.contiguous() && out.offsets.contiguous() &&
                 out.factors.contiguous(),
             "the arrays of out must be contiguous");

  const ops::gemm::Arrangement arrangement(weights);
  const Rows codes = rows_of(out.codes);
  const int64_t row_bytes = codes.width * size_of(codes.dtype);
  for_each_range(context, weights.n, 16 * row_bytes, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      arrangement.get(weights.data(), row, codes.at<uint8_t>(row));
      ops::gemm::for_each_factor(weights, row, [&](int64_t entry, int64_t offset) {
        std::memcpy(rows_of(out.factors).at(row) + 2 * entry, weights.data() + offset, 2);
      });
      ops::gemm::unpack_scales(weights, shape, weights.data() + weights.scales_at, row, out.scales);
      ops::gemm::unpack_scales(weights, shape, weights.data() + weights.offsets_at, row,
                               out.offsets);
    }
  });
}

}  // namespace opsmith

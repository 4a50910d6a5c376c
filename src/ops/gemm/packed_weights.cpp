#include "ops/gemm/packed_weights.h"

#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "base/unaligned.h"
#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/byte_left.h"

namespace opsmith::ops::gemm {
namespace {

constexpr int64_t header_bytes = cache_line;
static_assert(sizeof(WeightsDescription) <= header_bytes);

WeightsDescription checked_header(const Check& check, Isa isa, const ConstView& packed) {
  check.that(packed.rank() == 1 && packed.dtype() == DType::uint8 && packed.contiguous() &&
                 packed.size(0) >= header_bytes &&
                 read_unaligned<uint32_t>(packed.data()) == weights_magic,
             "the weights are not packed ones: got {} {}", packed.dtype(), packed.shape());
  check.that(reinterpret_cast<uintptr_t>(packed.data()) % 4 == 0,
             "packed weights must be aligned to 4 bytes");
  const auto header = read_unaligned<WeightsDescription>(packed.data());
  check.that(header.isa == isa && header.lanes == gemm_kernels(isa).lanes,
             "the weights were packed for another instruction set than {}", name_of(isa));
  return header;
}

}  // namespace

WeightsLayout::WeightsLayout(const WeightsDescription& description)
    : WeightsDescription(description),
      width(gemm_kernels(isa).panel_columns),
      panels(divide_up(n, width)),
      depth(round_up(k, 8)),
      groups(group_size == 0 ? 1 : divide_up(k, group_size)),
      panel_scale_bytes(is_float_format(format) ? 0 : groups * width * size_of(scale_dtype)),
      panel_code_bytes(depth * code_bits(format) / 8 * width),
      column_sums_at(header_bytes),
      scales_at(column_sums_at + (takes_integers() ? round_up(panels * width * 4, cache_line) : 0)),
      offsets_at(scales_at + round_up(panels * panel_scale_bytes, cache_line)),
      codes_at(offsets_at + (has_offsets ? offsets_at - scales_at : 0)),
      bytes(codes_at + panels * panel_code_bytes) {}

bool WeightsLayout::sums_floats() const {
  // The deepest sum that int32 holds, with a zero point on the left.
  const int64_t largest_code = std::max<int64_t>(centre(), (1 << code_bits(format)) - 1 - centre());
  return groups > 1 || has_offsets || coding == Coding::e2m1 ||
         k > INT32_MAX / (255 * largest_code);
}

int32_t WeightsLayout::centre() const {
  if (coding == Coding::e2m1) return 12;
  return zero_point + (is_unsigned_format(format) ? 0 : 1 << (code_bits(format) - 1));
}

PackedWeights::PackedWeights(const Check& check, Isa level, const ConstView& packed, bool integers)
    : WeightsLayout(checked_header(check, level, packed)),
      kernels_(gemm_kernels(level)),
      data_(packed.as<std::byte>()),
      integers_(integers) {
  check.that(packed.size(0) == bytes, "the packed weights have {} bytes of their {}",
             packed.size(0), bytes);
}

PackedWeights PackedWeights::slice(int64_t first_panel, int64_t count) const {
  PackedWeights part = *this;
  part.n = count;
  part.panels = divide_up(count, width);
  if (takes_integers()) part.column_sums_at += first_panel * width * 4;
  part.scales_at += first_panel * panel_scale_bytes;
  part.offsets_at += first_panel * panel_scale_bytes;
  part.codes_at += first_panel * panel_code_bytes;
  return part;
}

StoredPanel PackedWeights::stored(int64_t panel, int64_t first_step, int64_t steps) const {
  const int64_t per_step = integers_ ? values_per_step(kernels_, coding) : 1;
  const int64_t bits = code_bits(format);
  const int64_t first = first_step * per_step;
  const std::byte* scales = data_ + panel * panel_scale_bytes;
  return {.words = words_of(panel) + first * bits / 32 * width,
          .first = first,
          .count = steps * per_step,
          .scales = {scales + scales_at, has_offsets ? scales + offsets_at : nullptr, scale_dtype,
                     group_size == 0 ? depth : group_size},
          // The float decoders take half of the codes' range as their centre.
          .shift = is_integer_format(format) ? static_cast<float>((1 << (bits - 1)) - centre()) : 0,
          .table = coding == Coding::table ? code_values(format).data() : nullptr};
}

void PackedWeights::set_scales(const StoredPanel& panel, Tile& tile) const {
  if (!sums_floats()) return;
  const int64_t run = tile.run_steps * values_per_step(kernels_, coding);
  tile.scales = panel.scales;
  tile.factor = coding == Coding::e2m1 ? 0.5F : 1.0F;
  if (group_size == 0) return;
  tile.first_group = panel.first / group_size;
  tile.runs_per_group = group_size / run;
  tile.runs_in_first_group = tile.runs_per_group - panel.first % group_size / run;
}

void PackedWeights::prepare(int64_t panel, int64_t first_step, Tile& tile,
                            std::byte* buffer) const {
  const StoredPanel codes = stored(panel, first_step, tile.steps);
  if (integers_) set_scales(codes, tile);
  const bool as_stored = integers_ ? coding == Coding::int8 && kernels_.quads == simd::Quads::mixed
                                   : coding == Coding::float32;
  tile.right = as_stored ? reinterpret_cast<const std::byte*>(codes.words) : buffer;
  if (as_stored) return;
  if (integers_) {
    kernels_.expand_integers(coding, codes.words, codes.count * code_bits(format) / 32, 0,
                             reinterpret_cast<uint32_t*>(buffer));
  } else {
    kernels_.expand_floats(coding, codes, reinterpret_cast<float*>(buffer));
  }
}

Region PackedWeights::upcoming(int64_t panel, int64_t first_step, int64_t steps) const {
  const StoredPanel codes = stored(panel, first_step, steps);
  const int64_t group_bytes = panel_scale_bytes / groups;
  for (const std::byte* array : {codes.scales.scales, codes.scales.offsets}) {
    if (array == nullptr || group_bytes == 0) continue;
    prefetch(array + codes.first / codes.scales.group_size * group_bytes,
             divide_up(codes.count, codes.scales.group_size) * group_bytes);
  }
  return {reinterpret_cast<const std::byte*>(codes.words), 1,
          codes.count * code_bits(format) / 8 * width, 0};
}

bool PackedWeights::multiply_few(const FewRows& task) const {
  if (task.product_rows > 1) return false;
  Tile tile = task.tile;
  for (int64_t panel = task.first; panel < task.last; ++panel, tile.sums += 4 * width) {
    const StoredPanel codes = stored(panel, 0, tile.steps);
    if (integers_) {
      set_scales(codes, tile);
      tile.right = reinterpret_cast<const std::byte*>(codes.words);
      kernels_.multiply_integer_row(coding, tile);
    } else {
      kernels_.multiply_float_row(coding, codes, reinterpret_cast<const float*>(tile.left),
                                  reinterpret_cast<float*>(tile.sums));
    }
  }
  return true;
}

void sum_columns(const Context& context, const View& packed) {
  const PackedWeights weights(Check("pack_weights"), context.isa(), packed, true);
  const std::vector<int8_t> ones(weights.k, 1);
  const Rows row = rows_of(ConstView(ones.data(), {1, weights.k}));
  const Product product = integer_product(gemm_kernels(context.isa()), weights.coding, 1, weights.n,
                                          weights.k, weights.group_size);
  const DType dtype = weights.sums_floats() ? DType::float32 : DType::int32;
  multiply(context, product,
           ByteLeft(context.isa(), row, product, weights.coding, weights.centre()), weights,
           {.sums = dtype,
            .out = {packed.as<std::byte>() + weights.column_sums_at, 1, weights.n, 0, dtype}});
}

}  // namespace opsmith::ops::gemm

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/loop_nest.h"
#include "base/overlap.h"
#include "base/unaligned.h"
#include "kernels/gemm/hifloat8_classes.h"
#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/packed_weights.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::gemm {
namespace {

Coding coding_of(NumberFormat format) {
  // In the order of the formats.
  constexpr Coding codings[] = {Coding::float32, Coding::float16,  Coding::bfloat16, Coding::int8,
                                Coding::int8,    Coding::int4,     Coding::int4,     Coding::e4m3,
                                Coding::e5m2,    Coding::hifloat8, Coding::e2m1};
  return codings[static_cast<int>(format)];
}

WeightsDescription describe(const Check& check, Isa isa, const ConstScaledMatrix& weights) {
  const MatrixShape shape(check, "the weights", weights);
  const int64_t group_size = shape.column_blocks > 1 ? shape.block_columns : 0;
  check.that(group_size % 8 == 0, "along k, a block of the weights must be a multiple of 8, got {}",
             group_size);
  return {weights_magic,
          isa,
          weights.format,
          coding_of(weights.format),
          weights.offsets.present(),
          group_size == 0 ? DType::float32 : weights.scales.dtype(),
          static_cast<uint8_t>(gemm_kernels(isa).lanes),
          static_cast<int16_t>(weights.zero_point),
          0,
          shape.rows,
          shape.columns,
          group_size};
}

// The fast decoders of e4m3 and HiFloat8 take every code as finite. Weights with others are
// rare, and are read through a table.
bool needs_table(const Context& context, NumberFormat format, const Rows& codes) {
  if (format != NumberFormat::fp8_e4m3 && format != NumberFormat::hifloat8) return false;
  const uint8_t magnitude = format == NumberFormat::fp8_e4m3 ? 0x7f : 0x6f;
  const uint8_t other = format == NumberFormat::fp8_e4m3 ? 0x7f : 0x80;
  return !all_ranges(context, codes.count, codes.width, [&](int64_t first, int64_t last) {
    uint8_t found = 0;
    for (int64_t r = first; r < last; ++r) {
      for (const uint8_t code : std::span(codes.at<uint8_t>(r), codes.width))
        found |= ((code & 0x7f) == magnitude) | (code == other);
    }
    return found == 0;
  });
}

/// Where each byte of a row goes in a panel, and what it becomes.
class Arrangement {
 public:
  explicit Arrangement(const WeightsLayout& layout)
      : layout_(layout),
        flip_(layout.format == NumberFormat::int8   ? 0x80
              : layout.format == NumberFormat::int4 ? 0x88
                                                    : 0) {
    for (int byte = 0; byte < 256; ++byte) stored_[byte] = byte ^ flip_;
    if (layout.coding == Coding::hifloat8) recode_hifloat8();
    for (int byte = 0; byte < 256; ++byte) given_[stored_[byte]] = byte;
  }

  void put(const uint8_t* row, int64_t bytes, int64_t column, uint8_t* panel) const {
    const int64_t moved = move_words(row, 4, panel + 4 * column, 4 * layout_.width, bytes);
    for_each_byte(moved, bytes, column,
                  [&](int64_t i, int64_t place) { panel[place] = stored_[row[i]]; });
  }
  void get(const uint8_t* panel, int64_t bytes, int64_t column, uint8_t* row) const {
    const int64_t moved = move_words(panel + 4 * column, 4 * layout_.width, row, 4, bytes);
    for_each_byte(moved, bytes, column,
                  [&](int64_t i, int64_t place) { row[i] = given_[panel[place]]; });
  }

 private:
  /// Most codings keep a word's bytes together, and can move a word at a time. Returns how many
  /// bytes were moved.
  int64_t move_words(const uint8_t* from, int64_t from_step, uint8_t* to, int64_t to_step,
                     int64_t bytes) const {
    const Coding coding = layout_.coding;
    if (coding == Coding::float16 || coding == Coding::e4m3 || coding == Coding::e5m2 ||
        coding == Coding::hifloat8)
      return 0;
    const uint32_t flips = flip_ * 0x01010101U;
    for (int64_t word = 0; word < bytes / 4; ++word)
      write_unaligned(to + word * to_step,
                      read_unaligned<uint32_t>(from + word * from_step) ^ flips);
    return bytes / 4 * 4;
  }

  void recode_hifloat8() {
    const auto& values = code_values(NumberFormat::hifloat8);
    std::array<uint8_t, 128> by_value;
    std::iota(by_value.begin(), by_value.end(), 0);
    std::ranges::sort(by_value, {}, [&](uint8_t code) { return values[code]; });
    for (int rank = 0; rank < 128; ++rank) {
      stored_[by_value[rank]] = hifloat8::packed_magnitude(rank);
      stored_[by_value[rank] + 128] = hifloat8::packed_magnitude(rank) + 128;
    }
  }

  // Converting from float16 turns neighbouring halves into neighbouring lanes, so the formats
  // that go through it keep each k's halves together within a vector.
  int64_t place_in_vector(int64_t lane, int64_t byte) const {
    const int64_t lanes = layout_.lanes;
    if (layout_.coding == Coding::float16) return 2 * (byte / 2 * lanes + lane) + byte % 2;
    if (layout_.coding == Coding::e4m3 || layout_.coding == Coding::e5m2)
      return 2 * (byte % 2 * lanes + lane) + byte / 2;
    return 4 * lane + byte;
  }

  template <class Body>
  void for_each_byte(int64_t first, int64_t bytes, int64_t column, const Body& body) const {
    const int64_t lane = column % layout_.lanes;
    std::array<int64_t, 4> places;
    for (int byte = 0; byte < 4; ++byte)
      places[byte] = 4 * (column - lane) + place_in_vector(lane, byte);
    const int64_t width = layout_.width;
    int64_t i = first;
    for (; i + 4 <= bytes; i += 4) {
      for (int byte = 0; byte < 4; ++byte) body(i + byte, i * width + places[byte]);
    }
    for (int byte = 0; i + byte < bytes; ++byte) body(i + byte, i * width + places[byte]);
  }

  WeightsLayout layout_;
  uint8_t flip_;
  std::array<uint8_t, 256> stored_;
  std::array<uint8_t, 256> given_;
};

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

/// Unpacks a few rows of the weights at a time, as a matrix of their own.
class RowUnpacker {
 public:
  static constexpr int64_t most_rows = 16;

  explicit RowUnpacker(const PackedWeights& weights)
      : weights_(weights),
        arrangement_(weights),
        row_bytes_(divide_up(weights.k * code_bits(weights.format), 8)),
        scale_bytes_(weights.groups * size_of(weights.scale_dtype)),
        codes_(most_rows * row_bytes_),
        scales_(most_rows * scale_bytes_),
        offsets_(weights.has_offsets ? most_rows * scale_bytes_ : 0) {}

  void take(int64_t row, int64_t place) {
    const int64_t panel = row / weights_.width;
    const int64_t column = row % weights_.width;
    arrangement_.get(reinterpret_cast<const uint8_t*>(weights_.words_of(panel)), row_bytes_, column,
                     codes_.data<uint8_t>() + place * row_bytes_);
    if (is_float_format(weights_.format)) return;
    const int64_t size = size_of(weights_.scale_dtype);
    const std::byte* from = weights_.data() + panel * weights_.panel_scale_bytes + column * size;
    for (int64_t group = 0; group < weights_.groups; ++group, from += weights_.width * size) {
      const int64_t to = place * scale_bytes_ + group * size;
      std::memcpy(scales_.data<std::byte>() + to, from + weights_.scales_at, size);
      if (weights_.has_offsets)
        std::memcpy(offsets_.data<std::byte>() + to, from + weights_.offsets_at, size);
    }
  }

  /// The rows in the first `count` places.
  ConstScaledMatrix matrix(int64_t count) const {
    const NumberFormat format = weights_.format;
    if (is_float_format(format)) {
      const DType dtype = format == NumberFormat::float32   ? DType::float32
                          : format == NumberFormat::float16 ? DType::float16
                                                            : DType::bfloat16;
      return {{codes_.data(), dtype, {count, weights_.k}}, format};
    }
    const auto per_group = [&](const Buffer& array) {
      return ConstView(array.data(), weights_.scale_dtype, {count, weights_.groups});
    };
    return {.codes = {codes_.data(), DType::uint8, {count, row_bytes_}},
            .format = format,
            .columns = weights_.k,
            .scales = per_group(scales_),
            .offsets = weights_.has_offsets ? per_group(offsets_) : ConstView(),
            .block_columns = weights_.group_size,
            .zero_point = weights_.zero_point};
  }

 private:
  const PackedWeights& weights_;
  Arrangement arrangement_;
  int64_t row_bytes_;
  int64_t scale_bytes_;
  Buffer codes_;
  Buffer scales_;
  Buffer offsets_;
};

}  // namespace
}  // namespace ops::gemm

int64_t packed_weights_bytes(Isa isa, const ConstScaledMatrix& weights) {
  return ops::gemm::WeightsLayout(ops::gemm::describe(Check("pack_weights"), isa, weights)).bytes;
}

void pack_weights(const Context& context, const ConstScaledMatrix& weights, View packed) {
  const Check check("pack_weights");
  ops::gemm::WeightsDescription description = ops::gemm::describe(check, context.isa(), weights);
  const ScaledRows given(check, context, "the weights", weights);
  const Rows codes = given.codes();
  if (ops::gemm::needs_table(context, weights.format, codes)) description.coding = Coding::table;
  const ops::gemm::WeightsLayout layout(description);
  check.output("packed", packed, DType::uint8, {layout.bytes});
  check.that(reinterpret_cast<uintptr_t>(packed.data()) % 4 == 0,
             "packed must be aligned to 4 bytes");

  auto* data = packed.as<std::byte>();
  std::memset(data, 0, layout.codes_at);
  write_unaligned(data, description);
  const ops::gemm::Arrangement arrangement(layout);
  const int64_t row_bytes = codes.width * size_of(codes.dtype);
  for_each_range(
      context, layout.panels, 16 * layout.panel_code_bytes, [&](int64_t first, int64_t last) {
        for (int64_t row = first * layout.width; row < std::min(last * layout.width, layout.n);
             ++row) {
          auto* panel = reinterpret_cast<uint8_t*>(data + layout.codes_at +
                                                   row / layout.width * layout.panel_code_bytes);
          // Padding only has to be finite: the left operand's is zero.
          if (row % layout.width == 0) std::memset(panel, 0, layout.panel_code_bytes);
          arrangement.put(codes.at<uint8_t>(row), row_bytes, row % layout.width, panel);
          if (is_float_format(layout.format)) continue;
          ops::gemm::pack_scales(layout, given, given.scales(), row, data + layout.scales_at);
          if (layout.has_offsets)
            ops::gemm::pack_scales(layout, given, given.offsets(), row, data + layout.offsets_at);
        }
      });
  if (layout.takes_integers()) ops::gemm::sum_columns(context, packed);
}

void unpack_weights(const Context& context, ConstView packed, const ScaledMatrix& out) {
  const Check check("unpack_weights");
  const ops::gemm::PackedWeights weights(check, context.isa(), packed);
  const MatrixShape shape(check, "out", out);
  const ops::gemm::WeightsDescription wanted = ops::gemm::describe(check, context.isa(), out);
  check.that(wanted.format == weights.format && wanted.n == weights.n && wanted.k == weights.k &&
                 wanted.group_size == weights.group_size &&
                 wanted.scale_dtype == weights.scale_dtype &&
                 wanted.has_offsets == weights.has_offsets,
             "out is not described like the packed weights, which are {} [{}, {}] in groups of {}",
             name_of(weights.format), weights.n, weights.k, weights.group_size);
  check.that(out.codes.contiguous() && out.scales.contiguous() && out.offsets.contiguous(),
             "the arrays of out must be contiguous");

  const ops::gemm::Arrangement arrangement(weights);
  const Rows codes = rows_of(out.codes);
  const int64_t row_bytes = codes.width * size_of(codes.dtype);
  for_each_range(context, weights.n, 16 * row_bytes, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const std::byte* panel =
          weights.data() + weights.codes_at + row / weights.width * weights.panel_code_bytes;
      arrangement.get(reinterpret_cast<const uint8_t*>(panel), row_bytes, row % weights.width,
                      codes.at<uint8_t>(row));
      ops::gemm::unpack_scales(weights, shape, weights.data() + weights.scales_at, row, out.scales);
      ops::gemm::unpack_scales(weights, shape, weights.data() + weights.offsets_at, row,
                               out.offsets);
    }
  });
}

void gather_weights(const Context& context, ConstView packed, ConstView rows, View out) {
  const Check check("gather_weights");
  const ops::gemm::PackedWeights weights(check, context.isa(), packed);
  check.index_vector("rows", rows);
  check.shape("out", out, {rows.size(0), weights.k});
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  check.writable("out", out);
  check_apart(check, {{"out", out}}, {{"packed", packed}, {"rows", rows}});
  const Contiguous given(context, rows);
  const IndexArray ids = given.indices();
  for (int64_t i = 0; i < rows.size(0); ++i) {
    check.that(below(ids[i], weights.n), "rows[{}] is {}, but the weights have {} rows", i, ids[i],
               weights.n);
  }
  const SerialContext serial(context.isa());
  // Each word of a row lies in a cache line of its own.
  for_each_range(context, rows.size(0), 32 * weights.k, [&](int64_t first, int64_t last) {
    ops::gemm::RowUnpacker unpacker(weights);
    for (; first < last; first += ops::gemm::RowUnpacker::most_rows) {
      const int64_t count = std::min(last - first, ops::gemm::RowUnpacker::most_rows);
      for (int64_t i = 0; i < count; ++i) unpacker.take(ids[first + i], i);
      dequantize(serial, unpacker.matrix(count), sliced(out, 0, first, first + count));
    }
  });
}

}  // namespace opsmith

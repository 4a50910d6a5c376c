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
#include "ops/gemm/packed_product.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::gemm {
namespace {

WeightsDescription describe(const Check& check, Isa isa, const ConstScaledMatrix& weights) {
  const MatrixShape shape(check, "the weights", weights);
  const int64_t group_size = shape.column_blocks > 1 ? shape.block_columns : 0;
  check.that(group_size % 8 == 0, "along k, a block of the weights must be a multiple of 8, got {}",
             group_size);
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

/// Where each byte of a row goes in a panel, and what it becomes.
class Arrangement {
 public:
  explicit Arrangement(const WeightsLayout& layout)
      : width_(layout.width), lanes_(layout.lanes), order_(layout.traits().order) {
    const auto recode = layout.through_table ? nullptr : layout.traits().packed_byte;
    if (layout.through_table) order_ = CodeOrder::natural;
    for (int byte = 0; byte < 256; ++byte) stored_[byte] = recode == nullptr ? byte : recode(byte);
    for (int byte = 0; byte < 256; ++byte) given_[stored_[byte]] = byte;
    flips_ = stored_[0] * 0x01010101U;
    for (int byte = 0; byte < 256; ++byte)
      only_flips_ = only_flips_ && stored_[byte] == (byte ^ stored_[0]);
  }

  void put(const uint8_t* row, int64_t bytes, int64_t column, uint8_t* panel) const {
    const auto places = places_of(column);
    for_each_word(bytes, [&](int64_t i, auto count) {
      uint32_t word = 0;
      std::memcpy(&word, row + i, count);
      word = recoded(word, stored_);
      if (count < 4) word &= (1U << 8 * count) - 1;
      if (order_ == CodeOrder::split_nibbles)
        word = exchanged(exchanged(word, 0x0000ff00, 8), 0x00f000f0, 4);
      if (keeps_words()) return write_unaligned(panel + i * width_ + places[0], word);
      for (int byte = 0; byte < 4; ++byte) panel[i * width_ + places[byte]] = word >> 8 * byte;
    });
  }

  void get(const uint8_t* panel, int64_t bytes, int64_t column, uint8_t* row) const {
    const auto places = places_of(column);
    for_each_word(bytes, [&](int64_t i, auto count) {
      uint32_t word = 0;
      if (keeps_words()) word = read_unaligned<uint32_t>(panel + i * width_ + places[0]);
      for (int byte = 0; !keeps_words() && byte < 4; ++byte)
        word |= uint32_t{panel[i * width_ + places[byte]]} << 8 * byte;
      if (order_ == CodeOrder::split_nibbles)
        word = exchanged(exchanged(word, 0x00f000f0, 4), 0x0000ff00, 8);
      word = recoded(word, given_);
      std::memcpy(row + i, &word, count);
    });
  }

 private:
  using ByteTable = std::array<uint8_t, 256>;

  /// Calls `body(first byte, how many)`. For whole words the count is a constant.
  static void for_each_word(int64_t bytes, const auto& body) {
    int64_t i = 0;
    for (; i + 4 <= bytes; i += 4) body(i, std::integral_constant<int, 4>{});
    if (i < bytes) body(i, static_cast<int>(bytes - i));
  }

  /// Exchanges the bits in `mask` with those `distance` higher.
  static uint32_t exchanged(uint32_t word, uint32_t mask, int distance) {
    const uint32_t differing = (word ^ word >> distance) & mask;
    return word ^ differing ^ differing << distance;
  }

  uint32_t recoded(uint32_t word, const ByteTable& table) const {
    if (only_flips_) return word ^ flips_;
    uint32_t result = 0;
    for (int byte = 0; byte < 4; ++byte)
      result |= uint32_t{table[word >> 8 * byte & 255]} << 8 * byte;
    return result;
  }

  bool keeps_words() const {
    return order_ == CodeOrder::natural || order_ == CodeOrder::split_nibbles;
  }

  /// Where the four bytes of a column's word lie in a row of the panel.
  std::array<int64_t, 4> places_of(int64_t column) const {
    const int64_t lane = column % lanes_;
    std::array<int64_t, 4> places;
    for (int64_t byte = 0; byte < 4; ++byte) {
      places[byte] = 4 * (column - lane) + (keeps_words() ? 4 * lane + byte
                                            : order_ == CodeOrder::float16_halves
                                                ? 2 * (byte / 2 * lanes_ + lane) + byte % 2
                                                : 2 * (byte % 2 * lanes_ + lane) + byte / 2);
    }
    return places;
  }

  int64_t width_;
  int64_t lanes_;
  CodeOrder order_;
  ByteTable stored_;
  ByteTable given_;
  uint32_t flips_;
  bool only_flips_ = true;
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
        row_bytes_(weights.traits().bytes_for(weights.k)),
        scale_bytes_(weights.groups * size_of(weights.scale_dtype)),
        codes_(most_rows * row_bytes_),
        scales_(most_rows * scale_bytes_),
        offsets_(weights.has_offsets ? most_rows * scale_bytes_ : 0) {}

  void take(int64_t row, int64_t place) {
    const int64_t panel = row / weights_.width;
    const int64_t column = row % weights_.width;
    arrangement_.get(reinterpret_cast<const uint8_t*>(weights_.words_of(panel)), row_bytes_, column,
                     codes_.data<uint8_t>() + place * row_bytes_);
    if (weights_.traits().is_float()) return;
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
    if (weights_.traits().is_float()) {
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
  const int64_t row_bytes = codes.width * size_of(codes.dtype);
  for_each_range(
      context, layout.panels, 16 * layout.panel_code_bytes, [&](int64_t first, int64_t last) {
        for (int64_t row = first * layout.width; row < std::min(last * layout.width, layout.n);
             ++row) {
          auto* panel = reinterpret_cast<uint8_t*>(data + layout.codes_at +
                                                   row / layout.width * layout.panel_code_bytes);
          if (row % layout.width == 0) std::memset(panel, 0, layout.panel_code_bytes);
          arrangement.put(codes.at<uint8_t>(row), row_bytes, row % layout.width, panel);
          if (layout.traits().is_float()) continue;
          ops::gemm::pack_scales(layout, shape, given.scales, row, data + layout.scales_at);
          if (layout.has_offsets)
            ops::gemm::pack_scales(layout, shape, given.offsets, row, data + layout.offsets_at);
        }
      });
  if (layout.takes_integers()) ops::gemm::sum_columns(context, packed);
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

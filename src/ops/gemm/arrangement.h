#pragma once

// Moving one row of the weights into its place in a panel, and back.

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/unaligned.h"
#include "ops/gemm/packed_weights.h"

namespace opsmith::ops::gemm {

/// Where each byte of a row goes in a panel, and what it becomes.
class Arrangement {
 public:
  explicit Arrangement(const WeightsLayout& layout)
      : layout_(layout), width_(layout.width), lanes_(layout.lanes), order_(layout.traits().order) {
    const auto recode = layout.through_table ? nullptr : layout.traits().packed_byte;
    if (layout.through_table) order_ = CodeOrder::natural;
    for (int byte = 0; byte < 256; ++byte) stored_[byte] = recode == nullptr ? byte : recode(byte);
    for (int byte = 0; byte < 256; ++byte) given_[stored_[byte]] = byte;
    flips_ = stored_[0] * 0x01010101U;
    for (int byte = 0; byte < 256; ++byte)
      only_flips_ = only_flips_ && stored_[byte] == (byte ^ stored_[0]);
  }

  /// `codes` are those of row `number`, and `packed` is the start of the packed weights.
  void put(const uint8_t* row, int64_t number, std::byte* packed) const {
    auto* panel = reinterpret_cast<uint8_t*>(packed + codes_at(number));
    const auto places = places_of(number % width_);
    if (order_ == CodeOrder::split_planes)
      return put_planes(row, panel + places[0], packed + highs_at(number) + places[0]);
    for_each_word(row_bytes(), [&](int64_t i, auto count) {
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

  void get(const std::byte* packed, int64_t number, uint8_t* row) const {
    const auto* panel = reinterpret_cast<const uint8_t*>(packed + codes_at(number));
    const auto places = places_of(number % width_);
    if (order_ == CodeOrder::split_planes)
      return get_planes(panel + places[0], packed + highs_at(number) + places[0], row);
    for_each_word(row_bytes(), [&](int64_t i, auto count) {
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

  int64_t row_bytes() const { return layout_.traits().bytes_for(layout_.k); }
  int64_t codes_at(int64_t row) const {
    return layout_.codes_at + row / width_ * layout_.panel_code_bytes;
  }
  int64_t highs_at(int64_t row) const {
    return layout_.highs_at + row / width_ * layout_.panel_high_bytes;
  }

  /// The low `bits` of each `period`.
  static constexpr uint64_t low_bits(int bits, int period) {
    return ((uint64_t{1} << bits) - 1) *
           (period == 64 ? 1 : UINT64_MAX / ((uint64_t{1} << period) - 1));
  }

  /// Calls `body(bits, octet, bytes)` for each eight codes. Both counts are usually constants.
  void for_each_octet(const auto& body) const {
    const auto each = [&]<int bits>(std::integral_constant<int, bits> width) {
      const int64_t bytes = row_bytes();
      for (int64_t octet = 0; octet < bytes / bits; ++octet) body(width, octet, width);
      if (bytes % bits != 0) body(width, bytes / bits, static_cast<int>(bytes % bits));
    };
    layout_.traits().bits == 5 ? each(std::integral_constant<int, 5>{})
                               : each(std::integral_constant<int, 6>{});
  }

  void put_planes(const uint8_t* row, uint8_t* nibbles, std::byte* highs) const {
    uint32_t high_word = 0;
    for_each_octet([&](auto bits, int64_t octet, auto count) {
      uint64_t codes = 0;
      for (int byte = 0; byte < count; ++byte)
        codes |= uint64_t{row[octet * bits + byte]} << 8 * byte;
      // Halving the groups three times leaves a code in each byte.
      for (const int held : {4, 2, 1}) {
        const uint64_t mask = low_bits(held * bits, 16 * held);
        codes = (codes & mask) | (codes >> held * bits & mask) << 8 * held;
      }
      codes ^= low_bits(1, 8) << (bits - 1);
      const uint64_t low = codes & low_bits(4, 8), high = codes >> 4 & low_bits(bits - 4, 8);
      const int64_t bit = 2 * octet * (bits - 4);
      if (bit % 8 == 0) high_word = 0;
      high_word |= static_cast<uint32_t>(high | high >> (32 - (bits - 4))) << bit % 8;
      write_unaligned(nibbles + 4 * octet * width_, static_cast<uint32_t>(low | low >> 28));
      write_unaligned(highs + bit / 8 * 4 * width_, high_word);
    });
  }

  void get_planes(const uint8_t* nibbles, const std::byte* highs, uint8_t* row) const {
    for_each_octet([&](auto bits, int64_t octet, auto count) {
      const int64_t bit = 2 * octet * (bits - 4);
      const uint64_t low = read_unaligned<uint32_t>(nibbles + 4 * octet * width_);
      const uint64_t high = read_unaligned<uint32_t>(highs + bit / 8 * 4 * width_) >> bit % 8;
      const auto side_by_side = [](uint64_t word, int width) {
        const uint64_t mask = low_bits(width, 8) >> 32;
        return (word & mask) | (word >> width & mask) << 32;
      };
      uint64_t codes = side_by_side(low, 4) | side_by_side(high, bits - 4) << 4;
      codes ^= low_bits(1, 8) << (bits - 1);
      for (const int held : {1, 2, 4}) {
        const uint64_t mask = low_bits(held * bits, 16 * held);
        codes = (codes & mask) | (codes >> 8 * held & mask) << held * bits;
      }
      for (int byte = 0; byte < count; ++byte) row[octet * bits + byte] = codes >> 8 * byte;
    });
  }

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
    return order_ != CodeOrder::float16_halves && order_ != CodeOrder::float16_bytes;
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

  WeightsLayout layout_;
  int64_t width_;
  int64_t lanes_;
  CodeOrder order_;
  ByteTable stored_;
  ByteTable given_;
  uint32_t flips_;
  bool only_flips_ = true;
};

/// Calls `body(entry, offset)` for each of a row's factors: its place in the caller's row, and
/// where it lies in the packed weights.
void for_each_factor(const WeightsLayout& layout, int64_t row, const auto& body) {
  for (int64_t entry = 0; entry < layout.panel_factor_bytes / (2 * layout.width); ++entry) {
    body(entry, layout.factors_at + row / layout.width * layout.panel_factor_bytes +
                    2 * (entry * layout.width + row % layout.width));
  }
}

}  // namespace opsmith::ops::gemm

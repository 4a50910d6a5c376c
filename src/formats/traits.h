#pragma once

// What the library knows about a number format. Each format has a file with a struct that holds
// its traits and its vector decoder, and table.h lists those structs.
//
// A decoder turns a vector of packed words into floats. A word holds `32 / bits` consecutive k of
// one column, in the order that `FormatTraits::order` says. `decode<V>(words, emit)` calls
// `emit(k, values)` for each, and the true values are those times `unit`.

#include <array>
#include <cstdint>
#include <string_view>

#include "base/arithmetic.h"
#include "formats/minifloat.h"
#include "opsmith/number_formats.h"

namespace opsmith {

enum class FormatKind : uint8_t {
  floating,   ///< A float type that views can have. It takes no scales.
  integer,    ///< It may have offsets and a zero point.
  minifloat,  ///< A float of at most 8 bits.
};

/// Where packing puts the codes of a word, so that decoding them needs no shuffle.
enum class CodeOrder : uint8_t {
  natural,
  /// The first four codes are the low halves of the bytes, and the other four their high halves.
  split_nibbles,
  /// For 5 and 6 bits, which are made unsigned. Their low four bits lie as in `split_nibbles`. The
  /// others fill words of their own, in which byte b has those of codes b, b + 4, b + 8 and so on.
  split_planes,
  /// Converting from float16 turns neighbouring halves into neighbouring lanes. So in these two,
  /// the halves of one k lie together within a vector: whole ones, or each made of two codes.
  float16_halves,
  float16_bytes,
};

struct FormatTraits {
  std::string_view name;
  FormatKind kind;
  int bits;  ///< That a code takes up. Codes are packed from the low bits of a byte upward.
  /// PyTorch's names for the type that holds the codes, and for its own type for them, if any.
  std::string_view held_as = "uint8";
  std::string_view own_type{};
  std::string_view mx_name{};  ///< Its name with e8m0 scales in blocks of 32, if OCP MX has that.

  /// The values that quantization maps a block's range to.
  float lowest = 0;
  float highest = 0;
  /// Whether a block's largest magnitude gets the lowest code, even if that makes its scale
  /// negative. With few codes it pays to use the side that has one more.
  bool scale_may_be_negative = false;
  /// For at most 8 bits: the value of each code.
  float (*value)(int code) = nullptr;
  /// How a minifloat is encoded: by its fields, in vectors, or else by a function.
  Minifloat fields{};
  bool has_nan = false;  ///< Then the code after the largest finite one stands for overflow.
  uint8_t (*encode)(float value, bool saturate) = nullptr;

  /// The format whose decoder reads this one's packed weights, after `packed_byte` and `order`.
  NumberFormat packed_as;
  uint8_t (*packed_byte)(uint8_t byte) = nullptr;
  CodeOrder order = CodeOrder::natural;
  /// Codes that the decoder would take as finite, though they are not. Weights that have any are
  /// rare, and are read through a table instead. Zeros mean that there are none.
  std::array<uint8_t, 3> misread_codes{};
  float unit = 1;
  /// If every value is `unit` times a small integer, the largest magnitude among those. Such
  /// weights can multiply int8 activations exactly.
  int largest_integer = 0;
  /// What to take off a packed code for its integer, where a product reads it as unsigned.
  int unsigned_centre = 0;

  constexpr bool is_float() const { return kind == FormatKind::floating; }
  constexpr bool is_integer() const { return kind == FormatKind::integer; }
  constexpr bool is_unsigned() const { return is_integer() && lowest == 0; }
  constexpr bool has_planes() const { return order == CodeOrder::split_planes; }
  /// How many of a code's bits are in the words that a decoder is given.
  constexpr int word_bits() const { return has_planes() ? 4 : bits; }
  constexpr int64_t bytes_for(int64_t codes) const { return divide_up(codes * bits, 8); }
  constexpr int64_t codes_in(int64_t bytes) const { return bytes * 8 / bits; }
};

}  // namespace opsmith

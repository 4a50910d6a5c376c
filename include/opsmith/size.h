#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "opsmith/function_ref.h"

namespace opsmith {

/// A whole number that may depend on the sizes of a program's inputs, such as `batch * length`.
///
/// It is kept as a sum of products in a fixed order, so sizes that are equal by ordinary algebra
/// compare equal. Arithmetic throws on overflow, on division by zero, and if the result's text
/// would be longer than 1000 characters.
class Size {
 public:
  Size(int64_t value = 0) : constant_(value) {}
  /// The name is an identifier, as in C.
  static Size symbol(std::string_view name);
  /// Reads what `text` writes: integers, symbols, `+`, `-`, `*`, `//`, `min`, `max` and brackets.
  static Size parse(std::string_view text);

  std::string text() const;
  /// Its value, if it has no symbols.
  std::optional<int64_t> constant() const {
    return terms_ ? std::nullopt : std::optional(constant_);
  }
  int64_t evaluate(FunctionRef<int64_t(std::string_view)> value_of_symbol) const;
  /// The names in it, some of them perhaps twice.
  std::vector<std::string> symbols() const;

  /// factor * symbol + offset.
  struct Linear {
    std::string_view symbol;
    int64_t factor;
    int64_t offset;
  };
  std::optional<Linear> as_linear() const;

  friend bool operator==(const Size& a, const Size& b);
  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  /// It rounds down, as Python's `//` does.
  friend Size operator/(const Size& a, const Size& b);
  friend Size min(const Size& a, const Size& b);
  friend Size max(const Size& a, const Size& b);

 private:
  struct Factor;
  struct Terms;
  friend struct SizeAlgebra;

  int64_t constant_;
  std::shared_ptr<const Terms> terms_;
};

}  // namespace opsmith

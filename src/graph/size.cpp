#include "opsmith/size.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <utility>

#include "base/check.h"

namespace opsmith {
namespace {

// This also bounds how deeply a size nests, and so the recursion over it.
constexpr size_t longest_size_text = 1000;

// The least int64 counts as an overflow, so that every number can be negated.
int64_t checked_sum(int64_t a, int64_t b) {
  int64_t sum = 0;
  Check("size").that(!__builtin_add_overflow(a, b, &sum) && sum != INT64_MIN, "{} + {} overflows",
                     a, b);
  return sum;
}

int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  Check("size").that(!__builtin_mul_overflow(a, b, &product) && product != INT64_MIN,
                     "{} * {} overflows", a, b);
  return product;
}

int64_t floor_quotient(int64_t a, int64_t b) {
  Check("size").that(b != 0 && a != INT64_MIN, "{} cannot be divided by {}", a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

bool is_name_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_'; }

}  // namespace

/// What algebra cannot take apart: a symbol, or a function of two sizes.
struct Size::Factor {
  enum Kind : uint8_t { named, quotient, least, greatest };

  bool operator<(const Factor& other) const { return text < other.text; }

  Kind kind;
  std::string text;
  Size a{}, b{};
};

struct Size::Terms {
  /// The coefficient of each product, whose factors are sorted.
  std::map<std::vector<Factor>, int64_t> coefficients;
  std::string text;
};

struct SizeAlgebra {
  using Factor = Size::Factor;
  using Product = std::vector<Factor>;
  /// The constant is the coefficient of the empty product.
  using Sum = std::map<Product, int64_t>;

  static Sum sum_of(const Size& size) {
    Sum sum = size.terms_ ? size.terms_->coefficients : Sum();
    if (size.constant_ != 0) sum[{}] = size.constant_;
    return sum;
  }

  static Size size_of(Sum sum) {
    Size size(sum[{}]);
    std::erase_if(sum, [](const auto& term) { return term.first.empty() || term.second == 0; });
    if (sum.empty()) return size;
    std::string text;
    for (const auto& [product, coefficient] : sum) {
      text += coefficient < 0 ? (text.empty() ? "-" : " - ") : (text.empty() ? "" : " + ");
      if (std::abs(coefficient) != 1) text += format_text("{}*", std::abs(coefficient));
      for (const Factor& factor : product)
        text += (&factor == product.data() ? "" : "*") + factor.text;
    }
    Check("size").that(text.size() + 24 <= longest_size_text, "{}... is too long an expression",
                       text.substr(0, 60));
    size.terms_ = std::make_shared<Size::Terms>(Size::Terms{std::move(sum), std::move(text)});
    return size;
  }

  static Size of_factor(Factor factor) { return size_of({{{std::move(factor)}, 1}}); }

  static Size plain_quotient(const Size& a, const Size& b) {
    const auto bracketed = [](const Size& size) {
      const std::string text = size.text();
      return std::ranges::all_of(text, is_name_character) ? text : "(" + text + ")";
    };
    return of_factor({Factor::quotient, format_text("({}//{})", bracketed(a), bracketed(b)), a, b});
  }

  /// Whole multiples of the divisor come out, and a quotient of a quotient becomes one, so that the
  /// sizes after a network's strides stay short.
  static Size divide_by_constant(const Size& a, int64_t divisor) {
    Sum whole, rest;
    for (const auto& [product, coefficient] : sum_of(a)) {
      if (product.empty() || coefficient % divisor == 0)
        whole[product] = floor_quotient(coefficient, divisor);
      rest[product] = checked_sum(coefficient, checked_product(whole[product], -divisor));
    }
    const Size left = size_of(rest);
    if (!left.terms_) return size_of(whole);
    const auto& [product, coefficient] = *left.terms_->coefficients.begin();
    const Factor& inner = product[0];
    if (left.terms_->coefficients.size() == 1 && product.size() == 1 && coefficient == 1 &&
        inner.kind == Factor::quotient && inner.b.constant().value_or(0) > 0)
      return size_of(whole) + (inner.a + inner.b * left.constant_) / (inner.b * divisor);
    return size_of(whole) + plain_quotient(left, divisor);
  }

  static Size divide(const Size& a, const Size& b) {
    if (b.constant().value_or(0) > 0) return divide_by_constant(a, b.constant_);
    const Sum divisors = sum_of(b);
    Check("size").that(!divisors.empty(), "{} cannot be divided by 0", a.text());
    if (a == b) return 1;
    if (divisors.size() > 1) return plain_quotient(a, b);
    const auto& [factors, divisor] = *divisors.begin();
    Sum exact;
    for (const auto& [product, coefficient] : sum_of(a)) {
      if (coefficient % divisor != 0 ||
          !std::includes(product.begin(), product.end(), factors.begin(), factors.end()))
        return plain_quotient(a, b);
      Product left;
      std::set_difference(product.begin(), product.end(), factors.begin(), factors.end(),
                          std::back_inserter(left));
      exact[left] = coefficient / divisor;
    }
    return size_of(exact);
  }

  static Size extreme(bool least, const Size& a, const Size& b) {
    if (const auto difference = (a - b).constant()) return (*difference < 0) == least ? a : b;
    const bool in_order = a.text() < b.text();
    return of_factor({least ? Factor::least : Factor::greatest,
                      format_text("{}({}, {})", least ? "min" : "max", (in_order ? a : b).text(),
                                  (in_order ? b : a).text()),
                      a, b});
  }
};

namespace {

class SizeParser {
 public:
  explicit SizeParser(std::string_view text) : whole_(text), rest_(text) {}

  Size whole() {
    Size size = sum();
    expect(rest_.empty());
    return size;
  }

 private:
  void expect(bool found) const {
    Check("size").that(found, "'{}' cannot be read from '{}' on", whole_, rest_);
  }
  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  Size sum() {
    for (Size size = product();;) {
      const bool adds = take("+");
      if (!adds && !take("-")) return size;
      size = adds ? size + product() : size - product();
    }
  }
  Size product() {
    for (Size size = factor();;) {
      const bool multiplies = take("*");
      if (!multiplies && !take("//")) return size;
      size = multiplies ? size * factor() : size / factor();
    }
  }
  Size closed_by(std::string_view token) {
    Size size = sum();
    expect(take(token));
    return size;
  }
  Size factor() {
    if (take("-")) return 0 - factor();
    if (take("(")) return closed_by(")");
    if (const bool least = take("min("); least || take("max(")) {
      const Size first = closed_by(",");
      return SizeAlgebra::extreme(least, first, closed_by(")"));
    }
    const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, is_name_character));
    expect(!word.empty());
    rest_.remove_prefix(word.size());
    int64_t number = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    return error == std::errc() && end == word.data() + word.size() ? number : Size::symbol(word);
  }

  std::string_view whole_, rest_;
};

}  // namespace

Size Size::symbol(std::string_view name) {
  Check("size").that(!name.empty() && !std::isdigit(static_cast<unsigned char>(name[0])) &&
                         std::ranges::all_of(name, is_name_character),
                     "'{}' is neither an int64 nor the name of a symbol", name);
  return SizeAlgebra::of_factor({Factor::named, std::string(name)});
}

Size Size::parse(std::string_view text) {
  Check("size").that(text.size() <= longest_size_text, "{}... is too long an expression",
                     text.substr(0, 60));
  return SizeParser(text).whole();
}

std::string Size::text() const {
  if (!terms_) return to_text(constant_);
  if (constant_ == 0) return terms_->text;
  return format_text(constant_ < 0 ? "{} - {}" : "{} + {}", terms_->text, std::abs(constant_));
}

int64_t Size::evaluate(FunctionRef<int64_t(std::string_view)> value_of_symbol) const {
  if (!terms_) return constant_;
  const auto value_of = [&](const Factor& factor) {
    if (factor.kind == Factor::named) return value_of_symbol(factor.text);
    const int64_t a = factor.a.evaluate(value_of_symbol), b = factor.b.evaluate(value_of_symbol);
    if (factor.kind == Factor::quotient) return floor_quotient(a, b);
    return factor.kind == Factor::least ? std::min(a, b) : std::max(a, b);
  };
  int64_t total = constant_;
  for (const auto& [product, coefficient] : terms_->coefficients) {
    int64_t term = coefficient;
    for (const Factor& factor : product) term = checked_product(term, value_of(factor));
    total = checked_sum(total, term);
  }
  return total;
}

std::vector<std::string> Size::symbols() const {
  std::vector<std::string> names;
  if (!terms_) return names;
  for (const auto& term : terms_->coefficients) {
    for (const Factor& factor : term.first) {
      if (factor.kind == Factor::named) names.push_back(factor.text);
      for (const Size* operand : {&factor.a, &factor.b})
        std::ranges::move(operand->symbols(), std::back_inserter(names));
    }
  }
  return names;
}

std::optional<Size::Linear> Size::as_linear() const {
  if (!terms_ || terms_->coefficients.size() != 1) return {};
  const auto& [product, coefficient] = *terms_->coefficients.begin();
  if (product.size() != 1 || product[0].kind != Factor::named) return {};
  return Linear{product[0].text, coefficient, constant_};
}

bool operator==(const Size& a, const Size& b) {
  return a.constant_ == b.constant_ &&
         (a.terms_ == b.terms_ || (a.terms_ && b.terms_ && a.terms_->text == b.terms_->text));
}

Size operator+(const Size& a, const Size& b) {
  if (!a.terms_ || !b.terms_) {
    Size sum = a.terms_ ? a : b;
    sum.constant_ = checked_sum(a.constant_, b.constant_);
    return sum;
  }
  SizeAlgebra::Sum sum = SizeAlgebra::sum_of(a);
  for (const auto& [product, coefficient] : SizeAlgebra::sum_of(b))
    sum[product] = checked_sum(sum[product], coefficient);
  return SizeAlgebra::size_of(std::move(sum));
}

Size operator-(const Size& a, const Size& b) { return a + b * -1; }

Size operator*(const Size& a, const Size& b) {
  if (!a.terms_ && !b.terms_) return checked_product(a.constant_, b.constant_);
  const SizeAlgebra::Sum left = SizeAlgebra::sum_of(a), right = SizeAlgebra::sum_of(b);
  Check("size").that(left.size() * right.size() <= longest_size_text,
                     "a product of {} terms and {} is too long an expression", left.size(),
                     right.size());
  SizeAlgebra::Sum sum;
  for (const auto& [first, first_coefficient] : left) {
    for (const auto& [second, second_coefficient] : right) {
      SizeAlgebra::Product product;
      std::merge(first.begin(), first.end(), second.begin(), second.end(),
                 std::back_inserter(product));
      int64_t& total = sum[product];
      total = checked_sum(total, checked_product(first_coefficient, second_coefficient));
    }
  }
  return SizeAlgebra::size_of(std::move(sum));
}

Size operator/(const Size& a, const Size& b) {
  if (!a.terms_ && !b.terms_) return floor_quotient(a.constant_, b.constant_);
  return SizeAlgebra::divide(a, b);
}

Size min(const Size& a, const Size& b) { return SizeAlgebra::extreme(true, a, b); }
Size max(const Size& a, const Size& b) { return SizeAlgebra::extreme(false, a, b); }

}  // namespace opsmith

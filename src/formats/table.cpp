#include "formats/table.h"

#include <algorithm>
#include <string>

#include "base/check.h"

namespace opsmith {
namespace {

constexpr auto table = []<class... Formats>(formats::List<Formats...>) {
  return std::array{Formats::traits...};
}(formats::All{});

}  // namespace

std::span<const FormatTraits> all_formats() { return table; }
const FormatTraits& traits_of(NumberFormat format) { return table.at(static_cast<size_t>(format)); }
std::string_view name_of(NumberFormat format) { return traits_of(format).name; }
int64_t code_bits(NumberFormat format) { return traits_of(format).bits; }

NumberFormat parse_number_format(std::string_view name) {
  const auto* found = std::ranges::find(table, name, &FormatTraits::name);
  if (found != table.end()) return static_cast<NumberFormat>(found - table.begin());
  std::string known;
  for (const FormatTraits& format : table)
    known += format_text(known.empty() ? "{}" : ", {}", format.name);
  Check("opsmith").fail("a number format must be one of {}; got '{}'", known, name);
}

NumberFormat format_of(DType dtype) { return parse_number_format(name_of(dtype)); }

const std::array<float, 256>& code_values(NumberFormat format) {
  static const auto values = [] {
    std::array<std::array<float, 256>, table.size()> made{};
    for (size_t f = 0; f < table.size(); ++f) {
      for (int code = 0; !table[f].is_float() && code < 1 << table[f].bits; ++code)
        made[f][code] = table[f].value(code);
    }
    return made;
  }();
  return values[static_cast<size_t>(format)];
}

}  // namespace opsmith

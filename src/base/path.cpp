#include "base/path.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <system_error>

#include "base/check.h"

namespace opsmith {
namespace {

// The bytes of the character that `text` starts with, or zero if it is not UTF-8.
size_t utf8_length(std::string_view text) {
  const auto byte = [&](size_t i) { return static_cast<uint8_t>(i < text.size() ? text[i] : 0); };
  const auto length = static_cast<size_t>(std::countl_one(byte(0)));
  if (length == 0) return 1;
  if (length == 1 || length > 4) return 0;
  uint32_t code = byte(0) & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    if (byte(i) >> 6 != 2) return 0;
    code = code << 6 | (byte(i) & 0x3fU);
  }
  constexpr uint32_t least_of_length[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < least_of_length[length] || code > 0x10ffff || surrogate ? 0 : length;
}

std::string escape_unless_utf8(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string escaped;
  while (!text.empty()) {
    const size_t length = utf8_length(text);
    const auto byte = static_cast<uint8_t>(text[0]);
    escaped += length > 0 ? std::string(text.substr(0, length))
                          : std::string{'\\', 'x', digits[byte / 16], digits[byte % 16]};
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return escaped;
}

// A path that cannot be followed is left as it is. Whatever uses it next says why it cannot.
std::filesystem::path follow_links(std::filesystem::path path) {
  constexpr int most_links = 40;
  std::error_code error;
  // `canonical` alone would refuse a last link whose target does not exist yet.
  for (int links = 0; links < most_links && is_symlink(path, error); ++links)
    path = path.parent_path() / read_symlink(path, error);
  const auto folder = canonical(path.parent_path(), error);
  return error ? path : folder / path.filename();
}

}  // namespace

Path::Path(const std::string& text) : name_(escape_unless_utf8(text)) {
  Check("opsmith").that(!text.empty() && text.find('\0') == std::string::npos,
                        "a path must not be empty or contain a null character");
  std::error_code error;
  absolute_ = std::filesystem::absolute(text, error);
  require(!error, "find the working folder");
  resolved_ = follow_links(absolute_);
}

Path Path::resolve_again() const {
  Path path = *this;
  path.resolved_ = follow_links(absolute_);
  return path;
}

void Path::require(bool succeeded, std::string_view action) const {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  Check(name_).fail("cannot {}: {}", action, reason);
}

}  // namespace opsmith

#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "base/check.h"

namespace opsmith::graph {

using Json = nlohmann::json;

/// Calls `read`, and turns the JSON library's errors into ours.
auto reading_json(std::string_view what, const auto& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    throw Error(
        format_text("{} is damaged: {}", what, std::string_view(error.what()).substr(0, 300)));
  }
}

/// The library itself would take 1.5 or 2^63 for an integer.
inline int64_t integer_of(const Json& json) {
  if (!json.is_number_integer() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    throw Error(format_text("an int64 was expected, and there is {}",
                            json.is_number() ? json.dump() : json.type_name()));
  return json.get<int64_t>();
}

inline const Json::array_t& list_of(const Json& json) {
  return json.get_ref<const Json::array_t&>();
}
inline const std::string& string_of(const Json& json) { return json.get_ref<const std::string&>(); }

}  // namespace opsmith::graph

#include "opsmith/dtype.h"

#include <array>

namespace opsmith {
namespace {

struct Description {
  std::string_view name;
  int64_t size;
};

// In the order of the enumeration.
constexpr auto descriptions = std::to_array<Description>({
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"bool", 1},
    {"another 1-byte type", 1},
    {"another 2-byte type", 2},
    {"another 4-byte type", 4},
    {"another 8-byte type", 8},
    {"another 16-byte type", 16},
    {"complex64", 8},
    {"complex128", 16},
});
static_assert(descriptions.size() == static_cast<size_t>(DType::complex128) + 1);

}  // namespace

int64_t size_of(DType dtype) { return descriptions[static_cast<size_t>(dtype)].size; }
std::string_view name_of(DType dtype) { return descriptions[static_cast<size_t>(dtype)].name; }

}  // namespace opsmith

#include <cstring>
#include <string>

#include "base/check.h"
#include "base/hash.h"
#include "graph/file/program_file.h"
#include "ops/common/digest.h"

namespace opsmith::graph {

void Checksum::add(const Context& context, const void* data, int64_t bytes) {
  uint64_t last = 0;
  if (bytes % 8 != 0) std::memcpy(&last, static_cast<const char*>(data) + bytes / 8 * 8, bytes % 8);
  for (const uint64_t word : {digest_of(context, data, bytes), last, static_cast<uint64_t>(bytes)})
    value_ = mix64(value_ ^ word) + 1;
}

void Checksum::add(const Context& context, const ConstView& array) {
  const std::string layout = format_text("{} {}", array.dtype(), array.shape());
  add(context, layout.data(), std::ssize(layout));
  add(context, array.data(), array.bytes());
}

}  // namespace opsmith::graph

#pragma once

// The safetensors header of a program or a delta.

#include <map>
#include <span>
#include <string>

#include "base/file.h"
#include "opsmith/function_ref.h"
#include "opsmith/view.h"

namespace opsmith::graph {

using Metadata = std::map<std::string, std::string>;

struct StoredArray {
  std::string name;
  ConstView layout;    ///< It is contiguous, and has no address.
  int64_t offset = 0;  ///< In the file.
};

struct FileHeader {
  Metadata metadata;
  std::map<std::string, StoredArray> arrays;
  int64_t data_start = 0;
};

/// Fails unless the file holds all of its arrays. `accept` sees the metadata before those are read,
/// so that a file of another kind is refused for that.
FileHeader read_header(const File& file, FunctionRef<void(const Metadata&)> accept);
/// Places the arrays one after another, and returns the bytes that come before them.
std::string lay_out(const Metadata& metadata, std::span<StoredArray> arrays);

}  // namespace opsmith::graph

#pragma once

// A program's file. It is safetensors, with the graph in the metadata: see docs/programs.md.

#include <memory>

#include "base/file.h"
#include "graph/compiled.h"

namespace opsmith::graph {

std::shared_ptr<const Compiled> read_program(const Context& context, const File& file);
void write_program(const Context& context, const Compiled& program, const Path& path);

/// It notices accidents, such as a flipped bit or an edit by hand. It is no signature.
class Checksum {
 public:
  void add(const Context& context, const void* data, int64_t bytes);
  /// The array is contiguous.
  void add(const Context& context, const ConstView& array);
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

}  // namespace opsmith::graph

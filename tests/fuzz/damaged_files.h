#pragma once

// Random bytes would seldom get past the JSON parser, and never past the checksum. So a fuzzer's
// bytes choose edits to a sound file of a program or a delta, and most files are then sealed again.

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "graph/file/json.h"
#include "opsmith/function_ref.h"
#include "opsmith/view.h"

namespace opsmith::fuzz {

/// A fuzzer's bytes, read as a series of choices.
class Edits {
 public:
  explicit Edits(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  size_t below(size_t limit);
  bool are_left() const { return !bytes_.empty(); }
  /// Walks down to some entry, and replaces it, removes it or gives it a field.
  void change(graph::Json& json);

 private:
  template <class Enum>
  bool rename(const std::string& name, graph::Json& to);
  graph::Json value_like(const graph::Json& old);

  std::span<const uint8_t> bytes_;
};

/// A file in the temporary folder, which goes with the object.
struct ScratchFile {
  ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  std::string path;
};

struct SoundFile {
  explicit SoundFile(FunctionRef<void(const std::string&)> write);

  struct Array {
    std::string name;
    ConstView layout;
  };

  ScratchFile file;
  graph::Json header;
  std::string data;
  std::map<int64_t, Array> arrays;  ///< By offset, which is the order that the checksum takes.
};

std::string damaged_file(const SoundFile& sound, Edits& edits);

}  // namespace opsmith::fuzz

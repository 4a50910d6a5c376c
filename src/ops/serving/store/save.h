#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "ops/serving/store/stored_file.h"

namespace opsmith::ops::serving {

using SharedFile = std::shared_ptr<const StoredFile>;

/// Rows [first, first + count) of a table's weight or remapping.
struct Chunk {
  int64_t table;
  bool remapping;
  int64_t first;
  int64_t count;
};

/// A file that tables were read from, or saved to.
struct Origin {
  explicit Origin(const SharedFile& open)
      : path(open->file().path()), stamp(open->stamp()), file(open) {}
  Origin(Path closed, const FileStamp& last_stamp, uint64_t known_digest)
      : path(std::move(closed)), stamp(last_stamp), digest(known_digest) {}

  Path path;
  FileStamp stamp;
  /// Null once it is closed. Until then its tables can be recognised in another file.
  SharedFile file;
  /// The closed file's digest does the same. It is zero if nobody computed it.
  uint64_t digest = 0;
};

/// Tables that are being saved.
class SaveSource {
 public:
  virtual ~SaveSource() = default;

  /// The files that the tables were read from, or last saved to. Those that a save to `path`
  /// would not replace may be left out.
  virtual std::vector<Origin> origins(const Path& path) const = 0;
  virtual void fill(const Chunk& chunk, std::byte* to) const = 0;
  /// Called with the new file, before the next save to the same path begins.
  virtual void saved(const SharedFile& file) = 0;
};

/// Whether saving to `path` would replace the file that was `opened`, or whatever has taken its
/// place.
bool saves_over(const Path& path, const Path& opened);

/// Writes the tables to `path`, as `save_embeddings` describes.
void save(const Path& path, Contents contents, SaveSource& source);

}  // namespace opsmith::ops::serving

#pragma once

#include <atomic>
#include <cstdint>

#include "ops/serving/store/format.h"

namespace opsmith::ops::serving {

/// An open file of embeddings. It stays the same whatever becomes of its path.
class StoredFile {
 public:
  explicit StoredFile(const Path& path);
  StoredFile(File file, Contents contents);

  const File& file() const { return file_; }
  const Contents& contents() const { return contents_; }
  /// As it was when it was opened.
  const FileStamp& stamp() const { return stamp_; }

  /// Fails if somebody has written to it since it was opened. What was read before this passes
  /// is what the file held then.
  void check_unchanged() const;
  /// A hash of the tables, wherever in the file they lie. The first call reads them all.
  uint64_t digest() const;

 private:
  File file_;
  FileStamp stamp_;
  Contents contents_;
  mutable std::atomic<uint64_t> digest_ = 0;
};

}  // namespace opsmith::ops::serving

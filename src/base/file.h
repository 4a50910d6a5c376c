#pragma once

// Files and mappings. Every failure is an Error that names the file and the system's reason.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/path.h"

namespace opsmith {

/// Pages that are unmapped with their last owner.
using Mapping = std::shared_ptr<std::byte>;

/// Zeros that take no memory until they are touched.
Mapping map_zeros(int64_t bytes);

/// An open descriptor, or -1, which is closed with its owner.
class FileDescriptor {
 public:
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept;
  ~FileDescriptor();

  int number() const { return number_; }

 private:
  int number_;
};

/// What the system says of a file. While all of it stays the same, so do the contents.
struct FileStamp {
  int64_t size;
  int64_t modified;  ///< In nanoseconds. Programs may set it to anything.
  int64_t changed;   ///< The system sets it with any change, even of the name or the mode.
  int64_t device;
  int64_t inode;

  bool same_file(const FileStamp& other) const {
    return device == other.device && inode == other.inode;
  }
};

class File {
 public:
  /// Opens a regular file for reading.
  explicit File(const Path& path);
  File(Path path, FileDescriptor descriptor);

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_.number(); }
  FileStamp stamp() const;

  void read(int64_t offset, void* to, int64_t bytes) const;
  void write(int64_t offset, const void* from, int64_t bytes) const;
  void append(const void* from, int64_t bytes) const;

  /// Reads the range only if that needs no disk.
  bool read_if_in_memory(int64_t offset, void* to, int64_t bytes) const;
  /// Starts fetching the range into the system's cache, and does not wait.
  void request(int64_t offset, int64_t bytes) const;
  /// Turns the system's reading ahead off.
  void expect_random_reads() const;
  /// Whether the range is zeros that were never written, in a sparse file.
  bool is_hole(int64_t offset, int64_t bytes) const;

  /// Its first `bytes`. Writing to them changes a copy of the page, never the file.
  Mapping map(int64_t bytes) const;

 private:
  Path path_;
  FileDescriptor descriptor_;
};

}  // namespace opsmith

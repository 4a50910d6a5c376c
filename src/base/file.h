#pragma once

// Files and mappings. Every failure is an Error that names the file and the system's reason.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "opsmith/function_ref.h"

namespace opsmith {

/// Pages that are unmapped with their last owner.
using Mapping = std::shared_ptr<std::byte>;

/// Zeros that take no memory until they are touched.
Mapping map_zeros(int64_t bytes);

class File {
 public:
  /// Opens a regular file for reading.
  explicit File(const std::string& path);
  File(File&& other) noexcept;
  ~File();

  /// Calls `write` on a new file, and then makes that `path`, durably and all at once.
  static File replace(const std::string& path, FunctionRef<void(const File&)> write);

  const std::string& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, void* to, int64_t bytes) const;
  void append(const void* from, int64_t bytes) const;

  /// Reads the range only if that needs no disk.
  bool read_if_in_memory(int64_t offset, void* to, int64_t bytes) const;
  /// Starts fetching the range into the system's cache, and does not wait.
  void request(int64_t offset, int64_t bytes) const;
  /// Turns the system's reading ahead off.
  void expect_random_reads() const;

  /// The whole file. Writing to it changes a copy of the page, never the file.
  Mapping map() const;

 private:
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

  int descriptor_;
  std::string path_;
};

}  // namespace opsmith

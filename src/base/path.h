#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace opsmith {

/// A file's path, which is any bytes but null, and need not exist.
class Path {
 public:
  explicit Path(const std::string& text);

  /// As it was given, for messages. Bytes that are not UTF-8 are written like \xe9.
  const std::string& name() const { return name_; }
  /// With the symbolic links that it was given with.
  const std::filesystem::path& absolute() const { return absolute_; }
  /// Where its symbolic links led when this was made. It is the same for every spelling.
  const std::filesystem::path& resolved() const { return resolved_; }
  /// The same path, resolved as its links are now.
  Path resolve_again() const;

  /// Unless a system call `succeeded`, fails with "NAME: cannot ACTION: the system's reason".
  void require(bool succeeded, std::string_view action) const;

 private:
  std::string name_;
  std::filesystem::path absolute_;
  std::filesystem::path resolved_;
};

}  // namespace opsmith

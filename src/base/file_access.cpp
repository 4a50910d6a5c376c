#include "base/file_access.h"

#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "base/check.h"

namespace opsmith {
namespace {

constexpr const char* acl_attribute = "system.posix_acl_access";

void copy_attribute(const File& from, const File& to, const char* name) {
  std::vector<char> value(XATTR_SIZE_MAX);
  const ssize_t bytes = fgetxattr(from.descriptor(), name, value.data(), value.size());
  if (bytes >= 0) fsetxattr(to.descriptor(), name, value.data(), bytes, 0);
}

void copy_attributes(const File& from, const File& to) {
  std::vector<char> names(XATTR_LIST_MAX);
  names.resize(std::max<ssize_t>(flistxattr(from.descriptor(), names.data(), names.size()), 0));
  for (size_t at = 0; at < names.size(); at += std::strlen(&names[at]) + 1) {
    // The kernel's two integrity attributes are checksums of the old contents.
    const std::string_view name(&names[at]);
    if (name != acl_attribute && name != "security.ima" && name != "security.evm")
      copy_attribute(from, to, &names[at]);
  }
  // The list comes last, since it may forbid setting the others. The new file may have inherited
  // one from its folder that the old file lacks.
  fremovexattr(to.descriptor(), acl_attribute);
  copy_attribute(from, to, acl_attribute);
}

}  // namespace

void copy_access(const File& from, const File& to) {
  struct stat old{};
  from.path().require(fstat(from.descriptor(), &old) == 0, "examine it");
  copy_attributes(from, to);
  const bool kept_group = fchown(to.descriptor(), -1, old.st_gid) == 0;
  const bool kept_owner = fchown(to.descriptor(), old.st_uid, -1) == 0;
  const bool group_reads = (old.st_mode & S_IRGRP) != 0;
  const bool others_read = (old.st_mode & S_IROTH) != 0;
  Check(from.path().name())
      .that(
          (kept_group || group_reads == others_read) && (kept_owner || group_reads || others_read),
          "this user may not give a new file its owner and group, {}:{}, which decide who can "
          "read it. Save under another name, or delete it first",
          old.st_uid, old.st_gid);
  to.path().require(fchmod(to.descriptor(), old.st_mode & 07777) == 0, "keep its permissions");
}

}  // namespace opsmith

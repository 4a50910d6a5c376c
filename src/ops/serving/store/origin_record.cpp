#include "ops/serving/store/origin_record.h"

#include <algorithm>
#include <string>

namespace opsmith::ops::serving {
namespace {

// The paths come last, a byte in each number: as it was opened, a zero, and then as it resolved.
enum Field : uint8_t { modified, device, inode, digest, paths };

}  // namespace

std::vector<int64_t> record_of(const StoredFile& file, bool hashed) {
  std::vector<int64_t> record(paths);
  renew(record, file);
  if (hashed) record[digest] = static_cast<int64_t>(file.digest());
  const Path& path = file.file().path();
  for (const char c : path.absolute().string() + '\0' + path.resolved().string())
    record.push_back(static_cast<uint8_t>(c));
  return record;
}

// It compares text, because the recorded paths may be another machine's.
bool saves_over(const Path& path, std::span<const int64_t> record) {
  if (record.size() <= paths) return false;
  const auto end_of_first = std::ranges::find(record.subspan(paths), 0);
  if (end_of_first == record.end()) return false;
  return path.absolute() == std::string(record.begin() + paths, end_of_first) ||
         path.resolved() == std::string(end_of_first + 1, record.end());
}

Origin origin_in(std::span<const int64_t> record, const Path& path) {
  const FileStamp stamp{0, record[modified], 0, record[device], record[inode]};
  return {path, stamp, static_cast<uint64_t>(record[digest])};
}

void renew(std::span<int64_t> record, const StoredFile& saved) {
  record[modified] = saved.stamp().modified;
  record[device] = saved.stamp().device;
  record[inode] = saved.stamp().inode;
  record[digest] = 0;
}

}  // namespace opsmith::ops::serving

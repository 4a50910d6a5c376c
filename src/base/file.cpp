#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "base/check.h"

namespace opsmith {
namespace {

void require(bool succeeded, std::string_view action, const std::string& path) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  Check(path).fail("cannot {}: {}", action, reason);
}

void check_path(const std::string& path) {
  Check("opsmith").that(!path.empty() && path.find('\0') == std::string::npos,
                        "a path must not be empty or contain a null character");
}

// Without MAP_NORESERVE, Linux refuses a private, writable mapping that is larger than memory.
Mapping map_privately(int descriptor, int64_t bytes, const std::string& name) {
  Check(name).that(std::in_range<ptrdiff_t>(bytes), "{} bytes are more than this CPU can address",
                   bytes);
  const int flags = MAP_PRIVATE | MAP_NORESERVE | (descriptor < 0 ? MAP_ANONYMOUS : 0);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  require(data != MAP_FAILED, format_text("map {} bytes", bytes), name);
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace

Mapping map_zeros(int64_t bytes) {
  return bytes == 0 ? nullptr : map_privately(-1, bytes, "opsmith");
}

File::File(const std::string& path) : File(-1, path) {
  check_path(path);
  // O_NONBLOCK, or opening a named pipe would wait for a writer.
  descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  require(descriptor_ >= 0, "open it", path);
  struct stat status{};
  require(fstat(descriptor_, &status) == 0, "examine it", path);
  Check(path).that(S_ISREG(status.st_mode), "it is not a regular file");
}

File::File(File&& other) noexcept
    : File(std::exchange(other.descriptor_, -1), std::move(other.path_)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::replace(const std::string& path, FunctionRef<void(const File&)> write) {
  check_path(path);
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  Check(path).that(!exists || S_ISREG(old.st_mode), "it exists, and is not a regular file");
  const auto folder = std::filesystem::absolute(path).parent_path();
  const std::string temporary = folder / format_text(".opsmith-{}.tmp", std::random_device()());
  File file(open(temporary.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path);
  require(file.descriptor_ >= 0, "create a file in its folder", path);
  try {
    require(!exists || fchmod(file.descriptor_, old.st_mode & 0777) == 0, "keep its permissions",
            path);
    write(file);
    require(fsync(file.descriptor_) == 0, "write it", path);
    require(rename(temporary.c_str(), path.c_str()) == 0, "replace it", path);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
  // Makes the new name durable. Some file systems cannot, and the file is whole either way.
  const File directory(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), folder);
  fsync(directory.descriptor_);
  return file;
}

int64_t File::size() const {
  struct stat status{};
  require(fstat(descriptor_, &status) == 0, "examine it", path_);
  return status.st_size;
}

void File::read(int64_t offset, void* to, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    require(count >= 0, "read it", path_);
    Check(path_).that(count > 0, "it was truncated while open, to {} bytes or fewer",
                      offset + done);
    done += count;
  }
}

void File::append(const void* from, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = ::write(descriptor_, static_cast<const char*>(from) + done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    require(count >= 0, "write it", path_);
    done += count;
  }
}

bool File::read_if_in_memory(int64_t offset, void* to, int64_t bytes) const {
  const iovec range{to, static_cast<size_t>(bytes)};
  return preadv2(descriptor_, &range, 1, offset, RWF_NOWAIT) == bytes;
}

void File::request(int64_t offset, int64_t bytes) const {
  posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
}

void File::expect_random_reads() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM); }

Mapping File::map() const { return map_privately(descriptor_, size(), path_); }

}  // namespace opsmith

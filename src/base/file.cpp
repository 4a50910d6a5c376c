#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/check.h"

namespace opsmith {
namespace {

// Without MAP_NORESERVE, Linux refuses a private, writable mapping that is larger than memory.
Mapping map_privately(const Check& check, int descriptor, int64_t bytes) {
  check.that(std::in_range<ptrdiff_t>(bytes), "{} bytes are more than this CPU can address", bytes);
  const int flags = MAP_PRIVATE | MAP_NORESERVE | (descriptor < 0 ? MAP_ANONYMOUS : 0);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED)
    check.fail("cannot map {} bytes: {}", bytes, std::generic_category().message(errno));
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

int64_t nanoseconds_of(const timespec& time) {
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

}  // namespace

Mapping map_zeros(int64_t bytes) {
  return bytes == 0 ? nullptr : map_privately(Check("opsmith"), -1, bytes);
}

FileDescriptor::FileDescriptor(FileDescriptor&& other) noexcept
    : number_(std::exchange(other.number_, -1)) {}

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) close(number_);
}

// O_NONBLOCK, or opening a named pipe would wait for a writer.
File::File(const Path& path)
    : path_(path), descriptor_(open(path.absolute().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  path.require(descriptor() >= 0, "open it");
  struct stat status{};
  path.require(fstat(descriptor(), &status) == 0, "examine it");
  Check(path.name()).that(S_ISREG(status.st_mode), "it is not a regular file");
}

File::File(Path path, FileDescriptor descriptor)
    : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

FileStamp File::stamp() const {
  struct stat status{};
  path_.require(fstat(descriptor(), &status) == 0, "examine it");
  return {status.st_size, nanoseconds_of(status.st_mtim), nanoseconds_of(status.st_ctim),
          static_cast<int64_t>(status.st_dev), static_cast<int64_t>(status.st_ino)};
}

void File::read(int64_t offset, void* to, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor(), static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    path_.require(count >= 0, "read it");
    Check(path_.name())
        .that(count > 0, "it was truncated while open, to {} bytes or fewer", offset + done);
    done += count;
  }
}

void File::write(int64_t offset, const void* from, int64_t bytes) const {
  path_.require(lseek(descriptor(), offset, SEEK_SET) == offset, "write it");
  append(from, bytes);
}

void File::append(const void* from, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        ::write(descriptor(), static_cast<const char*>(from) + done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    path_.require(count >= 0, "write it");
    done += count;
  }
}

bool File::read_if_in_memory(int64_t offset, void* to, int64_t bytes) const {
  const iovec range{to, static_cast<size_t>(bytes)};
  return preadv2(descriptor(), &range, 1, offset, RWF_NOWAIT) == bytes;
}

void File::request(int64_t offset, int64_t bytes) const {
  posix_fadvise(descriptor(), offset, bytes, POSIX_FADV_WILLNEED);
}

void File::expect_random_reads() const { posix_fadvise(descriptor(), 0, 0, POSIX_FADV_RANDOM); }

bool File::is_hole(int64_t offset, int64_t bytes) const {
  const off_t data = lseek(descriptor(), offset, SEEK_DATA);
  return data < 0 ? errno == ENXIO : data >= offset + bytes;
}

Mapping File::map(int64_t bytes) const {
  return map_privately(Check(path_.name()), descriptor(), bytes);
}

}  // namespace opsmith

#include "base/replace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <optional>
#include <random>
#include <utility>

#include "base/check.h"
#include "base/file_access.h"
#include "base/fork_guard.h"
#include "base/hash.h"

namespace opsmith {

// An exclusive `flock` on a file or a folder, which the system frees if the process dies.
// It is not held where the file system has no such locks.
class FileLock {
 public:
  FileLock(const std::filesystem::path& path, int open_flags, int operation = LOCK_EX) {
    *descriptor_ = open(path.c_str(), open_flags | O_CLOEXEC | O_NONBLOCK);
    do {
      held_ = flock(*descriptor_, operation) == 0;
    } while (!held_ && errno == EINTR);
  }
  ~FileLock() {
    flock(*descriptor_, LOCK_UN);
    close(descriptor_->exchange(-1));
  }

  bool held() const { return held_; }

 private:
  // A forked child that kept the descriptor would hold the lock after its parent's death.
  std::shared_ptr<std::atomic<int>> descriptor_ = std::make_shared<std::atomic<int>>(-1);
  ForkGuard guard_{{.in_child = [descriptor = descriptor_] { close(descriptor->exchange(-1)); }}};
  bool held_ = false;
};

// It is held only while names are read or changed, so that other files in the folder can be
// written meanwhile.
static FileLock lock_folder_of(const Path& path) {
  return {path.resolved().parent_path(), O_RDONLY | O_DIRECTORY};
}

// The new file, until it takes its place. It has no name, so it vanishes with a killed process.
// Some file systems, such as NFS, need a name. There, the next draft removes a killed one.
class Draft {
 public:
  // One that is to replace a file is private until `finish` gives it that file's permissions.
  Draft(const Path& path, const std::optional<File>& old)
      : path_(path),
        old_(old),
        hidden_(hidden_name_of(path)),
        file_(path, create(old ? 0600 : 0666)) {}
  ~Draft() {
    if (named_) unlink(hidden_.c_str());
  }

  File& file() { return file_; }

  void finish() {
    if (old_) copy_access(*old_, file_);
    path_.require(fsync(file_.descriptor()) == 0, "write it");
  }

  // The caller has finished it, and holds the folder's lock.
  void publish() {
    if (!named_) {
      // A link cannot replace a file, so the draft has a hidden name for an instant.
      unlink(hidden_.c_str());
      const std::string self = format_text("/proc/self/fd/{}", file_.descriptor());
      named_ = linkat(AT_FDCWD, self.c_str(), AT_FDCWD, hidden_.c_str(), AT_SYMLINK_FOLLOW) == 0;
      path_.require(named_, "create a file in its folder");
    }
    path_.require(rename(hidden_.c_str(), path_.resolved().c_str()) == 0, "replace it");
    named_ = false;
  }

 private:
  // The file's own name may be too long to add anything to.
  static std::string hidden_name_of(const Path& path) {
    uint64_t hash = 0;
    for (const char c : path.resolved().filename().string())
      hash = mix64(hash + static_cast<uint8_t>(c));
    return path.resolved().parent_path() / format_text(".opsmith-{}.tmp", hash);
  }

  FileDescriptor create(mode_t mode) {
    const auto folder = path_.resolved().parent_path();
    FileDescriptor unnamed(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
    if (unnamed.number() >= 0 && access("/proc/self/fd", X_OK) == 0) return unnamed;

    const FileLock listing = lock_folder_of(path_);
    remove_abandoned();
    hidden_ += std::to_string(std::random_device()());
    FileDescriptor named(open(hidden_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    named_ = named.number() >= 0;
    path_.require(named_, "create a file in its folder");
    in_use_.emplace(hidden_, O_RDWR);
    return named;
  }

  void remove_abandoned() const {
    std::error_code error;
    std::filesystem::directory_iterator entry(path_.resolved().parent_path(), error);
    for (; entry != end(entry); entry.increment(error)) {
      if (entry->path().string().starts_with(hidden_) &&
          FileLock(entry->path(), O_RDWR | O_NOFOLLOW, LOCK_EX | LOCK_NB).held()) {
        unlink(entry->path().c_str());
      }
    }
  }

  const Path& path_;
  const std::optional<File>& old_;
  std::string hidden_;
  bool named_ = false;
  std::optional<FileLock> in_use_;
  File file_;
};

namespace {

std::optional<File> file_if_any(const Path& path) {
  struct stat status{};
  if (stat(path.absolute().c_str(), &status) == 0) return File(path);
  path.require(errno == ENOENT, "examine it");
  return std::nullopt;
}

bool still_leads_to(const Path& path, const std::optional<File>& file) {
  const std::optional<File> now = file_if_any(path);
  return now && file ? now->stamp().same_file(file->stamp()) : !now && !file;
}

// Makes a new name durable. Some file systems cannot, and the file is whole either way.
void sync_folder_of(const Path& path) {
  const auto folder = path.resolved().parent_path();
  fsync(FileDescriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)).number());
}

bool try_replacing(const Path& path, FunctionRef<void(const File&, const File*)> write,
                   FunctionRef<void(File&)> adopt) {
  const std::optional<File> old = file_if_any(path);
  // Waiting here saves writing a draft in vain. The last look at the path is what keeps the order.
  std::optional<FileLock> turn;
  if (old) turn.emplace(path.resolved(), O_RDONLY);
  if (const FileLock listing = lock_folder_of(path); !still_leads_to(path, old)) return false;

  Draft draft(path, old);
  write(draft.file(), old ? &*old : nullptr);
  draft.finish();

  const FileLock listing = lock_folder_of(path);
  if (!still_leads_to(path, old)) return false;
  draft.publish();
  adopt(draft.file());
  return true;
}

}  // namespace

void replace_file(const Path& path, FunctionRef<void(const File&, const File*)> write,
                  FunctionRef<void(File&)> adopt) {
  Path target = path.resolve_again();
  while (!try_replacing(target, write, adopt)) target = path.resolve_again();
  sync_folder_of(target);
}

struct NewFile::State {
  Path path;
  std::optional<File> old = file_if_any(path);
  Draft draft{path, old};
};

NewFile::NewFile(const Path& path) : state_(new State{path.resolve_again()}) {}
NewFile::~NewFile() = default;

const File& NewFile::file() const { return state_->draft.file(); }

void NewFile::publish() {
  auto& [path, old, draft] = *state_;
  draft.finish();
  {
    const FileLock listing = lock_folder_of(path);
    draft.publish();
  }
  sync_folder_of(path);
}

}  // namespace opsmith

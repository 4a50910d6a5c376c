#include "ops/collective/rendezvous.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <thread>

#include "base/check.h"
#include "opsmith/version.h"

namespace opsmith::collective {
namespace {

const Check joining("Communicator");

void require(bool succeeded, std::string_view action) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  joining.fail("cannot {}: {}", action, reason);
}

struct Address {
  explicit Address(std::string_view name) {
    joining.that(name.size() <= 80, "a name has at most 80 bytes, got {}", name.size());
    const std::string text = format_text("opsmith-{}-{}", geteuid(), name);
    // The leading zero makes it abstract.
    text.copy(address.sun_path + 1, text.size());
    length = offsetof(sockaddr_un, sun_path) + 1 + text.size();
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t length;
};

Descriptor new_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  require(made >= 0, "make a socket");
  return made;
}

// An abstract socket has no permissions, so both ends ask who the other is.
bool is_this_user(int connection) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

bool becomes_readable(int descriptor, Clock::time_point deadline) {
  pollfd request{descriptor, POLLIN, 0};
  while (poll(&request, 1, 100) <= 0) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

/// A text, and perhaps a file.
struct Letter {
  static void send(int connection, std::string text, int file = -1) {
    Envelope envelope(text);
    if (file < 0) {
      envelope.message.msg_controllen = 0;
    } else {
      cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      header->cmsg_len = CMSG_LEN(sizeof file);
      std::memcpy(CMSG_DATA(header), &file, sizeof file);
    }
    // A rank that has gone is noticed by the first call.
    sendmsg(connection, &envelope.message, MSG_NOSIGNAL);
  }

  /// The text is empty if the other end has closed.
  static Letter receive(int connection) {
    Letter letter{std::string(512, '\0'), Descriptor()};
    Envelope envelope(letter.text);
    const ssize_t length = recvmsg(connection, &envelope.message, MSG_CMSG_CLOEXEC);
    letter.text.resize(std::max<ssize_t>(length, 0));
    if (const cmsghdr* header = length > 0 ? CMSG_FIRSTHDR(&envelope.message) : nullptr) {
      int file = -1;
      std::memcpy(&file, CMSG_DATA(header), sizeof file);
      letter.file = Descriptor(file);
    }
    return letter;
  }

  std::string text;
  Descriptor file;

 private:
  struct Envelope {
    explicit Envelope(std::string& contents) : bytes{contents.data(), contents.size()} {
      message.msg_iov = &bytes;
      message.msg_iovlen = 1;
      message.msg_control = control;
      message.msg_controllen = sizeof control;
    }
    iovec bytes;
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
    msghdr message{};
  };
};

std::string introduction(int rank, int size) {
  return format_text("{} of {} in opsmith {}", rank, size, version);
}

Descriptor new_memory(int64_t bytes) {
  Descriptor file(memfd_create("opsmith", MFD_CLOEXEC));
  require(file >= 0 && fchmod(file, 0600) == 0, "create shared memory");
  // Reserved now, so that a shortage is an error here, and not a SIGBUS at some later write.
  do {
    errno = posix_fallocate(file, 0, bytes);
  } while (errno == EINTR);
  require(errno == 0, format_text("reserve {} bytes of shared memory", bytes));
  return file;
}

void admit_all(int listener, std::vector<Descriptor>& connections, Clock::time_point deadline) {
  const int size = static_cast<int>(connections.size());
  for (int missing = 1; missing < size;) {
    joining.that(becomes_readable(listener, deadline), "rank {} did not arrive in time", missing);
    Descriptor connection(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    require(connection >= 0 || errno == EAGAIN || errno == ECONNABORTED, "accept a connection");
    if (!is_this_user(connection) || !becomes_readable(connection, deadline)) continue;
    const std::string text = Letter::receive(connection).text;
    const int rank = std::atoi(text.c_str());
    if (rank < 1 || rank >= size || connections[rank] >= 0 || text != introduction(rank, size)) {
      connections.push_back(std::move(connection));
      joining.fail("rank {} was joined by an unexpected or repeated rank {}", introduction(0, size),
                   text);
    }
    connections[rank] = std::move(connection);
    while (missing < size && connections[missing] >= 0) ++missing;
  }
}

Descriptor host(const Address& address, std::vector<Descriptor>& connections, int64_t bytes,
                Clock::time_point deadline) {
  Descriptor listener = new_socket();
  require(bind(listener, address.get(), address.length) == 0 && listen(listener, SOMAXCONN) == 0,
          "claim the group's name");
  try {
    admit_all(listener, connections, deadline);
    // First, so that a rank can go on to form another group of the same name.
    listener = Descriptor();
    Descriptor memory = new_memory(bytes);
    for (const Descriptor& connection : connections) Letter::send(connection, "welcome", memory);
    return memory;
  } catch (const Error& error) {
    for (const Descriptor& connection : connections) Letter::send(connection, error.what());
    throw;
  }
}

Descriptor join(const Address& address, int rank, std::vector<Descriptor>& connections,
                Clock::time_point deadline) {
  const Descriptor& connection = connections[0] = new_socket();
  while (connect(connection, address.get(), address.length) != 0) {
    require(errno == ECONNREFUSED || errno == EAGAIN, "reach rank 0");
    joining.that(Clock::now() < deadline, "rank 0 did not arrive in time");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  joining.that(is_this_user(connection), "the group's name is held by another user");
  Letter::send(connection, introduction(rank, static_cast<int>(connections.size())));
  joining.that(becomes_readable(connection, deadline), "some rank did not arrive in time");
  Letter reply = Letter::receive(connection);
  joining.that(!reply.text.empty(), "rank 0 left before all had arrived");
  if (reply.file < 0) throw Error(reply.text);
  return std::move(reply.file);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

bool Meeting::has_left(int rank) const {
  pollfd request{connections[rank], POLLIN, 0};
  return poll(&request, 1, 0) > 0;
}

Meeting meet(std::string_view name, int rank, int size, int64_t bytes, Clock::time_point deadline) {
  const Address address(name);
  std::vector<Descriptor> connections(size);
  if (size == 1) return {map_zeros(bytes), std::move(connections)};
  const Descriptor file = rank == 0 ? host(address, connections, bytes, deadline)
                                    : join(address, rank, connections, deadline);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(data != MAP_FAILED, "map shared memory");
  return {{static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }},
          std::move(connections)};
}

}  // namespace opsmith::collective

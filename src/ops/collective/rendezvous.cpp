#include "ops/collective/rendezvous.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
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

namespace opsmith::ops::collective {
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

bool becomes_readable(int descriptor, const Patience& patience) {
  pollfd request{descriptor, POLLIN, 0};
  while (poll(&request, 1, 50) <= 0) {
    if (!patience.lasts()) return false;
  }
  return true;
}

/// For a connection on which nothing more is sent.
bool has_closed(int connection) {
  pollfd request{connection, POLLIN, 0};
  return poll(&request, 1, 0) > 0;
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

Descriptor watch_over(const std::vector<Descriptor>& connections) {
  Descriptor watch(epoll_create1(EPOLL_CLOEXEC));
  require(watch >= 0, "watch the other ranks");
  for (int rank = 1; rank < std::ssize(connections); ++rank) {
    epoll_event closing{.events = EPOLLIN, .data = {.u32 = static_cast<uint32_t>(rank)}};
    require(epoll_ctl(watch, EPOLL_CTL_ADD, connections[rank], &closing) == 0,
            "watch the other ranks");
  }
  return watch;
}

void admit_all(int listener, std::vector<Descriptor>& connections, const Patience& patience) {
  const int size = static_cast<int>(connections.size());
  for (int missing = 1; missing < size;) {
    while (!becomes_readable(listener, {Clock::now(), patience.interrupted})) {
      joining.that(patience.lasts(), "rank {} did not arrive in time", missing);
      for (int rank = 1; rank < size; ++rank)
        joining.that(!has_closed(connections[rank]), "rank {} left before all had arrived", rank);
    }
    Descriptor connection(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    require(connection >= 0 || errno == EAGAIN || errno == ECONNABORTED, "accept a connection");
    if (!is_this_user(connection) || !becomes_readable(connection, patience)) continue;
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

/// This and `join` return the file of the shared memory.
Descriptor host(const Address& address, Meeting& meeting, int64_t bytes, const Patience& patience) {
  std::vector<Descriptor>& connections = meeting.connections;
  Descriptor listener = new_socket();
  require(bind(listener, address.get(), address.length) == 0 && listen(listener, SOMAXCONN) == 0,
          "claim the group's name");
  try {
    admit_all(listener, connections, patience);
    // First, so that a rank can go on to form another group of the same name.
    listener = Descriptor();
    Descriptor memory = new_memory(bytes);
    meeting.watch = watch_over(connections);
    for (const Descriptor& connection : connections) {
      Letter::send(connection, "memory", memory);
      Letter::send(connection, "watch", meeting.watch);
    }
    return memory;
  } catch (const Error& error) {
    for (const Descriptor& connection : connections) Letter::send(connection, error.what());
    throw;
  }
}

Descriptor file_from_host(int connection, const Patience& patience) {
  joining.that(becomes_readable(connection, patience), "some rank did not arrive in time");
  Letter reply = Letter::receive(connection);
  joining.that(!reply.text.empty(), "rank 0 left before all had arrived");
  if (reply.file < 0) throw Error(reply.text);
  return std::move(reply.file);
}

Descriptor join(const Address& address, int rank, Meeting& meeting, const Patience& patience) {
  const Descriptor& connection = meeting.connections[0] = new_socket();
  while (connect(connection, address.get(), address.length) != 0) {
    require(errno == ECONNREFUSED || errno == EAGAIN, "reach rank 0");
    joining.that(patience.lasts(), "rank 0 did not arrive in time");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  joining.that(is_this_user(connection), "the group's name is held by another user");
  Letter::send(connection, introduction(rank, static_cast<int>(meeting.connections.size())));
  Descriptor memory = file_from_host(connection, patience);
  meeting.watch = file_from_host(connection, patience);
  return memory;
}

}  // namespace

bool Patience::lasts() const {
  joining.that(!interrupted || !interrupted(), "interrupted while waiting for the ranks to join");
  return Clock::now() < deadline;
}

std::vector<int> Meeting::departed() const {
  epoll_event events[most_ranks];
  std::vector<int> ranks(std::max(epoll_wait(watch, events, most_ranks, 0), 0));
  for (size_t i = 0; i < ranks.size(); ++i) ranks[i] = static_cast<int>(events[i].data.u32);
  if (has_closed(connections[0])) ranks.push_back(0);
  return ranks;
}

Meeting meet(std::string_view name, int rank, int size, int64_t bytes, const Patience& patience) {
  const Address address(name);
  Meeting meeting{nullptr, std::vector<Descriptor>(size), Descriptor()};
  if (size == 1) {
    meeting.memory = map_zeros(bytes);
    return meeting;
  }
  const Descriptor file =
      rank == 0 ? host(address, meeting, bytes, patience) : join(address, rank, meeting, patience);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(data != MAP_FAILED, "map shared memory");
  meeting.memory = {static_cast<std::byte*>(data),
                    [bytes](std::byte* start) { munmap(start, bytes); }};
  return meeting;
}

}  // namespace opsmith::ops::collective

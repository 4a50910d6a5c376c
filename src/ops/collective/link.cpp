#include "ops/collective/link.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstring>
#include <thread>

#include "base/arithmetic.h"
#include "base/prefetch.h"

namespace opsmith::collective {
namespace {

using namespace std::chrono_literals;

constexpr int64_t ring_length = 4;
constexpr int64_t page = 4096;
constexpr int64_t text_bytes = 512;
constexpr char calling = 'c';
constexpr char refusing = 'r';

// A peer on another core usually posts within the first. During the second, a waiting rank offers
// its core to one that shares it. After that it sleeps, and waking takes some 50 microseconds.
constexpr auto spinning = 5us;
constexpr auto yielding = 2ms;
constexpr timespec between_checks{0, 50'000'000};

void write_text(char* to, std::string_view text) { to[text.copy(to, text_bytes - 2)] = '\0'; }

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
  asm volatile("yield");
#endif
}

Clock::time_point after(Communicator::Timeout timeout) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
}

}  // namespace

struct Link::Shared {
  std::atomic<uint32_t> breaking;
  std::atomic<uint32_t> broken;
  char reason[text_bytes];
};

// Two lines each, because Intel's cores fetch lines in pairs.
struct alignas(2 * cache_line) Link::Counter {
  std::atomic<uint32_t> posted;
  std::atomic<uint32_t> sleepers;
};

Link::Link(std::string_view name, int rank, int size, Communicator::Timeout timeout)
    : rank_(rank), size_(size), timeout_(timeout), process_(getpid()), rank_bytes_(page) {
  const Check check("Communicator");
  check.that(size >= 1 && size <= most_ranks, "size must be from 1 to {}, got {}", most_ranks,
             size);
  check.that(below(rank, size), "rank must be from 0 to {}, got {}", size - 1, rank);
  check.that(timeout > 0s && timeout <= 1e9s,
             "timeout must be above 0 and at most 1e9 seconds, got {}", timeout.count());
  // A share of sums may be twice as wide as the data was, and is rounded up to whole tiles.
  const int64_t room[] = {text_bytes, message_bytes,
                          round_up(2 * message_bytes / size, page) + page};
  for (const Channel channel : {calls, data, sums}) {
    rings_[channel] = {rank_bytes_, room[channel]};
    rank_bytes_ += round_up(ring_length * room[channel], page);
  }
  meeting_ = meet(name, rank, size, page + size * rank_bytes_, after(timeout));
}

Link::Shared& Link::shared() const { return *reinterpret_cast<Shared*>(meeting_.memory.get()); }

Link::Counter& Link::counter(Channel channel, int rank) const {
  return reinterpret_cast<Counter*>(meeting_.memory.get() + page + rank * rank_bytes_)[channel];
}

std::byte* Link::message(Channel channel, int rank, int64_t number) const {
  const Ring& ring = rings_[channel];
  return meeting_.memory.get() + page + rank * rank_bytes_ + ring.offset +
         number % ring_length * ring.message_bytes;
}

std::byte* Link::outgoing(Channel channel) const {
  return message(channel, rank_, rings_[channel].posted);
}

void Link::run(const Check& check, FunctionRef<void()> body) {
  check.that(getpid() == process_, "a communicator cannot be used in a forked process");
  const std::unique_lock lock(in_use_, std::try_to_lock);
  check.that(lock.owns_lock(), "another thread is using this communicator");
  check_ = &check;
  check_intact();
  stage_ = Stage::checking;
  // A rank does not wait to report its own refusal, so the others' side of that is still to come.
  if (unreceived(calls) > 0) receive(calls);
  try {
    body();
    agree();
  } catch (const std::exception& error) {
    if (stage_ == Stage::checking) {
      tell(refusing, error.what());
    } else if (stage_ != Stage::disagreed) {
      break_group(format_text("rank {} failed in {}", rank_, error.what()));
    }
    throw;
  }
}

void Link::tell(char kind, std::string_view text) {
  auto* to = reinterpret_cast<char*>(outgoing(calls));
  to[0] = kind;
  write_text(to + 1, text);
  publish(calls);
}

void Link::announce(std::string_view call) {
  tell(calling, call);
  stage_ = Stage::announced;
}

// As late as possible, so that a rank which comes first can begin to compute.
void Link::agree() {
  if (stage_ != Stage::announced) return;
  const Messages all = receive(calls);
  const auto text = [&](int rank) { return reinterpret_cast<const char*>(all.from(rank)); };
  stage_ = Stage::disagreed;
  for (int rank = 0; rank < size_; ++rank) {
    check_->that(*text(rank) == calling, "rank {} could not take part: {}", rank, text(rank) + 1);
    check_->that(std::strcmp(text(rank), text(0)) == 0,
                 "the ranks disagree: rank 0 called {}, but rank {} called {}", text(0) + 1, rank,
                 text(rank) + 1);
  }
  stage_ = Stage::agreed;
}

void Link::post(Channel channel) {
  agree();
  publish(channel);
}

void Link::publish(Channel channel) {
  Counter& own = counter(channel, rank_);
  own.posted.store(static_cast<uint32_t>(++rings_[channel].posted));
  if (own.sleepers.load() > 0) syscall(SYS_futex, &own.posted, FUTEX_WAKE, INT_MAX);
}

Messages Link::receive(Channel channel) {
  for (int rank = 0; rank < size_; ++rank) wait_for(channel, rank);
  return {message(channel, 0, rings_[channel].received++), rank_bytes_};
}

void Link::wait_for(Channel channel, int rank) {
  Counter& theirs = counter(channel, rank);
  // No rank is ever behind what has been received, so any other count is ahead of it.
  const auto received = static_cast<uint32_t>(rings_[channel].received);
  const auto arrived = [&] { return theirs.posted.load() != received; };
  if (arrived()) return;
  for (const auto start = Clock::now(); !arrived();) {
    const auto waited = Clock::now() - start;
    if (waited < spinning) {
      relax();
    } else if (waited < yielding) {
      std::this_thread::yield();
    } else {
      // Only rank 0 sees the others leave, but it waits for the same messages as they do.
      for (int other = 0; other < size_; ++other) {
        if (meeting_.has_left(other) && counter(channel, other).posted.load() == received)
          break_group(format_text("rank {} has died, or closed its communicator", other));
      }
      if (waited > timeout_)
        break_group(
            format_text("rank {} did not arrive within {} seconds", rank, timeout_.count()));
      check_intact();
      ++theirs.sleepers;
      syscall(SYS_futex, &theirs.posted, FUTEX_WAIT, received, &between_checks);
      --theirs.sleepers;
    }
  }
}

void Link::break_group(std::string_view reason) {
  if (shared().breaking.exchange(1) != 0) return;
  write_text(shared().reason, reason);
  shared().broken.store(1);
}

void Link::check_intact() const {
  if (shared().breaking.load() == 0) return;
  // The reason is about to be there, unless its writer died just then.
  for (const auto deadline = after(1s); shared().broken.load() == 0 && Clock::now() < deadline;)
    std::this_thread::yield();
  check_->fail("the communicator is broken: {}", shared().reason);
}

}  // namespace opsmith::collective

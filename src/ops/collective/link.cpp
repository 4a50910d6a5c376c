#include "ops/collective/link.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>
#include <thread>

#include "base/arithmetic.h"
#include "base/prefetch.h"

namespace opsmith::ops::collective {
namespace {

using namespace std::chrono_literals;

constexpr int64_t ring_length = 4;
constexpr int64_t page = 4096;
constexpr int64_t text_bytes = 512;

// A peer on another core usually posts within the first. During the second, a waiting rank offers
// its core to one that shares it. After that it sleeps, and waking takes some 50 microseconds.
constexpr auto spinning = 5us;
constexpr auto yielding = 2ms;
constexpr timespec between_checks{0, 50'000'000};

void write_text(char* to, std::string_view text) { to[text.copy(to, text_bytes - 1)] = '\0'; }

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
  /// In the channel of calls: what `posted` is about to be, if the rank has promised a call.
  std::atomic<uint32_t> promised;
};

/// A message in the channel of calls.
struct alignas(2 * cache_line) Link::Announcement {
  int64_t data_posted;
  int64_t sums_posted;
  std::atomic<bool> abandoned;
  bool refused;
  char text[text_bytes];  ///< The call, or why it is refused.
  int failed_rank;        ///< These two are set before `abandoned` is.
  char failure[text_bytes];
};

Link::Link(std::string_view name, int rank, int size, Communicator::Timeout timeout,
           Communicator::Interrupted interrupted)
    : rank_(rank),
      size_(size),
      timeout_(timeout),
      interrupted_(std::move(interrupted)),
      process_(getpid()),
      rank_bytes_(page) {
  const Check check("Communicator");
  check.that(size >= 1 && size <= most_ranks, "size must be from 1 to {}, got {}", most_ranks,
             size);
  check.that(below(rank, size), "rank must be from 0 to {}, got {}", size - 1, rank);
  check.that(timeout > 0s && timeout <= 1e9s,
             "timeout must be above 0 and at most 1e9 seconds, got {}", timeout.count());
  // A share of sums may be twice as wide as the data was, and is rounded up to whole tiles.
  const int64_t room[] = {sizeof(Announcement), message_bytes,
                          round_up(2 * message_bytes / size, page) + page};
  for (const Channel channel : {calls, data, sums}) {
    rings_[channel] = {rank_bytes_, room[channel]};
    rank_bytes_ += round_up(ring_length * room[channel], page);
  }
  meeting_ = meet(name, rank, size, page + size * rank_bytes_, {after(timeout), interrupted_});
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

Link::Announcement& Link::announcement(int rank, int64_t number) const {
  return *reinterpret_cast<Announcement*>(message(calls, rank, number));
}

std::byte* Link::outgoing(Channel channel) const {
  return message(channel, rank_, rings_[channel].posted);
}

void Link::run(const Check& check, FunctionRef<void()> body) {
  check.that(getpid() == process_, "a communicator cannot be used in a forked process");
  if (in_use_.exchange(true)) {
    contended_ = true;
    check.fail("another thread is using this communicator");
  }
  const std::unique_ptr<Link, void (*)(Link*)> release(this, [](Link* link) {
    // Nothing says which of the other ranks' calls the refused one would have met.
    if (link->contended_) link->break_group("two threads of a rank used it at once");
    link->in_use_.store(false, std::memory_order_release);
  });
  ++calls_begun_;
  check_ = &check;
  check_intact();
  stage_ = Stage::checking;
  cause_ = nullptr;
  try {
    // A rank does not wait to report its own failure, so the others' side of that is still to come.
    if (unreceived(calls) > 0) receive_announcements();
    body();
    agree();
  } catch (const std::exception& error) {
    report(error.what());
    throw;
  } catch (...) {
    report("an exception of an unknown type");
    throw;
  }
}

// It allocates nothing, since the failure may be a lack of memory.
void Link::report(std::string_view reason) {
  if (stage_ == Stage::disagreed) return;
  // A rank that has not even caught up with the last call has no room to announce this one.
  if (stage_ == Stage::checking)
    return unreceived(calls) > 0 ? break_group(reason) : tell(true, reason);
  abandoned_ = rings_[calls].posted - 1;
  Announcement& own = announcement(rank_, *abandoned_);
  own.failed_rank = cause_ == nullptr ? rank_ : cause_->failed_rank;
  write_text(own.failure, cause_ == nullptr ? reason : cause_->failure);
  own.abandoned.store(true);
  for (const Channel channel : {data, sums})
    syscall(SYS_futex, &counter(channel, rank_).posted, FUTEX_WAKE, INT_MAX);
}

void Link::tell(bool refused, std::string_view text) {
  Announcement& own = announcement(rank_, rings_[calls].posted);
  own.data_posted = rings_[data].posted;
  own.sums_posted = rings_[sums].posted;
  own.abandoned.store(false, std::memory_order_relaxed);
  own.refused = refused;
  write_text(own.text, text);
  publish(calls);
}

void Link::announce(std::string_view call) {
  tell(false, call);
  stage_ = Stage::announced;
  // A slower rank may still be reading the abandoned call's messages.
  if (abandoned_) agree();
}

void Link::receive_announcements() {
  const int64_t number = rings_[calls].received;
  receive(calls);
  if (!abandoned_ || *abandoned_ == number) return;
  // A rank that completed the abandoned call had every message, so then the counts are level
  // already.
  for (int rank = 0; rank < size_; ++rank) {
    rings_[data].posted = std::max(rings_[data].posted, announcement(rank, number).data_posted);
    rings_[sums].posted = std::max(rings_[sums].posted, announcement(rank, number).sums_posted);
  }
  for (const Channel channel : {data, sums}) rings_[channel].received = rings_[channel].posted;
  abandoned_.reset();
}

// As late as possible, so that a rank which comes first can begin to compute.
void Link::agree() {
  if (stage_ != Stage::announced) return;
  const int64_t number = rings_[calls].received;
  receive_announcements();
  stage_ = Stage::disagreed;
  const char* first = announcement(0, number).text;
  for (int rank = 0; rank < size_; ++rank) {
    const char* text = announcement(rank, number).text;
    check_->that(!announcement(rank, number).refused, "rank {} could not take part: {}", rank,
                 text);
    check_->that(std::strcmp(text, first) == 0,
                 "the ranks disagree: rank 0 called {}, but rank {} called {}", first, rank, text);
  }
  stage_ = Stage::agreed;
  for (int rank = 0; rank < size_; ++rank) check_not_abandoned(rank);
}

void Link::check_not_abandoned(int rank) {
  const Announcement& theirs = announcement(rank, rings_[calls].posted - 1);
  if (!theirs.abandoned.load()) return;
  cause_ = &theirs;
  check_->fail("rank {} failed midway: {}", theirs.failed_rank, std::string_view(theirs.failure));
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

bool Link::has_posted(Channel channel, int rank) const {
  // The counter wraps around, and after an abandoned call it may be behind.
  const auto received = static_cast<uint32_t>(rings_[channel].received);
  return static_cast<int32_t>(counter(channel, rank).posted.load() - received) > 0;
}

bool Link::others_arrive_within(Communicator::Timeout patience) {
  // A forked child is no member, and its call will say so.
  if (getpid() != process_) return true;
  const auto next = static_cast<uint32_t>(rings_[calls].posted + 1);
  counter(calls, rank_).promised.store(next);
  const auto start = Clock::now();
  for (int rank = 0; rank < size_;) {
    const Counter& theirs = counter(calls, rank);
    if (theirs.promised.load() == next || static_cast<int32_t>(theirs.posted.load() - next) >= 0) {
      ++rank;
    } else if (const auto waited = Clock::now() - start; waited > patience) {
      return false;
    } else {
      waited < spinning ? relax() : std::this_thread::yield();
    }
  }
  return true;
}

void Link::wait_for(Channel channel, int rank) {
  if (has_posted(channel, rank)) return;
  for (const auto start = Clock::now(); !has_posted(channel, rank);) {
    const auto waited = Clock::now() - start;
    if (waited < spinning) {
      relax();
    } else if (waited < yielding) {
      std::this_thread::yield();
    } else {
      sleep_on(channel, rank, waited);
    }
  }
}

void Link::sleep_on(Channel channel, int rank, Clock::duration waited) {
  const std::vector<int> gone = meeting_.departed();
  Counter& theirs = counter(channel, rank);
  const uint32_t seen = theirs.posted.load();
  if (has_posted(channel, rank)) return;
  check_intact();
  // A rank that failed may have left since, and its failure is the better explanation.
  for (int other = 0; channel != calls && other < size_; ++other) check_not_abandoned(other);
  for (const int other : gone) {
    if (!has_posted(channel, other))
      break_group(format_text("rank {} has died, or closed its communicator", other));
  }
  if (waited > timeout_)
    break_group(format_text("rank {} did not arrive within {} seconds", rank, timeout_.count()));
  check_intact();
  ++theirs.sleepers;
  syscall(SYS_futex, &theirs.posted, FUTEX_WAIT, seen, &between_checks);
  --theirs.sleepers;
  check_->that(has_posted(channel, rank) || !interrupted_ || !interrupted_(),
               "interrupted while waiting for rank {}", rank);
}

void Link::break_group(std::string_view reason) {
  // A forked child shares the memory, but is no member.
  if (getpid() != process_ || shared().breaking.exchange(1) != 0) return;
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

}  // namespace opsmith::ops::collective

#pragma once

// The protocol over shared memory.
//
// In a channel, each rank posts messages into a ring of its own, and reads everybody's. Nobody
// acknowledges anything. A rank posts message s only when it is done with all messages s - 2, so
// whoever has received all messages s - 2 knows that nobody reads s - 4 any more. A ring of four
// thus lets a rank work one message ahead of the slowest.
//
// A rank that fails after announcing a call marks its announcement as abandoned, and so does any
// rank that then waits for its data. They may have posted different numbers of messages. So in the
// next call each first waits for everybody's announcement, and goes on from the highest number.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/check.h"
#include "ops/collective/rendezvous.h"
#include "opsmith/collective.h"

namespace opsmith::ops::collective {

/// The room in a message of data.
inline constexpr int64_t message_bytes = 1 << 20;

/// One message from each rank.
struct Messages {
  const std::byte* first;
  int64_t stride;

  const std::byte* from(int rank) const { return first + rank * stride; }
};

class Link {
 public:
  enum Channel : uint8_t {
    calls,  ///< What each rank is about to do. No data is posted unless they all agree.
    data,
    sums,  ///< A rank's share of a reduced message of data.
  };

  Link(std::string_view name, int rank, int size, Communicator::Timeout timeout,
       Communicator::Interrupted interrupted);

  int rank() const { return rank_; }
  int size() const { return size_; }
  const int64_t& calls_begun() const { return calls_begun_; }

  /// Runs one collective. `body` checks its arguments, then calls `announce`, then moves data.
  /// Whatever it throws reaches the other ranks too.
  void run(const Check& check, FunctionRef<void()> body);
  void announce(std::string_view call);
  /// Makes all waits and later calls throw, on every rank. The first reason given is kept.
  void break_group(std::string_view reason);
  bool others_arrive_within(Communicator::Timeout patience);

  /// Where to write the next message. At most one earlier one may be `unreceived`.
  std::byte* outgoing(Channel channel) const;
  void post(Channel channel);
  int64_t unreceived(Channel channel) const {
    return rings_[channel].posted - rings_[channel].received;
  }
  /// Waits for the oldest messages. They may be read until the next `receive` or `post`.
  Messages receive(Channel channel);

 private:
  enum class Stage : uint8_t { checking, announced, agreed, disagreed };
  struct Ring {
    int64_t offset;
    int64_t message_bytes;
    int64_t posted = 0;
    int64_t received = 0;
  };
  struct Shared;
  struct Counter;
  struct Announcement;

  Shared& shared() const;
  std::byte* message(Channel channel, int rank, int64_t number) const;
  Counter& counter(Channel channel, int rank) const;
  Announcement& announcement(int rank, int64_t number) const;
  void publish(Channel channel);
  void tell(bool refused, std::string_view text);
  void receive_announcements();
  void agree();
  void report(std::string_view reason);
  bool has_posted(Channel channel, int rank) const;
  void wait_for(Channel channel, int rank);
  void sleep_on(Channel channel, int rank, Clock::duration waited);
  void check_not_abandoned(int rank);
  void check_intact() const;

  int rank_;
  int size_;
  Communicator::Timeout timeout_;
  Communicator::Interrupted interrupted_;
  int process_;
  Ring rings_[3];
  int64_t rank_bytes_;
  Meeting meeting_;
  std::atomic<bool> in_use_ = false;
  std::atomic<bool> contended_ = false;
  int64_t calls_begun_ = 0;
  const Check* check_ = nullptr;
  Stage stage_ = Stage::checking;
  /// The number of the call that this rank abandoned, until the rings are level again.
  std::optional<int64_t> abandoned_;
  /// Another rank's announcement, if its failure is why this call fails.
  const Announcement* cause_ = nullptr;
};

}  // namespace opsmith::ops::collective

// An all-to-all of any sizes. A message has a slot for each other rank, so all pairs move at once.
// The first message also lists what its rank sends and expects. Every rank reads all those lists,
// and so all find a disagreement, and know how many messages there are, before anything is written.

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "kernels/attention/kernels.h"
#include "ops/collective/link.h"
#include "ops/collective/moving.h"
#include "ops/common/contiguous.h"
#include "runtime/caches.h"

namespace opsmith {
namespace ops::collective {
namespace {

using TypeName = std::array<char, 32>;

/// The start of a rank's first message has the name of its type, and then one for each rank.
struct PairBytes {
  int64_t sent;
  int64_t expected;
};

class Exchange {
 public:
  Exchange(const Check& check, const Context& context, Link& link,
           std::span<const ConstView> inputs, std::span<const View> outputs,
           std::string_view type_name)
      : check_(check),
        context_(context),
        link_(link),
        header_bytes_(round_up(sizeof(TypeName) + link.size() * sizeof(PairBytes), cache_line)),
        slot_bytes_(std::min(2 * chunk_bytes, (message_bytes - header_bytes_) /
                                                  std::max(link.size() - 1, 1) / cache_line *
                                                  cache_line)) {
    check.that(std::ssize(inputs) == link.size() && std::ssize(outputs) == link.size(),
               "it needs an input and an output for each of {} ranks, got {} and {}", link.size(),
               inputs.size(), outputs.size());
    std::optional<DType> dtype;
    int64_t output_bytes = 0;
    for (int rank = 0; rank < link.size(); ++rank) {
      for (const ConstView& view : {inputs[rank], ConstView(outputs[rank])}) {
        if (view.elements() == 0) continue;
        dtype = dtype.value_or(view.dtype());
        check.dtype("every input and output", view, *dtype);
      }
      check.writable("an output", outputs[rank]);
      inputs_.emplace_back(context, inputs[rank]);
      output_bytes += outputs_.emplace_back(outputs[rank]).bytes();
    }
    // All the ranks' inputs and outputs go through the same cache.
    streams_ = 2 * output_bytes * link.size() >= cache_sizes().shared;
    (type_name.empty() && dtype ? name_of(*dtype) : type_name).copy(type_.data(), type_.size() - 1);
  }

  void run() {
    send(0);
    const Messages first = link_.receive(Link::data);
    const int64_t longest = agree(first);
    use(0, first);
    // The other ranks read one message while this one writes the next.
    for (int64_t done = slot_bytes_; done < longest + slot_bytes_; done += slot_bytes_) {
      if (done < longest) send(done);
      if (done > slot_bytes_) use(done - slot_bytes_, link_.receive(Link::data));
    }
    for (const ContiguousOutput& output : outputs_) output.commit(context_);
  }

 private:
  int64_t slot_at(int from, int to) const {
    return header_bytes_ + (to < from ? to : to - 1) * slot_bytes_;
  }
  int64_t part_bytes(const ConstView& whole, int64_t done) const {
    return std::clamp<int64_t>(whole.bytes() - done, 0, slot_bytes_);
  }

  void send(int64_t done) {
    std::byte* message = link_.outgoing(Link::data);
    if (done == 0) std::memcpy(message, type_.data(), type_.size());
    for (int to = 0; to < link_.size(); ++to) {
      if (done == 0) {
        reinterpret_cast<PairBytes*>(message + sizeof(TypeName))[to] = {inputs_[to].bytes(),
                                                                        outputs_[to].bytes()};
      }
      if (const int64_t bytes = part_bytes(inputs_[to], done); bytes > 0 && to != link_.rank())
        copy_bytes(context_, inputs_[to].as<std::byte>() + done, bytes,
                   message + slot_at(link_.rank(), to));
    }
    link_.post(Link::data);
  }

  void use(int64_t done, const Messages& all) const {
    for (int from = 0; from < link_.size(); ++from) {
      const int64_t bytes = part_bytes(outputs_[from], done);
      if (bytes == 0) continue;
      const std::byte* source = from == link_.rank() ? inputs_[from].as<std::byte>() + done
                                                     : all.from(from) + slot_at(from, link_.rank());
      std::byte* target = outputs_[from].as<std::byte>() + done;
      if (!streams_) {
        copy_bytes(context_, source, bytes, target);
        continue;
      }
      for_each_range(context_, bytes, 2, [&](int64_t first, int64_t last) {
        attention_kernels(context_.isa())
            .stream_bytes(source + first, last - first, target + first, nullptr);
      });
    }
  }

  /// Returns the most bytes that go between any two ranks.
  int64_t agree(const Messages& all) const {
    const auto pair = [&](int rank, int other) {
      return reinterpret_cast<const PairBytes*>(all.from(rank) + sizeof(TypeName))[other];
    };
    const auto type = [&](int rank) {
      return std::string_view(reinterpret_cast<const char*>(all.from(rank)));
    };
    int64_t longest = 0;
    for (int from = 0; from < link_.size(); ++from) {
      for (int to = 0; to < link_.size(); ++to) {
        const int64_t bytes = pair(from, to).sent;
        check_.that(bytes == pair(to, from).expected && (bytes == 0 || type(from) == type(to)),
                    "the ranks disagree: rank {} sends {} bytes of {} to rank {}, which expects {} "
                    "bytes of {}",
                    from, bytes, type(from), to, pair(to, from).expected, type(to));
        longest = std::max(longest, bytes);
      }
    }
    return longest;
  }

  const Check& check_;
  const Context& context_;
  Link& link_;
  int64_t header_bytes_;
  int64_t slot_bytes_;
  bool streams_;  ///< Whether the outputs are written past the caches.
  TypeName type_{};
  std::vector<Contiguous> inputs_;
  std::vector<ContiguousOutput> outputs_;
};

}  // namespace
}  // namespace ops::collective

void Communicator::all_to_all(const Context& context, std::span<const ConstView> inputs,
                              std::span<const View> outputs, std::string_view type_name) {
  const Check check("all_to_all");
  link_->run(check, [&] {
    ops::collective::Exchange exchange(check, context, *link_, inputs, outputs, type_name);
    link_->announce("all_to_all");
    exchange.run();
  });
}

}  // namespace opsmith

#include <algorithm>

#include "ops/collective/moving.h"
#include "ops/collective/reduction.h"
#include "ops/common/contiguous.h"

namespace opsmith {
namespace ops::collective {
namespace {

/// Contiguous memory for an output: its own, or else a copy that `finish` writes back.
class FlatOutput {
 public:
  FlatOutput(const Check& check, std::string_view name, const View& out) : out_(out) {
    check.writable(name, out);
    if (!out.contiguous()) spare_ = Buffer(out.bytes());
  }
  std::byte* data() const { return out_.contiguous() ? out_.as<std::byte>() : spare_.data(); }
  void finish(const Context& context) const {
    if (!out_.contiguous()) copy_elements(context, {data(), out_.dtype(), out_.shape()}, out_);
  }

 private:
  View out_;
  Buffer spare_;
};

Rows stretch_of(const void* data, DType dtype, int64_t first, int64_t count) {
  return rows_of({static_cast<const std::byte*>(data) + first * size_of(dtype), dtype, {1, count}});
}

void check_summable(const Check& check, const ConstView& input, const ConstView& out) {
  if (is_kernel_float(input.dtype())) return check.kernel_float("out", out);
  check.that(input.dtype() == DType::float64 || is_index(input.dtype()),
             "input must be float32, float16, bfloat16, float64, int32 or int64, got {}",
             input.dtype());
  check.dtype("out", out, input.dtype());
}

/// The shape of one tensor like `part` from each rank, joined along the first axis.
Dims joined(const Check& check, const ConstView& part, int ranks) {
  check.that(part.rank() > 0, "a tensor to split or join needs at least one axis");
  Dims shape = part.shape();
  shape[0] *= ranks;
  return shape;
}

/// Cuts `total` into chunks. Calls `send(first, count, message)` for each, and one chunk later
/// `use(first, count, messages)`.
template <class Send, class Use>
void stream(Link& link, int64_t total, int64_t chunk, const Send& send, const Use& use) {
  for (int64_t first = 0; first < total + chunk; first += chunk) {
    if (first < total) {
      send(first, std::min(chunk, total - first), link.outgoing(Link::data));
      link.post(Link::data);
    }
    if (first > 0)
      use(first - chunk, std::min(chunk, total - first + chunk), link.receive(Link::data));
  }
}

/// Threads need larger chunks to share, but ranks may have different numbers of them.
int64_t chunk_for(int64_t bytes) {
  return std::clamp(round_up(bytes / 32, chunk_bytes), chunk_bytes, message_bytes);
}

}  // namespace
}  // namespace ops::collective

using ops::collective::Link;
using ops::collective::Messages;

Communicator::Communicator(std::string_view name, int rank, int size, Timeout timeout,
                           Interrupted interrupted)
    : link_(std::make_unique<Link>(name, rank, size, timeout, std::move(interrupted))) {}
Communicator::Communicator(Communicator&&) noexcept = default;
Communicator::~Communicator() = default;

int Communicator::rank() const { return link_->rank(); }
int Communicator::size() const { return link_->size(); }
const int64_t& Communicator::calls() const { return link_->calls_begun(); }

void Communicator::all_reduce(const Context& context, ConstView input, View out) {
  const Check check("all_reduce");
  link_->run(check, [&] {
    check.shape("out", out, input.shape());
    ops::collective::check_summable(check, input, out);
    const ops::collective::FlatOutput sums(check, "out", out);
    const Contiguous terms(context, input);
    link_->announce(
        format_text("all_reduce of {} {} into {}", input.dtype(), input.shape(), out.dtype()));
    if (size() == 1 && terms.data() == sums.data() && input.dtype() == out.dtype()) return;
    const ops::collective::Wire wire(context, input.dtype(), out.dtype());
    ops::collective::Reduction reduction(*link_, wire, input.elements());
    const int64_t chunk = ops::collective::chunk_for(input.bytes()) / size_of(input.dtype());
    for (int64_t first = 0; first < input.elements(); first += chunk) {
      const int64_t count = std::min(chunk, input.elements() - first);
      const Rows own = ops::collective::stretch_of(terms.data(), input.dtype(), first, count);
      wire.encode(ops::collective::Tiles::of(own), own, link_->outgoing(Link::data));
      reduction.post(ops::collective::stretch_of(sums.data(), out.dtype(), first, count), 0);
    }
    reduction.finish();
    sums.finish(context);
  });
}

void Communicator::reduce_scatter(const Context& context, ConstView input, View out) {
  const Check check("reduce_scatter");
  link_->run(check, [&] {
    check.that(input.shape() == ops::collective::joined(check, out, size()),
               "input of shape {} does not split into {} parts of shape {}", input.shape(), size(),
               out.shape());
    ops::collective::check_summable(check, input, out);
    const ops::collective::FlatOutput sums(check, "out", out);
    const Contiguous terms(context, input);
    link_->announce(format_text("reduce_scatter of {} {}", input.dtype(), input.shape()));
    const ops::collective::Wire wire(context, input.dtype(), out.dtype());
    const int64_t element = size_of(input.dtype());
    const int64_t chunk = ops::collective::chunk_for(input.bytes()) / element / size();
    ops::collective::stream(
        *link_, out.elements(), chunk,
        [&](int64_t first, int64_t count, std::byte* message) {
          for (int64_t owner = 0; owner < size(); ++owner) {
            ops::collective::copy_bytes(
                context, terms.as<std::byte>() + (owner * out.elements() + first) * element,
                count * element, message + owner * chunk * element);
          }
        },
        [&](int64_t first, int64_t count, const Messages& all) {
          const Rows own = ops::collective::stretch_of(sums.data(), out.dtype(), first, count);
          wire.sum_into(ops::collective::Tiles::of(own),
                        {all.first + rank() * chunk * element, all.stride, size()}, own);
        });
    sums.finish(context);
  });
}

void Communicator::all_gather(const Context& context, ConstView input, View out,
                              std::string_view type_name) {
  const Check check("all_gather");
  link_->run(check, [&] {
    check.shape("out", out, ops::collective::joined(check, input, size()));
    check.dtype("out", out, input.dtype());
    const ops::collective::FlatOutput parts(check, "out", out);
    const Contiguous own(context, input);
    link_->announce(format_text("all_gather of {} {}",
                                type_name.empty() ? name_of(input.dtype()) : type_name,
                                input.shape()));
    ops::collective::stream(
        *link_, input.bytes(), ops::collective::chunk_for(input.bytes()),
        [&](int64_t first, int64_t count, std::byte* message) {
          ops::collective::copy_bytes(context, own.as<std::byte>() + first, count, message);
        },
        [&](int64_t first, int64_t count, const Messages& all) {
          for (int from = 0; from < size(); ++from)
            ops::collective::copy_bytes(context, all.from(from), count,
                                        parts.data() + from * input.bytes() + first);
        });
    parts.finish(context);
  });
}

void Communicator::broadcast(const Context& context, View data, int root,
                             std::string_view type_name) {
  const Check check("broadcast");
  link_->run(check, [&] {
    check.that(below(root, size()), "root must be from 0 to {}, got {}", size() - 1, root);
    const bool sends = rank() == root;
    const Contiguous source(context, sends ? data : View());
    const ops::collective::FlatOutput target(check, "data", sends ? View() : data);
    link_->announce(format_text("broadcast of {} {} from rank {}",
                                type_name.empty() ? name_of(data.dtype()) : type_name, data.shape(),
                                root));
    ops::collective::stream(
        *link_, data.bytes(), ops::collective::chunk_for(data.bytes()),
        [&](int64_t first, int64_t count, std::byte* message) {
          if (sends)
            ops::collective::copy_bytes(context, source.as<std::byte>() + first, count, message);
        },
        [&](int64_t first, int64_t count, const Messages& all) {
          if (!sends)
            ops::collective::copy_bytes(context, all.from(root), count, target.data() + first);
        });
    target.finish(context);
  });
}

void Communicator::barrier() {
  link_->run(Check("barrier"), [&] { link_->announce("barrier"); });
}

bool Communicator::others_arrive_within(Timeout patience) {
  return link_->others_arrive_within(patience);
}

void Communicator::refuse(std::string_view reason) {
  try {
    link_->run(Check("refuse"), [&] { throw Error(std::string(reason)); });
  } catch (const Error&) {
    // The caller has its own error to report, whether or not the others could be told.
  }
}

void Communicator::abort(std::string_view reason) { link_->break_group(reason); }

}  // namespace opsmith

// Collectives within a host. Each takes its handle as mutable, so a compiler keeps their order.

#include "opsmith/collective.h"

#include <sys/syscall.h>
#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include "base/loop_nest.h"
#include "collective/communicators.h"
#include "gemm/layer_call.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

// Python runs signal handlers only in the main thread, and only between its own instructions. So a
// waiting rank calls an operator that is written in Python, which says whether a handler raised.
bool handler_raised() {
  if (syscall(SYS_gettid) != getpid()) return false;
  StableIValue raised = 0;
  return torch_call_dispatcher("opsmith::_run_signal_handlers", "", &raised, TORCH_ABI_VERSION) !=
             0 ||
         unbox<bool>(raised);
}

int as_int(int64_t value) {
  return static_cast<int>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
}

Tensor open_communicator(const std::string& name, int64_t rank, int64_t size, double timeout) {
  return communicators.add(
      {name, as_int(rank), as_int(size), Communicator::Timeout(timeout), handler_raised});
}

Tensor count_of_calls(const Tensor& handle) {
  const auto communicator = communicators[handle];
  return tensor_over({&communicator->calls(), {1}}, ScalarType::Long, communicator);
}

void refuse(const Tensor& handle, const std::string& reason) {
  communicators[handle]->refuse(reason);
}

void abort_group(const Tensor& handle, const std::string& reason) {
  communicators[handle]->abort(reason);
}

/// PyTorch's name for a dtype that the core knows only by its size, and otherwise nothing.
std::string_view opaque_name(const Tensor& tensor, DType dtype) {
  if (dtype < DType::opaque1 || dtype > DType::opaque16) return {};
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return torch::headeronly::toString(static_cast<ScalarType>(code));
}

void all_reduce(const Tensor& handle, const Tensor& out, const OptionalTensor& input) {
  const View sums = mutable_view_of(out);
  communicators[handle]->all_reduce(torch_context(), input ? view_of(input) : ConstView(sums),
                                    sums);
}

void reduce_scatter(const Tensor& handle, const Tensor& out, const Tensor& input) {
  communicators[handle]->reduce_scatter(torch_context(), view_of(input), mutable_view_of(out));
}

void all_gather(const Tensor& handle, const Tensor& out, const Tensor& input) {
  const ConstView own = view_of(input);
  communicators[handle]->all_gather(torch_context(), own, mutable_view_of(out),
                                    opaque_name(input, own.dtype()));
}

void broadcast(const Tensor& handle, const Tensor& data, int64_t root) {
  const View view = mutable_view_of(data);
  communicators[handle]->broadcast(torch_context(), view, as_int(root),
                                   opaque_name(data, view.dtype()));
}

void exchange(const Tensor& handle, const Tensors& outputs, const Tensors& inputs) {
  std::vector<View> targets;
  std::string_view type_name;
  for (const Tensor& output : outputs) targets.push_back(mutable_view_of(output));
  for (const Tensors* side : {&outputs, &inputs}) {
    for (const Tensor& tensor : *side)
      if (tensor.numel() > 0) type_name = opaque_name(tensor, view_of(tensor).dtype());
  }
  communicators[handle]->all_to_all(torch_context(), views_of(inputs), targets, type_name);
}

/// Cuts the first axis into a part for each rank: of so many rows, or else equal.
template <class Void>
std::vector<BasicView<Void>> parts_of(std::string_view name, const BasicView<Void>& whole,
                                      const Ints& rows, int ranks) {
  const Check check("all_to_all");
  check.that(whole.rank() > 0, "{} needs at least one axis", name);
  check.that(rows.empty() ? whole.size(0) % ranks == 0 : std::ssize(rows) == ranks,
             "{} has {} rows and {} split sizes, which do not suit {} ranks", name, whole.size(0),
             rows.size(), ranks);
  std::vector<BasicView<Void>> parts;
  int64_t first = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t count = rows.empty() ? whole.size(0) / ranks : rows[rank];
    const int64_t left = whole.size(0) - first;
    check.that(count >= 0 && (rank + 1 < ranks ? count <= left : count == left),
               "the split sizes of {} must add up to its {} rows, and none may be negative", name,
               whole.size(0));
    parts.push_back(sliced(whole, 0, first, first + count));
    first += count;
  }
  return parts;
}

void all_to_all(const Tensor& handle, const Tensor& out, const Tensor& input, const Ints& out_rows,
                const Ints& input_rows) {
  const auto communicator = communicators[handle];
  const ConstView own = view_of(input);
  communicator->all_to_all(
      torch_context(), parts_of("the input", own, input_rows, communicator->size()),
      parts_of("the output", mutable_view_of(out), out_rows, communicator->size()),
      opaque_name(input, own.dtype()));
}

void barrier(const Tensor& handle) { communicators[handle]->barrier(); }

bool others_arrive_within(const Tensor& handle, double seconds) {
  return communicators[handle]->others_arrive_within(Communicator::Timeout(seconds));
}

Compression compression_of(const std::string& format, const OptionalTensor& partial_scales,
                           const OptionalTensor& sum_scales) {
  return {parse_number_format(format), view_of(partial_scales), view_of(sum_scales)};
}

void matmul_all_reduce(const Tensor& handle, const Tensor& out, const Tensor& x1, const Tensor& x2,
                       const std::string& x1_format, const OptionalName& x2_format,
                       const OptionalTensor& bias, const OptionalTensor& x3,
                       const OptionalTensor& antiquant_scale,
                       const OptionalTensor& antiquant_offset, int64_t antiquant_group_size,
                       const OptionalTensor& dequant_scale, const OptionalTensor& pertoken_scale,
                       const Ints& group_sizes, int64_t comm_quant_mode,
                       const OptionalTensor& comm_quant_scale_1,
                       const OptionalTensor& comm_quant_scale_2, const OptionalTensor& layer_bias,
                       bool quantize_input, bool compress) {
  Check("matmul_all_reduce")
      .that(group_sizes.size() == 3, "group_sizes has three numbers, got {}", group_sizes.size());
  communicators[handle]->matmul_all_reduce(
      torch_context(), view_of(x1), view_of(x2), mutable_view_of(out),
      {.x1_format = parse_number_format(x1_format),
       .x2_format = x2_format ? std::optional(parse_number_format(*x2_format)) : std::nullopt,
       .bias = view_of(bias),
       .x3 = view_of(x3),
       .antiquant_scale = view_of(antiquant_scale),
       .antiquant_offset = view_of(antiquant_offset),
       .antiquant_group_size = antiquant_group_size,
       .dequant_scale = view_of(dequant_scale),
       .pertoken_scale = view_of(pertoken_scale),
       .group_sizes = {group_sizes[0], group_sizes[1], group_sizes[2]},
       .comm_quant_mode = comm_quant_mode,
       .comm_quant_scale_1 = view_of(comm_quant_scale_1),
       .comm_quant_scale_2 = view_of(comm_quant_scale_2),
       .compress = compress,
       .layer_bias = view_of(layer_bias),
       .quantize_input = quantize_input});
}

// The commonest call, with no Python around it. Just after a layer's weights have gone through the
// caches, the general form's Python takes 100 microseconds.
Tensor layer_all_reduce(const Tensor& handle, const Tensor& x, const Tensor& weights,
                        int64_t out_features, bool quantize_input, const OptionalTensor& bias,
                        const OptionalTensor& residual, const OptionalTensor& row_scales,
                        std::optional<ScalarType> out_dtype) {
  const auto communicator = communicators[handle];
  std::optional<LayerCall> call;
  ConstScaledMatrix rows;
  LinearOptions options;
  try {
    rows.codes = call.emplace(x, out_features, out_dtype).x();
    rows.format = parse_number_format(name_of(rows.codes.dtype()));
    options = call->options(bias, residual, {}, {}, {}, false);
    options.quantize_input = quantize_input;
    options.row_scales = view_of(row_scales);
  } catch (const std::exception& error) {
    communicator->refuse(error.what());
    throw;
  }
  communicator->linear_all_reduce(torch_context(), rows, view_of(weights), call->out(), options);
  return call->result();
}

void compress(const Tensor& tiles, const Tensor& partial, const std::string& format,
              const OptionalTensor& partial_scales, const OptionalTensor& sum_scales) {
  compress_partial(torch_context(), compression_of(format, partial_scales, sum_scales),
                   view_of(partial), mutable_view_of(tiles));
}

void sum_tiles(const Tensor& out, const Tensor& tiles, int64_t first, int64_t n,
               const std::string& format, const OptionalTensor& partial_scales,
               const OptionalTensor& sum_scales) {
  sum_compressed(torch_context(), compression_of(format, partial_scales, sum_scales),
                 view_of(tiles), first, n, mutable_view_of(out));
}

void expand(const Tensor& out, const Tensor& tiles, const std::string& format,
            const OptionalTensor& partial_scales, const OptionalTensor& sum_scales) {
  expand_sum(torch_context(), compression_of(format, partial_scales, sum_scales), view_of(tiles),
             mutable_view_of(out));
}

const Family collective_family{
    bind<all_reduce>("_all_reduce(Tensor(a!) handle, Tensor(b!) out, Tensor? input=None) -> ()"),
    bind<reduce_scatter>("_reduce_scatter(Tensor(a!) handle, Tensor(b!) out, Tensor input) -> ()"),
    bind<all_gather>("_all_gather(Tensor(a!) handle, Tensor(b!) out, Tensor input) -> ()"),
    bind<broadcast>("_broadcast(Tensor(a!) handle, Tensor(b!) data, int root=0) -> ()"),
    bind<exchange>("_exchange(Tensor(a!) handle, Tensor(b!)[] outputs, Tensor[] inputs) -> ()"),
    bind<all_to_all>("_all_to_all(Tensor(a!) handle, Tensor(b!) out, Tensor input, int[] out_rows, "
                     "int[] input_rows) -> ()"),
    bind<barrier>("_barrier(Tensor(a!) handle) -> ()"),
    bind<matmul_all_reduce>(
        "_matmul_all_reduce(Tensor(a!) handle, Tensor(b!) out, Tensor x1, Tensor x2, str "
        "x1_format, "
        "str? x2_format, Tensor? bias, Tensor? x3, Tensor? antiquant_scale, Tensor? "
        "antiquant_offset, "
        "int antiquant_group_size, Tensor? dequant_scale, Tensor? pertoken_scale, int[] "
        "group_sizes, "
        "int comm_quant_mode, Tensor? comm_quant_scale_1, Tensor? comm_quant_scale_2, "
        "Tensor? layer_bias, bool quantize_input, bool compress=True) -> ()"),
    bind<layer_all_reduce>("_layer_all_reduce(Tensor(a!) handle, Tensor x, Tensor packed, int "
                           "out_features, bool quantize_input, Tensor? bias, Tensor? residual, "
                           "Tensor? row_scales, ScalarType? out_dtype) -> Tensor"),
    bind<compress>("_compress_partial(Tensor(a!) tiles, Tensor partial, str format, "
                   "Tensor? partial_scales, Tensor? sum_scales) -> ()"),
    bind<sum_tiles>("_sum_compressed(Tensor(a!) out, Tensor tiles, int first, int n, str format, "
                    "Tensor? partial_scales, Tensor? sum_scales) -> ()"),
    bind<expand>("_expand_sum(Tensor(a!) out, Tensor tiles, str format, Tensor? partial_scales, "
                 "Tensor? sum_scales) -> ()"),
};

}  // namespace

// These are never traced. The handle is not mutable, so that torch.func lets a refusal through.
STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_refuse(Tensor handle, str reason) -> ()");
  m.def("_abort(Tensor handle, str reason) -> ()");
  m.def("_others_arrive_within(Tensor handle, float seconds) -> bool");
  m.def("_count_of_calls(Tensor handle) -> Tensor");
  m.def("_open_communicator(str name, int rank, int size, float timeout) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CPU, m) {
  m.impl("_refuse", TORCH_BOX(&refuse));
  m.impl("_abort", TORCH_BOX(&abort_group));
  m.impl("_others_arrive_within", TORCH_BOX(&others_arrive_within));
  m.impl("_count_of_calls", TORCH_BOX(&count_of_calls));
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_open_communicator", TORCH_BOX(&open_communicator));
}

}  // namespace opsmith::bindings

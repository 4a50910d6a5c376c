// Convolutions that are planned once and run in one team, as a C++ program would run them. They
// let the benchmark time the core beside a peer that also runs many layers in one call.

#include <vector>

#include "handles.h"
#include "opsmith/memory.h"
#include "options.h"

namespace opsmith::bindings {
namespace {

struct PlannedLayers {
  Tensors arrays;  ///< They keep the calls' addresses valid.
  std::vector<PlannedCall> calls;
  Buffer workspace;
};

Handles<PlannedLayers>& all_planned_layers() {
  static Handles<PlannedLayers> handles("a list of planned layers");
  return handles;
}

/// `arrays` has x, the packed weights, the bias and the output of each layer. Each ends in a ReLU,
/// which for codes is the lowest code.
Tensor plan_layers(const Tensors& arrays, const Ints& window, int64_t groups,
                   const OptionalFloats& quantization) {
  const Check check("_plan_convolutions");
  check.that(arrays.size() % 4 == 0, "each layer has 4 arrays, got {} in all", arrays.size());
  const Context& context = torch_context();
  const Convolution convolution{window_of(check, window), groups};
  const Quantizations scales(check, quantization, 2);
  PlannedLayers layers{arrays, {}, {}};
  for (size_t i = 0; i < arrays.size(); i += 4) {
    const ConstView x = image_of(check, "x", view_of(arrays[i])), packed = view_of(arrays[i + 1]),
                    bias = view_of(arrays[i + 2]);
    const View out = image_of(check, "out", mutable_view_of(arrays[i + 3]));
    const PreparedConvolution layer =
        quantization ? PreparedConvolution(context, packed, bias, convolution,
                                           {scales[0].scale, scales[0].zero_point, scales[1].scale,
                                            scales[1].zero_point})
                     : PreparedConvolution(context, packed, convolution, {.bias = bias, .min = 0});
    layers.calls.push_back({layer.plan(context, x, out), {x.data()}, {out.data()}});
  }
  layers.workspace = Buffer(workspace_bytes(layers.calls));
  return all_planned_layers().add(std::move(layers));
}

void run_layers(const Tensor& handle) {
  const auto layers = all_planned_layers()[handle];
  run_together(torch_context(), layers->calls, layers->workspace);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def(
      "_plan_convolutions(Tensor[] arrays, int[] window, int groups, float[]? quantization) -> "
      "Tensor");
  m.def("_run_convolutions(Tensor handle) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CPU, m) {
  m.impl("_plan_convolutions", TORCH_BOX(&plan_layers));
  m.impl("_run_convolutions", TORCH_BOX(&run_layers));
}

}  // namespace opsmith::bindings

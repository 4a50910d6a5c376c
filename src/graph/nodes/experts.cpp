// A mixture's experts. How many rows each one gets is known only in a run, so it is an interlude.

#include <cstring>
#include <numeric>
#include <vector>

#include "base/index_array.h"
#include "graph/compiled.h"
#include "graph/nodes/nodes.h"

namespace opsmith::graph {
namespace {

struct Experts {
  void operator()(const Context& context, const PlannedCall& call) const {
    const IndexArray choices{call.inputs[1], choices_are_int64};
    // A counting sort puts each expert's rows together, so that its weights are read once.
    std::vector<int64_t> ends(count), places(rows);
    for (int64_t row = 0; row < rows; ++row) {
      Check("experts").that(below(choices[row], count), "choice {} is {}, but there are {} experts",
                            row, choices[row], count);
      ++ends[choices[row]];
    }
    std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), int64_t{0});
    const Buffer sorted(4 * rows * k), products(4 * rows * n);
    for (int64_t row = 0; row < rows; ++row) {
      places[row] = ends[choices[row]]++;
      std::memcpy(sorted.data<float>() + places[row] * k,
                  static_cast<const float*>(call.inputs[0]) + row / sharing * k, 4 * k);
    }
    linear_sliced(context, {sorted.data<float>(), {rows, k}}, packed,
                  {products.data<float>(), {rows, n}},
                  {.group_ends = ends,
                   .quantize_input = options.quantize_input,
                   .scales_by_block = options.scales_by_block});
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(static_cast<float*>(call.outputs[0]) + row * n,
                  products.data<float>() + places[row] * n, 4 * n);
    }
  }

  ConstView packed;
  LinearOptions options;
  int64_t count, rows, k, n;
  int64_t sharing;  ///< How many picks read one row of x.
  bool choices_are_int64;
};

}  // namespace

Slot plan_experts(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot operands[] = {builder.contiguous(as_floats(builder, call.inputs[0])),
                           builder.contiguous(call.inputs[2])};
  const auto& [x, choices] = operands;
  const Slot out = builder.allocate(DType::float32, call.shape, {0, 1, 2});
  const ConstView packed = builder.compiled().packed.at(call.node.inputs[1]);
  builder.call(Experts{.packed = packed,
                       .options = input_options(builder.context(), call.node, packed),
                       .count = call.node.groups,
                       .rows = choices.layout.elements(),
                       .k = x.shape()[2],
                       .n = call.shape[2],
                       .sharing = x.shape()[1] == 1 ? call.shape[1] : 1,
                       .choices_are_int64 = choices.layout.dtype() == DType::int64},
               operands, out);
  return out;
}

}  // namespace opsmith::graph

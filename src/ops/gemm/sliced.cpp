// Products with slices of the rows of packed weights.

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/loop_nest.h"
#include "base/overlap.h"
#include "ops/common/contiguous.h"
#include "ops/gemm/layer.h"
#include "opsmith/linear.h"

namespace opsmith {
namespace ops::gemm {
namespace {

std::vector<int64_t> checked_ends(const Check& check, const Context& context,
                                  const ConstView& group_ends, int64_t rows) {
  if (!group_ends.present()) return {rows};
  check.index_vector("group_ends", group_ends);
  const Contiguous given(context, group_ends);
  std::vector<int64_t> ends(group_ends.size(0));
  for (int64_t g = 0, last = 0; g < std::ssize(ends); last = ends[g++]) {
    ends[g] = given.indices()[g];
    check.that(ends[g] >= last && ends[g] <= rows, "group_ends[{}] must be from {} to {}, got {}",
               g, last, rows, ends[g]);
  }
  return ends;
}

}  // namespace
}  // namespace ops::gemm

void linear_sliced(const Context& context, ConstView x, ConstView packed_weights, View out,
                   const SlicedLinearOptions& options) {
  const Check check("linear_sliced");
  const ops::gemm::PackedWeights weights(check, context.isa(), packed_weights);
  check.rank("x", x, 2);
  check.kernel_float("x", x);
  check.that(x.size(1) == weights.k, "x has {} columns, but the weights have {}", x.size(1),
             weights.k);
  if (options.bias.present()) check.kernel_float("bias", options.bias);
  check.rank("out", out, 2);
  const int64_t n = out.size(1);
  check.shape("out", out, {x.size(0), n});
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  check.writable("out", out);
  check_apart(check, {{"out", out}},
              {{"x", x}, {"packed_weights", packed_weights}, {"bias", options.bias}});
  const auto ends = ops::gemm::checked_ends(check, context, options.group_ends, x.size(0));
  check.that(options.first_row >= 0 && options.first_row <= weights.n &&
                 (n == 0 || std::ssize(ends) <= (weights.n - options.first_row) / n),
             "{} slices of {} rows from row {} on do not lie within the weights' {}", ends.size(),
             n, options.first_row, weights.n);

  int64_t done = 0;
  for (int64_t g = 0; g < std::ssize(ends); done = ends[g++]) {
    if (ends[g] == done) continue;
    Planner planner(context, "linear_sliced");
    const ops::gemm::Layer layer(check, context, packed_weights,
                                 {.bias = options.bias,
                                  .quantize_input = options.quantize_input,
                                  .scales_by_block = options.scales_by_block},
                                 ops::gemm::Lifetime::one_call, false, options.first_row + g * n,
                                 n);
    ops::gemm::add_layer(
        planner, layer,
        {.x = {x, format_of(x.dtype())}, .out = sliced(out, 0, done, ends[g]), .first_row = done});
    planner.run_once();
  }
  for (; done < x.size(0) && n > 0; ++done)
    std::memset(rows_of(out).at(done), 0, n * size_of(out.dtype()));
}

}  // namespace opsmith

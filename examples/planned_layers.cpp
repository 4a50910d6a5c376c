// A small feed-forward block that is prepared and planned once, and then run with no allocation.

#include <cmath>
#include <cstdio>
#include <vector>

#include "opsmith/linear.h"
#include "opsmith/memory.h"

namespace {

std::vector<uint8_t> packed_weights(const opsmith::Context& context, int64_t n, int64_t k) {
  const std::vector<float> values(n * k, 1.0F / static_cast<float>(k));
  const opsmith::ConstScaledMatrix weights{{values.data(), {n, k}}};
  std::vector<uint8_t> packed(opsmith::packed_weights_bytes(context.isa(), weights));
  opsmith::pack_weights(context, weights, packed);
  return packed;
}

}  // namespace

int main() {
  constexpr int64_t rows = 16, width = 64, inner = 256;
  const opsmith::OpenMpContext context;

  // Prepare. The first layer is gated, as in SwiGLU, so its weights have twice the rows.
  const auto up_weights = packed_weights(context, 2 * inner, width);
  const auto down_weights = packed_weights(context, width, inner);
  const opsmith::PreparedLinear up(context, up_weights,
                                   {.activation = opsmith::Activation::silu, .gated = true});
  const opsmith::PreparedLinear down(context, down_weights);

  // Plan. The second layer adds the block's input as its residual.
  std::vector<float> x(rows * width), hidden(rows * inner), y(rows * width);
  const opsmith::ConstView narrow(x.data(), {rows, width}), wide(hidden.data(), {rows, inner});
  const std::vector<opsmith::PlannedCall> calls{
      {up.plan(context, narrow, wide), {x.data()}, {hidden.data()}},
      {down.plan(context, wide, narrow, narrow), {hidden.data(), x.data()}, {y.data()}}};
  const opsmith::Buffer workspace(opsmith::workspace_bytes(calls));

  // Run.
  for (const float value : {0.5F, 2.0F}) {
    x.assign(x.size(), value);
    opsmith::run_together(context, calls, workspace);
    std::printf("%g gives %g\n", value, y[0]);
    if (std::abs(y[0] - (value * value / (1 + std::exp(-value)) + value)) > 1e-4F) return 1;
  }
}

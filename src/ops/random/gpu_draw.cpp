#include "gpu/random/arguments.h"
#include "ops/random/recipe.h"
#include "opsmith/gpu.h"
#include "runtime/gpu/call.h"

namespace opsmith {

uint64_t draw(const gpu::Stream& stream, const RandomStream& from, const Distribution& distribution,
              View out) {
  constexpr const char* name = "draw";
  const Check check(name);
  const ops::random::Recipe recipe(check, from, distribution, out);
  if (from.engine != RandomEngine::philox || !recipe.variates)
    check.fail("only Philox has a GPU kernel, for uniform, normal and log-normal numbers");
  const auto [kind, location, scale] = *recipe.variates;
  const ConstView flat(out.data(), out.dtype(), {out.elements()});
  gpu::Call call(name, stream);
  call.refuse_capture("random numbers");
  call.launch("random", std::string(name_of(out.dtype())),
              {divide_up(out.elements() * recipe.element_bytes, 16)},
              gpu::DrawFloats{from.seed, from.subsequence, recipe.first_word, recipe.dropped,
                              location, scale, kind >= Variate::normal, kind == Variate::log_normal,
                              out.as<std::byte>(),
                              gpu::layout_of(out.contiguous() ? flat : ConstView(out))});
  return recipe.next_offset;
}

}  // namespace opsmith

#include "ops/random/dropout.h"

#include <algorithm>

#include "ops/common/contiguous.h"
#include "runtime/tasks.h"

namespace opsmith {

void dropout(const Context& context, ConstView x, View out, const Dropout& options) {
  const Check check("dropout");
  check.kernel_float("x", x);
  check.dtype("out", out, x.dtype());
  check.shape("out", out, x.shape());
  check.writable("out", out);
  const ops::random::DropoutMask mask(check, context.isa(), "p", options.probability);
  const Contiguous from(context, x);
  const ContiguousOutput to(out);
  constexpr int64_t together = 2 * random_words_together;
  const int64_t size = size_of(x.dtype());
  for_each_range(
      context, divide_up(x.elements(), together), 16 * together, [&](int64_t begin, int64_t end) {
        alignas(64) uint32_t words[together];
        for (int64_t first = begin * together; first < end * together; first += together) {
          const int64_t count = std::min(together, x.elements() - first);
          mask.draw({.seed = options.seed, .offset = static_cast<uint64_t>(first)}, count, words);
          mask.apply(words, from.as<std::byte>() + first * size, x.dtype(), count,
                     to.as<std::byte>() + first * size);
        }
      });
  to.commit(context);
}

}  // namespace opsmith

// A thread takes four words of the stream. They are one block, unless the offset is unusual.

#include "gpu/dialect.h"

#include "base/arithmetic.h"
#include "base/half.h"
#include "gpu/random/arguments.h"
#include "gpu/threads.h"
#include "kernels/random/philox.h"
#include "kernels/random/variates.h"

namespace opsmith::gpu {
namespace {

OPSMITH_DEVICE PhiloxBlock words_from(const DrawFloats& draw, uint64_t first) {
  PhiloxBlock block(philox_key(draw.seed), draw.subsequence, first / 4);
  if (first % 4 == 0) return block;
  PhiloxBlock next(philox_key(draw.seed), draw.subsequence, first / 4 + 1);
  for (uint64_t shift = first % 4; shift > 0; --shift) {
#pragma unroll
    for (int i = 0; i < 4; ++i) block.words[i] = i < 3 ? block.words[i + 1] : next.words[0];
#pragma unroll
    for (int i = 0; i < 3; ++i) next.words[i] = next.words[i + 1];
  }
  return block;
}

template <class Stored, class T>
OPSMITH_DEVICE void fill(const DrawFloats& draw) {
  constexpr int words_each = sizeof(T) / 4;
  const int together = sizeof(Stored) == 2 && !draw.normal ? 8 : 4 / words_each;
  for_each_by_thread(divide_up(draw.dropped + draw.layout.elements, together), [&](int64_t number) {
    const auto put = [&](int within, T standard) {
      const int64_t i = number * together + within - draw.dropped;
      if (!below(i, draw.layout.elements)) return;
      T value = static_cast<T>(draw.location) + static_cast<T>(draw.scale) * standard;
      if (draw.exponentiate) value = variates::exponential(value);
      auto* to = reinterpret_cast<Stored*>(draw.out + (draw.layout.rank == 1
                                                           ? i * draw.layout.byte_strides[0]
                                                           : draw.layout.offset(i)));
      if constexpr (sizeof(Stored) == 2)
        *to = from_float<Stored>(value);
      else
        *to = value;
    };
    const PhiloxBlock block = words_from(draw, draw.first_word + 4 * number);
#pragma unroll
    for (int i = 0; i < 4 / words_each; ++i) {
      const uint32_t* w = block.words + i * int64_t{words_each};
      if (draw.normal) {
        if (i % 2 != 0) continue;
        const auto pair = variates::normal_pair<T>(w);
        put(i, pair.first);
        put(i + 1, pair.second);
      } else if constexpr (sizeof(Stored) == 2) {
        put(2 * i, variates::uniform_of_half(w[0] & 0xffff));
        put(2 * i + 1, variates::uniform_of_half(w[0] >> 16));
      } else if constexpr (sizeof(Stored) == 4) {
        put(i, variates::uniform(w[0]));
      } else {
        put(i, variates::uniform(w[0], w[1] >> 11));
      }
    }
  });
}

}  // namespace

OPSMITH_KERNEL(float32, DrawFloats) { fill<float, float>(arguments); }
OPSMITH_KERNEL(float64, DrawFloats) { fill<double, double>(arguments); }
OPSMITH_KERNEL(float16, DrawFloats) { fill<Float16, float>(arguments); }
OPSMITH_KERNEL(bfloat16, DrawFloats) { fill<BFloat16, float>(arguments); }

}  // namespace opsmith::gpu

#include "simd/target.h"

#include "kernels/attention/attention.h"
#include "kernels/attention/cached_head.h"
#include "kernels/attention/kernels.h"
#include "kernels/attention/rotary.h"
#include "kernels/attention/scores.h"
#include "kernels/attention/seen_scores.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V>
void stream_bytes(const std::byte* from, int64_t bytes, std::byte* to, const std::byte* next) {
  constexpr int vectors = cache_line / (4 * V::lanes());
  int64_t done = 0;
  if (V::lanes() > 1 && bytes >= 4 * cache_line) {
    done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % cache_line);
    __builtin_memcpy(to, from, done);
    // Four places at once, since the hardware prefetches each page on its own.
    const int64_t quarter = (bytes - done) / (4 * cache_line) * cache_line;
    for (int64_t line = done; line < done + quarter; line += cache_line) {
      for (int64_t start = line; next != nullptr && start < line + 4 * quarter; start += quarter)
        __builtin_prefetch(next + start, 0, 2);
      // The places are often a multiple of 4 KiB apart. A load that follows a streaming store at
      // such a distance waits for it, which made this three times as slow on Zen 3.
      [&]<int... i>(std::integer_sequence<int, i...>) OPSMITH_INLINE_LAMBDA {
        const auto at = [&](int number) OPSMITH_INLINE_LAMBDA {
          return line + number / vectors * quarter + number % vectors * 4 * V::lanes();
        };
        [&](auto... loaded) OPSMITH_INLINE_LAMBDA {
          (V::stream(reinterpret_cast<float*>(to + at(i)), V::as_float(loaded)), ...);
        }(V::load_bits(reinterpret_cast<const uint32_t*>(from + at(i)))...);
      }(std::make_integer_sequence<int, 4 * vectors>{});
    }
    done += 4 * quarter;
  }
  __builtin_memcpy(to + done, from + done, bytes - done);
  if (next == nullptr) V::finish_streams();
}

}  // namespace

constinit const AttentionKernels attention_kernels_table{
    .stream_bytes = stream_bytes<Vector>,
    .score = score<Vector>,
    .exponentiate = exponentiate<Vector>,
    .add_values = add_values<Vector>,
    .weigh_scores = weigh_scores<Vector>,
    .scale_rows = scale_rows<Vector>,
    .silu_weights = silu_weights<Vector>,
    .silu_gradients = silu_gradients<Vector>,
    .softmax_gradients = softmax_gradients<Vector>,
    .rotate_row = rotate_row<Vector>,
    .cache_token = cache_token<Vector>,
    .attend_to_part = attend_to_part<Vector>,
    .mix_rows = mix_rows<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET

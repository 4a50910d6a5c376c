#include "simd/target.h"

#include "kernels/attention/attention.h"
#include "kernels/attention/kernels.h"
#include "kernels/attention/rotary.h"
#include "kernels/attention/scores.h"
#include "kernels/attention/seen_scores.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V>
void stream_bytes(const std::byte* from, int64_t bytes, std::byte* to, const std::byte* next) {
  int64_t done = 0;
  if (V::lanes() > 1 && bytes >= 4 * cache_line) {
    done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % cache_line);
    __builtin_memcpy(to, from, done);
    // Four places at once, since the hardware prefetches each page on its own.
    const int64_t quarter = (bytes - done) / (4 * cache_line) * cache_line;
    for (int64_t line = done; line < done + quarter; line += cache_line) {
      for (int64_t start = line; start < line + 4 * quarter; start += quarter) {
        if (next != nullptr) __builtin_prefetch(next + start, 0, 2);
        for (int64_t at = start; at < start + cache_line; at += 4 * V::lanes()) {
          V::stream(reinterpret_cast<float*>(to + at),
                    V::as_float(V::load_bits(reinterpret_cast<const uint32_t*>(from + at))));
        }
      }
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
};

}  // namespace opsmith::OPSMITH_TARGET

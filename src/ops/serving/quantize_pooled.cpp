#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/check.h"
#include "base/rows.h"
#include "base/unaligned.h"
#include "ops/common/contiguous.h"
#include "opsmith/serving.h"
#include "runtime/tasks.h"

namespace opsmith {

void quantize_pooled(const Context& context, ConstView pooled, std::span<const int64_t> widths,
                     View out) {
  const Check check("quantize_pooled");
  check.rank("pooled", pooled, 2);
  check.dtype("pooled", pooled, DType::float32);
  for (const int64_t width : widths)
    check.that(width > 0 && width <= pooled.size(1), "a width is {}, for pooled of shape {}", width,
               pooled.shape());
  const int64_t total = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  check.shape("pooled", pooled, {pooled.size(0), total});
  constexpr int64_t trailer = 2 * sizeof(float);
  check.output("out", out, DType::uint8, {pooled.size(0), total + trailer * std::ssize(widths)});

  const Contiguous input(context, pooled, 1);
  for_each_range(context, pooled.size(0), 32 * total, [&](int64_t first, int64_t last) {
    for (int64_t sample = first; sample < last; ++sample) {
      const auto* values = rows_of(input).at<float>(sample);
      auto* bytes = rows_of(out).at<uint8_t>(sample);
      for (const int64_t width : widths) {
        const auto [low, high] = std::ranges::minmax(std::span(values, width));
        const float factor = 255 / (high - low + 1e-8F);
        for (int64_t i = 0; i < width; ++i) bytes[i] = std::lrint((values[i] - low) * factor);
        write_unaligned(bytes + width, (high - low) / 255);
        write_unaligned(bytes + width + sizeof(float), low);
        values += width;
        bytes += width + trailer;
      }
    }
  });
}

}  // namespace opsmith

#include "ops/conv/quantize_images.h"

#include <algorithm>

#include "ops/formats/dynamic.h"

namespace opsmith::ops::conv {

QuantizedImages add_quantization(Planner& planner, const Array& x) {
  const int64_t images = x.size(0), each = x.elements() / images;
  // Codes of the sign that the microkernels take can be read in place.
  const bool is_signed = integer_kernels(planner.isa()).small_bytes.words == Words::signed_bytes;
  const QuantizedImages quantized{
      planner.temporary(is_signed ? DType::int8 : DType::uint8, x.shape()),
      {.zero_points = planner.temporary(DType::int32, {images}),
       .scales = planner.temporary(DType::float32, {images})}};

  // An image is cut into chunks, so that one image can keep all the workers busy.
  const int64_t chunks = divide_up(workers_for(planner.context(), 4 * x.elements()), images);
  const Place ranges = planner.reserve(8 * images * chunks);
  const FormatKernels* kernels = &format_kernels(planner.isa());
  const auto for_each_chunk = [&](auto body) {
    planner.add_ranges(images * chunks, 4 * each / chunks + 256, 0,
                       [=](const Task& task, int64_t begin, int64_t end) {
                         for (int64_t number = begin; number < end; ++number) {
                           const int64_t first = part_start(each, chunks, number % chunks);
                           body(task.frame, number, number / chunks * each + first,
                                part_start(each, chunks, number % chunks + 1) - first);
                         }
                       });
  };
  const DType dtype = x.dtype();
  const auto values_at = [place = x.place, size = size_of(dtype)](const Frame& frame,
                                                                  int64_t first) {
    return frame.at(place + first * size);
  };
  for_each_chunk([=](const Frame& frame, int64_t number, int64_t first, int64_t count) {
    float low = 0, high = 0;
    kernels->widen_range(values_at(frame, first), dtype, count, low, high);
    frame.at<float>(ranges)[2 * number] = low;
    frame.at<float>(ranges)[2 * number + 1] = high;
  });
  for_each_chunk([=, codes = quantized.codes.place, scales = quantized.meaning.scales.place,
                  zero_points = quantized.meaning.zero_points.place](
                     const Frame& frame, int64_t number, int64_t first, int64_t count) {
    const int64_t image = number / chunks;
    float low = 0, high = 0;
    kernels->widen_range(frame.at<float>(ranges) + 2 * image * chunks, DType::float32, 2 * chunks,
                         low, high);
    const DynamicQuantization chosen = quantization_for(low, high, dtype);
    kernels->encode_bytes(values_at(frame, first), dtype, count, chosen, is_signed ? 0 : 128,
                          frame.at(codes + first));
    if (number % chunks != 0) return;
    frame.at<float>(scales)[image] = chosen.scale;
    frame.at<int32_t>(zero_points)[image] = chosen.zero_point + (is_signed ? 0 : 128);
  });
  return quantized;
}

}  // namespace opsmith::ops::conv

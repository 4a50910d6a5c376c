// Quantizes a table on the CPU and pools its rows on an AMD GPU, with no PyTorch.
//
// opsmith opens the HIP runtime itself. This program links it only to copy memory, so for CUDA,
// write `cuda` in place of `hip` and include cuda_runtime_api.h.

#include <hip/hip_runtime_api.h>
#include <opsmith/gpu.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <vector>

namespace {

void copy(void* to, const void* from, size_t bytes, hipMemcpyKind direction) {
  const hipError_t status = hipMemcpy(to, from, bytes, direction);
  if (status != hipSuccess) throw std::runtime_error(hipGetErrorString(status));
}

template <class T>
std::shared_ptr<T> on_device(const opsmith::gpu::Stream& stream, const std::vector<T>& values) {
  const size_t bytes = values.size() * sizeof(T);
  const auto memory = std::static_pointer_cast<T>(stream.allocate(static_cast<int64_t>(bytes)));
  copy(memory.get(), values.data(), bytes, hipMemcpyHostToDevice);
  return memory;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s PACKS\nPACKS is the folder that holds gfx1011/.\n", argv[0]);
    return 2;
  }
  opsmith::gpu::add_pack_folder(argv[1]);
  const opsmith::gpu::Stream stream(opsmith::gpu::Runtime::hip);
  const opsmith::SerialContext cpu;

  constexpr int64_t rows = 1000;
  constexpr int64_t width = 64;
  constexpr int64_t samples = 3;
  constexpr opsmith::RowType type{opsmith::RowFormat::int8};
  const int64_t row_bytes = opsmith::bytes_per_row(type.format, width);
  std::vector<float> weights(rows * width);
  std::vector<uint8_t> codes(rows * row_bytes);
  opsmith::embedding_initialize(cpu, {weights.data(), {rows, width}}, -1, 1, /*seed=*/1);
  opsmith::quantize_rows(cpu, {weights.data(), {rows, width}}, type,
                         {codes.data(), {rows, row_bytes}});

  const std::vector<int64_t> ids{7, 42, 42, 500, 999};
  const std::vector<int64_t> offsets{0, 2, 3, 5};
  std::vector<float> expected(samples * width), pooled(expected.size());
  std::array tables{opsmith::QuantizedTable{{codes.data(), {rows, row_bytes}}, width, type}};
  opsmith::quantized_embedding_forward(cpu, tables, {ids, offsets},
                                       {expected.data(), {samples, width}});

  // The same call takes a stream in place of the context, and views of the device's memory.
  const auto device_codes = on_device(stream, codes);
  const auto device_ids = on_device(stream, ids), device_offsets = on_device(stream, offsets);
  const auto device_pooled = on_device(stream, pooled);
  tables[0].rows = {device_codes.get(), {rows, row_bytes}};
  const opsmith::EmbeddingBatch batch{.indices = {device_ids.get(), {std::ssize(ids)}},
                                      .offsets = {device_offsets.get(), {samples + 1}}};
  opsmith::quantized_embedding_forward(stream, tables, batch,
                                       {device_pooled.get(), {samples, width}});
  copy(pooled.data(), device_pooled.get(), pooled.size() * sizeof(float), hipMemcpyDeviceToHost);

  const bool agree = std::ranges::equal(pooled, expected,
                                        [](float a, float b) { return std::abs(a - b) < 1e-5F; });
  std::printf("the GPU's sums %s the CPU's\n", agree ? "agree with" : "differ from");
  return agree ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// The GPU kernels under emulation, on buffers that end at an unreadable page.

#include "embedding/properties.h"
#include "gemm/property.h"
#include "gpu/emulation.h"
#include "opsmith/kv_cache.h"

namespace opsmith::test {
namespace {

using GpuKernels = Emulated;

TEST_F(GpuKernels, ForwardMatchesFloat64) {
  check_forward(cuda_, 300);
  check_forward(hip_, 10);
}

TEST_F(GpuKernels, SampleWeightsGradientMatchesFloat64) {
  check_sample_weights_gradient(cuda_, 100);
}

TEST_F(GpuKernels, UpdateMatchesFloat64) {
  check_update(cuda_, 150);
  EXPECT_LE(ask("emulated_allocations"), 1) << "only the deferred faults may stay";
}

TEST_F(GpuKernels, QuantizedLookupsMatchTheCpu) {
  const SerialContext cpu;
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    const Problem problem(random, 8);
    std::vector<Array> rows;
    std::vector<QuantizedTable> tables;
    for (const OwnedTable& table : problem.tables) {
      const RowType type{static_cast<RowFormat>(random.integer(0, 5))};
      const int64_t width = table.weights.size(1);
      rows.emplace_back(DType::uint8,
                        Dims{table.weights.size(0), bytes_per_row(type.format, width)});
      quantize_rows(cpu, table.weights, type, rows.back());
      tables.push_back({rows.back(), width, type});
    }
    const Array out(DType::float32, problem.output_shape), expected = out.clone();
    ASSERT_EQ(quantized_embedding_forward(cuda_, tables, problem.batch(), out, problem.options)
                  .violations,
              quantized_embedding_forward(cpu, tables, problem.batch(), expected, problem.options)
                  .violations);
    ASSERT_TRUE(near(out, expected.values())) << "seed " << seed;
  }
}

TEST_F(GpuKernels, ProductsStayWithinTheErrorBound) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    Random random(seed);
    check_product(random, random.integer(0, 110),
                  [&](const GemmOperands& m, const GemmOptions& options, bool again) {
                    gemm(again ? hip_ : cuda_, m.a, m.b, m.c, m.d, options);
                    wait();
                  });
  }
}

TEST_F(GpuKernels, BlockCopyMatchesTheCpu) {
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const Array keys = random.uniform(random.float_dtype(), {6, random.integer(1, 3000)});
    const Array values = random.uniform(DType::int8, {6, random.integer(1, 300)}, -100, 100);
    const Array expected_keys = keys.clone(), expected_values = values.clone();
    const Array sources(random.index_dtype(), std::vector{4, 3, 0});
    const Array destinations(random.index_dtype(), std::vector{1, 5, 2});
    const Array ends(random.index_dtype(), std::vector{2, 2, 3});
    block_copy(cuda_, keys, values, sources, destinations, ends);
    block_copy(SerialContext(), expected_keys, expected_values, sources, destinations, ends);
    ASSERT_TRUE(keys.same_bits(expected_keys) && values.same_bits(expected_values)) << seed;
  }
}

class KeepingStream final : public gpu::Stream {
 public:
  KeepingStream() : Stream(gpu::Runtime::cuda, 0, nullptr, gpu::Checks::deferred) {}
  std::shared_ptr<void> allocate(int64_t bytes) const override {
    return kept_.emplace_back(Stream::allocate(bytes));
  }

 private:
  mutable std::vector<std::shared_ptr<void>> kept_;
};

TEST_F(GpuKernels, DeferredCallsNeverWait) {
  const KeepingStream stream;
  const Array cache(DType::float32, std::vector{1, 2, 3});
  const std::vector<View> caches{cache};
  const auto copy = [&](const Array& pair) {
    copy_blocks(stream, caches, ConstView(pair.data(), DType::int32, {1, 2}));
  };
  const Array good(DType::int32, std::vector{0, 1}), bad(DType::int32, std::vector{2, 3});
  copy(good);
  const int64_t waits = ask("emulated_waits");
  copy(bad);
  EXPECT_EQ(ask("emulated_waits"), waits);
  EXPECT_REFUSED(gpu::check_deferred(), "copy_blocks: the destination of copy 0 is block 3");
  EXPECT_EQ(cache.values(), (std::vector{1.0, 1.0, 3.0}));
  EXPECT_EQ(gpu::check_deferred().violations, 0);
}

}  // namespace
}  // namespace opsmith::test

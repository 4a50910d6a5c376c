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
  const int64_t before = ask("emulated_allocations");
  check_update(cuda_, 150);
  EXPECT_LE(ask("emulated_allocations"), before + 1) << "only the fault records may stay";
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
  for (int seed = 0; seed < 90 && !HasFailure(); ++seed) {
    Random random(seed);
    const gpu::Stream& stream = *std::array{&cuda_, &older_cuda_, &hip_}[seed % 3];
    check_product(random, random.integer(0, 110),
                  [&](const GemmOperands& m, const GemmOptions& options, bool /*again*/) {
                    gemm(stream, m.a, m.b, m.c, m.d, options);
                    wait();
                  });
  }
}

// Sums of small integers are exact in every type and in any order.
TEST_F(GpuKernels, EachKindOfDeviceMultipliesEveryLayoutExactly) {
  const auto matrix = [](const Array& array, int64_t rows, int64_t columns, bool by_columns) {
    return ConstView(array.data(), array.dtype(), {rows, columns},
                     by_columns ? Dims{1, rows} : Dims{columns, 1});
  };
  int seed = 0;
  for (const gpu::Stream* stream :
       {&cuda_, &older_cuda_, &without_tensor_cores_, &newer_cuda_, &hip_}) {
    for (const int64_t n : {56, 248, 504}) {
      for (int layout = 0; layout < 4; ++layout, ++seed) {
        Random random(seed);
        const DType dtype = std::array{DType::float16, DType::bfloat16, DType::int8}[seed % 3];
        const int64_t m = 120, k = n == 56 ? 720 : 144;
        const Array a(dtype, random.uniform(DType::int8, {m * k}, -9, 9).values());
        const Array b(dtype, random.uniform(DType::int8, {k * n}, -9, 9).values());
        const Array d(dtype == DType::int8 ? DType::int32 : DType::float32, Dims{m, n});
        const Array expected = d.clone();
        const ConstView left = matrix(a, m, k, layout < 2),
                        right = matrix(b, k, n, layout % 2 == 0);
        gemm(*stream, left, right, {}, d);
        wait();
        gemm(SerialContext(), left, right, {}, expected);
        ASSERT_EQ(d.values(), expected.values()) << "seed " << seed;
      }
    }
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

TEST_F(GpuKernels, EachLogHasOnlyTheFaultsOfItsOwnCalls) {
  const Array cache(DType::float32, std::vector{1, 2, 3});
  const std::vector<View> caches{cache};
  const auto copy_to = [&](int destination, int device, gpu::FaultLog& log) {
    const Array pair(DType::int32, std::vector{0, destination});
    copy_blocks({gpu::Runtime::cuda, device, nullptr, log}, caches,
                ConstView(pair.data(), DType::int32, {1, 2}));
  };
  gpu::FaultLog first, second;
  {
    gpu::FaultLog abandoned;
    copy_to(9, 0, abandoned);
  }
  copy_to(1, 0, first);
  copy_to(1, 0, second);
  copy_to(7, 5, second);
  EXPECT_EQ(gpu::check_deferred().violations, 0);
  EXPECT_EQ(first.check().violations, 0);
  EXPECT_REFUSED(second.check(), "the destination of copy 0 is block 7");
  EXPECT_EQ(second.check().violations, 0);
}

/// Like a caching allocator, it needs no help from the driver while a graph is captured.
class PooledStream final : public gpu::Stream {
 public:
  PooledStream() : Stream(gpu::Runtime::cuda) {}
  std::shared_ptr<void> allocate(int64_t bytes) const override {
    return {kept_.emplace_back(DType::int8, Dims{bytes}).data(), [](void*) {}};
  }

 private:
  mutable std::vector<Array> kept_;
};

TEST_F(GpuKernels, ReplaysReadTheirInputsAnewAndRecordTheirFaults) {
  const PooledStream stream;
  const Array table(DType::float32, std::vector{1, 2, 4, 8}), out(DType::float32, Dims{1, 1});
  const Array offsets(DType::int32, std::vector{0, 2});
  Array ids(DType::int32, std::vector{0, 1});
  const std::vector<EmbeddingTable> tables{{View(table.data(), DType::float32, {4, 1})}};
  const std::vector<View> caches{table};
  ask<void>("emulated_begin_capture");
  copy_blocks(stream, caches, ConstView(ids.data(), DType::int32, {1, 2}));
  embedding_forward(stream, tables, {ids, offsets}, out);
  gemm(stream, out, out, {}, View(table.data(), DType::float32, {1, 1}));
  ask<void>("emulated_end_capture");

  const auto replay = [&](int source, int destination) {
    ids.set(0, source);
    ids.set(1, destination);
    ask<void>("emulated_replay");
    wait();
    return table.values();
  };
  EXPECT_EQ(replay(2, 3), (std::vector{64.0, 2.0, 4.0, 4.0}));
  EXPECT_EQ(gpu::check_deferred().violations, 0);
  EXPECT_EQ(replay(1, 4), (std::vector{4.0, 2.0, 4.0, 4.0}));
  EXPECT_EQ(replay(1, 2), (std::vector{16.0, 2.0, 2.0, 4.0}));
  EXPECT_REFUSED(gpu::check_deferred(), "the destination of copy 0 is block 4");
}

// Each of these sends tables or packs an operand, which a replay must do again.
TEST_F(GpuKernels, ReplaysOfCallsWithScratchMemoryEqualNewCalls) {
  const PooledStream stream;
  Random random(0);
  Array matrix = random.uniform(DType::float16, {67, 67}),
        signal = random.uniform(DType::float32, {2, 1031});
  Array ids(DType::int64, std::vector{0, 1, 2}), offsets(DType::int64, std::vector{0, 1, 3});
  const Array product(DType::float32, Dims{67, 67}), pooled(DType::float32, Dims{2, 67});
  const Array gradient(DType::float32, Dims{67, 67}), spectrum(DType::complex64, Dims{2, 516});
  const std::vector<EmbeddingTable> tables{{matrix}}, gradients{{gradient}};
  const auto run = [&] {
    const EmbeddingOptions repairing{.bounds_check = BoundsCheck::ignore};
    gemm(stream, matrix, matrix, {}, product);
    embedding_forward(stream, tables, {ids, offsets}, pooled, repairing);
    gemm(stream, matrix, matrix, {}, gradient);
    embedding_dense_gradient(stream, {{ids, offsets}, pooled}, gradients, repairing);
    fft(stream, {1031}, signal, spectrum);
  };
  ask<void>("emulated_begin_capture");
  run();
  ask<void>("emulated_end_capture");

  for (int turn = 1; turn <= 2; ++turn) {
    matrix.set(turn, turn);
    signal.set(turn, turn);
    ids.set(turn, 40 * turn);
    offsets.set(1, 2 * turn);
    ask<void>("emulated_replay");
    wait();
    const Array replayed[] = {product.clone(), pooled.clone(), gradient.clone(), spectrum.clone()};
    run();
    wait();
    EXPECT_TRUE(replayed[0].same_bits(product) && replayed[1].same_bits(pooled) &&
                replayed[2].same_bits(gradient) && replayed[3].same_bits(spectrum));
  }
}

TEST_F(GpuKernels, TheDefaultAllocatorSaysWhyItCannotBeCaptured) {
  const Array cache(DType::float32, std::vector{1, 2, 3}), pair(DType::int32, std::vector{0, 1});
  const std::vector<View> caches{cache};
  ask<void>("emulated_begin_capture");
  EXPECT_REFUSED(copy_blocks(cuda_, caches, ConstView(pair.data(), DType::int32, {1, 2})),
                 "override Stream::allocate");
  ask<void>("emulated_end_capture");
}

}  // namespace
}  // namespace opsmith::test

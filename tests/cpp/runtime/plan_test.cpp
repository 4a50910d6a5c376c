// Every plan gives the bits of its one-call function, and allocates nothing when it runs.

#include "opsmith/plan.h"

#include <cstring>

#include "gemm/stored.h"
#include "opsmith/conv.h"
#include "opsmith/dense.h"
#include "opsmith/elementwise.h"
#include "opsmith/gemm.h"
#include "opsmith/jagged_attention.h"
#include "opsmith/kv_cache.h"
#include "opsmith/serving.h"
#include "opsmith/simulation.h"
#include "support/allocations.h"
#include "support/images.h"
#include "support/quantized_rows.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Plans);

/// A view with no address, which is all that planning may need.
View layout_of(const View& view) {
  return view.present() ? View(nullptr, view.dtype(), view.shape(), view.strides()) : view;
}
ScaledView layout_of(const Reals& reals) { return {layout_of(reals.array), reals.quantization}; }

/// Runs the plan on five workers and on one, over a workspace of rubbish, and compares each result
/// with what `expected` holds.
void expect_same(const Plan& plan, Isa isa, const Inputs& inputs, const Array& expected) {
  for (const int threads : {5, 1}) {
    const Array out(expected.dtype(), expected.shape());
    const Buffer workspace(plan.workspace_bytes());
    if (workspace.bytes() > 0) std::memset(workspace.data(), 0xff, workspace.bytes());
    const BackwardsContext context(threads, isa);
    EXPECT_EQ(allocations_of([&] { plan.run(context, inputs, {out.data()}, workspace); }), 0);
    ASSERT_TRUE(out.same_bits(expected)) << threads << " threads";
  }
}

Activation any_activation(Random& random) {
  return random.one_in(2) ? Activation::none : static_cast<Activation>(random.integer(1, 6));
}

TEST(Allocations, AreCounted) {
  EXPECT_EQ(allocations_of([] { const Buffer buffer(1); }), 1);
#ifndef __SANITIZE_ADDRESS__
  EXPECT_GT(allocations_of([] { Random(0).integers(9, 9); }), 0);
#endif
}

TEST_P(Plans, OfLinearLayers) {
  const BackwardsContext context(5, GetParam());
  for (int seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto format =
        static_cast<NumberFormat>(seed % (static_cast<int>(NumberFormat::int7) + 1));
    const int64_t m = random.pick({0, 1, 3, 70}), n = random.pick({2, 34, 300});
    const int64_t k = random.pick({5, 96, 700});
    const Stored weights(format, n, k, random.pick({0, 32}), DType::float32,
                         is_integer(format) && random.one_in(2));
    quantize(context, random.uniform(DType::float32, {n, k}), weights.matrix);
    const Array packed = packed_of(context, weights.matrix);
    const Array bias = random.uniform(random.float_dtype(), {n});
    LinearOptions options{.bias = bias,
                          .max = 5,
                          .quantize_input = is_integer(format) && random.one_in(2),
                          .activation = any_activation(random),
                          .gated = random.one_in(4)};
    const PreparedLinear layer(context, packed, options);

    const Array stored = random.uniform(random.float_dtype(), {m, k});
    const View x =
        random.one_in(3) ? View(stored.data(), stored.dtype(), {m, k}, {1, m}) : View(stored);
    const Array out(random.float_dtype(), {m, options.gated ? n / 2 : n});
    const Array residual = random.one_in(2) ? random.uniform(out.dtype(), out.shape()) : Array();
    options.residual = residual;
    linear(context, {x, parse_number_format(name_of(x.dtype()))}, packed, out, options);
    const ConstView planned_x = layout_of(x);
    expect_same(layer.plan(context, planned_x, layout_of(out), layout_of(residual)), GetParam(),
                {x.data(), residual.data()}, out);
  }
}

TEST_P(Plans, OfStaticLinearLayers) {
  const BackwardsContext context(5, GetParam());
  Random random(1);
  for (const int64_t m : {1, 9, 100}) {
    const Stored weights(NumberFormat::int8, 90, 130, 0, DType::float32, false);
    quantize(context, random.uniform(DType::float32, {90, 130}), weights.matrix);
    const Array packed = packed_of(context, weights.matrix);
    const Array bias = random.uniform(DType::float32, {90}), out(DType::int8, {m, 90});
    const Array x = random.uniform(DType::uint8, {m, 130}, 0, 256);
    const StaticQuantization quantization{0.01F, 120, 0.2F, -3};
    linear_static(context, x, packed, bias, out, quantization);
    expect_same(PreparedLinear(context, packed, bias, quantization)
                    .plan(context, ConstView(layout_of(x)), layout_of(out)),
                GetParam(), {x.data()}, out);
  }
}

TEST_P(Plans, OfGemm) {
  const BackwardsContext context(5, GetParam());
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.pick({DType::float32, DType::bfloat16, DType::float64, DType::int8});
    const DType sums = dtype == DType::int8 ? DType::int32 : dtype;
    const int64_t batch = random.pick({1, 1, 6}), m = random.pick({1, 4, 90}),
                  n = random.pick({1, 33, 130}), k = random.pick({0, 20, 400});
    const Array a = random.uniform(dtype, {batch, m, k}, -9, 9);
    const Array stored = random.uniform(dtype, {k, n}, -9, 9);
    const View b = random.one_in(2) ? View(stored.data(), dtype, {k, n}, {1, k}) : View(stored);
    const Array c = random.uniform(sums, {batch, m, n}, -9, 9), d(sums, c.shape());
    const GemmOptions options{.alpha = 2, .beta = random.pick({0.0, 3.0})};
    gemm(context, a, b, c, d, options);
    expect_same(plan_gemm(context, layout_of(a), layout_of(b), layout_of(c), layout_of(d), options),
                GetParam(), {a.data(), b.data(), c.data()}, d);
  }
}

TEST_P(Plans, OfConvolutions) {
  const BackwardsContext context(5, GetParam());
  for (int seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t side = random.pick({1, 3, 3}), stride = random.pick({1, 1, 2});
    const int64_t groups = random.pick({1, 1, 2, 32}), n = 32, k = side * side * 32 / groups;
    const Convolution convolution{
        {{side, side}, {stride, stride}, {1, 1}, {side / 2, side / 2}, {side / 2, side / 2}},
        groups,
        random.one_in(6)};
    const int mode = seed % 3;  // Floats, floats that are quantized first, or codes.
    const Stored weights(mode == 0 ? NumberFormat::float32 : NumberFormat::int8, n, k, 0,
                         DType::float32, false);
    quantize(context, random.uniform(DType::float32, {n, k}), weights.matrix);
    const Array packed = packed_of(context, weights.matrix);
    const Array bias = random.uniform(DType::float32, {n});
    const Reals image(random, mode == 2 ? DType::int8 : DType::float32, {2, 16, 15, 32});
    const View x = random.one_in(3) ? View(image.array.data(), image.array.dtype(),
                                           image.array.shape(), {16 * 15 * 32, 15, 1, 16 * 15})
                                    : View(image.array);
    const Array out(x.dtype(), convolution_shape(x.shape(), n, convolution));
    if (mode == 2) {
      const StaticQuantization quantization{0.03F, 5, 0.4F, -3};
      convolve_static(context, x, packed, bias, out, convolution, quantization);
      expect_same(PreparedConvolution(context, packed, bias, convolution, quantization)
                      .plan(context, layout_of(x), layout_of(out)),
                  GetParam(), {x.data()}, out);
      continue;
    }
    ConvolutionOptions options{
        .bias = bias, .quantize_input = mode == 1, .activation = any_activation(random)};
    const PreparedConvolution layer(context, packed, convolution, options);
    const Array residual = random.one_in(2) ? random.uniform(out.dtype(), out.shape()) : Array();
    options.residual = residual;
    convolve(context, x, packed, out, convolution, options);
    expect_same(layer.plan(context, layout_of(x), layout_of(out), layout_of(residual)), GetParam(),
                {x.data(), residual.data()}, out);
  }
}

TEST_P(Plans, OfPoolingAndResizing) {
  const BackwardsContext context(5, GetParam());
  for (int seed = 0; seed < 10; ++seed) {
    Random random(seed);
    const PoolOptions pooling{{{3, 3}, {2, 2}, {1, 1}, {1, 1}, {1, 1}}};
    const Reals x(random, any_real_dtype(random), {2, 30, 31, random.pick({3, 70})});
    const Reals out(random, x.array.dtype(), pooling_shape(x.array.shape(), pooling));
    const Inputs inputs{x.array.data()};
    max_pool(context, x.view(), out.view(), pooling);
    expect_same(plan_max_pool(context, layout_of(x), layout_of(out), pooling), GetParam(), inputs,
                out.array);
    average_pool(context, x.view(), out.view(), pooling);
    expect_same(plan_average_pool(context, layout_of(x), layout_of(out), pooling), GetParam(),
                inputs, out.array);
    resize_bilinear(context, x.view(), out.view());
    expect_same(plan_resize_bilinear(context, layout_of(x), layout_of(out)), GetParam(), inputs,
                out.array);
  }
}

TEST_P(Plans, OfElementwiseOperators) {
  const BackwardsContext context(5, GetParam());
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = any_real_dtype(random);
    const int64_t rows = random.pick({3, 300}), columns = random.pick({5, 700});
    const Reals a(random, dtype, {rows, columns}), b(random, dtype, {columns}),
        out(random, dtype, {rows, columns});
    const Dims strides = random.one_in(2) ? Dims{1, rows} : a.array.strides();
    const ScaledView x{View(a.array.data(), dtype, a.array.shape(), strides), a.quantization};
    const ScaledView planned{layout_of(x), a.quantization};
    const auto expect = [&](const Plan& plan, const Reals& result) {
      expect_same(plan, GetParam(), {x.data(), b.array.data(), b.array.data()}, result.array);
    };
    unary(context, Unary::silu, x, out.view());
    expect(plan_unary(context, Unary::silu, planned, layout_of(out)), out);
    binary(context, Binary::mul, x, b.view(), out.view());
    expect(plan_binary(context, Binary::mul, planned, layout_of(b), layout_of(out)), out);
    multiply_add(context, x, b.view(), b.view(), out.view());
    expect(plan_multiply_add(context, planned, layout_of(b), layout_of(b), layout_of(out)), out);
    copy(context, x, out.array);
    expect(plan_copy(context, planned, layout_of(out.array)), out);
    const Reals converted(random, any_real_dtype(random), a.array.shape());
    convert(context, x, converted.view());
    expect(plan_convert(context, planned, layout_of(converted)), converted);

    const int axis = seed % 2;
    softmax(context, x, out.view(), axis);
    expect(plan_softmax(context, planned, layout_of(out), axis), out);
    const Reals mean(random, dtype, axis == 0 ? Dims{1, columns} : Dims{rows, 1});
    reduce(context, Reduction::mean, x, mean.view());
    expect(plan_reduce(context, Reduction::mean, planned, layout_of(mean)), mean);
  }
}

TEST_P(Plans, OfAttentionServeAnyLengths) {
  const BackwardsContext context(5, GetParam());
  Random random(2);
  const Array keys = random.uniform(DType::float16, {90, 16, 2, 32}),
              values = random.uniform(DType::float16, keys.shape());
  const Array query = random.uniform(DType::float16, {3, 8, 32}), out(DType::float16, {3, 8, 32});
  const Array tables = random.uniform(DType::int32, {3, 70}, 0, 90), lengths(DType::int64, Dims{3});
  const Plan plan =
      plan_paged_attention(context, layout_of(query), layout_of(keys), layout_of(values),
                           layout_of(tables), layout_of(lengths), layout_of(out));
  const Inputs inputs{query.data(), keys.data(), values.data(), tables.data(), lengths.data()};
  for (int trial = 0; trial < 6; ++trial) {
    for (int i = 0; i < 3; ++i) lengths.set(i, random.pick({1, 40, 700, 70 * 16}));
    paged_attention(context, query, keys, values, tables, lengths, out);
    expect_same(plan, GetParam(), inputs, out);
  }
  tables.set(0, 90);
  const Buffer workspace(plan.workspace_bytes());
  EXPECT_REFUSED(plan.run(context, inputs, {out.data()}, workspace), "90");
}

TEST_P(Plans, OfJaggedAttentionServeAnyOffsets) {
  const BackwardsContext context(5, GetParam());
  Random random(3);
  const Dims shape{300, 2, 24};
  const Array q = random.uniform(DType::float32, shape), k = random.uniform(DType::float32, shape),
              v = random.uniform(DType::float32, shape), out(DType::float32, shape),
              offsets(DType::int32, Dims{4}), targets(DType::int64, std::vector{0, 1, 0});
  const JaggedSequences given{q, k, v, offsets};
  const JaggedSequences planned{layout_of(q), layout_of(k), layout_of(v), layout_of(offsets)};
  const HstuOptions options{.max_seq_len = 300, .alpha = 0.2F, .num_targets = targets};
  const Plan softmax = plan_jagged_attention(context, planned, layout_of(out), {.causal = true});
  const Plan hstu = plan_hstu_attention(context, planned, layout_of(out), options);
  for (const auto& ends : {std::array{0, 100, 200, 300}, {0, 0, 299, 300}, {0, 1, 300, 300}}) {
    for (int i = 0; i < 4; ++i) offsets.set(i, ends[i]);
    jagged_attention(context, given, out, {}, {.causal = true});
    expect_same(softmax, GetParam(), {q.data(), k.data(), v.data(), offsets.data()}, out);
    hstu_attention(context, given, out, options);
    expect_same(hstu, GetParam(), {q.data(), k.data(), v.data(), offsets.data(), targets.data()},
                out);
  }
}

TEST_P(Plans, OfDotInteraction) {
  const BackwardsContext context(5, GetParam());
  Random random(4);
  const Array dense = random.uniform(DType::float32, {200, 24}),
              sparse = random.uniform(DType::float32, {200, 5, 24}), out(DType::float32, {200, 39});
  dot_interaction(context, {dense, sparse}, out);
  expect_same(plan_dot_interaction(context, {layout_of(dense), layout_of(sparse)}, layout_of(out)),
              GetParam(), {dense.data(), sparse.data()}, out);
}

TEST_P(Plans, OfCacheWrites) {
  Random random(3);
  const Array keys = random.uniform(DType::float32, {4, 2, 8}),
              slots(DType::int32, std::vector{9, -1, 0, 3});
  const Array expected = random.uniform(DType::float32, {3, 4, 2, 8}), unused = expected.clone();
  const Array key_cache = expected.clone(), value_cache = expected.clone();
  write_kv_cache(context_, keys, keys, expected, unused, slots);
  const Plan plan =
      plan_write_kv_cache(context_, layout_of(keys), layout_of(keys), layout_of(key_cache),
                          layout_of(value_cache), layout_of(slots));
  const Buffer workspace(plan.workspace_bytes());
  EXPECT_EQ(allocations_of([&] {
              plan.run(SerialContext(GetParam()), {keys.data(), keys.data(), slots.data()},
                       {key_cache.data(), value_cache.data()}, workspace);
            }),
            0);
  EXPECT_TRUE(key_cache.same_bits(expected) && value_cache.same_bits(expected));
}

/// Two features of 300 bags, with up to `longest` ids each.
struct Bags {
  Bags(Random& random, int64_t longest)
      : offsets(DType::int32, offsets_of(random.integers(600, longest))),
        ids(DType::int64, random.integers(static_cast<int64_t>(offsets.get(600)), 49)) {}
  Array offsets, ids;
};

TEST_P(Plans, OfLookupsServeAnyShorterBags) {
  const BackwardsContext context(5, GetParam());
  for (int seed = 0; seed < 8; ++seed) {
    Random random(seed);
    const EmbeddingOptions options{.pooling = random.pick({Pooling::sum, Pooling::mean})};
    const Array weights = random.uniform(random.float_dtype(), {50, 72});
    const std::vector<EmbeddingTable> tables(2, {weights});
    const RowType type = random_row_type(random);
    const Array rows(DType::uint8, {50, bytes_per_row(type.format, 72)});
    quantize_rows(context, weights, type, rows);
    const std::vector<QuantizedTable> quantized(2, {rows, 72, type});

    const Bags longest(random, 40);
    const Array out(DType::float32, {300, 144});
    const EmbeddingBatch planned{layout_of(longest.ids), layout_of(longest.offsets)};
    const Plan plan = plan_embedding_forward(context, tables, planned, layout_of(out), options);
    const Plan quantized_plan =
        plan_quantized_embedding_forward(context, quantized, planned, layout_of(out), options);
    for (const Bags& bags : {longest, Bags(random, 3)}) {
      const Inputs inputs{bags.ids.data(), bags.offsets.data()};
      embedding_forward(context, tables, {bags.ids, bags.offsets}, out, options);
      expect_same(plan, GetParam(), inputs, out);
      quantized_embedding_forward(context, quantized, {bags.ids, bags.offsets}, out, options);
      expect_same(quantized_plan, GetParam(), inputs, out);
    }
    longest.ids.set(7, 50);
    const Buffer workspace(std::max(plan.workspace_bytes(), quantized_plan.workspace_bytes()));
    for (const Plan& each : {plan, quantized_plan}) {
      EXPECT_REFUSED(
          each.run(context, {longest.ids.data(), longest.offsets.data()}, {out.data()}, workspace),
          "50");
    }
  }
}

// The arrays end at an unreadable page, long before the planned number of ids.
TEST_P(Plans, OfLookupsReadOnlyTheIdsOfTheirRun) {
  const Array weights(DType::float32, std::vector{1, 2, 3}), out(DType::float32, Dims{2, 1});
  const EmbeddingTable table{{weights.as<float>(), {3, 1}}};
  const Array ids(DType::int32, std::vector{2, 9, 1}),
      scales(DType::float32, std::vector{10, 9, 100});
  const Array offsets(DType::int64, std::vector{0, 1, 2});
  const Plan plan = plan_embedding_forward(
      context_, {&table, 1},
      {{nullptr, DType::int32, {5000}, {2}}, offsets, {nullptr, DType::float32, {5000}, {2}}}, out);
  const Buffer workspace(plan.workspace_bytes());
  plan.run(context_, {ids.data(), offsets.data(), scales.data()}, {out.data()}, workspace);
  EXPECT_EQ(out.values(), (std::vector{30.0, 200.0}));
  EXPECT_REFUSED(plan.run(context_, {ids.data(), offsets.data()}, {out.data()}, workspace),
                 "per_sample_weights is null");
  const Array empty_bags(DType::int64, std::vector{0, 0, 0});
  plan.run(context_, {nullptr, empty_bags.data()}, {out.data()}, workspace);
  EXPECT_EQ(out.values(), (std::vector{0.0, 0.0}));
}

TEST(Plan, RefusesNegativeSizesAndMissingConstants) {
  const SerialContext context;
  const Array weights = Random(0).uniform(DType::float32, {8, 8}),
              packed = packed_of(context, {weights});
  const View unknown(nullptr, DType::float32, {-1, 8}),
      image(nullptr, DType::float32, {-1, 2, 2, 8});
  EXPECT_REFUSED(PreparedLinear(context, packed).plan(context, ConstView(unknown), unknown),
                 "negative");
  EXPECT_REFUSED(plan_gemm(context, unknown, weights, {}, unknown), "negative");
  EXPECT_REFUSED(plan_unary(context, Unary::abs, unknown, unknown), "negative");
  EXPECT_REFUSED(PreparedConvolution(context, packed, {}).plan(context, image, image), "negative");
  EXPECT_REFUSED(PreparedLinear(context, packed, {.bias = {nullptr, DType::float32, {8}}}),
                 "bias is null");
  EXPECT_REFUSED(linear(context, {layout_of(weights)}, packed, weights), "address is null");
  const EmbeddingTable table{layout_of(weights)};
  const ConstView ids(nullptr, DType::int64, {9});
  EXPECT_REFUSED(plan_embedding_forward(context, {&table, 1}, {ids, ids}, weights), "is null");
  const Array rows(DType::uint8, {8, bytes_per_row(RowType{}.format, 8)});
  const QuantizedTable no_rows{layout_of(rows), 8}, no_remapping{rows, 8, {}, ids};
  EXPECT_REFUSED(plan_quantized_embedding_forward(context, {&no_rows, 1}, {ids, ids}, weights),
                 "a table is null");
  EXPECT_REFUSED(plan_quantized_embedding_forward(context, {&no_remapping, 1}, {ids, ids}, weights),
                 "a remapping is null");
}

TEST_P(Plans, RunTogetherAsTheyDoApart) {
  Random random(4);
  const Array weights = random.uniform(DType::float32, {200, 200}, -0.1, 0.1);
  const Array packed = packed_of(context_, {weights}),
              x = random.uniform(DType::float32, {150, 200});
  const Array hidden(DType::float32, x.shape()), out(DType::float32, x.shape());
  const OpenMpContext crowded(7, GetParam());
  const Plan layer = PreparedLinear(crowded, packed, {.activation = Activation::gelu})
                         .plan(crowded, ConstView(x), x);
  const Plan soft = plan_softmax(crowded, ConstView(x), View(x), 0);
  std::vector<PlannedCall> calls;
  for (int i = 0; i < 4; ++i) {
    calls.push_back({layer, {i == 0 ? x.data() : out.data()}, {hidden.data()}});
    calls.push_back({soft, {hidden.data()}, {out.data()}});
  }
  const Buffer workspace(workspace_bytes(calls));
  for (const PlannedCall& call : calls)
    call.plan.run(context_, call.inputs, call.outputs, workspace);
  const Array expected = out.clone();
  const auto expect = [&](const Context& context) {
    std::memset(out.data(), 0, out.bytes());
    run_together(context, calls, workspace);
    EXPECT_TRUE(out.same_bits(expected));
  };
  expect(crowded);
  expect(SimulatedContext(7, GetParam()));
  const BackwardsContext one_at_a_time(7, GetParam());
  expect(one_at_a_time);
  EXPECT_EQ(allocations_of([&] { run_together(one_at_a_time, calls, workspace); }), 0);
}

TEST(Plan, RefusesWhatARunLacks) {
  const SerialContext context;
  const Array x(DType::float32, Dims{40, 50}), out(DType::float32, x.shape());
  const View transposed(x.data(), x.dtype(), x.shape(), {1, 40});
  const Plan plan = plan_unary(context, Unary::abs, transposed, View(out));
  const Buffer memory(plan.workspace_bytes() + 64);
  const std::span<std::byte> workspace = memory;
  EXPECT_REFUSED(plan.run(context, {}, {out.data()}, workspace), "unary: the plan needs input 0");
  EXPECT_REFUSED(plan.run(context, {x.data()}, {}, workspace), "needs output 0");
  EXPECT_REFUSED(plan.run(context, {x.data()}, {out.data()}, workspace.first(8)), "has 8 bytes");
  EXPECT_REFUSED(plan.run(context, {x.data()}, {out.data()}, workspace.subspan(4)), "aligned");
}

}  // namespace
}  // namespace opsmith::test

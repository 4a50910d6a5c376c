#include <filesystem>
#include <numeric>

#include "opsmith/pruning.h"
#include "opsmith/row_cache.h"
#include "opsmith/store.h"
#include "support/quantized_rows.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Serving);

struct Problem {
  Problem(Random& random, const Context& context, int64_t size)
      : samples(size > 100 ? size / 40 : size) {
    options.pooling = random.pick({Pooling::sum, Pooling::mean, Pooling::none});
    int64_t width = random.integer(1, random.pick<int64_t>({20, 280}));
    std::vector<int64_t> all_ids, lengths;
    for (const std::string_view name : {"a", "b", "c"}) {
      if (options.pooling != Pooling::none)
        width = random.integer(1, random.pick<int64_t>({20, 280}));
      const RowType type = random_row_type(random);
      const int64_t rows = random.integer(1, 12);
      const Array& bytes =
          arrays.emplace_back(DType::uint8, Dims{rows, bytes_per_row(type.format, width)});
      quantize_rows(context, random.uniform(DType::float32, {rows, width}), type, bytes);
      tables.push_back({.rows = bytes, .width = width, .type = type, .name = name});
      std::vector<int64_t>& row_of_id = rows_of_ids.emplace_back(rows);
      std::iota(row_of_id.begin(), row_of_id.end(), 0);
      if (random.one_in(3)) {
        row_of_id = random.integers(20, rows);
        for (int64_t& row : row_of_id) --row;
        tables.back().remapping = arrays.emplace_back(random.index_dtype(), row_of_id);
      }
      for (const int64_t length : random.integers(samples, 3)) {
        lengths.push_back(length);
        for (const int64_t id : random.integers(length, std::ssize(row_of_id)))
          all_ids.push_back(id - 1);
      }
    }
    ids = {random.index_dtype(), all_ids};
    offsets = {random.index_dtype(), offsets_of(lengths)};
    if (options.pooling != Pooling::none && random.one_in(2))
      scales = random.uniform(DType::float32, ids.shape());
  }

  EmbeddingBatch batch() const { return {ids, offsets, scales}; }

  std::vector<double> plain_lookup(const Dims& shape) const {
    std::vector<double> out(shape.product());
    int64_t first_column = 0;
    for (int64_t t = 0; t < 3; first_column += tables[t++].width) {
      for (int64_t sample = 0; sample < samples; ++sample) {
        const auto begin = static_cast<int64_t>(offsets.get(t * samples + sample));
        const auto end = static_cast<int64_t>(offsets.get(t * samples + sample + 1));
        for (int64_t i = begin; i < end; ++i) {
          const int64_t row =
              ids.get(i) < 0 ? -1 : rows_of_ids[t][static_cast<int64_t>(ids.get(i))];
          const double scale =
              (scales.present() ? scales.get(i) : 1) /
              static_cast<double>(options.pooling == Pooling::mean ? end - begin : 1);
          double* sums = &out[options.pooling == Pooling::none ? i * shape[1]
                                                               : sample * shape[1] + first_column];
          for (int64_t d = 0; d < tables[t].width && row >= 0; ++d) {
            sums[d] += scale * decoded(tables[t].rows.as<uint8_t>() + row * tables[t].rows.size(1),
                                       tables[t].type, d);
          }
        }
      }
    }
    return out;
  }

  int64_t samples;
  std::vector<Array> arrays;
  std::vector<std::vector<int64_t>> rows_of_ids;
  std::vector<QuantizedTable> tables;
  EmbeddingOptions options;
  Array ids, offsets, scales;
};

TEST_P(Serving, LookupsMatchFloat64InMemoryAndFromAFile) {
  const std::string path = ::testing::TempDir() + std::to_string(std::random_device()());
  for_each_trial(GetParam(), [&](Random& random, const Context& context, int64_t size) {
    const Problem problem(random, context, size);
    const Array out(random.float_dtype(), quantized_embedding_output_shape(
                                              problem.tables, problem.batch(), problem.options));
    const Array again = out.clone();
    quantized_embedding_forward(context, problem.tables, problem.batch(), out, problem.options);
    const auto expected = problem.plain_lookup(out.shape());
    for (int64_t i = 0; i < out.elements(); ++i) {
      ASSERT_NEAR(out.get(i), expected[i],
                  1e-6 + unit_roundoff(out.dtype()) * std::abs(expected[i]))
          << i;
    }
    if (size < 100 && !random.one_in(5)) return;

    save_embeddings(path, problem.tables, problem.options);
    const DiskEmbeddings on_disk(path, random.pick({0, 3000, 1 << 20}));
    for (int pass = 0; pass < 2; ++pass) {
      on_disk.forward(context, problem.batch(), again);
      ASSERT_TRUE(again.same_bits(out));
    }
    const MappedEmbeddings mapped(path);
    quantized_embedding_forward(SerialContext(context.isa()), mapped.tables(), problem.batch(),
                                again, mapped.options());
    ASSERT_TRUE(again.same_bits(out));
  });
  std::filesystem::remove(path);
}

TEST_P(Serving, AnOutputLargerThanTheCacheIsWholeWhenTheCallReturns) {
  constexpr int64_t count = 50'000;
  constexpr int64_t width = 48;
  Random random(1);
  const Array bytes(DType::uint8, Dims{7, width + 4}), values(DType::float32, Dims{7, width});
  quantize_rows(context_, random.uniform(DType::float32, values.shape()), {}, bytes);
  dequantize_rows(context_, bytes, {}, values);
  const std::vector<int64_t> ids = random.integers(count, 6), offsets{0, count};
  const Array out(DType::float32, Dims{count, width});
  quantized_embedding_forward(context_, std::array{QuantizedTable{bytes, width}}, {ids, offsets},
                              out, {Pooling::none});
  for (int64_t i = 0; i < count; ++i) {
    ASSERT_TRUE(std::equal(out.as<float>() + i * width, out.as<float>() + (i + 1) * width,
                           values.as<float>() + ids[i] * width));
  }
}

TEST(Updates, NewRowsMayBeTheTablesOwn) {
  for_each_trial(Isa::scalar, [](Random& random, const Context& context, int64_t size) {
    const int64_t count = size + 1;
    const Array bytes = random.uniform(DType::uint8, {count + 1, 5}, 0, 255);
    auto* data = bytes.as<uint8_t>();
    const QuantizedTable table{View(data + 5, {count, 5}), 1};
    const ConstView one_row_earlier(data, {count, 5});
    const std::vector<int64_t> ids = random.integers(count, count - 1);

    std::vector<uint8_t> expected(data, data + bytes.elements());
    for (int64_t i = 0; i < count; ++i) std::copy_n(data + 5 * i, 5, &expected[5 * (ids[i] + 1)]);
    quantized_embedding_update(context, table, ids, one_row_earlier);
    ASSERT_TRUE(std::equal(expected.begin(), expected.end(), data));

    quantized_embedding_assign(context, table, one_row_earlier);
    ASSERT_TRUE(std::equal(expected.begin(), expected.end() - 5, data + 5));
  });
}

TEST(Pruning, AHashTableAgreesWithAnArray) {
  for_each_trial(Isa::scalar, [](Random& random, const Context& context, int64_t size) {
    const int64_t count = size + 1;
    auto rows = random.integers(2 * count, 9);
    std::vector<int64_t> every_id(2 * count);
    for (int64_t i = 0; i < 2 * count; ++i) every_id[i] = i % count, --rows[i];
    const DType dtype = random.index_dtype();
    const Array remappings(random.index_dtype(), rows),
        starts(DType::int64, std::vector<int64_t>{0, count, 2 * count});
    const Array slots(random.index_dtype(), Dims{4 * count, 2}),
        slot_starts(DType::int32, std::vector<int64_t>{0, 2 * count, 4 * count});
    pruned_hashmap_insert(context, Array(dtype, every_id), remappings, starts, slots, slot_starts);

    const Array ids(dtype, random.integers(2 * count, size)), out(dtype, ids.shape());
    std::vector<double> expected;
    for (int64_t i = 0; i < 2 * count; ++i)
      expected.push_back(remappings.get(i / count * count + static_cast<int64_t>(ids.get(i))));
    pruned_hashmap_lookup(context, ids, starts, slots, slot_starts, out);
    ASSERT_HOLDS(out, expected);
    const Array from_array(dtype, ids.shape());
    pruned_array_lookup(context, ids, starts, remappings, starts, from_array);
    ASSERT_HOLDS(from_array, expected);
  });
}

TEST(RowCaches, UseCountsSaturate) {
  const Array bytes(DType::uint8, Dims{2, 5}), features(DType::int32, std::vector{0, 0});
  const std::array tables{QuantizedTable{bytes, 1}};
  const std::array<int64_t, 2> first_rows{0, 2};
  const Array residents(DType::int64, Dims{1, 2}), rows(DType::uint8, Dims{2, 5});
  std::vector<int64_t> uses{INT64_MAX, INT64_MIN, 0};
  lfu_cache_populate(SerialContext(), {tables, first_rows, 2, features},
                     Array(DType::int64, std::vector{0, 0, 1}), {residents, rows}, View(uses));
  EXPECT_EQ(uses, (std::vector<int64_t>{INT64_MAX, 1, 0}));
}

TEST(RowCaches, EveryHitHoldsItsRow) {
  for_each_trial(Isa::scalar, [](Random& random, const Context& context, int64_t size) {
    const int64_t total = size + 1;
    const int64_t policy = random.integer(0, 2);
    const Dims shape{size / 20 + 1, policy == 2 ? 1 : random.pick({3, 8})};
    const auto filled = [](DType dtype, const Dims& dims) {
      return Random(0).uniform(dtype, dims, 0, 0);
    };
    const Array bytes = random.uniform(DType::uint8, {total, 5}, 0, 255),
                features = filled(DType::int32, {total});
    const std::array tables{QuantizedTable{bytes, 1}};
    const std::array<int64_t, 2> first_rows{0, total};
    const Array residents(DType::int64, shape), rows(DType::uint8, Dims{shape.product(), 5});
    const Array used = filled(DType::int64, policy == 1 ? Dims{total + 1} : shape),
                missed = filled(DType::int64, shape);
    for (int64_t time = 1; time <= 3; ++time) {
      const Array indices(random.index_dtype(), random.integers(size, total)),
          locations(DType::int32, indices.shape());
      const CacheSource source{tables, first_rows, total, features};
      if (policy == 0) lru_cache_populate(context, source, indices, time, {residents, rows}, used);
      if (policy == 1) lfu_cache_populate(context, source, indices, {residents, rows}, used);
      if (policy == 2)
        direct_mapped_cache_populate(context, source, indices, time, {residents, rows}, used,
                                     missed);
      cache_lookup(context, indices, residents, total, locations);
      int64_t hits = 0;
      for (int64_t i = 0; i < size; ++i) {
        if (locations.get(i) < 0) continue;
        const uint8_t* copy = rows.as<uint8_t>() + 5 * static_cast<int64_t>(locations.get(i));
        ASSERT_TRUE(std::equal(copy, copy + 5,
                               bytes.as<uint8_t>() + 5 * static_cast<int64_t>(indices.get(i))));
        ++hits;
      }
      ASSERT_GE(hits, size / 40);
    }
  });
}

}  // namespace
}  // namespace opsmith::test

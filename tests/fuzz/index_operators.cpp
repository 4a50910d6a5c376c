// Every operator that takes indices, for libFuzzer. A call may throw opsmith::Error, and must do
// nothing else that a sanitizer objects to.

#include "arguments.h"
#include "opsmith/collision_hash.h"
#include "opsmith/conv.h"
#include "opsmith/dynamic_embedding.h"
#include "opsmith/error.h"
#include "opsmith/jagged.h"
#include "opsmith/jagged_attention.h"
#include "opsmith/kv_cache.h"
#include "opsmith/linear.h"
#include "opsmith/pruning.h"
#include "opsmith/row_cache.h"
#include "opsmith/serving.h"
#include "opsmith/sparse.h"

namespace opsmith::fuzz {
namespace {

/// Sizes, and the batch of bags that most calls share.
struct Case : Arguments {
  using Arguments::Arguments;

  int call = static_cast<int>(below(index_calls()));
  SerialContext context{available_isas()[below(std::ssize(available_isas()))]};
  int64_t features = 1 + below(3), samples = below(4), count = samples == 0 ? 0 : below(20);
  int64_t rows = 1 + below(9), width = 1 + below(20), bags = features * samples;
  View indices = ids({count}, rows), starts = offsets(bags, count);
  std::vector<int64_t> batch_sizes;

  View like_indices() { return array(indices.dtype(), {count}); }
  EmbeddingBatch batch() {
    for (int64_t f = below(2) * features; f > 0; --f) batch_sizes.push_back(about(samples));
    return {indices, starts, below(2) == 0 ? View() : floats({count}), batch_sizes};
  }
  EmbeddingOptions options() {
    return {.pooling = static_cast<Pooling>(below(3)),
            .bounds_check = static_cast<BoundsCheck>(below(3))};
  }
  View output(const Dims& shape) {
    if (shape.product() > 1 << 16) throw Error("a large output would only slow the search");
    return floats(shape);
  }
  std::vector<QuantizedTable> quantized_tables() {
    std::vector<QuantizedTable> tables;
    while (std::ssize(tables) < features) {
      const auto format = static_cast<RowFormat>(below(6));
      tables.push_back({array(DType::uint8, {rows, bytes_per_row(format, width)}),
                        width,
                        {format},
                        below(2) == 0 ? View() : ids({rows}, rows),
                        true});
    }
    return tables;
  }
  std::vector<uint8_t> packed_weights(int64_t count_of_rows) {
    const ConstScaledMatrix weights{array(DType::uint8, {count_of_rows, width}),
                                    NumberFormat::int8};
    std::vector<uint8_t> packed(packed_weights_bytes(context.isa(), weights));
    pack_weights(context, weights, packed);
    return packed;
  }
  View cache() { return floats({2 * rows, 4, 1, width}); }
};

void train(Case& c) {
  std::vector<EmbeddingTable> tables;
  while (std::ssize(tables) < c.features)
    tables.push_back({c.floats({c.rows, c.width}), c.floats({c.rows})});
  const EmbeddingBatch batch = c.batch();
  const EmbeddingOptions options = c.options();
  const View out = c.output(embedding_output_shape(tables, batch, options));
  const BatchGradient gradient{batch, out};
  switch (c.below(4)) {
    case 0:
      embedding_forward(c.context, tables, batch, out, options);
      return;
    case 1:
      return embedding_update(c.context, {&gradient, 1}, tables,
                              {.kind = OptimizerKind::rowwise_adagrad}, options);
    case 2:
      return embedding_dense_gradient(c.context, gradient, tables, options);
    default:
      embedding_sample_weights_gradient(c.context, tables, gradient, c.floats({c.count}), options);
  }
}

void serve(Case& c) {
  const auto tables = c.quantized_tables();
  const EmbeddingBatch batch = c.batch();
  const EmbeddingOptions options = c.options();
  CachedRows cache;
  if (c.below(2) == 0) {
    cache = {c.array(DType::uint8, {3, 96}),
             c.integers(DType::int32, {c.count}, [&](int64_t) { return c.below(4) - 1; })};
  }
  quantized_embedding_forward(c.context, tables, batch,
                              c.output(quantized_embedding_output_shape(tables, batch, options)),
                              options, cache);
}

void unpack(Case& c) {
  const int64_t table_bytes = c.rows * 4 * c.width;
  const PackedTables packed{
      c.array(DType::uint8, {c.features * table_bytes}),
      c.array(DType::uint8, {0}),
      c.integers(DType::int64, {c.features}, [&](int64_t f) { return f * table_bytes; }),
      c.array(DType::uint8, {c.features}),
      c.integers(DType::int32, {c.features + 1}, [&](int64_t f) { return f * c.width; }),
      c.about(1)};
  const auto tables =
      unpack_tables(packed, c.integers(DType::int32, {c.features}, [](int64_t) { return 3; }));
  emb_inplace_update(c.context,
                     {c.array(DType::uint8, {table_bytes}), c.ids({c.count}, c.features), c.indices,
                      c.ids({c.count}, 4 * c.width)},
                     tables);
}

void populate(Case& c) {
  const auto tables = c.quantized_tables();
  const int64_t total = c.features * c.rows, policy = c.below(3), ways = policy == 2 ? 1 : 2;
  const CacheSource source{
      tables, c.steps(c.features + 1, c.rows), c.about(total),
      c.integers(c.index_type(), {total}, [&](int64_t row) { return row / c.rows; })};
  const auto by_way = [&](int64_t value) {
    return c.integers(DType::int64, {2, ways}, [=](int64_t) { return value; });
  };
  const RowCache cache{by_way(-1), c.array(DType::uint8, {2 * ways, 96}),
                       c.integers(DType::int32, {6}, [](int64_t) { return 0; })};
  const View linear = c.ids({c.count}, total + 1);
  if (policy == 0) lru_cache_populate(c.context, source, linear, c.about(1), cache, by_way(0));
  if (policy == 1) {
    lfu_cache_populate(c.context, source, linear, cache,
                       c.integers(DType::int64, {total + 1}, [](int64_t) { return 0; }));
  }
  if (policy == 2)
    direct_mapped_cache_populate(c.context, source, linear, c.about(1), cache, by_way(0),
                                 by_way(0));
  cache_lookup(c.context, linear, cache.residents, total, c.array(DType::int32, {c.count}),
               cache.statistics);
}

void hash(Case& c) {
  const View slots =
      c.integers(c.index_type(), {c.features * c.rows, 2}, [](int64_t) { return -1; });
  const View parts = c.steps(c.features + 1, c.rows);
  if (c.below(2) == 0)
    pruned_hashmap_insert(c.context, c.indices, c.ids({c.count}, 9), c.starts, slots, parts);
  pruned_hashmap_lookup(c.context, c.indices, c.starts, slots, parts, c.like_indices());
}

void permute(Case& c) {
  const View order = c.ids({c.samples}, c.bags), lengths = c.lengths(c.bags, c.count);
  const SegmentPermutation permutation(c.context, order, lengths, c.count);
  const View values = c.floats({c.count}), moved = c.output({permutation.output_size()});
  permutation.move_lengths(c.context, c.array(lengths.dtype(), {c.samples}));
  permutation.move(c.context, values, moved);
  permutation.move_back(c.context, moved, values);
}

void bucketize(Case& c) {
  const int64_t ranks = 1 + c.below(3);
  const View lengths = c.lengths(c.bags, c.count);
  std::vector<ConstView> boundaries;
  for (int64_t f = c.below(2) * c.features; f > 0; --f) boundaries.push_back(c.steps(ranks + 1, 3));
  const auto each = [&](int64_t value) {
    return c.integers(c.index_type(), {c.features}, [=](int64_t) { return value; });
  };
  const Bucketing bucketing{c.about(ranks),
                            c.ids({c.features}, 5),
                            c.below(2) == 0 ? View() : each(c.samples),
                            c.below(2) == 0 ? View() : each(2 * ranks),
                            boundaries,
                            c.below(2) == 0};
  block_bucketize(c.context, lengths, c.indices, {}, bucketing,
                  {c.array(lengths.dtype(), {ranks * c.bags}),
                   c.like_indices(),
                   {},
                   c.like_indices(),
                   c.like_indices(),
                   c.like_indices()});
}

void pad(Case& c) {
  const ConstView levels[] = {c.offsets(c.features, c.bags), c.starts};
  const View values = c.floats({c.count, 2}),
             dense = c.floats({c.features, c.below(4), c.below(6), 2});
  c.below(2) == 0 ? jagged_to_padded_dense(c.context, values, levels, dense)
                  : dense_to_jagged(c.context, dense, levels, values);
}

void select_rows(Case& c) {
  const View table = c.floats({c.rows, c.width}), picked = c.floats({c.count, c.width});
  const RowSelection forward{table, c.indices, picked}, backward{picked, c.indices, table};
  c.below(2) == 0 ? group_index_select(c.context, {&forward, 1})
                  : group_index_select_backward(c.context, {&backward, 1});
}

constexpr void (*calls[])(Case&) = {
    train,
    serve,
    unpack,
    populate,
    hash,
    permute,
    bucketize,
    pad,
    select_rows,
    [](Case& c) {
      bounds_check_indices(c.context,
                           c.integers(DType::int64, {c.features}, [&](int64_t) { return c.rows; }),
                           c.indices, c.starts, c.options().bounds_check,
                           c.below(2) == 0 ? View() : c.offsets(c.features, c.bags));
    },
    [](Case& c) {
      quantized_embedding_update(c.context, c.quantized_tables()[0], c.indices,
                                 c.floats({c.count, c.width}));
    },
    [](Case& c) {
      linearize_cache_indices(c.context, c.steps(c.features + 1, c.rows), c.indices, c.starts,
                              c.array(DType::int64, {c.count}),
                              c.below(2) == 0 ? View() : c.offsets(c.features, c.bags), c.about(0));
    },
    [](Case& c) {
      linearize_cache_indices_from_row_idx(c.context, c.steps(c.features + 1, c.rows),
                                           c.ids({c.count}, c.features), c.indices,
                                           c.like_indices());
    },
    [](Case& c) {
      pruned_array_lookup(c.context, c.indices, c.starts, c.ids({c.features * c.rows}, 9),
                          c.steps(c.features + 1, c.rows), c.like_indices());
    },
    [](Case& c) {
      pruned_array_lookup_from_row_idx(c.context, c.indices, c.ids({c.count}, c.features),
                                       c.ids({c.features * c.rows}, 9),
                                       c.steps(c.features + 1, c.rows), c.like_indices());
    },
    [](Case& c) {
      init_address_lookup(c.context, c.steps(c.features + 1, c.rows), c.ids({c.features}, c.rows),
                          c.array(DType::int64, {c.features * c.rows}));
    },
    [](Case& c) { cumulative_sum(c.context, c.indices, Scan::inclusive, c.like_indices()); },
    [](Case& c) {
      segment_sum_csr(c.context, c.about(2), c.starts, c.floats({2 * c.count}), c.floats({c.bags}));
    },
    [](Case& c) { offsets_range(c.context, c.starts, c.array(c.starts.dtype(), {c.count})); },
    [](Case& c) {
      const View order = c.steps(c.count, 1);
      invert_permute(c.context, order, c.array(order.dtype(), {c.count}));
    },
    [](Case& c) {
      const View order = c.steps(c.bags, 1);
      expand_into_jagged_permute(c.context, order, c.starts, c.offsets(c.bags, c.count),
                                 c.array(order.dtype(), {c.count}));
    },
    [](Case& c) {
      select_samples(c.context, c.steps(c.bags, 0), c.steps(c.bags + 1, 0), c.ids({2}, c.samples),
                     c.about(c.samples), c.array(DType::int64, {2 * c.features}));
    },
    [](Case& c) {
      permute_pooled_embs(c.context, c.floats({2, c.count}), c.starts, c.steps(c.bags, 1),
                          c.floats({2, c.count}));
    },
    [](Case& c) {
      unique_indices(c.context, c.indices, c.like_indices(), c.array(DType::int32, {c.count}),
                     c.array(DType::int32, {c.count}));
    },
    [](Case& c) {
      const View caches[] = {c.cache(), c.cache()};
      copy_blocks(c.context, caches, c.ids({c.samples, 2}, 2 * c.rows));
    },
    [](Case& c) {
      block_copy(c.context, c.cache(), c.cache(), c.ids({c.samples}, 2 * c.rows),
                 c.steps(c.samples, 1),
                 c.integers(c.index_type(), {c.samples}, [](int64_t i) { return i + 1; }));
    },
    [](Case& c) {
      const View added = c.floats({c.count, 1, c.width});
      write_kv_cache(c.context, added, added, c.cache(), c.cache(), c.indices);
    },
    [](Case& c) {
      paged_attention(c.context, c.floats({c.samples, 2, c.width}), c.cache(), c.cache(),
                      c.ids({c.samples, 3}, c.rows), c.ids({c.samples}, 13),
                      c.floats({c.samples, 2, c.width}));
    },
    [](Case& c) {
      const int64_t queries = c.below(2) == 0 ? c.count : c.bags;
      const auto rows = [&](int64_t count) { return c.floats({count, 2, c.width}); };
      const JaggedSequences sequences{rows(queries), rows(c.count), rows(c.count), c.starts};
      const HstuOptions options{
          c.about(20), 1,          c.below(2) == 0, c.ids({c.bags}, 1 + c.below(3)),
          c.about(0),  c.about(3), c.about(2)};
      hstu_attention(c.context, sequences, rows(queries), options);
      hstu_attention_backward(c.context, sequences, rows(queries),
                              {rows(queries), rows(c.count), rows(c.count)}, options);
    },
    [](Case& c) {
      convolve_sparse(c.context, c.floats({1, 2, c.width, c.rows}),
                      {c.starts, c.indices, c.floats({c.count})},
                      c.floats({1, 2, c.width, c.bags}));
    },
    [](Case& c) {
      unpool(c.context, c.floats({1, 1, c.count, 2}), c.ids({1, 1, c.count, 2}, 2 * c.rows),
             c.floats({1, 2, c.rows, 2}));
    },
    [](Case& c) {
      const auto packed = c.packed_weights(c.rows);
      gather_weights(c.context, packed, c.indices, c.floats({c.count, c.width}));
    },
    [](Case& c) {
      const auto packed = c.packed_weights((c.bags + 1) * c.rows + 1);
      linear_sliced(c.context, c.floats({c.count, c.width}), packed, c.floats({c.count, c.rows}),
                    {.first_row = c.below(3), .group_ends = c.starts});
    },
    [](Case& c) {
      const std::array tables{DynamicTableOptions{"t", c.width, c.rows,
                                                  static_cast<Eviction>(c.below(2)), 1 + c.below(2),
                                                  1 + c.below(4), 1 + c.below(3)}};
      DynamicEmbedding module(tables);
      const std::vector<int64_t> features(c.features, 0);
      const int64_t kept = c.below(c.rows + 1), gaps = c.below(3), waiting = c.below(3);
      const auto numbers = [&](const Dims& shape, int64_t step) {
        return c.integers(DType::int64, shape, [&](int64_t i) { return i * step; });
      };
      module.restore(c.context, 0,
                     {numbers({kept}, 3),
                      numbers({kept}, 0),
                      numbers({kept}, 1),
                      {c.floats({kept, c.width})},
                      numbers({gaps}, 1),
                      numbers({waiting, 3}, 1),
                      numbers({0}, 1),
                      {c.about(9)}});
      for (int64_t step = 0; step < 4; ++step) {
        const View ids = c.ids({c.count}, c.rows + step);
        const BatchRows rows =
            module.admit(c.context, {ids, c.starts}, {.feature_tables = features}, {c.about(step)});
        embedding_forward(c.context, module.tables(), {rows.view(), c.starts},
                          c.floats({c.samples, c.features * c.width}),
                          {.feature_tables = features, .bounds_check = BoundsCheck::ignore});
      }
    },
    [](Case& c) {
      const auto for_each_id = [&](int64_t value) {
        return c.integers(c.index_type(), {c.count}, [&](int64_t) { return value; });
      };
      const int64_t slots = 2 * c.rows + 1;
      const HashProbing probing{c.about(4), for_each_id(c.rows + 1), for_each_id(c.rows),
                                c.about(c.below(2))};
      const View identities = c.ids({slots}, 3), out = c.array(DType::int64, {c.count});
      collision_hash_insert(c.context, c.indices, {identities, c.array(DType::int32, {slots})}, out,
                            probing, {c.about(1), c.below(2) == 0});
      collision_hash_find(c.context, c.indices, identities, out, probing);
    },
    [](Case& c) {
      jagged_unique_indices(
          c.context, c.offsets(c.features, 2), c.offsets(c.features, c.features), c.starts,
          c.indices,
          {c.array(DType::int64, {c.bags}), c.like_indices(), c.array(DType::int64, {c.count})});
    },
    [](Case& c) {
      const std::array tables{EmbeddingTable{c.floats({c.rows, c.width}), c.floats({c.rows})}};
      embedding_reset_rows(c.context, tables, std::array{ConstView(c.indices)});
    },
    [](Case& c) {
      const std::array levels{ConstView(c.starts)};
      const auto values = [&] { return c.floats({c.count, c.width}); };
      jagged_dense_mul(c.context, values(), levels, c.floats({c.bags, c.rows, c.width}), values());
      jagged_jagged_mul_to_dense(c.context, values(), values(), levels,
                                 c.floats({c.bags, c.rows, c.width}));
    },
    [](Case& c) {
      const auto values = [&](int64_t width) { return c.floats({c.count, width}); };
      const auto matrices = [&] { return c.floats({c.bags, c.width, c.rows}); };
      const auto weights = [&] { return c.floats({c.bags, c.rows}); };
      jagged_dense_bmm(c.context, values(c.width), c.starts, matrices(), c.about(5),
                       values(c.rows));
      jagged_jagged_bmm(c.context, values(c.width), values(c.rows), c.starts, c.about(5),
                        matrices());
      jagged_softmax(c.context, values(c.width), c.starts, c.about(5), values(c.width));
      dense_vec_jagged_mul_backward(c.context, c.floats({c.bags, c.width}), weights(),
                                    values(c.width), c.starts, weights(), values(c.width));
    },
    [](Case& c) {
      const auto move = [&] {
        return ColumnMove{c.about(0), c.about(1), c.about(0), c.about(c.below(3)),
                          c.about(c.width)};
      };
      regroup_columns(c.context, std::array{ConstView(c.floats({c.rows, c.width + 1}))},
                      std::array{move(), move()}, std::array{c.floats({c.rows, c.width + 2})},
                      true);
    },
    [](Case& c) {
      const std::array counts{c.about(c.count)}, heights{c.about(c.rows)}, widths{c.about(c.width)};
      const BatchSelection selection{c.indices, counts, heights, widths, c.below(2) == 0};
      const View matrices = c.floats({c.rows * c.width}), selected = c.floats({c.count * c.width});
      batch_index_select(c.context, matrices, selection, selected);
      batch_index_select_backward(c.context, selected, selection, matrices);
    },
    [](Case& c) {
      const AdBatch batch{c.offsets(c.rows, c.samples), c.about(c.samples)};
      const View lengths = c.lengths(c.bags, c.count);
      reorder_ad_lengths(c.context, lengths, batch,
                         c.array(lengths.dtype(), {c.features, c.samples}));
      reorder_ad_indices(c.context, c.steps(c.bags + 1, 2), c.floats({2 * c.bags}),
                         c.steps(c.bags + 1, 2), batch, c.floats({2 * c.bags}));
    },
};

}  // namespace

int index_calls() { return std::size(calls); }

Outcome call_index_operator(std::span<const uint8_t> bytes) {
  Case c(bytes);
  try {
    calls[c.call](c);
  } catch (const Error&) {
    return {c.call, true};
  }
  return {c.call, false};
}

}  // namespace opsmith::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  opsmith::fuzz::call_index_operator({data, size});
  return 0;
}

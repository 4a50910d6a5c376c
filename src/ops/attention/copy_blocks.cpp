#include <cstring>
#include <numeric>
#include <vector>

#include "base/arithmetic.h"
#include "base/index_fault.h"
#include "kernels/attention/kernels.h"
#include "ops/attention/block_arguments.h"
#include "ops/attention/caches.h"
#include "ops/common/bytes.h"
#include "ops/common/contiguous.h"
#include "opsmith/kv_cache.h"
#include "runtime/caches.h"

namespace opsmith {
namespace ops::attention {
namespace {

struct Move {
  int64_t source;
  int64_t destination;
};

struct Run {
  const std::byte* from;
  std::byte* to;
  int64_t bytes;
};
// A run is prefetched during the one before it.
constexpr int64_t longest_run = 16 << 10;

void check_moves(const Check& check, std::span<const Move> moves, int64_t blocks) {
  std::vector<Destinations::Entry> room(moves.size());
  Destinations destinations(room.data());
  for (int64_t i = 0; i < std::ssize(moves); ++i) {
    const auto [source, destination] = moves[i];
    check.that(below(source, blocks), pattern_of(IndexFault::source_block), i, source, blocks);
    check.that(below(destination, blocks), pattern_of(IndexFault::destination_block), i,
               destination, blocks);
    destinations.add(moves[i].destination, i);
  }
  destinations.check_distinct(check, "destination block");
  for (const Move& move : moves) {
    check.that(!destinations.contains(move.source), pattern_of(IndexFault::source_is_destination),
               move.source);
  }
}

View block_at(const View& cache, int64_t block) {
  const auto rest = [](const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); };
  return {cache.as<std::byte>() + block * cache.byte_stride(0), cache.dtype(), rest(cache.shape()),
          rest(cache.strides())};
}

void copy(const Context& context, std::span<const View> caches, std::span<const Move> moves) {
  struct Dense {
    std::byte* data;
    int64_t stride;
    int64_t block_bytes;
    int64_t end;  ///< Of its part of all the bytes to copy.
  };
  std::vector<Dense> dense;
  int64_t total = 0;
  for (const View& cache : caches) {
    if (cache.elements() == 0) continue;
    if (has_dense_blocks(cache)) {
      total += std::ssize(moves) * row_bytes(cache);
      dense.push_back({cache.as<std::byte>(), cache.byte_stride(0), row_bytes(cache), total});
      continue;
    }
    for (const Move& move : moves)
      copy_elements(context, block_at(cache, move.source), block_at(cache, move.destination));
  }
  // Divided by bytes, so that a few large blocks keep all threads as busy as many small ones.
  const auto stream_bytes = attention_kernels(context.isa()).stream_bytes;
  const bool streamed = total >= cache_sizes().shared / 4;
  for_each_range(context, total, 2, [&](int64_t next, int64_t end) {
    auto cache = std::ranges::upper_bound(dense, next, {}, &Dense::end);
    const auto take = [&]() -> Run {
      if (next == end) return {};
      if (next == cache->end) ++cache;
      const int64_t done = next - cache->end + std::ssize(moves) * cache->block_bytes;
      const Move& move = moves[done / cache->block_bytes];
      const int64_t within = done % cache->block_bytes;
      const int64_t bytes = std::min({cache->block_bytes - within, end - next, longest_run});
      next += bytes;
      return {cache->data + move.source * cache->stride + within,
              cache->data + move.destination * cache->stride + within, bytes};
    };
    for (Run run = take(); run.bytes > 0;) {
      const Run after = take();
      streamed ? stream_bytes(run.from, run.bytes, run.to, after.from)
               : void(std::memcpy(run.to, run.from, run.bytes));
      run = after;
    }
  });
}

}  // namespace
}  // namespace ops::attention

void copy_blocks(const Context& context, std::span<const View> caches, ConstView block_mapping) {
  const Check check("copy_blocks");
  const int64_t blocks = ops::attention::blocks_of(check, caches);
  ops::attention::check_block_mapping(check, block_mapping);
  const Contiguous pairs(context, block_mapping);
  std::vector<ops::attention::Move> moves(pairs.size(0));
  for (int64_t i = 0; i < pairs.size(0); ++i)
    moves[i] = {pairs.indices()[2 * i], pairs.indices()[2 * i + 1]};
  ops::attention::check_moves(check, moves, blocks);
  ops::attention::copy(context, caches, moves);
}

void block_copy(const Context& context, View key_cache, View value_cache,
                ConstView src_block_indices, ConstView dst_block_indices, ConstView cum_sum) {
  const Check check("block_copy");
  const View caches[] = {key_cache, value_cache};
  const int64_t blocks = ops::attention::blocks_of(check, caches);
  ops::attention::check_block_lists(check, src_block_indices, dst_block_indices, cum_sum);
  const Contiguous sources(context, src_block_indices);
  const Contiguous destinations(context, dst_block_indices);
  const Contiguous ends(context, cum_sum);
  std::vector<ops::attention::Move> moves;
  for (int64_t i = 0; i < sources.size(0); ++i) {
    const int64_t source = sources.indices()[i];
    const int64_t end = ends.indices()[i];
    check.that(below(source, blocks), pattern_of(IndexFault::listed_source_block), i, source,
               blocks);
    check.that(end >= std::ssize(moves) && end <= destinations.size(0),
               pattern_of(IndexFault::cum_sum_order), i, end, moves.size(), destinations.size(0));
    while (std::ssize(moves) < end)
      moves.push_back({source, destinations.indices()[std::ssize(moves)]});
  }
  check.that(std::ssize(moves) == destinations.size(0), pattern_of(IndexFault::last_cum_sum),
             destinations.size(0), moves.size());
  ops::attention::check_moves(check, moves, blocks);
  ops::attention::copy(context, caches, moves);
}

}  // namespace opsmith

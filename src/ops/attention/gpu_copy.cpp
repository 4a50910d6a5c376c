#include <bit>

#include "base/index_fault.h"
#include "gpu/attention/arguments.h"
#include "ops/attention/block_arguments.h"
#include "opsmith/gpu.h"
#include "runtime/gpu/call.h"

namespace opsmith {
namespace ops::attention {
namespace {

/// `plan` has its lists and counts.
void copy(gpu::Call& call, std::span<const View> caches, gpu::MovePlan plan) {
  std::vector<gpu::DenseCache> dense;
  int64_t most_pieces = 0;
  for (const View& cache : caches) {
    if (cache.elements() == 0 || !has_dense_blocks(cache)) continue;
    const int64_t bytes = row_bytes(cache);
    const uint64_t bits =
        reinterpret_cast<uintptr_t>(cache.data()) | cache.byte_stride(0) | bytes | 16;
    const int unit = 1 << std::countr_zero(bits);
    dense.push_back({cache.as<std::byte>(), cache.byte_stride(0), bytes, unit});
    most_pieces = std::max(most_pieces, divide_up(bytes / unit, gpu::piece_units));
  }
  const int64_t moves = plan.move_count;
  const auto slots = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * moves + 1)));
  plan.moves = call.scratch<gpu::BlockMove>(moves);
  plan.claims = call.zeros<unsigned long long>(slots);
  plan.claim_mask = slots - 1;
  plan.faults = call.faults();
  const gpu::CopyDenseBlocks dense_copy{call.send(dense), std::ssize(dense), plan.moves, moves,
                                        plan.faults};

  call.launch("attention", "claim_destinations", {std::max(moves, plan.source_count)}, plan);
  call.launch("attention", "check_sources", {moves}, plan);
  call.launch("attention", "copy_dense_blocks",
              {moves * most_pieces * gpu::warp_lanes, std::ssize(dense)}, dense_copy);
  for (const View& cache : caches) {
    if (cache.elements() == 0 || has_dense_blocks(cache)) continue;
    const gpu::StridedLayout block = gpu::layout_of(cache, 1);
    call.launch("attention", "copy_strided_blocks", {moves * block.elements},
                gpu::CopyStridedBlocks{cache.as<std::byte>(), cache.byte_stride(0), block,
                                       plan.moves, moves, plan.faults});
  }
  call.read_faults();
}

}  // namespace
}  // namespace ops::attention

void copy_blocks(const gpu::Stream& stream, std::span<const View> caches, ConstView block_mapping) {
  constexpr const char* name = "copy_blocks";
  const Check check(name);
  gpu::MovePlan plan{};
  plan.blocks = ops::attention::blocks_of(check, caches);
  ops::attention::check_block_mapping(check, block_mapping);
  gpu::Call call(name, stream, gpu::FaultReaders::host_and_kernels);
  plan.sources = plan.destinations = call.indices(block_mapping);
  plan.move_count = block_mapping.size(0);
  ops::attention::copy(call, caches, plan);
}

void block_copy(const gpu::Stream& stream, View key_cache, View value_cache,
                ConstView src_block_indices, ConstView dst_block_indices, ConstView cum_sum) {
  constexpr const char* name = "block_copy";
  const Check check(name);
  const View caches[] = {key_cache, value_cache};
  gpu::MovePlan plan{};
  plan.blocks = ops::attention::blocks_of(check, caches);
  ops::attention::check_block_lists(check, src_block_indices, dst_block_indices, cum_sum);
  plan.source_count = src_block_indices.size(0);
  plan.move_count = dst_block_indices.size(0);
  check.that(plan.source_count > 0 || plan.move_count == 0, pattern_of(IndexFault::last_cum_sum),
             plan.move_count, 0);
  gpu::Call call(name, stream, gpu::FaultReaders::host_and_kernels);
  plan.sources = call.indices(src_block_indices);
  plan.destinations = call.indices(dst_block_indices);
  plan.cum_sum = call.indices(cum_sum);
  ops::attention::copy(call, caches, plan);
}

}  // namespace opsmith

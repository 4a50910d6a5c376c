// The product of left rows that are quantized block by block with packed integer weights.
//
// A row's sums are added in the same order however many rows there are. So a token gets the same
// bits in a prompt, in a batch and alone.

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/prefetch.h"
#include "ops/gemm/packed_product.h"

namespace opsmith::ops::gemm {
namespace {

struct BlockMethod {
  explicit BlockMethod(const PackedWeights& weights)
      : kernels(integer_kernels(weights.isa)),
        kernel(kernels.blocks[std::min(weights.traits().bits - 4, 3)]),
        run(weights.group_size % input_block == 0 ? input_block : input_block / 2),
        padded(round_up(weights.k, input_block)),
        code_bytes(kernel.words == Words::halves ? 2 : 1),
        // Rows that lay a power of two apart would evict each other.
        stride((divide_up(padded * code_bytes, cache_line) | 1) * cache_line) {}

  /// The terms [run][row] follow the codes of all the rows.
  RunTerms* terms_of(const std::byte* codes, int64_t rows) const {
    return reinterpret_cast<RunTerms*>(const_cast<std::byte*>(codes) + rows * stride);
  }

  const IntegerKernels& kernels;
  const BlockKernel& kernel;
  int64_t run;
  int64_t padded;
  int64_t code_bytes;
  int64_t stride;
};

class BlockLeft final : public Left {
 public:
  BlockLeft(const PackedWeights& weights, std::shared_ptr<const RowSource> source)
      : method_(weights),
        floats_(float_kernels(weights.isa)),
        source_(std::move(source)),
        shift_(weights.shift() - method_.kernel.centre) {}

  int64_t bytes(int64_t rows) const override { return buffer_at(rows) + 5 * method_.padded; }

  LeftRows pack(const Frame& frame, const LeftBlock& block, std::byte* memory) const override {
    const int64_t padded = method_.padded;
    const bool halves = method_.kernel.words == Words::halves;
    std::byte* const buffer = memory + buffer_at(block.rows);
    Block row = source_->fetch(frame, block, nullptr, 0);
    row.rows = 1;
    const bool in_place = row.dtype == DType::float32 && row.columns == padded;
    for (int64_t r = 0; r < block.rows; ++r, row.data += row.row_stride) {
      if (!in_place) floats_.copy_block(row, buffer, 4 * padded, padded);
      std::byte* const words = memory + r * method_.stride;
      std::byte* const codes = halves ? buffer + 4 * padded : words;
      method_.kernels.quantize_blocks(reinterpret_cast<const float*>(in_place ? row.data : buffer),
                                      padded, method_.run, shift_, codes,
                                      method_.terms_of(memory, block.rows) + r, block.rows);
      if (halves) method_.kernels.arrange_left(codes, padded, true, Words::halves, words);
    }
    return {memory, method_.stride};
  }

 private:
  int64_t buffer_at(int64_t rows) const {
    return rows * (method_.stride + method_.padded / method_.run * int64_t{sizeof(RunTerms)});
  }

  BlockMethod method_;
  const FloatKernels& floats_;
  std::shared_ptr<const RowSource> source_;
  int32_t shift_;
};

class BlockRight final : public Right {
 public:
  explicit BlockRight(const PackedWeights& weights) : weights_(weights), method_(weights) {}

  void multiply_rows(const Frame& /*frame*/, int64_t /*batch*/, const LeftRows& left,
                     int64_t first_panel, const Rows& sums) const override {
    const int64_t panels = divide_up(sums.width, weights_.width), k = weights_.k;
    for (int64_t r = 0; r < sums.count; ++r)
      std::memset(sums.at(r), 0, 4 * panels * weights_.width);
    if (k == 0) return;
    // Rows that stay in the cache take all of k at once, so the weights are read as they lie.
    const int64_t stretches = divide_up(sums.count * k * method_.code_bytes, left_bytes_in_use);
    const int64_t length = round_up(divide_up(k, stretches), input_block);
    for (int64_t first = 0; first < k; first += length) {
      for (int64_t panel = 0; panel < panels; ++panel) {
        const bool wraps = panel + 1 == panels && first + length < k;
        const StoredPanel next =
            wraps ? weights_.stored(first_panel, first + length, 0)
                  : weights_.stored(first_panel + panel + 1, panel + 1 == panels ? 0 : first, 0);
        multiply_stretch(weights_.stored(first_panel + panel, first, std::min(length, k - first)),
                         left, sums, panel * weights_.width, next.words);
      }
    }
  }

 private:
  static constexpr int64_t left_bytes_in_use = 192 << 10;

  void multiply_stretch(const StoredPanel& right, const LeftRows& left, const Rows& sums,
                        int64_t column, const uint32_t* next) const {
    const int64_t tiles = divide_up(sums.count, method_.kernel.rows);
    const int64_t octet_bytes = weights_.traits().word_bits() * weights_.width;
    // One tile reads each code once, so it prefetches just ahead of itself. Several share the
    // prefetching of the next stretch, which keeps memory busy while they work from the cache.
    const auto* ahead = tiles == 1 ? reinterpret_cast<const std::byte*>(right.words) + 4096
                                   : reinterpret_cast<const std::byte*>(next);
    const int64_t ahead_step = divide_up(octet_bytes, tiles);
    const RunTerms* terms =
        method_.terms_of(left.data, sums.count) + right.first / method_.run * sums.count;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t row = part_start(sums.count, tiles, tile);
      method_.kernel.by_rows[part_start(sums.count, tiles, tile + 1) - row - 1](
          {.right = right,
           .run = method_.run,
           .left = left.data + row * left.stride + right.first * method_.code_bytes,
           .left_stride = left.stride,
           .terms = terms + row,
           .terms_stride = sums.count,
           .sums = sums.at(row) + 4 * column,
           .sums_stride = sums.stride,
           .ahead = ahead + tile * ahead_step * (right.count / 8),
           .ahead_step = ahead_step});
    }
  }

  PackedWeights weights_;
  BlockMethod method_;
};

}  // namespace

void add_block_product(Planner& planner, PackedProduct operands, const Finishing& finishing,
                       const LayerArrays& arrays) {
  const PackedWeights& weights = operands.weights;
  std::vector<PlannedStep> steps;
  finishing.append_steps(planner, {}, arrays, steps);
  add_product(planner,
              {.kernel = &integer_kernels(planner.isa()).scaled_nibbles,
               .rows = operands.rows,
               .columns = operands.columns,
               .depth = weights.k,
               .first_column = operands.first_column,
               .few_rows = operands.rows <= 16,
               .own_tiles = true},
              std::make_shared<BlockLeft>(weights, std::move(operands.source)),
              std::make_shared<BlockRight>(weights),
              {planner.isa(), DType::float32, std::move(steps), StepOperand::matrix(arrays.out)});
}

}  // namespace opsmith::ops::gemm

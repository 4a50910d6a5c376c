#include "language/decoder.h"

#include <algorithm>
#include <utility>

#include "opsmith/kv_cache.h"

namespace opsmith::language {

Decoder::Decoder(std::shared_ptr<const Model> model, DType cache_type, int64_t blocks)
    : model_(std::move(model)),
      blocks_(blocks),
      surroundings_{.batch = {},
                    .cache_layers = cache_layers_of(model_->program.graph(), cache_type),
                    .ranks = model_->ranks.get()},
      runner_(model_->program, {.most_plans = 24, .surroundings = &surroundings_}) {
  ops::attention::CacheBatch& batch = surroundings_.batch;
  for (const auto& [value, layer] : surroundings_.cache_layers) {
    const int64_t query_heads = model_->program.graph().type(value).shape[1].constant().value_or(0);
    batch.block_bytes += layer.heads * layer.head_bytes();
    part_floats_ = std::max(part_floats_, query_heads * (layer.value_width + 2));
    most_heads_ = std::max(most_heads_, layer.heads);
  }
  memory_ = map_zeros(blocks * batch.block_bytes);
  batch.memory = memory_.get();
  advise_huge_pages(batch.memory, blocks * batch.block_bytes);
}

void Decoder::describe_chunks(std::span<const Piece> pieces) {
  const auto floats_of = [&](const Piece& piece) {
    return piece.ids.size() == 1 ? (piece.position / part_tokens + 1) * part_floats_ : 0;
  };
  int64_t floats = 0, rows = 0;
  for (const Piece& piece : pieces) floats += floats_of(piece);
  part_results_.resize(std::max<int64_t>(std::exchange(floats, 0), std::ssize(part_results_)));
  counters_.assign(pieces.size() * most_heads_, 0);
  chunks_.clear();
  for (const Piece& piece : pieces) {
    chunks_.push_back({rows, std::ssize(piece.ids), piece.position, piece.blocks,
                       part_results_.data() + floats, &counters_[chunks_.size() * most_heads_]});
    rows += std::ssize(piece.ids);
    floats += floats_of(piece);
  }
  surroundings_.batch.chunks = chunks_;
}

void Decoder::run(const Context& context, std::span<const Piece> pieces, float* logits) {
  describe_chunks(pieces);
  for (std::vector<int64_t>& input : inputs_) input.clear();
  auto& [ids, positions, lengths, picked] = inputs_;
  for (const Piece& piece : pieces) {
    for (int64_t i = 0, count = std::ssize(piece.ids); i < count; ++i) {
      if (i >= count - piece.picked) picked.push_back(std::ssize(ids));
      ids.push_back(piece.ids[i]);
      positions.push_back(piece.position + i);
      lengths.push_back(std::max(piece.given_length, piece.position + i + 1));
    }
  }
  const ConstView inputs[] = {ids, positions, lengths, picked};
  const View out(logits, {std::ssize(picked), model_->vocabulary});
  runner_.run(context, inputs, {&out, 1});
}

void Decoder::copy_block(const Context& context, int32_t from, int32_t to) {
  const View cache(memory_.get(), DType::uint8, {blocks_, surroundings_.batch.block_bytes});
  const int32_t move[] = {from, to};
  copy_blocks(context, {&cache, 1}, {move, {1, 2}});
}

}  // namespace opsmith::language

#pragma once

// Runs a model on the new tokens of some sequences, and holds the memory of their cache.

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/file.h"
#include "graph/surroundings.h"
#include "language/model.h"

namespace opsmith::language {

/// Consecutive tokens of one sequence.
struct Piece {
  std::span<const int64_t> ids;
  int64_t position;       ///< That of the first.
  int64_t given_length;   ///< How many of the sequence's tokens came together, as its prompt did.
  const int32_t* blocks;  ///< They cover the sequence up to the last of these tokens.
  int64_t picked;         ///< How many of the last ones get logits.
};

class Decoder {
 public:
  Decoder(std::shared_ptr<const Model> model, DType cache_type, int64_t blocks);
  // The runner's plans point into it.
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// Writes a row of logits for each token that is picked.
  void run(const Context& context, std::span<const Piece> pieces, float* logits);
  void copy_block(const Context& context, int32_t from, int32_t to);

 private:
  void describe_chunks(std::span<const Piece> pieces);

  std::shared_ptr<const Model> model_;
  int64_t blocks_;
  graph::Surroundings surroundings_;
  Mapping memory_;
  Runner runner_;
  /// The most that any layer needs for a single token: for each part, and in counters.
  int64_t part_floats_ = 0, most_heads_ = 0;
  std::array<std::vector<int64_t>, 4> inputs_;
  std::vector<ops::attention::SequenceChunk> chunks_;
  std::vector<float> part_results_;
  std::vector<int32_t> counters_;
};

}  // namespace opsmith::language

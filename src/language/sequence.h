#pragma once

// One sample or beam of a request, and its blocks in the cache.

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "language/beams.h"
#include "language/block_pool.h"
#include "language/model.h"

namespace opsmith::language {

/// A request that has been checked, with its defaults filled in.
struct Job : GenerationRequest {
  Job(const Check& check, const Description& model, int64_t cache_tokens, GenerationRequest request,
      int64_t own_number);

  Finish finish_after(int64_t token, int64_t generated) const;

  int64_t number;
  int64_t length_limit;  ///< The most tokens that a sequence gets, with those of the prompt.
  std::unique_ptr<BeamSearch> search;
  std::vector<bool> cancelled;  ///< For each sample.
};

struct Sequence {
  int64_t length() const { return std::ssize(tokens); }
  int64_t generated() const { return length() - std::ssize(job->prompt); }

  /// Takes the blocks of the longest prefix that the cache has. The last token is always left to be
  /// computed, since its logits are needed.
  void find_prefix(BlockPool& pool, const Description& model);
  /// How many more blocks all its tokens need. A shared one must be copied before it is written.
  int64_t blocks_needed(const BlockPool& pool) const;
  bool writes_shared_block(const BlockPool& pool) const;
  /// Offers the full blocks among the first `count` tokens to later sequences.
  void name_blocks(BlockPool& pool, int64_t count);
  Sequence fork(BlockPool& pool) const;
  void release(BlockPool& pool);

  std::shared_ptr<Job> job;
  std::vector<int64_t> tokens;
  int64_t given_length;  ///< As in `Piece`.
  int64_t sample = 0;

  std::vector<int32_t> blocks{};
  int64_t cached = 0;  ///< How many tokens those hold.
  int64_t named_blocks = 0;
  BlockPool::Prefix prefix = 0;  ///< That of the named blocks.
  bool is_scheduled = false;

  /// A beam has its candidates while it waits for the others' to be computed.
  std::optional<std::vector<Candidate>> candidates{};
  float score = 0;
};

}  // namespace opsmith::language

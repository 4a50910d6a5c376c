#include "language/sequence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"

namespace opsmith::language {

Job::Job(const Check& check, const Description& model, int64_t cache_tokens,
         GenerationRequest request, int64_t own_number)
    : GenerationRequest(std::move(request)), number(own_number) {
  constexpr int64_t most_sequences = 4096;
  const int64_t length = std::ssize(prompt), wanted = max_new_tokens.value_or(1);
  check.that(length > 0, "the prompt has no tokens");
  check.that(wanted >= 1, "max_new_tokens must be at least 1, got {}", wanted);
  // The last new token never goes through the model, so it needs no room.
  check.that(wanted - 1 <= model.context_length - length,
             "a prompt of {} tokens and {} new ones do not fit the model's context of {} tokens",
             length, wanted, model.context_length);
  check.that(wanted - 1 <= cache_tokens - length,
             "a prompt of {} tokens and {} new ones can never fit the cache of {} tokens: raise "
             "cache_bytes",
             length, wanted, cache_tokens);
  model.check_tokens(check, "the prompt", prompt);
  if (stop_tokens) model.check_tokens(check, "stop_tokens", *stop_tokens);
  check_sampling(check, sampling);
  check.that(below(samples - 1, most_sequences) && below(beams - 1, most_sequences),
             "samples and beams must be from 1 to {}, got {} and {}", most_sequences, samples,
             beams);
  length_limit =
      max_new_tokens ? length + wanted : std::min(model.context_length, cache_tokens) + 1;
  max_new_tokens = length_limit - length;
  stop_tokens = stop_tokens.value_or(model.stop_tokens);
  cancelled.resize(samples);
  if (beams == 1) return;
  check.that(sampling.temperature == 0,
             "a beam search draws nothing, so temperature must be 0, got {}", sampling.temperature);
  check.that(samples <= beams && beams <= model.vocabulary,
             "beams must be at least samples ({}) and at most the vocabulary ({}), got {}", samples,
             model.vocabulary, beams);
  check.that(std::isfinite(length_penalty), "length_penalty is {}", length_penalty);
  search = std::make_unique<BeamSearch>(*this);
}

Finish Job::finish_after(int64_t token, int64_t generated) const {
  if (token < 0) return Finish::not_finite;
  if (stop_tokens && std::ranges::count(*stop_tokens, token) > 0) return Finish::stop_token;
  return std::ssize(prompt) + generated == length_limit ? Finish::length : Finish::not_yet;
}

void Sequence::find_prefix(BlockPool& pool, const Description& model) {
  // Keys whose angles depend on the sequence's length serve only sequences that turn them alike.
  prefix = given_length > model.rescales_beyond   ? -given_length
           : given_length > model.switches_beyond ? -1
                                                  : 0;
  for (; cached + block_tokens < length(); cached += block_tokens, ++named_blocks) {
    const auto found = pool.find(prefix, std::span(tokens).subspan(cached));
    if (!found) return;
    pool.share(found->block);
    blocks.push_back(found->block);
    prefix = found->prefix;
  }
}

bool Sequence::writes_shared_block(const BlockPool& pool) const {
  return cached / block_tokens < std::ssize(blocks) &&
         pool.is_shared(blocks[cached / block_tokens]);
}

int64_t Sequence::blocks_needed(const BlockPool& pool) const {
  return divide_up(length(), block_tokens) - std::ssize(blocks) +
         (writes_shared_block(pool) ? 1 : 0);
}

void Sequence::name_blocks(BlockPool& pool, int64_t count) {
  for (; named_blocks < count / block_tokens; ++named_blocks)
    prefix = pool.name(blocks[named_blocks], prefix,
                       std::span(tokens).subspan(named_blocks * block_tokens));
}

Sequence Sequence::fork(BlockPool& pool) const {
  Sequence copy = *this;
  for (const int32_t block : blocks) pool.share(block);
  return copy;
}

void Sequence::release(BlockPool& pool) {
  // The later blocks are of no use without the earlier, so they are to be evicted first.
  for (; !blocks.empty(); blocks.pop_back()) pool.release(blocks.back());
  cached = named_blocks = 0;
}

}  // namespace opsmith::language

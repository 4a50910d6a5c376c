#pragma once

// Language models, from token ids to token ids. A `LanguageModel` is a program whose attention
// reads a paged cache. It never changes, so threads may share it. A `TokenGenerator` has the cache
// and the running batch. docs/language.md is the guide.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "opsmith/program.h"
#include "opsmith/ranks.h"

namespace opsmith {

namespace language {
struct Model;
class Scheduler;
}  // namespace language

/// With `ranks`, each holds a share of the weights and of the cache. They must all make the same
/// calls, on the model and on its generators, and then all get the same results.
class LanguageModel {
 public:
  /// The graph's inputs are int64 vectors. The first three have an entry for each new token of a
  /// step: its id, its position, and how long its sequence was when it came. The fourth picks the
  /// tokens whose logits are wanted, and the one output is those, float32 [picked, vocabulary].
  /// Only `Op::cached_attention` may mix tokens. docs/language.md lists the graph's properties.
  LanguageModel(const Context& context, Graph graph, std::shared_ptr<Ranks> ranks = nullptr);

  /// Opens what `save` wrote, here or in Python.
  static LanguageModel load(const Context& context, const std::string& path,
                            std::shared_ptr<Ranks> ranks = nullptr);
  /// A model that ranks share cannot be saved.
  void save(const Context& context, const std::string& path) const;

  int64_t vocabulary_size() const;
  /// The most tokens that a sequence may have.
  int64_t context_length() const;
  std::span<const int64_t> stop_tokens() const;
  /// This rank's share. It can be described, but only a generator can run it.
  const Program& program() const;

  /// Fills contiguous float32 `out` [ids, vocabulary] with the logits that follow each token.
  /// `cache_type` is as in `GeneratorOptions`.
  void logits(const Context& context, std::span<const int64_t> ids, View out,
              std::optional<DType> cache_type = {}) const;

 private:
  friend class TokenGenerator;
  explicit LanguageModel(std::shared_ptr<const language::Model> model);

  std::shared_ptr<const language::Model> model_;
};

/// How the next token is chosen. The steps come in the order of the fields, as in `transformers`.
struct Sampling {
  /// It divides the logit of each token that the sequence has, or multiplies it if it is negative.
  float repetition_penalty = 1;
  float temperature = 0;  ///< Zero takes the likeliest token, and ignores the rest.
  int64_t top_k = 0;      ///< Zero keeps all.
  float top_p = 1;
  float min_p = 0;
  /// A draw depends only on this, the sample's number, and how many tokens it has been given.
  uint64_t seed = 0;
};

struct GenerationRequest {
  std::vector<int64_t> prompt;
  /// A request that the context or the cache has no room for is refused. Without a number, it takes
  /// what room there is.
  std::optional<int64_t> max_new_tokens = 64;
  Sampling sampling{};
  std::optional<std::vector<int64_t>> stop_tokens{};  ///< In place of the model's.
  int64_t samples = 1;                                ///< They share the prompt's blocks.
  /// With several, it is a beam search, whose samples are the best that it finds, best first. Their
  /// tokens all come when it ends.
  int64_t beams = 1;
  float length_penalty = 1;  ///< A beam's score is divided by its length to this power.
};

enum class Finish : uint8_t {
  not_yet,
  stop_token,
  length,
  not_finite,  ///< The logits had a NaN or an infinity, so there is no token, and `id` is -1.
};

struct GeneratedToken {
  int64_t request;
  int64_t sample;
  int64_t id;
  Finish finish;
};

struct GeneratorOptions {
  /// Memory is taken only as blocks are first used. Ranks have this much between them.
  int64_t cache_bytes = int64_t{1} << 30;
  /// float32, float16 or int8. By default it is float32 if all the weights are, or else float16.
  std::optional<DType> cache_type{};
  /// The most tokens in one step. Fewer let the running requests go on sooner during a long prompt.
  int64_t step_tokens = 256;
};

struct GeneratorStatistics {
  int64_t cache_tokens;     ///< How many the cache can hold.
  int64_t computed_tokens;  ///< All that have gone through the model.
  int64_t reused_tokens;    ///< Those of prompts that were found in the cache instead.
  int64_t preemptions;      ///< How often a sequence gave up its blocks, to be computed again.
};

/// Requests join the batch at the next step, in order, as the cache has room for them, and leave it
/// when they finish. One thread uses it at a time.
class TokenGenerator {
 public:
  explicit TokenGenerator(const LanguageModel& model, const GeneratorOptions& options = {});
  TokenGenerator(TokenGenerator&&) noexcept;
  TokenGenerator& operator=(TokenGenerator&&) noexcept;
  ~TokenGenerator();

  /// Returns the request's number. They count from 0.
  int64_t add(const Context& context, const GenerationRequest& request);
  /// Ends a request, or one of its samples. It does nothing to one that has ended.
  void cancel(int64_t request, std::optional<int64_t> sample = {});
  bool idle() const;

  /// Runs the model once, and gives the tokens that this yields, which last until the next step. If
  /// it throws, no request is lost, and the next step computes them all again.
  std::span<const GeneratedToken> step(const Context& context);

  GeneratorStatistics statistics() const;

 private:
  std::unique_ptr<language::Scheduler> scheduler_;
};

}  // namespace opsmith

// Continuous batching. Each step takes the sequences' uncomputed tokens, oldest request first, up
// to a budget. A new sequence waits until the cache has room for its prompt. A running one that
// needs a block takes it from the youngest, which is computed again later, so the oldest always
// gets on.

#include <algorithm>
#include <bit>
#include <list>
#include <utility>

#include "base/arithmetic.h"
#include "language/decoder.h"
#include "language/sequence.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace language {

class Scheduler {
 public:
  Scheduler(const std::shared_ptr<const Model>& model, const GeneratorOptions& options,
            DType cache_type)
      : model_(model),
        step_tokens_(options.step_tokens),
        cache_type_(cache_type),
        pool_(checked_capacity(*model, options, cache_type)),
        decoder_(model, cache_type, pool_.capacity()),
        statistics{pool_.capacity() * block_tokens, 0, 0, 0} {}

  int64_t add(const Context& context, const GenerationRequest& request) {
    const Check check("generate");
    if (model_->ranks) model_->check_ranks_agree(context, check, words_of(request));
    const auto job =
        std::make_shared<Job>(check, *model_, statistics.cache_tokens, request, requests_);
    sequences_.push_back({job, job->prompt, std::ssize(job->prompt)});
    return requests_++;
  }

  void cancel(int64_t request, std::optional<int64_t> sample) {
    for (auto each = sequences_.begin(); each != sequences_.end();) {
      Job& job = *each->job;
      if (job.number == request && sample && below(*sample, job.samples))
        job.cancelled[*sample] = true;
      // Until its samples have forked, one sequence stands for them all.
      const bool is_own = !job.search && each->generated() > 0;
      const bool unwanted =
          is_own ? job.cancelled[each->sample] : std::ranges::count(job.cancelled, false) == 0;
      each = job.number == request && (!sample || unwanted) ? remove(each) : std::next(each);
    }
  }

  bool idle() const { return sequences_.empty(); }

  std::span<const GeneratedToken> step(const Context& context) {
    yielded_.clear();
    if (idle()) return yielded_;
    try {
      schedule(context);
      run(context);
      choose_tokens(context);
    } catch (...) {
      // Blocks may have been named that were never filled.
      for (Sequence& each : sequences_) {
        each.release(pool_);
        each.is_scheduled = false;
      }
      pool_ = BlockPool(pool_.capacity());
      throw;
    }
    return yielded_;
  }

 private:
  using Position = std::list<Sequence>::iterator;

  /// One sample's next token, from a row of the logits.
  struct Choice {
    Position sequence;
    int64_t row;
    int64_t token = -1;
  };

  static int64_t checked_capacity(const Model& model, const GeneratorOptions& options,
                                  DType dtype) {
    const Check check("generate");
    const int64_t each = model.block_bytes(dtype);
    check.that(options.cache_bytes >= each, "cache_bytes is {}, but a block of {} tokens takes {}",
               options.cache_bytes, block_tokens, each);
    check.that(options.step_tokens >= 1, "step_tokens must be at least 1, got {}",
               options.step_tokens);
    return std::min<int64_t>(options.cache_bytes / each, INT32_MAX);
  }

  /// All that decides what the ranks do with a request.
  std::vector<int64_t> words_of(const GenerationRequest& request) const {
    const Sampling& sampling = request.sampling;
    std::vector<int64_t> words{requests_,
                               step_tokens_,
                               pool_.capacity(),
                               static_cast<int64_t>(cache_type_),
                               statistics.computed_tokens,
                               request.max_new_tokens.value_or(-1),
                               request.samples,
                               request.beams,
                               sampling.top_k,
                               static_cast<int64_t>(sampling.seed),
                               std::ssize(request.prompt)};
    for (const float number : {request.length_penalty, sampling.repetition_penalty,
                               sampling.temperature, sampling.top_p, sampling.min_p})
      words.push_back(std::bit_cast<int32_t>(number));
    for (const auto& ids : {request.prompt, request.stop_tokens.value_or(model_->stop_tokens)})
      words.insert(words.end(), ids.begin(), ids.end());
    return words;
  }

  Position remove(Position sequence) {
    sequence->release(pool_);
    return sequences_.erase(sequence);
  }

  /// Returns whether there is room for all the sequence's tokens.
  bool make_room(Sequence& sequence, bool may_preempt) {
    auto victim = sequences_.rbegin();
    while (sequence.blocks_needed(pool_) > pool_.available()) {
      victim = std::find_if(victim, sequences_.rend(), [&](const Sequence& other) {
        return &other != &sequence && !other.is_scheduled && !other.blocks.empty();
      });
      if (!may_preempt || victim == sequences_.rend()) return false;
      victim->release(pool_);
      ++statistics.preemptions;
    }
    return true;
  }

  void take_blocks(const Context& context, Sequence& sequence) {
    if (sequence.writes_shared_block(pool_)) {
      int32_t& block = sequence.blocks[sequence.cached / block_tokens];
      const int32_t shared = std::exchange(block, pool_.take());
      pool_.release(shared);
      decoder_.copy_block(context, shared, block);
    }
    while (sequence.blocks_needed(pool_) > 0) sequence.blocks.push_back(pool_.take());
  }

  void schedule(const Context& context) {
    pieces_.clear();
    scheduled_.clear();
    int64_t budget = step_tokens_;
    bool admits = true;
    for (auto each = sequences_.begin(); each != sequences_.end() && budget > 0; ++each) {
      const bool is_new = each->blocks.empty();
      if (each->candidates || (is_new && !admits)) continue;
      if (is_new) each->find_prefix(pool_, *model_);
      if (!make_room(*each, !is_new || scheduled_.empty())) {
        if (is_new) each->release(pool_);
        admits = false;
        continue;
      }
      if (is_new) statistics.reused_tokens += each->cached;
      take_blocks(context, *each);
      const int64_t count = std::min(each->length() - each->cached, budget),
                    end = each->cached + count;
      pieces_.push_back({std::span(each->tokens).subspan(each->cached, count), each->cached,
                         each->given_length, each->blocks.data(), end == each->length() ? 1 : 0});
      // Prompts that come together share their blocks from this very step on.
      if (count > 1) each->name_blocks(pool_, end);
      each->is_scheduled = true;
      scheduled_.push_back(each);
      budget -= count;
    }
  }

  void run(const Context& context) {
    const auto rows = std::ranges::count(pieces_, 1, &Piece::picked);
    if (logits_.bytes() < 4 * rows * model_->vocabulary)
      logits_ = Buffer(4 * rows * model_->vocabulary);
    decoder_.run(context, pieces_, logits_.data<float>());
    choices_.clear();
    for (int64_t i = 0, row = 0; i < std::ssize(pieces_); row += pieces_[i++].picked) {
      const Position each = scheduled_[i];
      each->cached += std::ssize(pieces_[i].ids);
      statistics.computed_tokens += std::ssize(pieces_[i].ids);
      each->name_blocks(pool_, each->cached);
      each->is_scheduled = false;
      if (pieces_[i].picked > 0) add_choices(each, row);
    }
  }

  /// Samples fork once their prompt has been computed.
  void add_choices(Position sequence, int64_t row) {
    const Job& job = *sequence->job;
    const Position after = std::next(sequence);
    if (job.search || sequence->generated() > 0) return choices_.push_back({sequence, row});
    bool is_first = true;
    for (int64_t sample = 0; sample < job.samples; ++sample) {
      if (job.cancelled[sample]) continue;
      const Position own = std::exchange(is_first, false)
                               ? sequence
                               : sequences_.insert(after, sequence->fork(pool_));
      own->sample = sample;
      choices_.push_back({own, row});
    }
  }

  void choose_tokens(const Context& context) {
    const int64_t count = std::ssize(choices_), vocabulary = model_->vocabulary;
    const int workers = count > 1 ? workers_for(context, 16 * count * vocabulary) : 1;
    if (std::ssize(samplers_) < workers) samplers_.resize(workers, Sampler(context.isa()));
    run_tasks(context, workers, count, [&](int64_t i, int worker) {
      Sequence& sequence = *choices_[i].sequence;
      const Job& job = *sequence.job;
      const std::span<const float> logits(logits_.data<float>() + choices_[i].row * vocabulary,
                                          vocabulary);
      if (job.search) {
        sequence.candidates =
            samplers_[worker].likeliest(logits, job.sampling.repetition_penalty, sequence.tokens,
                                        job.search->candidates_needed());
      } else {
        choices_[i].token = samplers_[worker].choose(logits, job.sampling, sequence.tokens,
                                                     sequence.sample, sequence.generated());
      }
    });
    std::vector<std::shared_ptr<Job>> searches;
    for (const auto& [sequence, row, token] : choices_) {
      const std::shared_ptr<Job> job = sequence->job;
      if (job->search) {
        if (searches.empty() || searches.back() != job) searches.push_back(job);
        continue;
      }
      const Finish finish = job->finish_after(token, sequence->generated() + 1);
      yielded_.push_back({job->number, sequence->sample, token, finish});
      finish == Finish::not_yet ? append(*sequence, token) : void(remove(sequence));
    }
    for (const std::shared_ptr<Job>& job : searches) advance_search(job);
  }

  void append(Sequence& sequence, int64_t token) {
    sequence.tokens.push_back(token);
    if (sequence.length() - 1 != model_->switches_beyond) return;
    sequence.release(pool_);
    sequence.given_length = sequence.length();
  }

  /// It waits until every beam has its candidates.
  void advance_search(const std::shared_ptr<Job>& job) {
    std::vector<Position> old;
    std::vector<BeamSearch::Beam> beams;
    for (auto each = std::ranges::find(sequences_, job, &Sequence::job);
         each != sequences_.end() && each->job == job; ++each) {
      const auto& candidates = each->candidates;
      if (!candidates) return;
      old.push_back(each);
      beams.push_back({std::span(each->tokens).last(each->generated()), each->score, *candidates});
    }
    const bool failed =
        std::ranges::any_of(beams, [](const auto& beam) { return beam.candidates.empty(); });
    const auto next =
        failed ? std::vector<BeamSearch::Continuation>() : job->search->advance(beams);
    for (const auto& [beam, token, score] : next) {
      Sequence& own = *sequences_.insert(old[0], old[beam]->fork(pool_));
      own.candidates.reset();
      own.score = score;
      append(own, token);
    }
    for (const Position each : old) remove(each);
    const auto finished = job->search->finished();
    for (int64_t sample = 0; next.empty() && sample < job->samples; ++sample) {
      if (job->cancelled[sample]) continue;
      if (failed || sample >= std::ssize(finished)) {
        yielded_.push_back({job->number, sample, -1, Finish::not_finite});
        continue;
      }
      for (const int64_t token : finished[sample].tokens)
        yielded_.push_back({job->number, sample, token, Finish::not_yet});
      yielded_.back().finish = finished[sample].finish;
    }
  }

  std::shared_ptr<const Model> model_;
  int64_t step_tokens_;
  DType cache_type_;
  BlockPool pool_;
  Decoder decoder_;
  int64_t requests_ = 0;
  std::list<Sequence> sequences_;  ///< In the order of their requests.

  // These are one step's.
  std::vector<Piece> pieces_;
  std::vector<Position> scheduled_;
  Buffer logits_;
  std::vector<Choice> choices_;
  std::vector<Sampler> samplers_;
  std::vector<GeneratedToken> yielded_;

 public:
  GeneratorStatistics statistics;
};

}  // namespace language

TokenGenerator::TokenGenerator(const LanguageModel& model, const GeneratorOptions& options)
    : scheduler_(std::make_unique<language::Scheduler>(
          model.model_, options, model.model_->cache_type(Check("generate"), options.cache_type))) {
}
TokenGenerator::TokenGenerator(TokenGenerator&&) noexcept = default;
TokenGenerator& TokenGenerator::operator=(TokenGenerator&&) noexcept = default;
TokenGenerator::~TokenGenerator() = default;

int64_t TokenGenerator::add(const Context& context, const GenerationRequest& request) {
  return scheduler_->add(context, request);
}

void TokenGenerator::cancel(int64_t request, std::optional<int64_t> sample) {
  scheduler_->cancel(request, sample);
}

bool TokenGenerator::idle() const { return scheduler_->idle(); }

std::span<const GeneratedToken> TokenGenerator::step(const Context& context) {
  return scheduler_->step(context);
}

GeneratorStatistics TokenGenerator::statistics() const { return scheduler_->statistics; }

}  // namespace opsmith

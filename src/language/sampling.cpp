#include "language/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/attention/kernels.h"
#include "kernels/formats/kernels.h"
#include "kernels/random/philox.h"

namespace opsmith::language {
namespace {

bool ranks_higher(const Candidate& a, const Candidate& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
}

/// In [0, 1).
double uniform_draw(uint64_t seed, int64_t sample, int64_t draw) {
  const PhiloxBlock block({static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)}, sample,
                          draw);
  return static_cast<double>(uint64_t{block.words[0]} << 21 | block.words[1] >> 11) * 0x1p-53;
}

}  // namespace

void check_sampling(const Check& check, const Sampling& sampling) {
  check.that(sampling.repetition_penalty > 0 && std::isfinite(sampling.repetition_penalty),
             "repetition_penalty must be positive, got {}", sampling.repetition_penalty);
  check.that(sampling.temperature >= 0 && std::isfinite(sampling.temperature),
             "temperature must be zero or more, got {}", sampling.temperature);
  check.that(sampling.top_k >= 0, "top_k must be zero or more, got {}", sampling.top_k);
  check.that(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p must be from 0 to 1, got {}",
             sampling.top_p);
  check.that(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p must be from 0 to 1, got {}",
             sampling.min_p);
}

float Sampler::greatest_of(std::span<const float> values) const {
  float low = 0, high = 0;
  format_kernels(isa_).widen_range(values.data(), DType::float32, std::ssize(values), low, high);
  // That range always holds zero, and some models' logits are all negative, as GPT-2's often are.
  return high == 0 ? std::ranges::max(values) : high;
}

std::span<float> Sampler::copy_of(std::span<const float> logits) {
  // The exponential works on whole vectors.
  scores_.resize(logits.size() + simd::max_lanes);
  std::ranges::copy(logits, scores_.begin());
  return {scores_.data(), logits.size()};
}

void Sampler::penalize(std::span<float> scores, float penalty, std::span<const int64_t> history) {
  if (penalty == 1) return;
  // All are read before any is written, so that a repeated token is penalized once.
  penalized_.clear();
  for (const int64_t token : history)
    penalized_.push_back(scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty);
  for (size_t i = 0; i < history.size(); ++i) scores[history[i]] = penalized_[i];
}

void Sampler::keep_greatest(std::span<const float> scores, int64_t count) {
  candidates_.clear();
  float least = -INFINITY;
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] <= least) continue;
    if (std::ssize(candidates_) == count) {
      std::ranges::pop_heap(candidates_, ranks_higher);
      candidates_.pop_back();
    }
    candidates_.push_back({scores[token], token});
    std::ranges::push_heap(candidates_, ranks_higher);
    if (std::ssize(candidates_) == count) least = candidates_[0].score;
  }
  std::ranges::sort_heap(candidates_, ranks_higher);
}

double Sampler::filter(std::span<const float> weights, double total, const Sampling& sampling) {
  const auto weight_of_candidates = [&] {
    return std::transform_reduce(candidates_.begin(), candidates_.end(), 0.0, std::plus(),
                                 [](const Candidate& each) { return double{each.score}; });
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(weights)) {
    keep_greatest(weights, sampling.top_k);
    total = weight_of_candidates();
  } else {
    // Smaller weights add up to less than top_p leaves out, so they need not be sorted.
    const auto negligible =
        static_cast<float>((1 - sampling.top_p) * total / static_cast<double>(weights.size()));
    const float least = std::clamp(negligible, sampling.min_p, 1.0F);
    candidates_.clear();
    for (int32_t token = 0; token < std::ssize(weights); ++token) {
      if (weights[token] >= least) candidates_.push_back({weights[token], token});
    }
    if (sampling.top_p < 1) std::ranges::sort(candidates_, ranks_higher);
  }
  if (sampling.top_p < 1) {
    size_t kept = 1;
    for (double sum = candidates_[0].score;
         kept < candidates_.size() && sum < sampling.top_p * total; ++kept)
      sum += candidates_[kept].score;
    candidates_.resize(kept);
  }
  // The greatest weight is 1.
  std::erase_if(candidates_, [&](const Candidate& each) {
    return each.score < sampling.min_p || each.score == 0;
  });
  return weight_of_candidates();
}

int64_t Sampler::choose(std::span<const float> logits, const Sampling& sampling,
                        std::span<const int64_t> history, int64_t sample, int64_t draw) {
  const bool is_greedy = sampling.temperature == 0;
  std::span<float> scores;
  if (!is_greedy || sampling.repetition_penalty != 1) {
    logits = scores = copy_of(logits);
    penalize(scores, sampling.repetition_penalty, history);
  }
  const float greatest = greatest_of(logits);
  if (std::isnan(greatest)) return -1;
  if (is_greedy) return std::ranges::find(logits, greatest) - logits.begin();

  for (float& score : scores) score = (score - greatest) / sampling.temperature;
  float zero = 0, total = 0;
  attention_kernels(isa_).exponentiate(scores.data(), std::ssize(scores), zero, total);
  double left = filter(scores, total, sampling) * uniform_draw(sampling.seed, sample, draw);
  for (const Candidate& each : candidates_) {
    left -= each.score;
    if (left < 0) return each.token;
  }
  return candidates_.back().token;
}

std::vector<Candidate> Sampler::likeliest(std::span<const float> logits, float penalty,
                                          std::span<const int64_t> history, int64_t count) {
  if (std::isnan(greatest_of(logits))) return {};
  const std::span<float> scores = copy_of(logits);
  float greatest = 0, total = 0;
  attention_kernels(isa_).exponentiate(scores.data(), std::ssize(scores), greatest, total);
  std::ranges::transform(logits, scores.begin(), [greatest, sum = std::log(total)](float logit) {
    return logit - greatest - sum;
  });
  penalize(scores, penalty, history);
  keep_greatest(scores, count);
  return candidates_;
}

}  // namespace opsmith::language

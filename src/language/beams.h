#pragma once

// Beam search, with the scores and the rule for stopping that `transformers` has by default.

#include <cstdint>
#include <span>
#include <vector>

#include "language/sampling.h"

namespace opsmith::language {

class BeamSearch {
 public:
  struct Beam {
    std::span<const int64_t> generated;
    float score;
    std::span<const Candidate> candidates;
  };
  struct Continuation {
    int64_t beam;
    int64_t token;
    float score;
  };
  struct Hypothesis {
    std::vector<int64_t> tokens;
    float score;
    Finish finish;
  };

  /// The request has its stop tokens and its number of new tokens filled in.
  explicit BeamSearch(const GenerationRequest& request);

  /// How many candidates each beam must bring, so that enough go on even if every beam could stop.
  int64_t candidates_needed() const;
  /// Returns the next beams, or none if the search is over.
  std::vector<Continuation> advance(std::span<const Beam> beams);
  /// Best first.
  std::span<const Hypothesis> finished() const { return finished_; }

 private:
  int64_t width_;
  int64_t most_tokens_;
  float length_penalty_;
  std::vector<int64_t> stop_tokens_;
  std::vector<Hypothesis> finished_;
};

}  // namespace opsmith::language

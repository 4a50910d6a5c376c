#pragma once

// Choosing tokens from a row of logits.

#include <cstdint>
#include <span>
#include <vector>

#include "base/check.h"
#include "opsmith/language_model.h"

namespace opsmith::language {

void check_sampling(const Check& check, const Sampling& sampling);

struct Candidate {
  float score;
  int32_t token;
};

/// One worker's memory for choosing. Logits that are not all finite give no token.
class Sampler {
 public:
  explicit Sampler(Isa isa) : isa_(isa) {}

  /// Returns -1 for no token. `history` is the whole sequence, and `draw` counts its earlier draws.
  int64_t choose(std::span<const float> logits, const Sampling& sampling,
                 std::span<const int64_t> history, int64_t sample, int64_t draw);
  /// The `count` likeliest tokens with their logarithmic probabilities, to which the penalty is
  /// applied, in descending order.
  std::vector<Candidate> likeliest(std::span<const float> logits, float penalty,
                                   std::span<const int64_t> history, int64_t count);

 private:
  /// NaN unless all are finite.
  float greatest_of(std::span<const float> values) const;
  std::span<float> copy_of(std::span<const float> logits);
  void penalize(std::span<float> scores, float penalty, std::span<const int64_t> history);
  /// Leaves the greatest `count` in `candidates_`, in descending order.
  void keep_greatest(std::span<const float> scores, int64_t count);
  /// Leaves those that are kept in `candidates_`, and returns their total weight.
  double filter(std::span<const float> weights, double total, const Sampling& sampling);

  Isa isa_;
  std::vector<float> scores_;
  std::vector<float> penalized_;
  std::vector<Candidate> candidates_;
};

}  // namespace opsmith::language

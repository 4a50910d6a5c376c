#include "language/beams.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>
#include <utility>

namespace opsmith::language {

BeamSearch::BeamSearch(const GenerationRequest& request)
    : width_(request.beams),
      most_tokens_(request.max_new_tokens.value_or(0)),
      length_penalty_(request.length_penalty),
      stop_tokens_(request.stop_tokens.value_or(std::vector<int64_t>())) {}

int64_t BeamSearch::candidates_needed() const { return width_ + std::ssize(stop_tokens_); }

std::vector<BeamSearch::Continuation> BeamSearch::advance(std::span<const Beam> beams) {
  std::vector<Continuation> all, next;
  for (int64_t b = 0; b < std::ssize(beams); ++b) {
    for (const Candidate& each : beams[b].candidates)
      all.push_back({b, each.token, beams[b].score + each.score});
  }
  std::ranges::sort(all, {}, [](const Continuation& each) {
    return std::tuple(-each.score, each.beam, each.token);
  });
  const int64_t length = std::ssize(beams[0].generated) + 1;
  const float divisor = std::pow(static_cast<float>(length), length_penalty_);
  for (int64_t place = 0; place < std::ssize(all) && std::ssize(next) < width_; ++place) {
    const auto [beam, token, score] = all[place];
    const bool stops = std::ranges::count(stop_tokens_, token) > 0;
    if (!stops && length < most_tokens_) {
      next.push_back(all[place]);
    } else if (place < width_) {
      Hypothesis found{{beams[beam].generated.begin(), beams[beam].generated.end()},
                       score / divisor,
                       stops ? Finish::stop_token : Finish::length};
      found.tokens.push_back(token);
      finished_.insert(
          std::ranges::upper_bound(finished_, found.score, std::greater(), &Hypothesis::score),
          std::move(found));
      if (std::ssize(finished_) > width_) finished_.pop_back();
    }
  }
  // It ends when the best beam, were it to stop now, would not beat the worst that has finished.
  if (!next.empty() && std::ssize(finished_) == width_ &&
      next[0].score / divisor <= finished_.back().score)
    next.clear();
  return next;
}

}  // namespace opsmith::language

#include "ops/random/recipe.h"

#include <cfloat>
#include <cmath>

#include "base/arithmetic.h"

namespace opsmith::ops::random {
namespace {

std::optional<Variates> variates_of(const Check& check, RandomEngine engine,
                                    const Distribution& distribution, DType dtype) {
  const double most = dtype == DType::float64 ? DBL_MAX : FLT_MAX;
  const auto normal = [&](Variate kind, double mean, double stddev) {
    check.that(std::abs(mean) <= most && stddev >= 0 && stddev <= most,
               "mean and stddev must be finite, and stddev not negative, got {} and {}", mean,
               stddev);
    return Variates{kind, mean, stddev};
  };
  if (const auto* given = std::get_if<Normal>(&distribution))
    return normal(Variate::normal, given->mean, given->stddev);
  if (const auto* given = std::get_if<LogNormal>(&distribution))
    return normal(Variate::log_normal, given->mean, given->stddev);
  const auto* given = std::get_if<Uniform>(&distribution);
  if (given == nullptr) return {};
  const auto [low, high] = *given;
  check.that(low <= high && low >= -most && high <= most && high - low <= most,
             "low and high must be in order, and a finite distance apart, got {} and {}", low,
             high);
  const bool long_words =
      engine == RandomEngine::threefry2x64 || engine == RandomEngine::threefry4x64;
  const Variate kind = size_of(dtype) == 2                     ? Variate::uniform_of_halves
                       : dtype == DType::float64 && long_words ? Variate::uniform_of_long_words
                                                               : Variate::uniform;
  return Variates{kind, low, high - low};
}

}  // namespace

Recipe::Recipe(const Check& check, const RandomStream& from, const Distribution& distribution,
               const View& out)
    : variates(variates_of(check, from.engine, distribution, out.dtype())),
      element_bytes(size_of(out.dtype())) {
  check.that(from.engine <= RandomEngine::mt19937, "there is no engine number {}",
             static_cast<int>(from.engine));
  check.that(from.engine != RandomEngine::mt19937 || from.seed >> 32 == 0,
             "MT19937's seed must be below 2^32, got {}", from.seed);
  check.that(from.engine != RandomEngine::threefry2x32 || from.subsequence == 0,
             "Threefry2x32 has only subsequence 0, got {}", from.subsequence);
  check.that(out.present(), "out is missing");
  check.writable("out", out);
  int64_t together = 1;
  if (variates) {
    check.that(is_kernel_float(out.dtype()) || out.dtype() == DType::float64,
               "out must be float32, float64, float16 or bfloat16, got {}", out.dtype());
    if (variates->kind == Variate::normal || variates->kind == Variate::log_normal) {
      element_bytes = std::max<int64_t>(element_bytes, 4);
      dropped = static_cast<int64_t>(from.offset / (element_bytes / 4) % 2);
      together = 2;
    }
    if (variates->kind == Variate::uniform && from.engine == RandomEngine::mrg32k3a)
      element_bytes = 4;
  } else if (std::holds_alternative<RandomBits>(distribution)) {
    check.that(out.dtype() != DType::boolean,
               "a bool cannot hold random bits; draw from Bernoulli");
  } else {
    element_bytes = std::holds_alternative<Bernoulli>(distribution) ? 4 : 8;
  }
  first_word = from.offset - dropped * element_bytes / 4;
  const uint64_t words = divide_up(round_up(dropped + out.elements(), together) * element_bytes, 4);
  constexpr uint64_t last_offset = UINT64_MAX - 0xffff;
  check.that(from.offset <= last_offset - words,
             "the stream ends before offset {} and {} words more", from.offset, words);
  next_offset = out.elements() == 0 ? from.offset : (first_word + words + 3) / 4 * 4;
}

}  // namespace opsmith::ops::random

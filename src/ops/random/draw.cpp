// A thread makes a chunk of words in its first-level cache, and then numbers from them.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "base/half.h"
#include "kernels/formats/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/random/alias_table.h"
#include "ops/random/recipe.h"
#include "ops/random/recurrences.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::random {
namespace {

constexpr int64_t chunk_words = 2048;

/// Consecutive words of any engine.
class WordSource {
 public:
  WordSource(const RandomStream& from, Isa isa) : place_(from), isa_(isa) {
    if (from.engine == RandomEngine::xorwow) engine_.emplace<Xorwow>(from);
    if (from.engine == RandomEngine::mrg32k3a) engine_.emplace<Mrg32k3a>(from);
    if (from.engine == RandomEngine::mt19937) engine_.emplace<Twister>(from, isa);
  }

  /// Up to a chunk. They last until the next call.
  uint32_t* next(int64_t count) {
    const auto before =
        static_cast<int64_t>(engine_.index() == 0 ? place_.offset % random_words_together : 0);
    std::visit(
        [&](auto& engine) {
          if constexpr (requires { engine.fill(0, nullptr); }) {
            engine.fill(count, words_);
          } else {
            place_.offset -= before;
            random_kernels(isa_).count[static_cast<int>(place_.engine)](
                place_, round_up(before + count, random_words_together), words_);
            place_.offset += before + count;
          }
        },
        engine_);
    return words_ + before;
  }

 private:
  alignas(64) uint32_t words_[chunk_words + random_words_together];
  RandomStream place_;
  Isa isa_;
  std::variant<std::monostate, Xorwow, Mrg32k3a, Twister> engine_;
};

std::vector<double> weights_of(const Check& check, const ConstView& given) {
  check.rank("weights", given, 1);
  check.that(is_kernel_float(given.dtype()) || given.dtype() == DType::float64,
             "weights must be floats, got {}", given.dtype());
  check.addresses(DType::int32, given.size(0));
  std::vector<double> weights(given.size(0));
  for (int64_t i = 0; i < given.size(0); ++i) {
    const int64_t at = i * given.stride(0);
    weights[i] = given.dtype() == DType::float64 ? given.as<double>()[at]
                                                 : with_float_type(given.dtype(), [&]<class T>(T) {
                                                     return to_float(given.as<T>()[at]);
                                                   });
    check.that(weights[i] >= 0 && std::isfinite(weights[i]),
               "weights[{}] must be finite and not negative, got {}", i, weights[i]);
  }
  check.that(std::ranges::any_of(weights, [](double weight) { return weight > 0; }),
             "no weight is positive");
  return weights;
}

/// The type holds every whole number from zero to this.
int64_t largest_whole(DType dtype) {
  constexpr std::pair<DType, int64_t> limits[] = {
      {DType::boolean, 1},        {DType::int8, 127},        {DType::uint8, 255},
      {DType::bfloat16, 256},     {DType::float16, 2048},    {DType::int16, 32767},
      {DType::float32, 1 << 24},  {DType::int32, INT32_MAX}, {DType::int64, INT32_MAX},
      {DType::float64, INT32_MAX}};
  const auto* found = std::ranges::find(limits, dtype, &std::pair<DType, int64_t>::first);
  return found == std::end(limits) ? -1 : found->second;
}

/// Turns the words of a chunk into its elements.
class Maker {
 public:
  Maker(const Check& check, const Recipe& recipe, RandomEngine engine,
        const Distribution& distribution, DType dtype, Isa isa)
      : recipe_(recipe),
        distribution_(distribution),
        dtype_(dtype),
        isa_(isa),
        modular_(engine == RandomEngine::mrg32k3a) {
    if (const auto* bernoulli = std::get_if<Bernoulli>(&distribution)) {
      check.that(bernoulli->probability >= 0 && bernoulli->probability <= 1,
                 "probability must be from 0 to 1, got {}", bernoulli->probability);
      table_ = AliasTable({1, 1}, 0);
    } else if (const auto* poisson = std::get_if<Poisson>(&distribution)) {
      check.that(poisson->rate >= 0 && poisson->rate <= 1e9, "rate must be from 0 to 1e9, got {}",
                 poisson->rate);
      table_ = AliasTable::poisson(poisson->rate);
    } else if (const auto* discrete = std::get_if<Discrete>(&distribution)) {
      table_ = AliasTable(weights_of(check, discrete->weights), 0);
    }
    check.that(table_.largest() <= largest_whole(dtype),
               "out is {}, which cannot hold every whole number up to {}", dtype, table_.largest());
  }

  /// `count` is even for normal numbers. `words` is used up.
  void make(uint32_t* words, int64_t count, std::byte* out) const {
    if (modular_ && recipe_.variates && recipe_.variates->kind == Variate::uniform)
      return dtype_ == DType::float32 ? divide_by_modulus<float>(words, count, out)
                                      : divide_by_modulus<double>(words, count, out);
    for (int64_t i = 0; modular_ && i < divide_up(count * recipe_.element_bytes, 4); ++i)
      words[i] = static_cast<uint32_t>(uint64_t{words[i] - 1} * UINT32_MAX / (Mrg32k3a::m1 - 1));
    if (recipe_.variates) return make_floats(*recipe_.variates, words, count, out);
    if (std::holds_alternative<RandomBits>(distribution_)) {
      std::memcpy(out, words, count * recipe_.element_bytes);
      return;
    }
    if (const auto* bernoulli = std::get_if<Bernoulli>(&distribution_)) {
      const auto threshold = static_cast<uint64_t>(std::llround(bernoulli->probability * 0x1p32));
      const auto low = static_cast<uint32_t>(threshold),
                 always = static_cast<uint32_t>(threshold >> 32);
      for (int64_t i = 0; i < count; ++i) words[i] = static_cast<uint32_t>(words[i] < low) | always;
    } else {
      for (int64_t i = 0; i < count; ++i) words[i] = table_(words[2 * i], words[2 * i + 1]);
    }
    store_wholes(reinterpret_cast<const int32_t*>(words), count, out);
  }

 private:
  template <class T>
  void divide_by_modulus(const uint32_t* words, int64_t count, std::byte* out) const {
    const auto location = static_cast<T>(recipe_.variates->location),
               scale = static_cast<T>(recipe_.variates->scale);
    for (int64_t i = 0; i < count; ++i)
      reinterpret_cast<T*>(out)[i] =
          location + scale * static_cast<T>(words[i] / double{Mrg32k3a::m1});
  }

  void make_floats(const Variates& variates, const uint32_t* words, int64_t count,
                   std::byte* out) const {
    const RandomKernels& kernels = random_kernels(isa_);
    if (dtype_ == DType::float64)
      return kernels.doubles(variates, words, count, reinterpret_cast<double*>(out));
    if (dtype_ == DType::float32)
      return kernels.floats(variates, words, count, reinterpret_cast<float*>(out));
    alignas(64) float wide[2 * chunk_words];
    kernels.floats(variates, words, round_up(count, 2), wide);
    format_kernels(isa_).convert(wide, DType::float32, count, out, dtype_);
  }

  void store_wholes(const int32_t* wholes, int64_t count, std::byte* out) const {
    const auto as = [&]<class T>(T* typed) {
      std::transform(wholes, wholes + count, typed,
                     [](int32_t whole) { return static_cast<T>(whole); });
    };
    if (dtype_ == DType::float64) return as(reinterpret_cast<double*>(out));
    if (dtype_ == DType::int64) return as(reinterpret_cast<int64_t*>(out));
    if (dtype_ == DType::int32) return as(reinterpret_cast<int32_t*>(out));
    if (dtype_ == DType::int16) return as(reinterpret_cast<int16_t*>(out));
    if (size_of(dtype_) == 1) return as(reinterpret_cast<uint8_t*>(out));
    alignas(64) float wide[chunk_words];
    as(wide);
    format_kernels(isa_).convert(wide, DType::float32, count, out, dtype_);
  }

  const Recipe& recipe_;
  const Distribution& distribution_;
  DType dtype_;
  Isa isa_;
  bool modular_;
  AliasTable table_;
};

}  // namespace
}  // namespace ops::random

uint64_t draw(const Context& context, const RandomStream& from, const Distribution& distribution,
              View out) {
  using namespace ops::random;
  const Check check("draw");
  const Recipe recipe(check, from, distribution, out);
  const Maker maker(check, recipe, from.engine, distribution, out.dtype(), context.isa());
  if (out.elements() == 0) return from.offset;

  // Places count from the dropped element. Threads share fours of them, which are whole words.
  const ContiguousOutput output(out);
  const int64_t size = size_of(out.dtype()), places = recipe.dropped + out.elements();
  const int64_t chunk = 4 * chunk_words / recipe.element_bytes;
  const bool paired = recipe.variates && recipe.variates->kind >= Variate::normal;
  const auto fill = [&](int64_t begin, int64_t end) {
    RandomStream start = from;
    start.offset = recipe.first_word + begin * recipe.element_bytes;
    WordSource source(start, context.isa());
    for (begin *= 4, end = std::min(4 * end, places); begin < end; begin += chunk) {
      const int64_t count = std::min(chunk, end - begin),
                    made = paired ? round_up(count, 2) : count;
      const int64_t skipped = begin == 0 ? recipe.dropped : 0;
      uint32_t* words = source.next(divide_up(made * recipe.element_bytes, 4));
      std::byte* to = output.as<std::byte>() + (begin + skipped - recipe.dropped) * size;
      if (made == count - skipped) {
        maker.make(words, count, to);
      } else {
        alignas(64) std::byte whole_pairs[4 * chunk_words];
        maker.make(words, made, whole_pairs);
        std::memcpy(to, whole_pairs + skipped * size, (count - skipped) * size);
      }
    }
  };
  // A jump of MT19937 takes longer than most draws.
  if (from.engine == RandomEngine::mt19937) {
    fill(0, divide_up(places, 4));
  } else {
    for_each_share(context, divide_up(places, 4), 16 * recipe.element_bytes, fill);
  }
  output.commit(context);
  return recipe.next_offset;
}

}  // namespace opsmith

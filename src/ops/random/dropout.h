#pragma once

// Dropout's mask, which is never stored: a backward pass draws the same words again.

#include <cstdint>
#include <string_view>

#include "base/arithmetic.h"
#include "base/check.h"
#include "kernels/random/kernels.h"

namespace opsmith::ops::random {

class DropoutMask {
 public:
  DropoutMask(const Check& check, Isa isa, std::string_view name, double probability)
      : kernels_(random_kernels(isa)),
        probability_(static_cast<float>(probability)),
        scale_(probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0) {
    check.that(probability >= 0 && probability <= 1, "{} must be from 0 to 1, got {}", name,
               probability);
  }

  bool drops() const { return probability_ > 0; }

  /// Draws a word of Philox for each element. The offset is a multiple of `random_words_together`,
  /// and so is the room in `words`.
  void draw(const RandomStream& from, int64_t count, uint32_t* words) const {
    kernels_.count[static_cast<int>(RandomEngine::philox)](
        from, round_up(count, random_words_together), words);
  }

  /// `out` may be `x`.
  void apply(const uint32_t* words, const void* x, DType dtype, int64_t count, void* out) const {
    kernels_.drop({words, probability_, scale_}, x, dtype, count, out);
  }

 private:
  const RandomKernels& kernels_;
  float probability_;
  float scale_;
};

}  // namespace opsmith::ops::random

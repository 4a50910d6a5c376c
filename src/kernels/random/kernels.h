#pragma once

#include <cstdint>

#include "kernels/dispatch.h"
#include "opsmith/random.h"

namespace opsmith {

/// Kernels make and read words in multiples of this.
inline constexpr int64_t random_words_together = 256;
inline constexpr int64_t twister_words = 624;

enum class Variate : uint8_t {
  uniform,
  uniform_of_halves,      ///< Two float32 from each word.
  uniform_of_long_words,  ///< float64 from the top bits of 64.
  normal,
  log_normal,
};

/// Each number is `location` + `scale` * its standard form.
struct Variates {
  Variate kind;
  double location;
  double scale;
};

struct DropoutWords {
  const uint32_t* words;  ///< One for each element. Whole vectors are read.
  float probability;
  float scale;  ///< Of the elements that are kept.
};

struct RandomKernels {
  /// By engine, for Philox and Threefry. The offset is a multiple of `random_words_together`.
  void (*count[5])(const RandomStream& from, int64_t words, uint32_t* out);
  /// Replaces MT19937's words with the next as many.
  void (*twist)(uint32_t* state);
  void (*temper)(const uint32_t* state, int64_t count, uint32_t* out);
  void (*floats)(const Variates& variates, const uint32_t* words, int64_t count, float* out);
  void (*doubles)(const Variates& variates, const uint32_t* words, int64_t count, double* out);
  void (*drop)(const DropoutWords& mask, const void* x, DType dtype, int64_t count, void* out);
};

OPSMITH_DISPATCH(RandomKernels, random_kernels)

}  // namespace opsmith

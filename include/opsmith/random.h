#pragma once

// Random numbers. Each element depends only on its place in a stream, and never on the threads.
// docs/random.md defines the streams and the distributions.

#include <cstdint>
#include <variant>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

enum class RandomEngine : uint8_t {
  philox,
  threefry2x32,
  threefry2x64,
  threefry4x32,
  threefry4x64,
  xorwow,
  mrg32k3a,
  mt19937
};

/// A place in a stream of 32-bit words. These four numbers are all the state there is.
struct RandomStream {
  uint64_t seed = 0;         ///< Below 2^32 for MT19937.
  uint64_t subsequence = 0;  ///< Zero for Threefry2x32, whose counter has no room for one.
  uint64_t offset = 0;       ///< In words.
  RandomEngine engine = RandomEngine::philox;
};

/// The stream's own bytes, as elements of any type.
struct RandomBits {};

// These three fill float32, float64, float16 or bfloat16.

/// On (low, high], before rounding.
struct Uniform {
  double low = 0;
  double high = 1;
};
struct Normal {
  double mean = 0;
  double stddev = 1;
};
/// The exponential of a normal number.
struct LogNormal {
  double mean = 0;
  double stddev = 1;
};

// These three fill any type of real numbers that holds all their values.

struct Bernoulli {
  double probability = 0.5;
};
struct Poisson {
  double rate = 1;  ///< At most 10^9.
};
/// i, with a probability in proportion to `weights[i]`, a vector of floats on the host.
struct Discrete {
  ConstView weights;
};

using Distribution =
    std::variant<RandomBits, Uniform, Normal, LogNormal, Bernoulli, Poisson, Discrete>;

/// Fills `out`, which may have any strides, in row-major order. Returns the offset for the next
/// draw: the first multiple of 4 that this one has left unused.
uint64_t draw(const Context& context, const RandomStream& from, const Distribution& distribution,
              View out);

struct Dropout {
  double probability = 0;  ///< That an element is dropped.
  uint64_t seed = 0;       ///< Of the Philox stream that chooses them.
};

/// Multiplies each element by zero or by 1 / (1 - probability). Element i, in row-major order, gets
/// zero if the top 24 bits of the stream's word i, as a fraction, are below the probability. The
/// same call on a gradient is the backward pass. `x` is float32, float16 or bfloat16, and `out` has
/// its type and shape, and may be `x`.
void dropout(const Context& context, ConstView x, View out, const Dropout& options);

struct SobolOptions {
  int bits = 32;        ///< A direction number is a fraction of 2^bits. At most 64.
  uint64_t first = 0;   ///< The number of the first point.
  ConstView shifts{};   ///< [dimensions], to exclusive-or each point with.
  bool normal = false;  ///< Maps each point through the inverse normal distribution.
};

/// `directions` is int32 or int64 [dimensions, count], which give 2^count points. `out` is
/// [points, dimensions]: float32 or float64 for fractions, or int32 or int64 for their bits.
void sobol(const Context& context, ConstView directions, View out,
           const SobolOptions& options = {});

}  // namespace opsmith

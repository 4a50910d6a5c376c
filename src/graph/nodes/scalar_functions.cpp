#include "graph/nodes/scalar_functions.h"

#include <cmath>
#include <numbers>
#include <type_traits>

#include "base/check.h"
#include "base/unaligned.h"

namespace opsmith::graph {
namespace {

/// A bool as it is stored. Any byte but zero is true.
enum class Flag : uint8_t {};

/// Applies `function` to each element of a tile, whose operands have the types `In`.
template <auto function, class... In>
void each_element(const MapRows& m) {
  [&]<size_t... n>(std::index_sequence<n...>) {
    const int64_t steps[] = {m.in[n].repeated ? 0 : int64_t{sizeof(In)}...};
    for (int64_t r = 0, count = m.count; r < m.rows; ++r) {
      const std::byte* const rows[] = {m.in[n].row(r)...};
      std::byte* const out = m.out.row(r);
      for (int64_t c = 0; c < count; ++c) {
        const auto result = function(m, read_unaligned<In>(rows[n] + c * steps[n])...);
        write_unaligned(out + c * sizeof(result), result);
      }
    }
  }(std::index_sequence_for<In...>{});
}

template <class To, class From>
To convert_value(const MapRows& /*tile*/, From x) {
  if constexpr (std::is_same_v<From, Flag>) {
    return static_cast<To>(x != Flag{});
  } else if constexpr (std::is_same_v<To, Flag>) {
    return static_cast<Flag>(x != 0);
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    // C++ leaves the other values undefined. They get what x86 gives them.
    return static_cast<To>(std::abs(x) < 0x1p63 ? static_cast<int64_t>(x) : INT64_MIN);
  } else {
    return static_cast<To>(x);
  }
}

auto with_plain_type(DType dtype, const auto& body) {
  switch (dtype) {
    case DType::float32:
      return body(float{});
    case DType::float64:
      return body(double{});
    case DType::int8:
      return body(int8_t{});
    case DType::int16:
      return body(int16_t{});
    case DType::int32:
      return body(int32_t{});
    case DType::uint8:
      return body(uint8_t{});
    case DType::boolean:
      return body(Flag{});
    default:
      return body(int64_t{});
  }
}

template <class T>
constexpr bool is_wide = std::is_floating_point_v<T> || std::is_same_v<T, int64_t>;

template <class T>
T float_remainder(T a, T b) {
  const T rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// Python's rule, which agrees with `float_remainder` where the plain quotient would round up.
template <class T>
T float_floor_quotient(T a, T b) {
  if (b == 0) return a / b;
  const T rest = std::fmod(a, b);
  const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  return quotient == 0 ? std::copysign(T{0}, a / b) : std::floor(quotient + T{0.5});
}

int64_t integer_rest(int64_t a, int64_t b) {
  Check("map").that(b != 0, "the integer {} was divided by zero", a);
  return b == -1 ? 0 : a % b;
}

int64_t integer_quotient(int64_t a, int64_t b, bool rounds_down) {
  const bool inexact = integer_rest(a, b) != 0;
  if (b == -1) return static_cast<int64_t>(-static_cast<uint64_t>(a));
  return a / b - (rounds_down && inexact && (a < 0) != (b < 0) ? 1 : 0);
}

int64_t integer_remainder(int64_t a, int64_t b) {
  const int64_t rest = integer_rest(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

uint64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, factor = base;
  for (uint64_t left = exponent; left != 0; left >>= 1, factor *= factor) {
    if ((left & 1) != 0) result *= factor;
  }
  return result;
}

int64_t checked_index(int64_t index, int64_t count) {
  Check("index").that(below(index, count), "{} is out of range for an axis of size {}",
                      index < 0 ? index - count : index, count);
  return index;
}

template <class T>
T logistic(T x) {
  return 1 / (1 + std::exp(-x));
}

template <class T>
T bounded(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// Each expression reads `a`, `b`, and the tile `m`, whose bounds and alpha are the step's.
#define OPSMITH_UNARY(name, ...) \
  case Function::name:           \
    return each_element<         \
        []([[maybe_unused]] const MapRows& m, T a) { return static_cast<T>(__VA_ARGS__); }, T>
#define OPSMITH_BINARY(name, Result, ...)                                                          \
  case Function::name:                                                                             \
    return each_element<[](const MapRows&, T a, T b) { return static_cast<Result>(__VA_ARGS__); }, \
                        T, T>

template <class T>
ScalarKernel common_kernel(Function function) {
  switch (function) {
    OPSMITH_BINARY(equal, int64_t, a == b);
    OPSMITH_BINARY(not_equal, int64_t, a != b);
    OPSMITH_BINARY(less, int64_t, a < b);
    OPSMITH_BINARY(less_equal, int64_t, a <= b);
    case Function::where:
      return each_element<[](const MapRows&, int64_t chosen, T a, T b) {
        return chosen != 0 ? a : b;
      },
                          int64_t, T, T>;
    default:
      return nullptr;
  }
}

template <class T>
ScalarKernel float_kernel(Function function) {
  switch (function) {
    OPSMITH_UNARY(expm1, std::expm1(a));
    OPSMITH_UNARY(log1p, std::log1p(a));
    OPSMITH_UNARY(sin, std::sin(a));
    OPSMITH_UNARY(cos, std::cos(a));
    OPSMITH_UNARY(tan, std::tan(a));
    OPSMITH_UNARY(asin, std::asin(a));
    OPSMITH_UNARY(acos, std::acos(a));
    OPSMITH_UNARY(atan, std::atan(a));
    OPSMITH_UNARY(sinh, std::sinh(a));
    OPSMITH_UNARY(cosh, std::cosh(a));
    OPSMITH_UNARY(asinh, std::asinh(a));
    OPSMITH_UNARY(acosh, std::acosh(a));
    OPSMITH_UNARY(atanh, std::atanh(a));
    OPSMITH_BINARY(atan2, T, std::atan2(a, b));
    OPSMITH_BINARY(floor_div, T, float_floor_quotient(a, b));
    OPSMITH_BINARY(trunc_div, T, std::trunc(a / b));
    OPSMITH_BINARY(remainder, T, float_remainder(a, b));
    OPSMITH_BINARY(fmod, T, std::fmod(a, b));
    default:
      return common_kernel<T>(function);
  }
}

ScalarKernel double_kernel(Function function) {
  using T = double;
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  switch (function) {
    OPSMITH_UNARY(abs, std::abs(a));
    OPSMITH_UNARY(neg, -a);
    OPSMITH_UNARY(square, a * a);
    OPSMITH_UNARY(sqrt, std::sqrt(a));
    OPSMITH_UNARY(rsqrt, 1 / std::sqrt(a));
    OPSMITH_UNARY(clamp, bounded<T>(a, m.min, m.max));
    OPSMITH_UNARY(leaky_relu, a < 0 ? a * m.alpha : a);
    OPSMITH_UNARY(elu, a < 0 ? std::expm1(a) * m.alpha : a);
    OPSMITH_UNARY(hardsigmoid, bounded<T>(a + 3, 0, 6) / 6);
    OPSMITH_UNARY(hardswish, a * bounded<T>(a + 3, 0, 6) / 6);
    OPSMITH_UNARY(sigmoid, logistic(a));
    OPSMITH_UNARY(silu, a * logistic(a));
    OPSMITH_UNARY(tanh, std::tanh(a));
    OPSMITH_UNARY(round, std::nearbyint(a));
    OPSMITH_UNARY(trunc, std::trunc(a));
    OPSMITH_UNARY(ceil, std::ceil(a));
    OPSMITH_UNARY(floor, std::floor(a));
    OPSMITH_UNARY(gelu, a * std::erfc(-a / sqrt2) / 2);
    OPSMITH_UNARY(gelu_tanh, a * logistic(2 * sqrt2 * inv_sqrtpi * (a + 0.044715 * a * a * a)));
    OPSMITH_UNARY(exp, std::exp(a));
    OPSMITH_UNARY(log, std::log(a));
    OPSMITH_UNARY(erf, std::erf(a));
    OPSMITH_BINARY(div, T, a / b);
    OPSMITH_BINARY(add, T, a + b);
    OPSMITH_BINARY(sub, T, a - b);
    OPSMITH_BINARY(mul, T, a * b);
    OPSMITH_BINARY(minimum, T, a < b || std::isnan(a) ? a : b);
    OPSMITH_BINARY(maximum, T, a > b || std::isnan(a) ? a : b);
    OPSMITH_BINARY(pow, T, std::pow(a, b));
    default:
      return float_kernel<T>(function);
  }
}

ScalarKernel integer_kernel(Function function) {
  using T = int64_t;
  // Unsigned arithmetic wraps.
  using U = uint64_t;
  switch (function) {
    OPSMITH_UNARY(abs, a < 0 ? -U(a) : U(a));
    OPSMITH_UNARY(neg, -U(a));
    OPSMITH_UNARY(square, U(a) * U(a));
    OPSMITH_BINARY(add, T, U(a) + U(b));
    OPSMITH_BINARY(sub, T, U(a) - U(b));
    OPSMITH_BINARY(mul, T, U(a) * U(b));
    OPSMITH_BINARY(minimum, T, std::min(a, b));
    OPSMITH_BINARY(maximum, T, std::max(a, b));
    OPSMITH_BINARY(pow, T, integer_power(a, b));
    OPSMITH_BINARY(floor_div, T, integer_quotient(a, b, true));
    OPSMITH_BINARY(trunc_div, T, integer_quotient(a, b, false));
    OPSMITH_BINARY(remainder, T, integer_remainder(a, b));
    OPSMITH_BINARY(fmod, T, integer_rest(a, b));
    OPSMITH_BINARY(bit_and, T, a & b);
    OPSMITH_BINARY(bit_or, T, a | b);
    OPSMITH_BINARY(bit_xor, T, a ^ b);
    OPSMITH_BINARY(shift_left, T, below(b, 64) ? U(a) << b : 0);
    OPSMITH_BINARY(shift_right, T, a >> (below(b, 64) ? b : 63));
    OPSMITH_BINARY(check_index, T, checked_index(a, std::max<T>(b, 0)));
    default:
      return common_kernel<T>(function);
  }
}

#undef OPSMITH_UNARY
#undef OPSMITH_BINARY

}  // namespace

DType wide_type(DType dtype) {
  return is_kernel_float(dtype) ? DType::float32 : dtype == DType::float64 ? dtype : DType::int64;
}

ScalarKernel scalar_kernel(Function function, DType wide) {
  if (wide == DType::int64) return integer_kernel(function);
  return wide == DType::float64 ? double_kernel(function) : float_kernel<float>(function);
}

ScalarKernel conversion_kernel(DType from, DType to) {
  return with_plain_type(from, [&]<class From>(From) {
    return with_plain_type(to, []<class To>(To) -> ScalarKernel {
      if constexpr (is_wide<From> || is_wide<To>)
        return each_element<convert_value<To, From>, From>;
      return nullptr;
    });
  });
}

ScalarKernel narrowing_kernel(DType dtype) {
  if (is_kernel_float(dtype)) {
    return with_float_type(dtype, []<class T>(T) -> ScalarKernel {
      return each_element<[](const MapRows&, float x) { return to_float(from_float<T>(x)); },
                          float>;
    });
  }
  return with_plain_type(dtype, []<class T>(T) -> ScalarKernel {
    return each_element<[](const MapRows& m, int64_t x) {
      return convert_value<int64_t>(m, convert_value<T>(m, x));
    },
                        int64_t>;
  });
}

}  // namespace opsmith::graph

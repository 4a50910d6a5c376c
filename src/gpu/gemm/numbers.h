#pragma once

// The arithmetic of each input type. Each class has:
//   Value                           an operand in shared memory, and a sum;
//   depth                           how many steps along k one Value covers;
//   read(matrices, element, left)   the Value at an element that has `left` steps from it on;
//   add_product(sum, a, b)
//   finish(task, sum, c, d)         writes element `d` of the output.
// Those that tensor cores sum can also finish an aligned run of elements at once:
//   read_run(matrices, element)
//   finish_run(task, sums, addends, d)

#include "gpu/dialect.h"

#include "gpu/gemm/arguments.h"
#include "gpu/packets.h"

namespace opsmith::gpu {

inline constexpr int finished_run = 4;

template <class T>
OPSMITH_DEVICE T& element_of(const Matrices& matrices, int64_t element) {
  return reinterpret_cast<T*>(matrices.data)[element];
}

template <class T>
OPSMITH_DEVICE Packet<T, finished_run>& run_from(const Matrices& matrices, int64_t element) {
  return *reinterpret_cast<Packet<T, finished_run>*>(&element_of<T>(matrices, element));
}

OPSMITH_DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
OPSMITH_DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }

template <class Stored>
struct Floats {
  using Value = float;
  static constexpr int depth = 1;

  OPSMITH_DEVICE static float read(const Matrices& from, int64_t element, int /*left*/) {
    return widen(element_of<Stored>(from, element));
  }
  OPSMITH_DEVICE static float add_product(float sum, float a, float b) { return fused(a, b, sum); }
  OPSMITH_DEVICE static void finish(const Multiply& task, float sum, int64_t c, int64_t d) {
    float addend = 0;
    if (task.c.data != nullptr)
      with_float_type(task.c.dtype, [&]<class T>(T) { addend = widen(element_of<T>(task.c, c)); });
    sum = result_of(task, sum, addend);
    with_float_type(task.d.dtype, [&]<class T>(T) { element_of<T>(task.d, d) = narrow<T>(sum); });
  }

  using Run = Packet<float, finished_run>;

  OPSMITH_DEVICE static Run read_run(const Matrices& from, int64_t element) {
    return with_float_type(from.dtype,
                           [&]<class T>(T) { return widen(run_from<T>(from, element)); });
  }
  OPSMITH_DEVICE static void finish_run(const Multiply& task, Run sums, Run addends, int64_t d) {
#pragma unroll
    for (int i = 0; i < finished_run; ++i) sums[i] = result_of(task, sums[i], addends[i]);
    with_float_type(task.d.dtype, [&]<class T>(T) { run_from<T>(task.d, d) = narrow<T>(sums); });
  }

 private:
  OPSMITH_DEVICE static float result_of(const Multiply& task, float sum, float addend) {
    sum *= static_cast<float>(task.alpha[0]);
    return task.c.data != nullptr ? fused(static_cast<float>(task.beta[0]), addend, sum) : sum;
  }
};

struct Doubles {
  using Value = double;
  static constexpr int depth = 1;

  OPSMITH_DEVICE static double read(const Matrices& from, int64_t element, int /*left*/) {
    return element_of<double>(from, element);
  }
  OPSMITH_DEVICE static double add_product(double sum, double a, double b) {
    return fused(a, b, sum);
  }
  OPSMITH_DEVICE static void finish(const Multiply& task, double sum, int64_t c, int64_t d) {
    sum *= task.alpha[0];
    if (task.c.data != nullptr) sum = fused(task.beta[0], element_of<double>(task.c, c), sum);
    element_of<double>(task.d, d) = sum;
  }
};

template <class T>
struct Complex {
  struct Value {
    T real;
    T imaginary;
  };
  static constexpr int depth = 1;

  OPSMITH_DEVICE static Value read(const Matrices& from, int64_t element, int /*left*/) {
    const Value value = element_of<Value>(from, element);
    return {value.real, from.conjugate ? -value.imaginary : value.imaginary};
  }
  OPSMITH_DEVICE static Value add_product(Value sum, Value a, Value b) {
    return {fused(-a.imaginary, b.imaginary, fused(a.real, b.real, sum.real)),
            fused(a.imaginary, b.real, fused(a.real, b.imaginary, sum.imaginary))};
  }
  OPSMITH_DEVICE static void finish(const Multiply& task, Value sum, int64_t c, int64_t d) {
    sum = scaled(sum, task.alpha);
    if (task.c.data != nullptr) {
      const Value addend = scaled(element_of<Value>(task.c, c), task.beta);
      sum = {sum.real + addend.real, sum.imaginary + addend.imaginary};
    }
    element_of<Value>(task.d, d) = sum;
  }

 private:
  // A real factor is not multiplied as a complex one, which would turn an infinity into NaN.
  OPSMITH_DEVICE static Value scaled(Value value, const double* by) {
    const Value factor{static_cast<T>(by[0]), static_cast<T>(by[1])};
    if (factor.imaginary != 0) return add_product({}, value, factor);
    return {value.real * factor.real, value.imaginary * factor.real};
  }
};

/// int32 that are four int8 each.
struct ByteQuads {
  using Value = int32_t;
  static constexpr int depth = 1;

  OPSMITH_DEVICE static int32_t read(const Matrices& from, int64_t element, int /*left*/) {
    return element_of<int32_t>(from, element);
  }
  OPSMITH_DEVICE static int32_t add_product(int32_t sum, int32_t a, int32_t b) {
    return add_byte_quads(sum, a, b);
  }
  OPSMITH_DEVICE static void finish(const Multiply& task, int32_t sum, int64_t c, int64_t d) {
    const int32_t addend = task.c.data != nullptr ? element_of<int32_t>(task.c, c) : 0;
    element_of<int32_t>(task.d, d) = result_of(task, sum, addend);
  }

  using Run = Packet<int32_t, finished_run>;

  OPSMITH_DEVICE static Run read_run(const Matrices& from, int64_t element) {
    return run_from<int32_t>(from, element);
  }
  OPSMITH_DEVICE static void finish_run(const Multiply& task, Run sums, Run addends, int64_t d) {
#pragma unroll
    for (int i = 0; i < finished_run; ++i) sums[i] = result_of(task, sums[i], addends[i]);
    run_from<int32_t>(task.d, d) = sums;
  }

 private:
  /// The arithmetic is unsigned so that it wraps around.
  OPSMITH_DEVICE static int32_t result_of(const Multiply& task, uint32_t sum, uint32_t addend) {
    const auto wrapping = [](double factor) { return static_cast<uint32_t>(int32_t(factor)); };
    return static_cast<int32_t>(wrapping(task.alpha[0]) * sum + wrapping(task.beta[0]) * addend);
  }
};

struct Bytes : ByteQuads {
  static constexpr int depth = 4;

  OPSMITH_DEVICE static int32_t read(const Matrices& from, int64_t element, int left) {
    const uint8_t* bytes = &element_of<uint8_t>(from, element);
    if (from.column_stride == 1 && left >= depth && is_aligned_for<int32_t>(bytes)) {
      return *reinterpret_cast<const int32_t*>(bytes);
    }
    uint32_t quad = 0;
#pragma unroll
    for (int i = 0; i < depth; ++i) {
      if (i < left) quad |= uint32_t{bytes[i * from.column_stride]} << (8 * i);
    }
    return static_cast<int32_t>(quad);
  }
};

}  // namespace opsmith::gpu

// The Fortran and CBLAS gemm routines, with 32-bit integers, on OpenMP's threads.

#include <algorithm>
#include <cctype>
#include <complex>
#include <cstdio>
#include <exception>
#include <string>
#include <utility>

#include "opsmith/gemm.h"

// The program's handlers, or those of a BLAS that is loaded beside this one, if there are any.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void xerbla_(const char* name, const int* position,
                                                       size_t length);
[[gnu::weak, gnu::visibility("default")]] void cblas_xerbla(int position, const char* name,
                                                            const char* format, ...);
}

namespace {

using opsmith::DType;
using Scalar = std::complex<double>;

struct Matrix {
  char operation;  ///< N, T or C, if it is valid.
  const void* data;
  int leading;

  bool valid() const { return operation == 'N' || operation == 'T' || operation == 'C'; }
  opsmith::Dims strides() const {
    return operation == 'N' ? opsmith::Dims{1, leading} : opsmith::Dims{leading, 1};
  }
};

/// A column-major call.
struct Call {
  char prefix;
  DType dtype;
  int m, n, k;
  Scalar alpha;
  Matrix a, b;
  Scalar beta;
  void* c;
  int c_leading;

  /// The position of the first bad argument of the Fortran routine, or zero.
  int fault() const {
    if (!a.valid()) return 1;
    if (!b.valid()) return 2;
    if (m < 0) return 3;
    if (n < 0) return 4;
    if (k < 0) return 5;
    if (a.leading < std::max(1, a.operation == 'N' ? m : k)) return 8;
    if (b.leading < std::max(1, b.operation == 'N' ? k : n)) return 10;
    return c_leading < std::max(1, m) ? 13 : 0;
  }

  void run() const try {
    const opsmith::View out(c, dtype, {m, n}, {1, c_leading});
    opsmith::gemm(opsmith::OpenMpContext(), {a.data, dtype, {m, k}, a.strides()},
                  {b.data, dtype, {k, n}, b.strides()}, out, out,
                  {alpha, beta, a.operation == 'C', b.operation == 'C'});
  } catch (const std::exception& error) {
    // BLAS has no way to report a lack of memory, or a bad OPSMITH_ISA.
    std::fprintf(stderr, "opsmith: %cgemm failed: %s\n", prefix, error.what());
  }
};

char upper(char letter) {
  return static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
}

void complain(const std::string& name, int position) {
  std::fprintf(stderr, "opsmith: argument %d of %s is not valid\n", position, name.c_str());
}

void call_from_fortran(const Call& call) {
  const int position = call.fault();
  if (position == 0) return call.run();
  const std::string name = upper(call.prefix) + std::string("GEMM ");
  xerbla_ != nullptr ? xerbla_(name.c_str(), &position, name.size())
                     : complain(name.substr(0, 5), position);
}

char operation_of(int cblas_transpose) {
  return cblas_transpose == 111   ? 'N'
         : cblas_transpose == 112 ? 'T'
         : cblas_transpose == 113 ? 'C'
                                  : '?';
}

void call_from_c(int layout, const Call& given) {
  constexpr int row_major = 101;
  constexpr int column_major = 102;
  Call call = given;
  if (layout == row_major) {
    std::swap(call.a, call.b);
    std::swap(call.m, call.n);
  }
  // The reference handler expects the exchanged call's sizes, and exchanges their positions back.
  int position = !given.a.valid()    ? 2
                 : !given.b.valid()  ? 3
                 : call.fault() == 0 ? 0
                                     : call.fault() + 1;
  if (layout != row_major && layout != column_major) position = 1;
  if (position == 0) return call.run();
  const std::string name = std::string("cblas_") + call.prefix + "gemm";
  if (cblas_xerbla != nullptr) return cblas_xerbla(position, name.c_str(), "");
  for (const auto& [one, other] : {std::pair{4, 5}, {9, 11}}) {
    if (layout == row_major && (position == one || position == other))
      position = one + other - position;
  }
  complain(name, position);
}

template <class T>
Scalar scalar_of(T value) {
  return value;
}
template <class T>
Scalar scalar_of(const void* address) {
  return Scalar(*static_cast<const T*>(address));
}

}  // namespace

// `Passed` is how CBLAS passes a scalar of type `T`: by value if it is real.
#define OPSMITH_GEMM(letter, dtype, T, Passed)                                                   \
  extern "C" [[gnu::visibility("default")]] void letter##gemm_(                                  \
      const char* op_a, const char* op_b, const int* m, const int* n, const int* k,              \
      const void* alpha, const void* a, const int* lda, const void* b, const int* ldb,           \
      const void* beta, void* c, const int* ldc) {                                               \
    call_from_fortran({#letter[0],                                                               \
                       dtype,                                                                    \
                       *m,                                                                       \
                       *n,                                                                       \
                       *k,                                                                       \
                       scalar_of<T>(alpha),                                                      \
                       {upper(*op_a), a, *lda},                                                  \
                       {upper(*op_b), b, *ldb},                                                  \
                       scalar_of<T>(beta),                                                       \
                       c,                                                                        \
                       *ldc});                                                                   \
  }                                                                                              \
  extern "C" [[gnu::visibility("default")]] void cblas_##letter##gemm(                           \
      int layout, int op_a, int op_b, int m, int n, int k, Passed alpha, const void* a, int lda, \
      const void* b, int ldb, Passed beta, void* c, int ldc) {                                   \
    call_from_c(layout, {#letter[0],                                                             \
                         dtype,                                                                  \
                         m,                                                                      \
                         n,                                                                      \
                         k,                                                                      \
                         scalar_of<T>(alpha),                                                    \
                         {operation_of(op_a), a, lda},                                           \
                         {operation_of(op_b), b, ldb},                                           \
                         scalar_of<T>(beta),                                                     \
                         c,                                                                      \
                         ldc});                                                                  \
  }

OPSMITH_GEMM(s, DType::float32, float, float)
OPSMITH_GEMM(d, DType::float64, double, double)
OPSMITH_GEMM(c, DType::complex64, std::complex<float>, const void*)
OPSMITH_GEMM(z, DType::complex128, std::complex<double>, const void*)

#pragma once

// For every function that both baseline and per-level code can call. An ordinary inline function
// may be emitted by each, and the linker is free to keep the AVX-512 copy for all callers.
// GPU kernels can call these functions too.
#if defined(__CUDACC__) || defined(__HIP__)
#define OPSMITH_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define OPSMITH_INLINE [[gnu::always_inline]] inline
#endif

// The same for a lambda; it goes after the parameter list.
#define OPSMITH_INLINE_LAMBDA __attribute__((always_inline))

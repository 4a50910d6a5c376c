#pragma once

// The steps of a map that have no vector kernel. They are mostly the integers and bools behind
// masks and positions, which are few.
//
// A map computes in one of three wide types: float32, float64, or int64 for every integer and bool.

#include "kernels/elementwise/kernels.h"
#include "opsmith/graph.h"

namespace opsmith::graph {

using ScalarKernel = void (*)(const MapRows&);

DType wide_type(DType dtype);

/// For operands of a wide type. It is null for `cast`, and for what float32 has vector kernels for.
ScalarKernel scalar_kernel(Function function, DType wide);

/// Converts as PyTorch does. One of the two types is wide, and neither is a 16-bit float.
ScalarKernel conversion_kernel(DType from, DType to);

/// Gives wide values those that they would have in `dtype`, which is not a wide type.
ScalarKernel narrowing_kernel(DType dtype);

}  // namespace opsmith::graph

#pragma once

// Making and copying the constants of a graph.

#include <memory>
#include <vector>

#include "opsmith/graph.h"

namespace opsmith::graph {

Node node_of(Constant constant);

/// The constant's one array, or its codes, scales, offsets and factors, as far as it has them.
std::vector<ConstView*> arrays_of(Constant& constant);
int64_t bytes_of(Constant constant);

/// The same types and shapes, contiguous, in new memory that the result owns. Nothing is copied.
Constant allocated_like(Constant constant);
/// A constant that is described like this one, and that `load` gives when it is needed.
Constant deferred(Constant like, std::function<Constant(const Context&)> load);
/// The constant with its addresses.
Constant loaded(const Context& context, Constant constant);
Constant new_array(DType dtype, const Dims& shape);
Constant copy_of(const Context& context, Constant constant);
/// For filling in what those made.
View writable(const ConstView& view);
ScaledMatrix writable(const ConstScaledMatrix& matrix);

/// A float32 array or a matrix, as the kernels take weights.
ConstScaledMatrix matrix_of(const Constant& constant);
/// A matrix as float32. An array stays as it is.
Constant decoded(const Context& context, const Constant& constant);

/// Whether a layer can multiply 8-bit codes by these weights in int32.
bool takes_codes(const Constant& weights);

}  // namespace opsmith::graph

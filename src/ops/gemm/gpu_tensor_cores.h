#pragma once

// Handing a product to a GPU's tensor cores.

#include "gpu/gemm/arguments.h"
#include "runtime/gpu/call.h"

namespace opsmith::ops::gemm {

bool suits_tensor_cores(const gpu::DeviceTraits& device, const gpu::Multiply& task);

/// An operand that their copies cannot read where it lies is first packed into scratch memory.
void launch_on_tensor_cores(gpu::Call& call, gpu::Multiply task);

}  // namespace opsmith::ops::gemm

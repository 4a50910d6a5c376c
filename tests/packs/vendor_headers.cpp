// Compiles only if our constants are the vendors'.

#include <cuda.h>
#include <hip/hip_runtime_api.h>

#include "runtime/gpu/runtime_constants.h"

using namespace opsmith::gpu;

static_assert(cuda_major_attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(cuda_minor_attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(cuda_multiprocessors_attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(hip_multiprocessors_attribute == hipDeviceAttributeMultiprocessorCount);
static_assert(cuda_shared_bytes_attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(cuda_kernel_shared_bytes_attribute ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(not_capturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(not_capturing == hipStreamCaptureStatusNone);
static_assert(launch_buffer == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT);
static_assert(launch_buffer_size == CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT);
static_assert(cuda_launch_end == CU_LAUNCH_PARAM_END_AS_INT);

// HIP gives its markers only as pointers, which a constant expression cannot hold.
#define OPSMITH_TEXT_OF(macro) OPSMITH_QUOTE(macro)
#define OPSMITH_QUOTE(text) #text
constexpr uintptr_t digit_in(const char* text) {
  while (text[1] != ')' || text[0] < '0') ++text;
  return *text - '0';
}
static_assert(launch_buffer == digit_in(OPSMITH_TEXT_OF(HIP_LAUNCH_PARAM_BUFFER_POINTER)));
static_assert(launch_buffer_size == digit_in(OPSMITH_TEXT_OF(HIP_LAUNCH_PARAM_BUFFER_SIZE)));
static_assert(hip_launch_end == digit_in(OPSMITH_TEXT_OF(HIP_LAUNCH_PARAM_END)));

static_assert(sizeof(hipDeviceProp_t) * 4 <= hip_properties_room);
static_assert(sizeof(hipDeviceProp_t::name) == hip_name_bytes);
static_assert(offsetof(hipDeviceProp_t, name) == 0);

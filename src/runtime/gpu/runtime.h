#pragma once

// The CUDA driver and the HIP runtime, opened at run time. Their module APIs are nearly the same,
// and have been stable for many releases, so the few functions needed are declared here.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "opsmith/gpu.h"

namespace opsmith::gpu {

/// What operators choose their kernels and their grids by.
struct DeviceTraits {
  int multiprocessors;
  /// The most shared memory that a launch may ask for. Kernels for HIP ask for none.
  int shared_bytes;
  /// Whether its pack has the family `tensor_gemm`, as NVIDIA's do from sm_80 on.
  bool tensor_cores;
};

struct LaunchShape {
  uint32_t blocks;
  uint32_t layers;
  uint32_t shared_bytes;
};

/// Every failure is an Error that names the function and the runtime's reason.
class RuntimeLibrary {
 public:
  /// `OPSMITH_GPU_RUNTIME` names a library to open in place of the usual ones.
  static const RuntimeLibrary& of(Runtime runtime);

  /// Null under HIP, which addresses devices by number.
  void* retain_context(int device) const;
  /// Empty if HIP does not say.
  std::string architecture(int device) const;
  DeviceTraits traits(int device) const;
  /// Makes the device this thread's current one. `leave` takes the result, and undoes it.
  int enter(int device, void* context) const;
  void leave(int previous) const noexcept;

  // These use the current device.
  void* load_module(const std::string& path) const;
  void* find_kernel(void* module, const std::string& name) const;
  void* find_variable(void* module, const char* name) const;
  /// Lets the kernel's launches ask for this much shared memory.
  void allow_shared_bytes(void* kernel, int bytes) const;
  void launch(void* kernel, LaunchShape shape, const void* arguments, size_t bytes,
              void* stream) const;
  /// Whether the stream is recording a graph, in which case it runs nothing.
  bool is_capturing(void* stream) const;
  void* allocate(int64_t bytes) const;
  /// Waits for the stream first.
  void release(void* memory, void* stream) const noexcept;
  void zero(void* memory, int64_t bytes, void* stream) const;
  /// Waits for the stream.
  void read(void* to, const void* from, int64_t bytes, void* stream) const;
  void wait_for_stream(void* stream) const;
  void wait_for_device() const;

 private:
  /// Returns a status, of which zero is success.
  template <class... Parameters>
  struct Function {
    const char* name = nullptr;
    int (*address)(Parameters...) = nullptr;
  };

  explicit RuntimeLibrary(Runtime runtime);
  template <class... Parameters, class... Arguments>
  void call(const Function<Parameters...>& function, Arguments... arguments) const;
  int attribute(int device, int which) const;

  bool cuda_;
  Function<unsigned> init_;
  Function<int, const char**> cuda_error_;
  const char* (*hip_error_)(int) = nullptr;
  Function<int*, int> get_handle_;
  Function<int*, int, int> get_attribute_;
  Function<void**, int> retain_context_;
  Function<void*> push_context_;
  Function<void**> pop_context_;
  Function<void*, int> get_properties_;
  Function<int*> get_device_;
  Function<int> set_device_;
  Function<void**, const char*> load_module_;
  Function<void**, void*, const char*> find_kernel_;
  Function<void**, size_t*, void*, const char*> find_variable_;
  Function<void*, int, int> set_kernel_attribute_;
  Function<void*, int*> is_capturing_;
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
           void**, void**>
      launch_;
  Function<void**, size_t> allocate_;
  Function<void*> free_;
  Function<void*, unsigned char, size_t, void*> fill_;
  Function<void*, const void*, size_t, void*> read_;
  Function<void*> wait_for_stream_;
  Function<> wait_for_device_;
};

}  // namespace opsmith::gpu

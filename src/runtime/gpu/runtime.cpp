#include "runtime/gpu/runtime.h"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "base/check.h"
#include "gpu/arguments.h"
#include "runtime/gpu/runtime_constants.h"

namespace opsmith::gpu {
namespace {

void* open_library(bool cuda) {
  std::vector<const char*> names{"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6",
                                 "libamdhip64.so.5"};
  if (cuda) names = {"libcuda.so.1"};
  if (const char* chosen = std::getenv("OPSMITH_GPU_RUNTIME"); chosen != nullptr && *chosen != 0)
    names = {chosen};
  // One that the process has loaded comes first: its streams and memory are the ones we are given.
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_LAZY | only_if_loaded)) return library;
    }
  }
  throw Error(
      format_text("cannot open the {}: {}", cuda ? "CUDA driver" : "HIP runtime", dlerror()));
}

}  // namespace

template <class... Parameters, class... Arguments>
void RuntimeLibrary::call(const Function<Parameters...>& function, Arguments... arguments) const {
  const int status = function.address(arguments...);
  if (status == 0) return;
  const char* reason = cuda_ ? nullptr : hip_error_(status);
  if (cuda_) cuda_error_.address(status, &reason);
  throw Error(format_text("{} failed with status {}: {}", function.name, status,
                          reason != nullptr ? reason : "no reason was given"));
}

RuntimeLibrary::RuntimeLibrary(Runtime runtime) : cuda_(runtime == Runtime::cuda) {
  void* library = open_library(cuda_);
  const auto symbol = [&]<class Address>(Address& address, const char* name) {
    address = reinterpret_cast<Address>(dlsym(library, name));
    if (address == nullptr) throw Error(format_text("the GPU runtime lacks {}", name));
  };
  const auto find = [&](auto& function, const char* cuda_name, const char* hip_name) {
    function.name = cuda_ ? cuda_name : hip_name;
    if (function.name != nullptr) symbol(function.address, function.name);
  };
  find(init_, "cuInit", "hipInit");
  find(cuda_error_, "cuGetErrorString", nullptr);
  if (!cuda_) symbol(hip_error_, "hipGetErrorString");
  find(get_handle_, "cuDeviceGet", "hipDeviceGet");
  find(get_attribute_, "cuDeviceGetAttribute", "hipDeviceGetAttribute");
  find(retain_context_, "cuDevicePrimaryCtxRetain", nullptr);
  find(push_context_, "cuCtxPushCurrent_v2", nullptr);
  find(pop_context_, "cuCtxPopCurrent_v2", nullptr);
  find(get_properties_, nullptr, "hipGetDeviceProperties");
  find(get_device_, nullptr, "hipGetDevice");
  find(set_device_, nullptr, "hipSetDevice");
  find(load_module_, "cuModuleLoad", "hipModuleLoad");
  find(find_kernel_, "cuModuleGetFunction", "hipModuleGetFunction");
  find(find_variable_, "cuModuleGetGlobal_v2", "hipModuleGetGlobal");
  find(set_kernel_attribute_, "cuFuncSetAttribute", nullptr);
  find(is_capturing_, "cuStreamIsCapturing", "hipStreamIsCapturing");
  find(launch_, "cuLaunchKernel", "hipModuleLaunchKernel");
  find(allocate_, "cuMemAlloc_v2", "hipMalloc");
  find(free_, "cuMemFree_v2", "hipFree");
  find(fill_, "cuMemsetD8Async", "hipMemsetD8Async");
  find(read_, "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync");
  find(wait_for_stream_, "cuStreamSynchronize", "hipStreamSynchronize");
  find(wait_for_device_, "cuCtxSynchronize", "hipDeviceSynchronize");
  call(init_, 0U);
}

const RuntimeLibrary& RuntimeLibrary::of(Runtime runtime) {
  if (runtime == Runtime::cuda) {
    static const RuntimeLibrary cuda(runtime);
    return cuda;
  }
  static const RuntimeLibrary hip(runtime);
  return hip;
}

void* RuntimeLibrary::retain_context(int device) const {
  int handle = 0;
  call(get_handle_, &handle, device);
  void* context = nullptr;
  if (cuda_) call(retain_context_, &context, handle);
  return context;
}

int RuntimeLibrary::attribute(int device, int which) const {
  int handle = 0, value = 0;
  call(get_handle_, &handle, device);
  call(get_attribute_, &value, which, handle);
  return value;
}

DeviceTraits RuntimeLibrary::traits(int device) const {
  if (!cuda_) return {attribute(device, hip_multiprocessors_attribute), 0, false};
  return {.multiprocessors = attribute(device, cuda_multiprocessors_attribute),
          .shared_bytes = attribute(device, cuda_shared_bytes_attribute),
          .tensor_cores = attribute(device, cuda_major_attribute) >= 8};
}

std::string RuntimeLibrary::architecture(int device) const {
  if (cuda_) {
    return format_text("sm_{}{}", attribute(device, cuda_major_attribute),
                       attribute(device, cuda_minor_attribute));
  }
  // The struct's layout changes between releases. It starts with the product's name, and its only
  // other text is the architecture, such as "gfx1011:xnack-".
  std::string properties(hip_properties_room, '\0');
  call(get_properties_, properties.data(), device);
  const size_t start = properties.find("gfx", hip_name_bytes);
  if (start == std::string::npos) return {};
  return properties.substr(start, properties.find_first_of({":\0", 2}, start) - start);
}

int RuntimeLibrary::enter(int device, void* context) const {
  int previous = 0;
  if (cuda_) {
    call(push_context_, context);
  } else {
    call(get_device_, &previous);
    call(set_device_, device);
  }
  return previous;
}

void RuntimeLibrary::leave(int previous) const noexcept {
  void* context = nullptr;
  cuda_ ? pop_context_.address(&context) : set_device_.address(previous);
}

void* RuntimeLibrary::load_module(const std::string& path) const {
  void* module = nullptr;
  call(load_module_, &module, path.c_str());
  return module;
}

void* RuntimeLibrary::find_kernel(void* module, const std::string& name) const {
  void* kernel = nullptr;
  call(find_kernel_, &kernel, module, name.c_str());
  return kernel;
}

void* RuntimeLibrary::find_variable(void* module, const char* name) const {
  void* address = nullptr;
  size_t bytes = 0;
  call(find_variable_, &address, &bytes, module, name);
  return address;
}

void RuntimeLibrary::allow_shared_bytes(void* kernel, int bytes) const {
  call(set_kernel_attribute_, kernel, cuda_kernel_shared_bytes_attribute, bytes);
}

bool RuntimeLibrary::is_capturing(void* stream) const {
  int status = not_capturing;
  call(is_capturing_, stream, &status);
  return status != not_capturing;
}

void RuntimeLibrary::launch(void* kernel, LaunchShape shape, const void* arguments, size_t bytes,
                            void* stream) const {
  const auto marker = [](uintptr_t value) { return reinterpret_cast<void*>(value); };
  void* extra[] = {marker(launch_buffer), const_cast<void*>(arguments), marker(launch_buffer_size),
                   &bytes, marker(cuda_ ? cuda_launch_end : hip_launch_end)};
  call(launch_, kernel, shape.blocks, shape.layers, 1U, block_threads, 1U, 1U, shape.shared_bytes,
       stream, nullptr, extra);
}

void* RuntimeLibrary::allocate(int64_t bytes) const {
  void* memory = nullptr;
  call(allocate_, &memory, bytes);
  return memory;
}

void RuntimeLibrary::release(void* memory, void* stream) const noexcept {
  wait_for_stream_.address(stream);
  free_.address(memory);
}

void RuntimeLibrary::zero(void* memory, int64_t bytes, void* stream) const {
  call(fill_, memory, 0, bytes, stream);
}

void RuntimeLibrary::read(void* to, const void* from, int64_t bytes, void* stream) const {
  call(read_, to, from, bytes, stream);
  wait_for_stream(stream);
}

void RuntimeLibrary::wait_for_stream(void* stream) const { call(wait_for_stream_, stream); }

void RuntimeLibrary::wait_for_device() const { call(wait_for_device_); }

}  // namespace opsmith::gpu

#include "placement.h"

#include <dlfcn.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <tuple>
#include <utility>

namespace opsmith::bindings {
namespace {

// PyTorch's GPU library is looked up, not linked, so that one build serves every PyTorch.
struct TorchGpuLibrary {
  TorchGpuLibrary() {
    void* library = dlopen("libtorch_hip.so", RTLD_LAZY | RTLD_NOLOAD);
    runtime = library != nullptr ? gpu::Runtime::hip : gpu::Runtime::cuda;
    if (library == nullptr) library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    current_stream = reinterpret_cast<decltype(current_stream)>(
        dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }

  gpu::Runtime runtime;
  AOTITorchError (*current_stream)(int32_t, void**);
};

const TorchGpuLibrary& torch_gpu_library() {
  static const TorchGpuLibrary library;
  return library;
}

// CPU tensors get here only if a caller names the CUDA dispatch key, as the tests do to reach a
// driver that runs kernels on the CPU. They have no stream.
void* current_stream(TensorDevice device) {
  void* stream = nullptr;
  if (device.is_cpu()) return stream;
  const auto get = torch_gpu_library().current_stream;
  Check("opsmith").that(get != nullptr && get(device.index, &stream) == 0,
                        "PyTorch gives no current stream for cuda:{}", device.index);
  return stream;
}

std::string to_text(TensorDevice device) {
  return device.is_cpu() ? "cpu" : format_text("cuda:{}", device.index);
}

gpu::Stream stream_on(TensorDevice device, gpu::FaultLog* log) {
  const gpu::Runtime runtime = torch_gpu_library().runtime;
  const int number = std::max(device.index, 0);
  if (log != nullptr) return {runtime, number, current_stream(device), *log};
  return gpu::Stream(runtime, number, current_stream(device));
}

using Texts = std::vector<std::string>;

std::tuple<Texts, Texts, Texts> packs() {
  Texts architectures, folders, problems;
  for (const gpu::Pack& pack : gpu::find_packs()) {
    architectures.push_back(pack.architecture);
    folders.push_back(pack.folder);
    problems.push_back(pack.problem);
  }
  return {architectures, folders, problems};
}

}  // namespace

OnGpu::TorchStream::TorchStream(TensorDevice device, std::shared_ptr<gpu::FaultLog> log)
    : Stream(stream_on(device, log.get())), device_(device), kept_log_(std::move(log)) {}

// PyTorch reuses freed memory only on the stream that it was allocated on, which is this one.
std::shared_ptr<void> OnGpu::TorchStream::allocate(int64_t bytes) const {
  const auto tensor =
      std::make_shared<Tensor>(bindings::new_tensor({bytes}, ScalarType::Byte, device_));
  return {tensor, tensor->mutable_data_ptr()};
}

void OnGpu::add(const Tensor& tensor) {
  const TensorDevice device = device_of(tensor);
  if (!device_) device_ = device;
  if (device != *device_) {
    check_.fail("all tensors must be on one device, got {} and {}", to_text(*device_),
                to_text(device));
  }
}

TensorDevice OnGpu::device() const {
  check_.that(device_.has_value(), "there must be at least one tensor");
  return *device_;
}

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_find_packs() -> (str[], str[], str[])");
  m.def("_add_pack_folder(str folder) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_find_packs", TORCH_BOX(&packs));
  m.impl("_add_pack_folder", TORCH_BOX(&gpu::add_pack_folder));
}

}  // namespace opsmith::bindings

#include "bridge.h"

#include <torch/csrc/stable/ops.h>

#include "base/loop_nest.h"
#include "base/out_of_memory.h"
#include "opsmith/memory.h"

namespace opsmith::bindings {
namespace {

class TorchContext final : public Context {
 public:
  int threads() const override { return static_cast<int>(torch::stable::get_num_threads()); }

  void parallel_for(int count, FunctionRef<void(int)> body) const override {
    torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(static_cast<int>(i));
    });
  }
};

DType opaque_of_size(size_t bytes) {
  switch (bytes) {
    case 1:
      return DType::opaque1;
    case 2:
      return DType::opaque2;
    case 4:
      return DType::opaque4;
    case 8:
      return DType::opaque8;
    default:
      return DType::opaque16;
  }
}

int32_t dtype_code(const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

/// PyTorch's code for each type that opsmith computes with.
const auto& known_types() {
  static const std::pair<int32_t, DType> known[] = {
      {aoti_torch_dtype_float32(), DType::float32},
      {aoti_torch_dtype_int64(), DType::int64},
      {aoti_torch_dtype_int32(), DType::int32},
      {aoti_torch_dtype_float16(), DType::float16},
      {aoti_torch_dtype_bfloat16(), DType::bfloat16},
      {aoti_torch_dtype_float64(), DType::float64},
      {aoti_torch_dtype_int8(), DType::int8},
      {aoti_torch_dtype_int16(), DType::int16},
      {aoti_torch_dtype_uint8(), DType::uint8},
      {aoti_torch_dtype_bool(), DType::boolean},
      {aoti_torch_dtype_complex64(), DType::complex64},
      {aoti_torch_dtype_complex128(), DType::complex128},
  };
  return known;
}

DType element_type(const Tensor& tensor) {
  const int32_t code = dtype_code(tensor);
  for (const auto& [known_code, dtype] : known_types()) {
    if (known_code == code) return dtype;
  }
  return opaque_of_size(tensor.element_size());
}

template <class Void>
void check_storage(const Tensor& tensor, const BasicView<Void>& view) {
  // PyTorch has no negative strides, so the first element is the lowest.
  int64_t last = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.size(axis) == 0) return;
    last += (view.size(axis) - 1) * view.stride(axis);
  }
  const int64_t needed = (tensor.storage_offset() + last + 1) * size_of(view.dtype());
  int64_t held = 0;
  if (view.data() != nullptr)
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &held));
  if (held < needed) [[unlikely]] {
    throw MissingStorage(
        tensor, format_text("of shape {} needs {} bytes of storage, but has {}; was it freed?",
                            view.shape(), needed, held));
  }
}

template <class Void>
BasicView<Void> view_at(Void* data, const Tensor& tensor) {
  const auto rank = static_cast<size_t>(tensor.dim());
  int64_t *sizes = nullptr, *strides = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor.get(), &sizes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor.get(), &strides));
  const BasicView<Void> view(data, element_type(tensor), Dims(std::span(sizes, rank)),
                             Dims(std::span(strides, rank)));
  check_storage(tensor, view);
  return view;
}

int32_t dtype_code(ScalarType dtype) { return unbox<int32_t>(box(dtype)); }

Tensor allocate(const Dims& shape, const Dims& strides, int32_t code, TensorDevice device) {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(shape.rank(), shape.begin(), strides.begin(), code, device.type,
                               device.index, &handle) != 0) {
    // The allocator's own message does not survive the stable ABI.
    auto bytes = static_cast<double>(aoti_torch_dtype_element_size(code));
    for (const int64_t size : shape) {
      Check("opsmith").that(size >= 0, "an output cannot have shape {}", shape);
      bytes *= static_cast<double>(size);
    }
    throw OutOfMemory(
        format_text("cannot allocate {} bytes for an output of shape {}",
                    bytes < 0x1p63 ? to_text(static_cast<int64_t>(bytes)) : to_text(bytes), shape));
  }
  Tensor tensor(handle);
  if (!device.is_cpu()) return tensor;
  advise_huge_pages(tensor.mutable_data_ptr(),
                    shape.product() * static_cast<int64_t>(tensor.element_size()));
  return tensor;
}

}  // namespace

const Context& torch_context() {
  static const TorchContext context;
  return context;
}

ConstView view_of(const Tensor& tensor) { return view_at(tensor.const_data_ptr(), tensor); }

ConstView view_of(const OptionalTensor& tensor) {
  return tensor && tensor->defined() ? view_of(*tensor) : ConstView();
}

View borrowed_view_of(const Tensor& tensor) {
  return view_at(const_cast<void*>(tensor.const_data_ptr()), tensor);
}

View mutable_view_of(const Tensor& tensor) { return view_at(tensor.mutable_data_ptr(), tensor); }

View mutable_view_of(const OptionalTensor& tensor) {
  return tensor && tensor->defined() ? mutable_view_of(*tensor) : View();
}

std::vector<ConstView> views_of(const Tensors& tensors) {
  std::vector<ConstView> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) views.push_back(view_of(tensor));
  return views;
}

bool same_dtype(const Tensor& a, const Tensor& b) { return dtype_code(a) == dtype_code(b); }

TensorDevice device_of(const Tensor& tensor) {
  TensorDevice device;
  if (tensor.is_cpu()) return device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &device.index));
  return device;
}

Tensor new_tensor(const Dims& shape, ScalarType dtype, TensorDevice device) {
  return allocate(shape, shape.contiguous_strides(), dtype_code(dtype), device);
}

Tensor new_tensor(const Dims& shape, DType dtype) {
  for (const auto& [code, known] : known_types()) {
    if (known == dtype) return allocate(shape, shape.contiguous_strides(), code, {});
  }
  throw Error(format_text("PyTorch has no type for {}", dtype));
}

Tensor new_tensor(const Dims& shape, const Tensor& like, TensorDevice device) {
  return allocate(shape, shape.contiguous_strides(), dtype_code(like), device);
}

Tensor new_tensor(const Dims& shape, const Dims& order, const Tensor& like,
                  std::optional<ScalarType> dtype) {
  return allocate(shape, dense_strides(shape, order), dtype ? dtype_code(*dtype) : dtype_code(like),
                  {});
}

Tensor tensor_over(const ConstView& view, ScalarType dtype, std::shared_ptr<const void> owner) {
  const auto array = [](const Dims& dims) {
    return torch::headeronly::IntHeaderOnlyArrayRef(dims.begin(), dims.end());
  };
  return torch::stable::from_blob(const_cast<void*>(view.data()), array(view.shape()),
                                  array(view.strides()),
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU), dtype,
                                  [owner = std::move(owner)](void*) {});
}

void warn(const std::string& message) { aoti_torch_warn("", "opsmith", 0, message.c_str()); }

}  // namespace opsmith::bindings

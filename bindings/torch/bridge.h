#pragma once

// Between PyTorch's stable ABI and the core: tensors as views, and PyTorch's threads as a context.

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/check.h"
#include "boxing.h"
#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Ints = std::vector<int64_t>;

/// A tensor has elements that its storage does not hold, as after `untyped_storage().resize_(0)`.
class MissingStorage : public Error {
 public:
  MissingStorage(const Tensor& tensor, const std::string& fault)
      : Error(std::string(subject) + fault), tensor_(tensor.get()) {}

  AtenTensorHandle tensor() const { return tensor_; }
  /// The message without its subject.
  const char* fault() const { return what() + subject.size(); }

 private:
  static constexpr std::string_view subject = "opsmith: a tensor ";
  AtenTensorHandle tensor_;
};

/// Throws if `OPSMITH_ISA` names a level that cannot run.
const Context& torch_context();

/// Each of these throws `MissingStorage` rather than give a view of memory that is not there.
ConstView view_of(const Tensor& tensor);
ConstView view_of(const OptionalTensor& tensor);
std::vector<ConstView> views_of(const Tensors& tensors);
/// For a writable view that is only read. Asking for a mutable pointer would copy a lazy clone.
View borrowed_view_of(const Tensor& tensor);
View mutable_view_of(const Tensor& tensor);
View mutable_view_of(const OptionalTensor& tensor);

bool same_dtype(const Tensor& a, const Tensor& b);

struct TensorDevice {
  int32_t type = aoti_torch_device_type_cpu();
  int32_t index = -1;

  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool operator==(const TensorDevice&) const = default;
};
TensorDevice device_of(const Tensor& tensor);

/// A new contiguous tensor. On the CPU, a large one is on huge pages.
Tensor new_tensor(const Dims& shape, ScalarType dtype, TensorDevice device = {});
Tensor new_tensor(const Dims& shape, DType dtype);
/// The same, with the dtype of `like`.
Tensor new_tensor(const Dims& shape, const Tensor& like, TensorDevice device = {});
/// On the CPU, with its axes in memory in this order, outermost first.
Tensor new_tensor(const Dims& shape, const Dims& order, const Tensor& like,
                  std::optional<ScalarType> dtype);

/// A tensor over somebody else's memory, which `owner` keeps alive for as long as it is in use.
Tensor tensor_over(const ConstView& view, ScalarType dtype, std::shared_ptr<const void> owner);

/// A tensor that takes over the ids.
inline Tensor tensor_of_ids(std::vector<int64_t> ids) {
  const auto owner = std::make_shared<std::vector<int64_t>>(std::move(ids));
  return tensor_over(*owner, ScalarType::Long, owner);
}

/// The value of a tensor of one int64, float32 or float64 element.
template <class T>
T scalar_of(const Check& check, std::string_view name, const Tensor& tensor) {
  const ConstView view = view_of(tensor);
  check.that(view.elements() == 1, "{} must have one element, got shape {}", name, view.shape());
  if constexpr (std::is_same_v<T, double>) {
    if (view.dtype() == DType::float32) return *view.as<float>();
  }
  check.dtype(name, view, dtype_of<T>());
  return *view.as<T>();
}

/// The value that `text` names among `choices`.
template <class T>
T choose(const Check& check, std::string_view name, std::string_view text,
         std::initializer_list<std::pair<std::string_view, T>> choices) {
  for (const auto& [choice, value] : choices) {
    if (choice == text) return value;
  }
  std::string allowed;
  for (const auto& choice : choices) {
    allowed += format_text(allowed.empty() ? "'{}'" : ", '{}'", choice.first);
  }
  check.fail("{} must be one of {}, got '{}'", name, allowed, text);
}

/// Issues a Python warning.
void warn(const std::string& message);

}  // namespace opsmith::bindings

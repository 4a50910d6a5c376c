#pragma once

// Between PyTorch's stack of boxed values and C++ types. This is the only file that names anything
// in `torch::stable::detail`, which PyTorch may change between releases.

#include <torch/csrc/stable/library.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace opsmith::bindings {

using torch::stable::detail::StableLibrary;

/// The type that holds a function's parameter while TORCH_BOX calls it.
template <class Parameter>
using Unboxed = torch::stable::detail::unbox_type_t<Parameter>;

template <class T>
StableIValue box(const T& value) {
  return torch::stable::detail::from(value);
}

template <class T>
T unbox(StableIValue value) {
  return torch::stable::detail::to<T>(value);
}

// PyTorch's own conversion leaks a copy of each string, so TORCH_BOX is given these types instead.
struct StringArgument : std::string {};
struct StringListArgument : std::vector<std::string> {};

}  // namespace opsmith::bindings

template <>
struct torch::stable::detail::UnboxType<std::string> {
  using type = opsmith::bindings::StringArgument;
};

template <>
struct torch::stable::detail::UnboxType<std::optional<std::string>> {
  using type = std::optional<opsmith::bindings::StringArgument>;
};

template <>
struct torch::stable::detail::UnboxType<std::vector<std::string>> {
  using type = opsmith::bindings::StringListArgument;
};

template <>
struct torch::stable::detail::ToImpl<opsmith::bindings::StringArgument> {
  static opsmith::bindings::StringArgument call(StableIValue value, uint64_t /*version*/,
                                                bool /*internal*/) {
    const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owner(
        to<StringHandle>(value), torch_delete_string);
    size_t length = 0;
    const char* text = nullptr;
    TORCH_ERROR_CODE_CHECK(torch_string_length(owner.get(), &length));
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(owner.get(), &text));
    return {{text, length}};
  }
};

template <>
struct torch::stable::detail::ToImpl<opsmith::bindings::StringListArgument> {
  static opsmith::bindings::StringListArgument call(StableIValue value, uint64_t /*version*/,
                                                    bool /*internal*/) {
    const auto strings = to<std::vector<opsmith::bindings::StringArgument>>(value);
    return {std::vector<std::string>(strings.begin(), strings.end())};
  }
};

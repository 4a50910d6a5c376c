#pragma once

// TORCH_BOX, with its string arguments mended: PyTorch's own conversion leaks a copy of each.

#include <torch/csrc/stable/library.h>

#include <memory>
#include <string>

namespace opsmith::bindings {

struct StringArgument : std::string {};

}  // namespace opsmith::bindings

template <>
struct torch::stable::detail::UnboxType<std::string> {
  using type = opsmith::bindings::StringArgument;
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

#include "contract.h"

#include <algorithm>
#include <stdexcept>

#include "base/out_of_memory.h"
#include "base/overlap.h"

namespace opsmith::bindings {
namespace {

struct TensorInMemory {
  Extent extent;
  Tensor* tensor;
  TensorPlace place;
};

/// The declarations between a schema's parentheses, such as "Tensor(a!)[] weights".
std::vector<std::string_view> declarations_in(std::string_view schema) {
  std::vector<std::string_view> declarations;
  size_t start = schema.find('(') + 1;
  for (size_t at = start, depth = 1; depth > 0; ++at) {
    const char next = schema.at(at);
    if (next == '(' || next == '[') ++depth;
    if (next == ')' || next == ']') --depth;
    if (depth > 1 || (depth == 1 && next != ',')) continue;
    const std::string_view declaration = schema.substr(start, at - start);
    // A star only marks where the keyword arguments begin.
    if (!declaration.ends_with('*')) declarations.push_back(declaration);
    start = at + 1;
  }
  return declarations;
}

bool same_view(const ConstView& a, const ConstView& b) {
  return a.data() == b.data() && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.strides() == b.strides();
}

Tensor private_copy_of(const Tensor& tensor) {
  AtenTensorHandle copy = nullptr;
  if (aoti_torch_clone(tensor.get(), &copy) != 0) {
    throw OutOfMemory(format_text("cannot allocate {} bytes to copy an input that is overwritten",
                                  view_of(tensor).bytes()));
  }
  return Tensor(copy);
}

}  // namespace

Contract::Contract(std::string_view schema,
                   std::initializer_list<std::string_view> may_be_destination)
    : name_(schema.substr(0, schema.find('('))) {
  for (std::string_view declaration : declarations_in(schema)) {
    declaration = declaration.substr(0, declaration.find('='));
    const std::string_view name = declaration.substr(declaration.rfind(' ') + 1);
    const bool written = declaration.find('!') != std::string_view::npos;
    arguments_.push_back(
        {std::string(name), written, std::ranges::count(may_be_destination, name) > 0});
    writes_ |= written;
  }
}

std::string Contract::name_of(TensorPlace place) const {
  const std::string& name = arguments_[place.argument].name;
  return place.index < 0 ? name : format_text("{}[{}]", name, place.index);
}

void Contract::separate(CallTensors tensors) const {
  const Check check(name_);
  std::vector<TensorInMemory> all;
  all.reserve(arguments_.size());
  // Destinations come first, because a lazy clone moves to memory of its own when it is written.
  for (const bool written : {true, false}) {
    tensors([&](Tensor& tensor, TensorPlace place) {
      if (arguments_[place.argument].written != written) return;
      const int64_t elements = tensor.numel();
      if (elements == 0) return;
      const auto first = reinterpret_cast<uintptr_t>(written ? tensor.mutable_data_ptr()
                                                             : tensor.const_data_ptr());
      Extent extent{first, first + static_cast<size_t>(elements) * tensor.element_size()};
      if (!tensor.is_contiguous()) {
        const ConstView view = view_of(tensor);
        if (written) check.writable(name_of(place), view);
        extent = extent_of(view);
      }
      all.push_back({extent, &tensor, place});
    });
  }

  // In order of address, a tensor can overlap only those that begin before it ends.
  std::ranges::sort(all, {}, [](const TensorInMemory& each) { return each.extent.begin; });
  for (auto low = all.begin(); low != all.end(); ++low) {
    for (auto high = low + 1; high != all.end() && high->extent.begin < low->extent.end; ++high) {
      const Argument &a = arguments_[low->place.argument], &b = arguments_[high->place.argument];
      if (!a.written && !b.written) continue;
      const ConstView of_a = view_of(*low->tensor), of_b = view_of(*high->tensor);
      if ((a.may_be_destination || b.may_be_destination) && same_view(of_a, of_b)) continue;
      if (!overlap(of_a, of_b)) continue;
      if (a.written && b.written) {
        check.fail("{} and {} are both written, so they must not share memory", name_of(low->place),
                   name_of(high->place));
      }
      Tensor& source = *(a.written ? high : low)->tensor;
      source = private_copy_of(source);
    }
  }
}

void Contract::explain(const std::exception& error, CallTensors tensors) const {
  const Check check(name_);
  if (const auto* missing = dynamic_cast<const MissingStorage*>(&error)) {
    tensors([&](const Tensor& tensor, TensorPlace place) {
      check.that(tensor.get() != missing->tensor(), "{} {}", name_of(place), missing->fault());
    });
  } else if (dynamic_cast<const OutOfMemory*>(&error) != nullptr) {
    check.fail("out of memory: {}", error.what());
  } else if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
             dynamic_cast<const std::length_error*>(&error) != nullptr) {
    // A standard container does not say how much it asked for, so the job's size has to do.
    size_t bytes = 0;
    tensors([&](const Tensor& tensor, TensorPlace) {
      bytes += static_cast<size_t>(tensor.numel()) * tensor.element_size();
    });
    check.fail("out of memory: cannot allocate working space for arguments of {} bytes", bytes);
  }
}

}  // namespace opsmith::bindings

#pragma once

// What a `Plan` holds: phases of independent tasks, which find their arrays through places.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "opsmith/plan.h"
#include "opsmith/view.h"

namespace opsmith {

/// Where some memory will be in a run: at an offset from one of the addresses that the run is
/// given, or at a fixed address. The default is the null address.
struct Place {
  static constexpr int fixed = 0;
  static constexpr int workspace = 1;
  static constexpr int first_input = 2;
  static constexpr int first_output = first_input + std::tuple_size_v<Inputs>;
  static constexpr int bases = first_output + std::tuple_size_v<Outputs>;

  static Place of(const void* address) { return {fixed, reinterpret_cast<uintptr_t>(address)}; }
  Place operator+(int64_t bytes) const { return {base, offset + static_cast<uintptr_t>(bytes)}; }
  explicit operator bool() const { return base != fixed || offset != 0; }

  int base = fixed;
  uintptr_t offset = 0;
};

/// An array as a plan knows it: a view's type, sizes and strides, at a place. Its `data` is null.
struct Array : ConstView {
  Array() = default;
  Array(Place where, const ConstView& layout)
      : ConstView(layout.present()
                      ? ConstView(nullptr, layout.dtype(), layout.shape(), layout.strides())
                      : layout),
        place(layout.present() ? where : Place{}) {}
  Array(Place where, DType dtype, const Dims& shape) : Array(where, {nullptr, dtype, shape}) {}

  /// An array that was prepared, and so is the same in every run.
  static Array fixed(const ConstView& view) { return {Place::of(view.data()), view}; }

  Place place;
};

/// The addresses of one run.
class Frame {
 public:
  Frame(const Inputs& inputs, const Outputs& outputs, std::byte* workspace);

  template <class T = std::byte>
  T* at(Place place) const {
    return reinterpret_cast<T*>(bases_[place.base] + place.offset);
  }
  /// Write through it only if the array is an output or lies in the workspace.
  View view(const Array& array) const {
    return array.present() ? View(at(array.place), array.dtype(), array.shape(), array.strides())
                           : View();
  }

 private:
  std::array<uintptr_t, Place::bases> bases_;
};

struct Task {
  const Frame& frame;
  int64_t number;
  /// The worker's own memory, aligned to a cache line. It keeps its contents from one of the
  /// worker's tasks to the next, but only within a phase.
  std::byte* scratch;
  bool first;  ///< Whether this is the worker's first task of the phase.
};

struct Phase {
  int workers;  ///< How many workers its cost repays.
  int64_t tasks;
  std::function<void(const Task&)> body;
};

struct Schedule {
  /// A workspace holds what the phases hand to each other, and then each worker's scratch memory.
  int64_t workspace_bytes() const { return shared_bytes + workers * scratch_bytes; }

  std::string_view operator_name = "run";
  std::vector<Phase> phases;
  int workers = 1;
  int64_t shared_bytes = 0;
  int64_t scratch_bytes = 0;
  uint32_t needed_bases = 0;  ///< A bit for each input and output that has elements.
  /// Memory that the phases read at fixed addresses.
  std::vector<std::shared_ptr<const void>> kept;
};

void run_schedule(const Context& context, const Schedule& schedule, const Inputs& inputs,
                  const Outputs& outputs, std::byte* workspace);
/// The same, in the workspace that the calling thread keeps between calls.
void run_in_scratch(const Context& context, const Schedule& schedule, const Inputs& inputs,
                    const Outputs& outputs);

}  // namespace opsmith

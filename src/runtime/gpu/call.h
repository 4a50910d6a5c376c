#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "base/arithmetic.h"
#include "base/index_array.h"
#include "gpu/arguments.h"
#include "runtime/gpu/device.h"
#include "runtime/gpu/faults.h"

namespace opsmith::gpu {

struct Grid {
  int64_t threads;  ///< In each layer. A launch may have fewer, which then do more each.
  int64_t layers = 1;
  int shared_bytes = 0;  ///< For each block, besides the kernel's own arrays.
};

/// Who learns of the faults that a call's kernels find.
enum class FaultReaders : uint8_t {
  nobody,
  host,
  host_and_kernels,  ///< Later kernels of the call ask `has_failed`, and then write nothing.
};

/// The layout of the view's axes from `first_axis` on.
StridedLayout layout_of(const ConstView& view, int first_axis = 0);

/// One operator's work on a stream: its scratch memory, its launches and the faults that they find.
class Call {
 public:
  /// `operator_name` is a literal.
  Call(const char* operator_name, const Stream& stream,
       FaultReaders readers = FaultReaders::nobody);

  const DeviceTraits& traits() const { return device_.traits(); }
  /// Throws if the stream is capturing a graph. `frozen` names what each replay would repeat.
  void refuse_capture(std::string_view frozen) const;

  template <class T>
  T* scratch(int64_t count) {
    return reinterpret_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }
  template <class T>
  T* zeros(int64_t count) {
    T* memory = scratch<T>(count);
    device_.runtime().zero(memory, count * static_cast<int64_t>(sizeof(T)), stream_.handle());
    return memory;
  }
  /// A copy on the device, which is there by the next launch.
  template <class T>
  T* send(const std::vector<T>& values) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= sizeof(uint64_t));
    return static_cast<T*>(stage(values.data(), values.size() * sizeof(T)));
  }

  /// The view, or a copy if its axes from `first_axis` on are not contiguous.
  ConstView contiguous(const ConstView& view, int first_axis = 0);
  /// The same, for int32 or int64 values.
  IndexArray indices(const ConstView& view);

  template <class Arguments>
  void launch(std::string_view family, const std::string& kernel, Grid grid,
              const Arguments& arguments) {
    static_assert(std::is_trivially_copyable_v<Arguments>);
    flush();
    launch_now(family, kernel, grid, &arguments, sizeof arguments);
  }

  FaultSink faults();
  /// Waits for the kernels and throws or reports what they found, unless checks are deferred, as
  /// they are under capture.
  BoundsReport read_faults(TableNames name_table = table_by_number);

 private:
  std::byte* allocate(int64_t bytes);
  void* stage(const void* data, size_t bytes);
  void flush();
  FaultRecords* records_in(FaultLog& log);
  void launch_now(std::string_view family, const std::string& kernel, Grid grid,
                  const void* arguments, size_t bytes);

  const Stream& stream_;
  Device& device_;
  Device::Scope scope_;
  std::vector<std::shared_ptr<void>> allocations_;
  FaultReaders readers_;
  FaultSink faults_;
  std::vector<uint64_t> staged_;
  uint64_t* staged_for_ = nullptr;
  int64_t room_ = 0;  ///< In words, after the staged ones.
};

}  // namespace opsmith::gpu

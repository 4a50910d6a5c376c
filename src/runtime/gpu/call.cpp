#include "runtime/gpu/call.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/check.h"
#include "gpu/base/arguments.h"
#include "runtime/gpu/faults.h"

namespace opsmith::gpu {

StridedLayout layout_of(const ConstView& view, int first_axis) {
  StridedLayout layout{};
  layout.elements = 1;
  layout.element_bytes = static_cast<int>(size_of(view.dtype()));
  for (int axis = first_axis; axis < view.rank(); ++axis) {
    layout.elements *= view.size(axis);
    layout.sizes[layout.rank] = view.size(axis);
    layout.byte_strides[layout.rank++] = view.byte_stride(axis);
  }
  return layout;
}

Call::Call(const char* operator_name, const Stream& stream, FaultReaders readers)
    : stream_(stream),
      device_(Device::of(stream)),
      scope_(device_),
      readers_(readers),
      faults_{nullptr, nullptr, operator_name} {}

void Call::refuse_capture(std::string_view frozen) const {
  Check(faults_.operator_name)
      .that(!device_.runtime().is_capturing(stream_.handle()),
            "a graph cannot capture this call, because every replay would use the same {}", frozen);
}

std::byte* Call::allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  return static_cast<std::byte*>(
      allocations_.emplace_back(stream_.allocate(round_up(bytes, 16))).get());
}

void* Call::stage(const void* data, size_t bytes) {
  const int64_t words = divide_up(static_cast<int64_t>(bytes), sizeof(uint64_t));
  if (words == 0) return nullptr;
  if (words > room_) {
    flush();
    room_ = std::max(words, StoreWords::capacity);
    staged_for_ = scratch<uint64_t>(room_);
  }
  const size_t start = staged_.size();
  staged_.resize(start + words);
  std::memcpy(&staged_[start], data, bytes);
  room_ -= words;
  return staged_for_ + start;
}

void Call::flush() {
  for (int64_t done = 0; done < std::ssize(staged_); done += StoreWords::capacity) {
    StoreWords store{
        staged_for_ + done, std::min(StoreWords::capacity, std::ssize(staged_) - done), {}};
    std::copy_n(&staged_[done], store.count, store.words);
    launch_now("base", "store_words", {store.count}, &store, sizeof store);
  }
  staged_for_ += staged_.size();
  staged_.clear();
}

void Call::launch_now(std::string_view family, const std::string& kernel, Grid grid,
                      const void* arguments, size_t bytes) {
  // HIP counts a grid's threads in 32 bits.
  constexpr int64_t most_blocks = 1 << 20;
  constexpr int64_t most_layers = 4096;
  if (grid.threads == 0 || grid.layers == 0) return;
  const int64_t layers = std::min(grid.layers, most_layers);
  const int64_t blocks = std::min(divide_up(grid.threads, block_threads), most_blocks / layers);
  const LaunchShape shape{static_cast<uint32_t>(blocks), static_cast<uint32_t>(layers),
                          static_cast<uint32_t>(grid.shared_bytes)};
  device_.runtime().launch(device_.kernel(family, kernel, grid.shared_bytes), shape, arguments,
                           bytes, stream_.handle());
}

ConstView Call::contiguous(const ConstView& view, int first_axis) {
  if (!view.present() || view.contiguous(first_axis)) return view;
  std::byte* copy = allocate(view.bytes());
  launch("base", "compact", {view.elements()},
         Compact{view.as<std::byte>(), copy, layout_of(view)});
  return {copy, view.dtype(), view.shape()};
}

IndexArray Call::indices(const ConstView& view) {
  return {contiguous(view).data(), view.dtype() == DType::int64};
}

FaultRecords* Call::records_in(FaultLog& log) {
  if (!log.records_.contains(&device_))
    log.records_.emplace(&device_, device_.borrow_records(stream_.handle()));
  return log.records_.at(&device_);
}

FaultSink Call::faults() {
  const bool chosen = faults_.of_call != nullptr || faults_.deferred != nullptr;
  if (chosen || readers_ == FaultReaders::nobody) return faults_;
  const bool captured = device_.runtime().is_capturing(stream_.handle());
  if (stream_.checks() == Checks::immediate && !captured) {
    // A call that fails before it has read them keeps them, since its kernels may still be running.
    faults_.of_call = device_.borrow_records(stream_.handle());
    return faults_;
  }
  faults_.deferred =
      captured || stream_.log() == nullptr ? device_.deferred_faults() : records_in(*stream_.log());
  if (readers_ == FaultReaders::host_and_kernels)
    faults_.of_call = send(std::vector<FaultRecords>(1));
  return faults_;
}

BoundsReport Call::read_faults(TableNames name_table) {
  if (faults_.of_call == nullptr || faults_.deferred != nullptr) return {};
  FaultRecords* records = std::exchange(faults_.of_call, nullptr);
  return report_of(device_.return_records(records, stream_.handle()), name_table);
}

}  // namespace opsmith::gpu

#include "runtime/gpu/device.h"

#include <utility>

#include "base/check.h"

namespace opsmith::gpu {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<Runtime, int>, Device> devices;
};

// Never destroyed: other threads, and memory that is freed late, may outlast static objects.
Registry& registry() {
  static auto* const registry = new Registry;
  return *registry;
}

}  // namespace

Device& Device::of(const Stream& stream) {
  const std::lock_guard lock(registry().mutex);
  return registry()
      .devices.try_emplace({stream.runtime(), stream.device()}, stream.runtime(), stream.device())
      .first->second;
}

std::vector<Device*> Device::in_use() {
  const std::lock_guard lock(registry().mutex);
  std::vector<Device*> devices;
  for (auto& [key, device] : registry().devices) devices.push_back(&device);
  return devices;
}

Device::Device(Runtime runtime, int number)
    : runtime_(RuntimeLibrary::of(runtime)),
      number_(number),
      context_(runtime_.retain_context(number)),
      traits_(runtime_.traits(number)) {}

Device::Module& Device::module_of(std::string_view family) {
  if (const auto loaded = modules_.find(family); loaded != modules_.end()) return loaded->second;
  if (!pack_) pack_ = choose_pack(runtime_.architecture(number_));
  const Check check(pack_->pack.folder);
  const auto file = pack_->files.find(family);
  check.that(file != pack_->files.end(), "this pack has no {} kernels", family);
  try {
    return modules_.emplace(family, Module{runtime_.load_module(file->second), {}}).first->second;
  } catch (const Error& error) {
    check.fail("the {} kernels for {} do not load: {}", family, pack_->pack.architecture,
               error.what());
  }
}

void* Device::kernel(std::string_view family, const std::string& name, int shared_bytes) {
  const std::lock_guard lock(mutex_);
  Module& module = module_of(family);
  void*& kernel = module.kernels[name];
  if (kernel == nullptr) {
    void* found = runtime_.find_kernel(module.handle, name);
    if (shared_bytes > 0) runtime_.allow_shared_bytes(found, shared_bytes);
    kernel = found;
  }
  return kernel;
}

FaultRecords* Device::borrow_records(void* stream) {
  const std::lock_guard lock(mutex_);
  if (spare_records_.empty()) {
    auto* records = static_cast<FaultRecords*>(runtime_.allocate(sizeof(FaultRecords)));
    // A log's records serve any stream, so they must be clear before this returns.
    runtime_.zero(records, sizeof *records, stream);
    runtime_.wait_for_stream(stream);
    return records;
  }
  FaultRecords* records = spare_records_.back();
  spare_records_.pop_back();
  return records;
}

FaultRecords Device::read_and_clear(FaultRecords* records, void* stream) const {
  FaultRecords found{};
  runtime_.read(&found, records, sizeof found, stream);
  if (found.any()) {
    // Their next user may be on another stream.
    runtime_.zero(records, sizeof found, stream);
    runtime_.wait_for_stream(stream);
  }
  return found;
}

FaultRecords Device::return_records(FaultRecords* records, void* stream) {
  const FaultRecords found = read_and_clear(records, stream);
  const std::lock_guard lock(mutex_);
  spare_records_.push_back(records);
  return found;
}

FaultRecords* Device::deferred_faults() {
  const std::lock_guard lock(mutex_);
  if (deferred_faults_ == nullptr) {
    deferred_faults_ = static_cast<FaultRecords*>(
        runtime_.find_variable(module_of("base").handle, "deferred_faults"));
  }
  return deferred_faults_;
}

FaultRecords Device::take_deferred_faults() {
  const std::lock_guard lock(mutex_);
  if (deferred_faults_ == nullptr) return {};
  runtime_.wait_for_device();
  return read_and_clear(deferred_faults_, nullptr);
}

void Stream::wait() const {
  const Device& device = Device::of(*this);
  const Device::Scope scope(device);
  device.runtime().wait_for_stream(handle_);
}

std::shared_ptr<void> Stream::allocate(int64_t bytes) const {
  const Device& device = Device::of(*this);
  const Device::Scope scope(device);
  if (device.runtime().is_capturing(handle_)) {
    throw Error(
        "this call needs scratch memory, and gpu::Stream's own allocator waits for the stream, "
        "which a graph cannot capture: override Stream::allocate");
  }
  return {device.runtime().allocate(bytes), [&device, stream = handle_](void* memory) {
            try {
              const Device::Scope again(device);
              device.runtime().release(memory, stream);
            } catch (const Error&) {
              // The device is lost, and its memory with it.
            }
          }};
}

}  // namespace opsmith::gpu

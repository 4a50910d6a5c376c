#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/arguments.h"
#include "runtime/gpu/packs.h"
#include "runtime/gpu/runtime.h"

namespace opsmith::gpu {

/// What the process keeps for one GPU, until it ends. Any thread may use it.
class Device {
 public:
  static Device& of(const Stream& stream);
  static std::vector<Device*> in_use();

  Device(Runtime runtime, int number);

  /// Makes the device the thread's current one for as long as it exists.
  class Scope {
   public:
    explicit Scope(const Device& device)
        : runtime_(device.runtime_), previous_(runtime_.enter(device.number_, device.context_)) {}
    ~Scope() { runtime_.leave(previous_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const RuntimeLibrary& runtime_;
    int previous_;
  };

  const RuntimeLibrary& runtime() const { return runtime_; }
  const DeviceTraits& traits() const { return traits_; }

  // These need a Scope.

  /// Opens the pack, and the family's code object, if this is their first use.
  /// Every launch of one kernel asks for the same `shared_bytes`.
  void* kernel(std::string_view family, const std::string& name, int shared_bytes);
  /// Records of zeros, for a call that will wait for its kernels or for a `FaultLog`. They are
  /// reused, since clearing them for each call would take a launch.
  FaultRecords* borrow_records(void* stream);
  /// Waits for the stream, and gives what they held.
  FaultRecords return_records(FaultRecords* records, void* stream);
  /// Where deferred calls without a log, and the replays of graphs, record their faults.
  FaultRecords* deferred_faults();
  /// Waits for the device, and then reads and clears those records.
  FaultRecords take_deferred_faults();

 private:
  struct Module {
    void* handle;
    std::map<std::string, void*> kernels;
  };
  Module& module_of(std::string_view family);
  FaultRecords read_and_clear(FaultRecords* records, void* stream) const;

  const RuntimeLibrary& runtime_;
  int number_;
  void* context_;
  DeviceTraits traits_;
  std::mutex mutex_;
  std::optional<PackContents> pack_;
  std::map<std::string, Module, std::less<>> modules_;
  std::vector<FaultRecords*> spare_records_;
  FaultRecords* deferred_faults_ = nullptr;
};

}  // namespace opsmith::gpu

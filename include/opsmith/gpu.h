#pragma once

// The operators that have GPU kernels. Each takes a stream in place of a context, and views of that
// device's memory; spans and options stay on the host. Otherwise the CPU operator's contract holds.
//
// The library links no GPU runtime. At the first call it opens the user's CUDA driver or HIP
// runtime, and the pack of kernels for the device's architecture. docs/gpu.md has the details.

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "opsmith/embedding.h"
#include "opsmith/fft.h"
#include "opsmith/gemm.h"
#include "opsmith/random.h"
#include "opsmith/serving.h"

namespace opsmith::gpu {

enum class Runtime : uint8_t { cuda, hip };

/// Kernels check indices themselves, skip the bad ones, and record what was wrong. An operator that
/// works in place then changes nothing. This says when the host reads that record. A call that a
/// graph captures is always deferred.
enum class Checks : uint8_t {
  immediate,  ///< Before the call returns, which waits for the stream.
  deferred,   ///< In `check_deferred`, or in `FaultLog::check`. No call waits for it.
};

class Device;
struct FaultRecords;

/// Keeps the faults of some deferred calls apart from those of all others, so that each thread or
/// request learns of its own. One thread uses it at a time, with any streams and devices.
class FaultLog {
 public:
  FaultLog() = default;
  /// Waits as `check` does, and reports nothing.
  ~FaultLog();
  FaultLog(const FaultLog&) = delete;
  FaultLog& operator=(const FaultLog&) = delete;

  /// As `check_deferred`, for the calls that were given this log.
  BoundsReport check();

 private:
  friend class Call;
  std::map<Device*, FaultRecords*> records_;
};

class Stream {
 public:
  /// `handle` is a `cudaStream_t` or `hipStream_t` of the device. Null is its default stream.
  explicit Stream(Runtime runtime, int device = 0, void* handle = nullptr,
                  Checks checks = Checks::immediate)
      : handle_(handle), device_(device), runtime_(runtime), checks_(checks) {}
  /// Its calls are deferred, and record their faults in `log`. Those that a graph captures do not,
  /// since replays may outlast the log.
  Stream(Runtime runtime, int device, void* handle, FaultLog& log)
      : handle_(handle),
        log_(&log),
        device_(device),
        runtime_(runtime),
        checks_(Checks::deferred) {}
  virtual ~Stream() = default;

  Runtime runtime() const { return runtime_; }
  int device() const { return device_; }
  void* handle() const { return handle_; }
  Checks checks() const { return checks_; }
  FaultLog* log() const { return log_; }

  /// Returns once the work that has been queued on it has run.
  void wait() const;

  /// Scratch memory on the device, aligned to 16 bytes. It is released as soon as a call's kernels
  /// are queued, and must stay theirs until they have run. This one waits for them to free it:
  /// override it with a stream-ordered allocator, which a graph's capture also needs.
  virtual std::shared_ptr<void> allocate(int64_t bytes) const;

 private:
  void* handle_;
  FaultLog* log_ = nullptr;
  int device_;
  Runtime runtime_;
  Checks checks_;
};

/// Waits for each device that has had deferred calls without a log, and forgets what they found.
/// Throws one of the fatal faults, or reports those that `BoundsCheck::warning` has repaired.
BoundsReport check_deferred();

struct Pack {
  std::string architecture;  ///< Such as "sm_90" or "gfx1011".
  std::string folder;
  std::string problem;  ///< Why this library cannot use it. Empty if it can.
};

/// The packs in the folders that are searched, in that order. It opens no GPU runtime.
std::vector<Pack> find_packs();

/// Searches `folder` after `../opsmith_packs`, which is relative to the binary that holds this
/// library. `OPSMITH_PACK_PATH`, a list with colons, replaces them all.
void add_pack_folder(const std::string& folder);

}  // namespace opsmith::gpu

namespace opsmith {

BoundsReport embedding_forward(const gpu::Stream& stream, std::span<const EmbeddingTable> tables,
                               const EmbeddingBatch& batch, View out,
                               const EmbeddingOptions& options = {});

/// Needs about 33 + width / 16 bytes of scratch per id, and fewer than 2^32 ids in all. A graph
/// cannot capture it.
///
/// Under deferred checks, the caller goes on counting steps without knowing which were refused.
/// `refused_steps` is then one int64 on the device, to which a refused step adds one. The kernels
/// subtract it from `optimizer.step`, but not from the step of `options.global_decay`.
void embedding_update(const gpu::Stream& stream, std::span<const BatchGradient> gradients,
                      std::span<const EmbeddingTable> tables, const EmbeddingOptimizer& optimizer,
                      const EmbeddingOptions& options = {}, View refused_steps = {});

void embedding_dense_gradient(const gpu::Stream& stream, const BatchGradient& gradient,
                              std::span<const EmbeddingTable> table_gradients,
                              const EmbeddingOptions& options = {});

void embedding_sample_weights_gradient(const gpu::Stream& stream,
                                       std::span<const EmbeddingTable> tables,
                                       const BatchGradient& gradient, View out,
                                       const EmbeddingOptions& options = {},
                                       const SampleWeightsGradientOptions& gradient_options = {});

/// A graph cannot capture it.
void embedding_initialize(const gpu::Stream& stream, View weights, double low, double high,
                          uint64_t seed, int64_t table = 0);

BoundsReport quantized_embedding_forward(const gpu::Stream& stream,
                                         std::span<const QuantizedTable> tables,
                                         const EmbeddingBatch& batch, View out,
                                         const EmbeddingOptions& options = {});

void copy_blocks(const gpu::Stream& stream, std::span<const View> caches, ConstView block_mapping);

void block_copy(const gpu::Stream& stream, View key_cache, View value_cache,
                ConstView src_block_indices, ConstView dst_block_indices, ConstView cum_sum);

void gemm(const gpu::Stream& stream, ConstView a, ConstView b, ConstView c, View d,
          const GemmOptions& options = {});

void gemm_batch(const gpu::Stream& stream, std::span<const GemmOperands> batch,
                const GemmOptions& options = {});

/// As `FftPlan::run`, with the signal's type taken from `x`, or from `out` if it is an inverse.
void fft(const gpu::Stream& stream, const Dims& lengths, ConstView x, View out,
         const FftOptions& options = {});

/// For Philox, and the uniform, normal and log-normal distributions. A graph cannot capture it.
uint64_t draw(const gpu::Stream& stream, const RandomStream& from, const Distribution& distribution,
              View out);

}  // namespace opsmith

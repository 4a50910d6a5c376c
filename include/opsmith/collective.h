#pragma once

// Collectives between the ranks of one host, through shared memory. Needs Linux.
//
// All ranks make the same calls in the same order. If they disagree, or one rank's arguments are
// refused, all throw, nothing is written, and the communicator stays usable. It also does if a rank
// fails midway, as for lack of memory, but then part of the output may have been written. If a rank
// dies or is late by more than the timeout, the others throw, and so does every later call.

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "opsmith/linear.h"

namespace opsmith {

namespace ops::collective {
class Link;
}

inline constexpr int most_ranks = 256;

/// How the partial products of `linear_all_reduce` travel. docs/collective.md has the
/// formulas.
struct Compression {
  /// float32, int8, fp8_e4m3 or fp8_e5m2.
  NumberFormat format = NumberFormat::float32;
  /// For int8: floats [n], positive and the same on all ranks.
  ConstView partial_scales{};
  ConstView sum_scales{};
};

/// The keywords of torch_npu's `npu_mm_all_reduce_base`. The formats of x1 and x2 and the layout of
/// the scales choose one of the modes in docs/collective.md, and an argument that is foreign to
/// that mode is refused. Scales of one byte are e8m0.
struct MatmulAllReduceOptions {
  /// What the elements hold, where their type does not say. An int32 x2 is int4.
  std::optional<NumberFormat> x1_format{};
  std::optional<NumberFormat> x2_format{};
  ConstView bias{};  ///< [n].
  ConstView x3{};    ///< Floats shaped like `out`, which are added last.
  /// For floats times codes: x2 stands for (x2 + antiquant_offset) * antiquant_scale.
  ConstView antiquant_scale{};
  ConstView antiquant_offset{};
  int64_t antiquant_group_size = 0;
  /// For codes times codes: the scales of x2 and of x1.
  ConstView dequant_scale{};
  ConstView pertoken_scale{};
  /// The rows of x1, columns of x2 and steps of k that share a scale. A zero is inferred.
  std::array<int64_t, 3> group_sizes{};

  /// These say how the partial products are compressed.
  int64_t comm_quant_mode = 0;
  ConstView comm_quant_scale_1{};
  ConstView comm_quant_scale_2{};
  /// False checks those three but sums in float32, for a caller that will use `compress_partial`.
  bool compress = true;

  /// For a packed x2: its layer's float bias [n], and whether that quantizes float inputs.
  ConstView layer_bias{};
  bool quantize_input = false;
};

/// One rank's end of a group. Ranks are processes or threads of one user.
class Communicator {
 public:
  using Timeout = std::chrono::duration<double>;
  /// A waiting rank calls it about every 50 ms, and gives up its call if it returns true.
  using Interrupted = std::function<bool()>;

  /// Waits for all `size` ranks. `name`, of at most 80 bytes, tells their group from any other
  /// that is forming on the host, so put something random in it.
  Communicator(std::string_view name, int rank, int size, Timeout timeout = Timeout(300),
               Interrupted interrupted = {});
  Communicator(Communicator&&) noexcept;
  ~Communicator();

  int rank() const;
  int size() const;

  /// Sums in rank order, and gives every rank the same bits. float32, float16 and bfloat16 are
  /// summed in float32, and `out` may be any of them. float64, int32 and int64 stay as they are.
  /// `out` may be `input` itself.
  void all_reduce(const Context& context, ConstView input, View out);
  /// The same, but rank r gets only the r-th of `size()` equal parts along the first axis.
  void reduce_scatter(const Context& context, ConstView input, View out);
  /// Joins the ranks' inputs, of any type, along the first axis. `type_name` tells opaque
  /// types of one size apart, so that ranks which disagree on it are noticed.
  void all_gather(const Context& context, ConstView input, View out,
                  std::string_view type_name = {});
  void broadcast(const Context& context, View data, int root, std::string_view type_name = {});
  /// Sends `inputs[r]` to rank r, and fills `outputs[r]` from it. They have one type, and any sizes
  /// that the two ends agree on. An absent one is empty, so this also gathers and scatters. No
  /// output overlaps another array.
  void all_to_all(const Context& context, std::span<const ConstView> inputs,
                  std::span<const View> outputs, std::string_view type_name = {});
  void barrier();

  /// Promises that this rank's next call will come without its waiting for anything else, and says
  /// whether all the others make or promise theirs in time. If they do, making that call here and
  /// now cannot deadlock, and otherwise a caller that must not block makes it on another thread.
  bool others_arrive_within(Timeout patience);

  /// The sum over ranks of `linear`, rounded once. Ranks agree on m, n and the type of `out`, and
  /// may differ in all else. Each rank's bias and residual are part of its term. There is no clamp,
  /// activation or gate. `weights` is packed, or a matrix [n, k] as `linear_unpacked` takes.
  void linear_all_reduce(const Context& context, const ConstScaledMatrix& x, ConstView weights,
                         View out, const LinearOptions& options = {},
                         const Compression& compression = {});

  /// `linear_all_reduce` with its operands and scales laid out as Ascend's libraries have them.
  /// `x1` is [..., k], and `out` is contiguous [..., n]. `x2` is [k, n], whose 4-bit codes may be
  /// paired along either axis, or else packed weights.
  void matmul_all_reduce(const Context& context, ConstView x1, ConstView x2, View out,
                         const MatmulAllReduceOptions& options = {});

  /// In place of a call that this rank cannot make: the others' call throws with the reason.
  void refuse(std::string_view reason);
  /// Ends the group: every rank's pending and later calls throw with the reason.
  void abort(std::string_view reason);
  /// Counts this rank's calls, failed and refused ones too. A wrapper that catches an error can
  /// tell from it whether the error came before the call, so that it still has to `refuse`.
  const int64_t& calls() const;

 private:
  std::unique_ptr<ops::collective::Link> link_;
};

// The steps of a compressed sum, for carrying it over another transport. Each row of a matrix is
// cut into tiles, and `tiles` is contiguous uint8 [count, compressed_tile_bytes], in that order.

inline constexpr int64_t tile_columns = 128;
inline constexpr int64_t compressed_tile_bytes = tile_columns + 4;

/// `partial` is float32 [m, n].
void compress_partial(const Context& context, const Compression& compression, ConstView partial,
                      View tiles);
/// `tiles` [ranks, count, bytes] holds each rank's, from number `first` on, of a matrix of `n`
/// columns.
void sum_compressed(const Context& context, const Compression& compression, ConstView tiles,
                    int64_t first, int64_t n, View out);
void expand_sum(const Context& context, const Compression& compression, ConstView tiles, View out);

}  // namespace opsmith

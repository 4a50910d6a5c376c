#pragma once

// What happens to a product's sums: an ordered list of steps, of which the last writes the output.
// kernels/gemm/epilogue_steps.h says what each kind does.

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/gemm/kernels.h"
#include "runtime/schedule.h"

namespace opsmith::ops::gemm {

/// An array that a step reads or writes, with its strides in bytes along the output's axes.
struct StepOperand {
  static StepOperand by_column(Place place) { return {place, DType::float32, 0, 0, 4}; }
  static StepOperand by_row(const Array& vector);
  /// For a matrix with contiguous rows, or a batch of them.
  static StepOperand matrix(const Array& array);

  Place place{};
  DType dtype = DType::float32;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

struct PlannedStep {
  EpilogueStep step;
  StepOperand operand{};
};

/// Where a block of sums lies in the output.
struct OutputPosition {
  int64_t batch;
  int64_t row;
  int64_t row_step;  ///< From one row of the block to the next.
  int64_t column;
};

class Epilogue {
 public:
  /// Classifies the steps, once. A list that is not exactly of a faster class takes the general
  /// way, so a new kind of step can be slow, but is never skipped.
  Epilogue(Isa isa, DType sums, std::vector<PlannedStep> steps, const StepOperand& out);

  DType sums() const { return sums_; }
  /// Whether the sums are the output, so that a microkernel can store them there.
  bool stores_as_is() const { return stores_as_is_; }
  /// Whether a microkernel can apply all the steps in registers.
  bool fused() const { return fused_; }
  /// Whether it can apply some of them: the head, which leaves float32 for the others.
  bool has_head() const { return head_ > 0; }
  bool gated() const { return gate_ < std::ssize(steps_); }

  Rows output(const Frame& frame, const OutputPosition& position) const;
  FusedEpilogue bind_fused(const Frame& frame, const OutputPosition& position,
                           const OperandSummaries& summaries) const;
  /// The head alone, which writes to `sums`.
  FusedEpilogue bind_head(const Frame& frame, const OutputPosition& position,
                          const OperandSummaries& summaries, const Rows& sums) const;

  /// Takes sums that are in memory through the steps. It may overwrite them.
  void finish(const Frame& frame, const OutputPosition& position, const Rows& sums,
              const OperandSummaries& summaries = {}, const std::byte* other_half = nullptr) const;

  // `finish` is these two in turn.
  /// Takes sums that are in memory through the head, if there is one, in place.
  void apply_head(const Frame& frame, const OutputPosition& position, const Rows& sums,
                  const OperandSummaries& summaries) const;
  void apply_tail(const Frame& frame, const OutputPosition& position, const Rows& sums,
                  const OperandSummaries& summaries, const std::byte* other_half) const;
  /// Takes the other half of a gated layer from the head up to the gate.
  void apply_until_gate(const Frame& frame, const OutputPosition& position, const Rows& sums,
                        const OperandSummaries& summaries) const;

 private:
  /// The steps that a `FusedEpilogue` has, in its order.
  enum Slot : uint8_t {
    zero_points,
    integer_bias,
    to_floats,
    left_scales,
    column_scales,
    bias,
    residual,
    coded_residual,
    clamp,
    slots
  };

  int64_t match_head();
  bool ends_after_head() const;
  void apply(const Frame& frame, const OutputPosition& position, int64_t end,
             SumsBlock block) const;

  const FloatKernels* kernels_;
  DType sums_;
  std::vector<PlannedStep> steps_;
  StepOperand out_;
  int64_t gate_;  ///< The position of that step, or the number of steps.
  bool stores_as_is_;
  std::array<int8_t, slots> step_in_slot_{};  ///< Or -1.
  int64_t head_;                              ///< How many steps it has.
  bool fused_;
};

}  // namespace opsmith::ops::gemm

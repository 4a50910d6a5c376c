#include "ops/gemm/epilogue.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace opsmith {
namespace ops::gemm {
namespace {

constexpr int64_t most_steps = 16;

std::byte* address_of(const Frame& frame, const StepOperand& operand,
                      const OutputPosition& position) {
  return frame.at(operand.place +
                  (position.batch * operand.batch_stride + position.row * operand.row_stride +
                   position.column * operand.column_stride));
}

}  // namespace

StepOperand StepOperand::by_row(const Array& vector) {
  return {vector.place, vector.dtype(), 0, vector.byte_stride(0), 0};
}

StepOperand StepOperand::matrix(const Array& array) {
  const bool batched = array.rank() == 3 && array.size(0) > 1;
  // A product counts the two parts of a complex number as two columns.
  return {array.place, array.dtype(), batched ? array.byte_stride(0) : 0,
          array.byte_stride(array.rank() - 2),
          size_of(array.dtype()) / (is_complex(array.dtype()) ? 2 : 1)};
}

Epilogue::Epilogue(Isa isa, DType sums, std::vector<PlannedStep> steps, const StepOperand& out)
    : kernels_(&float_kernels(isa)),
      sums_(sums),
      steps_(std::move(steps)),
      out_(out),
      gate_(std::ranges::find(steps_, StepKind::gate,
                              [](const PlannedStep& s) { return s.step.kind; }) -
            steps_.begin()),
      stores_as_is_(steps_.size() == 1 && steps_[0].step.kind == StepKind::store &&
                    out.dtype == sums),
      head_(match_head()),
      fused_(ends_after_head()) {
  Check("opsmith").that(std::ssize(steps_) <= most_steps, "an epilogue has {} steps, more than {}",
                        steps_.size(), most_steps);
}

int64_t Epilogue::match_head() {
  constexpr StepKind kinds[slots] = {
      StepKind::subtract_zero_points, StepKind::add_column_integers, StepKind::to_floats,
      StepKind::scale_by_left,        StepKind::scale_columns,       StepKind::add_columns,
      StepKind::add_matrix,           StepKind::add_codes,           StepKind::clamp};
  int64_t next = 0;
  for (int slot = 0; slot < slots; ++slot) {
    const auto& [step, operand] = steps_[next];
    const bool fits =
        step.kind == kinds[slot] && step.factor[1] == 0 &&
        (slot == coded_residual ? operand.dtype == DType::uint8 && sums_ == DType::int32
                                : operand.dtype == DType::float32 && step.factor[0] == 1);
    step_in_slot_[slot] = static_cast<int8_t>(fits ? next++ : -1);
  }
  const bool gives_floats =
      sums_ == DType::int32 ? step_in_slot_[to_floats] >= 0 : sums_ == DType::float32;
  return gives_floats ? next : 0;
}

bool Epilogue::ends_after_head() const {
  if (head_ + 1 != std::ssize(steps_) || (head_ == 0 && sums_ != DType::float32)) return false;
  const StepKind last = steps_.back().step.kind;
  return last == StepKind::store ? out_.dtype == DType::float32
                                 : sums_ == DType::int32 && last == StepKind::round_to_codes;
}

Rows Epilogue::output(const Frame& frame, const OutputPosition& position) const {
  return {address_of(frame, out_, position), 0, 0, out_.row_stride * position.row_step, out_.dtype};
}

FusedEpilogue Epilogue::bind_fused(const Frame& frame, const OutputPosition& position,
                                   const OperandSummaries& summaries) const {
  const auto has = [&](Slot slot) { return step_in_slot_[slot] >= 0; };
  const auto in = [&](Slot slot) -> const PlannedStep& { return steps_[step_in_slot_[slot]]; };
  const auto operand = [&](Slot slot) -> const void* {
    return has(slot) ? address_of(frame, in(slot).operand, position) : nullptr;
  };
  const Rows out = output(frame, position);
  const Slot added = has(coded_residual) ? coded_residual : residual;
  return {.left_zero_points = has(zero_points) ? summaries.left_zero_points : nullptr,
          .column_sums = summaries.column_sums,
          .integer_bias = static_cast<const int32_t*>(operand(integer_bias)),
          .left_scales = has(left_scales) ? summaries.left_scales : nullptr,
          .column_scales = static_cast<const float*>(operand(column_scales)),
          .bias = static_cast<const float*>(operand(bias)),
          .residual = static_cast<const std::byte*>(operand(added)),
          .residual_stride = has(added) ? in(added).operand.row_stride * position.row_step : 0,
          .coded_residual = has(coded_residual),
          .residual_zero_point = has(added) ? in(added).step.zero_point : 0,
          .residual_scale = has(added) ? static_cast<float>(in(added).step.factor[0]) : 0,
          .clamps = has(clamp),
          .min = has(clamp) ? in(clamp).step.min : 0,
          .max = has(clamp) ? in(clamp).step.max : 0,
          .gives_codes = steps_.back().step.kind == StepKind::round_to_codes,
          .zero_point = steps_.back().step.zero_point,
          .out = out.data,
          .out_stride = out.stride};
}

FusedEpilogue Epilogue::bind_head(const Frame& frame, const OutputPosition& position,
                                  const OperandSummaries& summaries, const Rows& sums) const {
  FusedEpilogue head = bind_fused(frame, position, summaries);
  head.gives_codes = false;
  head.out = sums.data;
  head.out_stride = sums.stride;
  return head;
}

void Epilogue::apply(const Frame& frame, const OutputPosition& position, int64_t end,
                     SumsBlock block) const {
  if (head_ == end) return;
  if (has_head()) block.sums.dtype = DType::float32;
  std::array<EpilogueStep, most_steps> bound;
  for (int64_t i = head_; i < end; ++i) {
    const auto& [step, operand] = steps_[i];
    bound[i] = step;
    bound[i].dtype = operand.dtype;
    bound[i].operand = address_of(frame, operand, position);
    bound[i].row_stride = operand.row_stride * position.row_step;
  }
  kernels_->finish(&bound[head_], end - head_, block);
}

void Epilogue::finish(const Frame& frame, const OutputPosition& position, const Rows& sums,
                      const OperandSummaries& summaries, const std::byte* other_half) const {
  if (fused_) return kernels_->finish_fused(bind_fused(frame, position, summaries), sums, 0, 0);
  apply_head(frame, position, sums, summaries);
  apply_tail(frame, position, sums, summaries, other_half);
}

void Epilogue::apply_head(const Frame& frame, const OutputPosition& position, const Rows& sums,
                          const OperandSummaries& summaries) const {
  if (has_head()) kernels_->finish_fused(bind_head(frame, position, summaries, sums), sums, 0, 0);
}

void Epilogue::apply_tail(const Frame& frame, const OutputPosition& position, const Rows& sums,
                          const OperandSummaries& summaries, const std::byte* other_half) const {
  apply(frame, position, std::ssize(steps_),
        {sums, other_half, summaries, output(frame, position)});
}

void Epilogue::apply_until_gate(const Frame& frame, const OutputPosition& position,
                                const Rows& sums, const OperandSummaries& summaries) const {
  apply(frame, position, gate_, {sums, nullptr, summaries, {}});
}

}  // namespace ops::gemm

namespace {

// In the order of the enumeration.
constexpr auto activation_names = std::to_array<std::string_view>(
    {"none", "gelu", "gelu_tanh", "silu", "hardswish", "sigmoid", "tanh"});

}  // namespace

std::string_view name_of(Activation activation) {
  const auto number = static_cast<size_t>(activation);
  Check("opsmith").that(number < activation_names.size(), "there is no activation number {}",
                        number);
  return activation_names[number];
}

Activation parse_activation(std::string_view name) {
  const auto* found = std::ranges::find(activation_names, name);
  if (found != activation_names.end())
    return static_cast<Activation>(found - activation_names.begin());
  std::string known;
  for (const std::string_view each : activation_names)
    known += format_text(known.empty() ? "{}" : ", {}", each);
  Check("opsmith").fail("an activation must be one of {}; got '{}'. ReLU is a clamp", known, name);
}

}  // namespace opsmith

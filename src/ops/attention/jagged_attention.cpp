// The checks and the plans of jagged attention, for a softmax and for HSTU.

#include "opsmith/jagged_attention.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/attention/jagged_backward.h"
#include "ops/attention/jagged_forward.h"
#include "ops/common/contiguous.h"
#include "ops/common/float_operands.h"
#include "ops/common/planned_copies.h"

namespace opsmith {
namespace ops::attention {
namespace {

Dims shape_of_out(const JaggedSequences& inputs) {
  return {inputs.query.size(0), inputs.query.size(1), inputs.value.size(2)};
}

void check_gradients(const Check& check, const JaggedSequences& inputs, const ConstView& gradient,
                     const JaggedGradients& gradients) {
  check_floats(check, "gradient", gradient, shape_of_out(inputs));
  check_float_output(check, "the gradient of q", gradients.query, inputs.query.shape());
  check_float_output(check, "the gradient of k", gradients.key, inputs.key.shape());
  check_float_output(check, "the gradient of v", gradients.value, inputs.value.shape());
}

void check_log_totals(const Check& check, const JaggedSequences& inputs, const ConstView& view) {
  check.output("log_totals", view, DType::float32, {inputs.query.size(0), inputs.query.size(1)});
}

HstuOptions rule_of(const JaggedAttentionOptions& options) {
  return {.max_seq_len = INT64_MAX, .alpha = 0, .causal = options.causal};
}

Weighting weighting_of(const JaggedSequences& inputs, const JaggedAttentionOptions& options) {
  const auto width = static_cast<double>(std::max<int64_t>(inputs.query.size(2), 1));
  return {options.scale.value_or(static_cast<float>(1 / std::sqrt(width))), {}, options.dropout};
}

Weighting weighting_of(const HstuOptions& options) {
  return {options.alpha, static_cast<float>(1 / static_cast<double>(options.max_seq_len))};
}

/// What the first phase of a plan leaves in the workspace. Its lists lie there too, so it owns
/// nothing, and is never destroyed.
struct DividedBatch {
  std::pmr::monotonic_buffer_resource memory;
  std::optional<JaggedBatch> batch{};
  TaskList tasks{&memory};
};

// The tasks depend on the offsets, so a plan has as many as there can be, and some do nothing.
void add_forward(Planner& planner, const JaggedSequences& given, const View& result,
                 const HstuOptions& rule, const Weighting& weighting) {
  const Check check = planner.check();
  const bool may_be_cached = weighting.silu_factor.has_value();
  check_float_output(check, "out", result, shape_of_out(given));
  const Array query = planner.input(given.query), key = planner.input(given.key);
  const Array value = planner.input(given.value);
  const Array offsets = contiguous_input(planner, planner.input(given.offsets));
  const Array targets = contiguous_input(planner, planner.input(rule.num_targets));
  const Array out = planner.output(result);
  const auto inputs_in = [=](const Frame& frame) {
    return JaggedSequences{frame.view(query), frame.view(key), frame.view(value),
                           frame.view(offsets)};
  };
  const ForwardBounds bounds(planner.context(), given);
  const Place divided = planner.reserve(sizeof(DividedBatch));
  const Place lists = planner.reserve(bounds.bytes);
  const Isa isa = planner.isa();
  planner.add_phase(1, 1, 0, [=, serial = SerialContext(isa)](const Task& task) {
    auto* own = new (task.frame.at(divided))
        DividedBatch{{task.frame.at(lists), static_cast<size_t>(bounds.bytes),
                      std::pmr::null_memory_resource()}};
    HstuOptions own_rule = rule;
    own_rule.num_targets = task.frame.view(targets);
    own->tasks =
        own->batch
            .emplace(check, serial, inputs_in(task.frame), own_rule, may_be_cached, &own->memory)
            .forward_tasks_of_a_head(bounds.workers);
  });
  const int64_t each = divide_up(bounds.tasks, bounds.workers), heads = query.size(1);
  planner.add_phase(
      bounds.workers, each * bounds.workers,
      JaggedForward(check, isa, nullptr, given, weighting, {}, {}).scratch_bytes(),
      [=](const Task& task) {
        const auto& [memory, batch, tasks] = *task.frame.at<const DividedBatch>(divided);
        // The tasks are dealt out in turn, so that each worker's share ends with short ones.
        const int64_t number = task.number % each * bounds.workers + task.number / each;
        if (!batch || number >= std::ssize(tasks) * heads) return;
        JaggedTask own = tasks[number / heads];
        own.head = number % heads;
        JaggedForward(check, isa, &*batch, inputs_in(task.frame), weighting, task.frame.view(out),
                      {})
            .attend(own, task.scratch);
      });
}

}  // namespace
}  // namespace ops::attention

Plan plan_jagged_attention(const Context& context, const JaggedSequences& sequences, View out,
                           const JaggedAttentionOptions& options) {
  using namespace ops::attention;
  return plan_of(context, "jagged_attention", [&](Planner& planner) {
    check_jagged_shapes(planner.check(), sequences, rule_of(options), false);
    add_forward(planner, sequences, out, rule_of(options), weighting_of(sequences, options));
  });
}

Plan plan_hstu_attention(const Context& context, const JaggedSequences& sequences, View out,
                         const HstuOptions& options) {
  using namespace ops::attention;
  return plan_of(context, "hstu_attention", [&](Planner& planner) {
    check_jagged_shapes(planner.check(), sequences, options, true);
    add_forward(planner, sequences, out, options, weighting_of(options));
  });
}

void jagged_attention(const Context& context, const JaggedSequences& sequences, View out,
                      View log_totals, const JaggedAttentionOptions& options) {
  using namespace ops::attention;
  const Check check("jagged_attention");
  const JaggedBatch batch(check, context, sequences, rule_of(options), false);
  check_float_output(check, "out", out, shape_of_out(sequences));
  if (log_totals.present()) check_log_totals(check, sequences, log_totals);
  JaggedForward(check, context.isa(), &batch, sequences, weighting_of(sequences, options), out,
                log_totals)
      .run(context);
}

void jagged_attention_backward(const Context& context, const JaggedSequences& sequences,
                               ConstView out, ConstView log_totals, ConstView gradient,
                               const JaggedGradients& gradients,
                               const JaggedAttentionOptions& options) {
  using namespace ops::attention;
  const Check check("jagged_attention_backward");
  const JaggedBatch batch(check, context, sequences, rule_of(options), false);
  check_floats(check, "out", out, shape_of_out(sequences));
  const Contiguous totals(context, log_totals);
  check_log_totals(check, sequences, totals);
  check_gradients(check, sequences, gradient, gradients);
  JaggedBackward(check, context, batch, sequences, weighting_of(sequences, options),
                 {out, totals, gradient}, gradients)
      .run(context);
}

void hstu_attention(const Context& context, const JaggedSequences& sequences, View out,
                    const HstuOptions& options) {
  using namespace ops::attention;
  const Check check("hstu_attention");
  const JaggedBatch batch(check, context, sequences, options, true);
  check_float_output(check, "out", out, shape_of_out(sequences));
  JaggedForward(check, context.isa(), &batch, sequences, weighting_of(options), out, {})
      .run(context);
}

void hstu_attention_backward(const Context& context, const JaggedSequences& sequences,
                             ConstView gradient, const JaggedGradients& gradients,
                             const HstuOptions& options) {
  using namespace ops::attention;
  const Check check("hstu_attention_backward");
  const JaggedBatch batch(check, context, sequences, options, true);
  check_gradients(check, sequences, gradient, gradients);
  JaggedBackward(check, context, batch, sequences, weighting_of(options), {{}, {}, gradient},
                 gradients)
      .run(context);
}

}  // namespace opsmith

#pragma once

// Planning each kind of node: choosing how its result lies, and adding the calls that make it.

#include <optional>
#include <span>
#include <vector>

#include "base/prefetch.h"
#include "graph/run_plan.h"

namespace opsmith::graph {

/// A node for one shape of the inputs. Its shapes have been checked.
struct NodeCall {
  Slot input(size_t position) const { return position < inputs.size() ? inputs[position] : Slot(); }

  RunBuilder& builder;
  Value value;
  const Node& node;
  std::vector<Slot> inputs{};
  std::vector<int64_t> sizes{};
  Dims shape;  ///< These three describe the result.
  DType dtype;
  std::optional<Quantization> codes;
};

/// In the scheduler's unit: waiting for a random row takes as long as streaming so many bytes.
inline constexpr int64_t random_row_cost = 12 * cache_line;

Slot plan_node(const NodeCall& call);

// These may give floats where the result is to be codes, which `plan_node` then rounds.

Slot plan_counting(const NodeCall& call);
Slot plan_concat(const NodeCall& call);
Slot plan_pad(const NodeCall& call);
Slot plan_lookup(const NodeCall& call);
Slot plan_pool_rows(const NodeCall& call);
Slot plan_embedding(const NodeCall& call);
Slot plan_scatter(const NodeCall& call);
Slot plan_check(const NodeCall& call);
Slot plan_fold(const NodeCall& call);
Slot plan_scan(const NodeCall& call);
Slot plan_sort(const NodeCall& call);
Slot plan_matmul(const NodeCall& call);
Slot plan_linear(const NodeCall& call);
Slot plan_convolution(const NodeCall& call);
Slot plan_images(const NodeCall& call);
Slot plan_experts(const NodeCall& call);
Slot plan_cached_attention(const NodeCall& call);
Slot plan_all_reduce(const NodeCall& call);
Slot plan_summed_linear(const NodeCall& call);

/// A map of these inputs. With `in_place`, the result may take over the memory of one of them.
Slot plan_map(RunBuilder& builder, std::vector<Slot> inputs, std::span<const Step> steps,
              const Dims& shape, std::optional<Quantization> codes, bool in_place);
/// `x` itself if it already has this type or these codes.
Slot converted(RunBuilder& builder, const Slot& x, DType dtype,
               std::optional<Quantization> codes = {});
/// Decodes codes, and leaves anything else alone.
inline Slot as_floats(RunBuilder& builder, const Slot& x) {
  return x.codes ? converted(builder, x, DType::float32) : x;
}

}  // namespace opsmith::graph

#include "graph/batch_slices.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "graph/types.h"
#include "runtime/caches.h"

namespace opsmith::graph {
namespace {

// Each slice reads, and perhaps decodes, a layer's weights again, which so many rows repay.
constexpr int64_t least_slice_rows = 512;
// Nodes that read and write less than this stay in the last-level cache of any CPU.
constexpr int64_t least_sliced_bytes = 4 << 20;
// Every slice has plans of its own, which take time to make and memory to keep.
constexpr int64_t most_slices = 32;

bool keeps_samples_apart(const Compiled& compiled, Value value) {
  const Node& node = compiled.graph.node(value);
  switch (node.op) {
    case Op::reshape:
    case Op::normalize:
    case Op::attention:
    case Op::rotary:
    case Op::max_pool:
    case Op::average_pool:
      return true;
    case Op::permute:
      return node.axes[0] == 0;
    case Op::slice:
    case Op::concat:
    case Op::softmax:
      return node.axis != 0;
    case Op::map:
      return compiled.graph.type(value).dtype == DType::float32;
    case Op::linear:
      return !node.summed;
    case Op::convolution:
      // The method of a float convolution, and so its rounding, depends on the batch's size.
      return compiled.layers.at(value).coded.x.has_value();
    default:
      return false;
  }
}

/// A run that grows by a node at a time.
class GrowingRun {
 public:
  GrowingRun(const Compiled& compiled, std::span<const Dims> shapes, Value first)
      : compiled_(compiled), graph_(compiled.graph), shapes_(shapes), run_{first, first} {}

  Value end() const { return run_.end; }

  /// Returns whether the next node could join.
  bool grow() {
    const Value value = run_.end;
    const Node& node = graph_.node(value);
    const bool outside = node.op == Op::constant || (is_view(node.op) && !run_.has(node.inputs[0]));
    if (!outside && !take_in(value)) return false;
    run_.inside.push_back(!outside);
    ++run_.end;
    return true;
  }

  /// Adds the run to `runs`, if slices pay.
  void finish(int threads, std::vector<SlicedRun>& runs) {
    // Views at the end are better taken of the whole value.
    while (run_.end > run_.first &&
           (!run_.has(run_.end - 1) || is_view(graph_.node(run_.end - 1).op)))
      --run_.end;
    int64_t written = 0, copied = 0;
    for (Value value = run_.first; value < run_.end; ++value) {
      if (!run_.has(value)) continue;
      if (!is_view(graph_.node(value).op)) written += bytes_of(value);
      if (compiled_.last_readers[value] >= run_.end) copied += bytes_of(value);
    }
    // The slices of a value that later nodes read are copied together.
    if (widest_ < least_sliced_bytes || 4 * copied > written) return;
    const int64_t room = 2 * cache_sizes().second * std::max(threads, 1);
    run_.slices = std::min(
        {divide_up(widest_, room), fewest_rows_ / least_slice_rows, run_.samples, most_slices});
    runs.push_back(std::move(run_));
  }

 private:
  int64_t bytes_of(Value value) const {
    const ValueType& type = graph_.type(value);
    return shapes_[value].product() * (type.codes ? 1 : size_of(type.dtype));
  }

  bool take_in(Value value) {
    const Node& node = graph_.node(value);
    const Dims& shape = shapes_[value];
    if (shape.rank() < 2 || shape.product() == 0 || !keeps_samples_apart(compiled_, value))
      return false;
    int64_t samples = std::gcd(run_.samples, shape[0]), bytes = bytes_of(value);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Value input = node.inputs[i];
      if (takes_slice(graph_, shapes_, value, i)) {
        samples = std::gcd(samples, shapes_[input][0]);
        bytes += bytes_of(input);
      } else if (run_.has(input)) {
        return false;
      }
    }
    const int64_t rows =
        !is_layer(node.op) ? INT64_MAX
                           : shape.product() / shape[node.op == Op::linear ? shape.rank() - 1 : 1];
    if (samples == 1 || rows < 2 * least_slice_rows) return false;
    run_.samples = samples;
    fewest_rows_ = std::min(fewest_rows_, rows);
    if (!is_view(node.op)) widest_ = std::max(widest_, bytes);
    return true;
  }

  const Compiled& compiled_;
  const Graph& graph_;
  std::span<const Dims> shapes_;
  SlicedRun run_;
  int64_t widest_ = 0;  ///< The most bytes that one node reads and writes, beside its weights.
  int64_t fewest_rows_ = INT64_MAX;
};

}  // namespace

bool takes_slice(const Graph& graph, std::span<const Dims> shapes, Value value, size_t position) {
  const Node& node = graph.node(value);
  const Value input = node.inputs[position];
  if (input == no_value || is_prepared_input(node.op, static_cast<int64_t>(position))) return false;
  const Dims &from = shapes[input], &to = shapes[value];
  return node.op == Op::reshape || (from.rank() == to.rank() && from[0] == to[0]);
}

std::vector<SlicedRun> find_sliced_runs(const Compiled& compiled, std::span<const Dims> shapes,
                                        int threads) {
  std::vector<SlicedRun> runs;
  // Calibration looks at whole values.
  if (!compiled.rewrites.slice_batches || !compiled.observed.empty()) return runs;
  for (Value first = 0; first < std::ssize(shapes);) {
    GrowingRun run(compiled, shapes, first);
    while (run.end() < std::ssize(shapes) && run.grow()) {
    }
    first = std::max(run.end(), first + 1);
    run.finish(threads, runs);
  }
  return runs;
}

}  // namespace opsmith::graph

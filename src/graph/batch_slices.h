#pragma once

// Taking a large batch through a run of nodes a slice at a time. The values between those nodes
// then stay in the caches, and the arena holds only a slice of each.

#include <cstdint>
#include <span>
#include <vector>

#include "graph/compiled.h"

namespace opsmith::graph {

/// Consecutive nodes that treat each sample by itself. The first axis of each one's value has
/// equally many entries for each sample.
struct SlicedRun {
  bool has(Value value) const { return value >= first && value < end && inside[value - first]; }

  Value first = 0;
  Value end = 0;
  /// The others are constants, and views of earlier values.
  std::vector<bool> inside{};
  int64_t samples = 0;
  int64_t slices = 1;
};

/// `shapes` has each value's. The threads decide only how many slices a run has, and no node of a
/// run rounds differently in another number of them.
std::vector<SlicedRun> find_sliced_runs(const Compiled& compiled, std::span<const Dims> shapes,
                                        int threads);

/// Whether a node of a run takes a slice of this input, and not all of it.
bool takes_slice(const Graph& graph, std::span<const Dims> shapes, Value value, size_t position);

}  // namespace opsmith::graph

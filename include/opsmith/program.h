#pragma once

// Whole models. A `Program` is a graph that has been rewritten for speed, with its weights packed.
// It never changes, so any number of threads may share it, each with a `Runner` of its own. No
// result depends on the number of threads. docs/programs.md is the guide.

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "opsmith/context.h"
#include "opsmith/graph.h"

namespace opsmith {

namespace graph {
struct Compiled;
class Histogram;
}  // namespace graph

/// Switching one off changes nothing but speed and rounding.
struct Rewrites {
  bool simplify = true;        ///< Merges views and repeated nodes, and finds linear layers.
  bool fold_constants = true;  ///< Computes what depends on no input. Weights always are.
  bool fold_norms = true;      ///< Puts a scale and a shift per channel into the layer before them.
  bool fuse_patterns = true;   ///< Finds attention, RMS norms and rotary embedding written out.
  bool fuse_epilogues = true;  ///< Puts activations, gates, residuals and padding into layers.
  bool join_products = true;   ///< Joins linear layers of one input, such as query, key and value.
  bool fuse_maps = true;       ///< Runs a chain of elementwise steps in one pass.
  bool fuse_quantization = true;  ///< Has a node write codes, instead of floats to be rounded.
  bool channels_last = true;      ///< Leaves images in the order that convolutions write.
  bool reuse_memory = true;       ///< Lets values share memory if they are not needed together.
};

/// The uint8 codes that calibration chose for a value.
struct CalibratedRange {
  Quantization quantization;
  /// Then only layers read the codes, and other nodes still read the exact value.
  bool only_for_layers = false;
};
/// By the names of nodes. A name that the graph lacks is ignored.
using CalibratedRanges = std::map<std::string, CalibratedRange, std::less<>>;

struct CompileOptions {
  Rewrites rewrites{};
  /// A layer with `quantize_input` whose input has no range quantizes it on the fly.
  CalibratedRanges ranges{};
  /// Makes a program for `Runner::calibrate`, whose values are all floats.
  bool for_calibration = false;
};

class Program {
 public:
  /// The program runs only on contexts with this one's instruction set.
  Program(const Context& context, Graph graph, const CompileOptions& options = {});

  /// Opens what `save` wrote, on any machine. A file that is truncated, edited or of a later
  /// version is refused.
  static Program load(const Context& context, const std::string& path);
  /// Writes a safetensors file, which replaces any other at that path all at once.
  void save(const Context& context, const std::string& path) const;

  /// As rewritten. Constants that have been packed have no address.
  const Graph& graph() const;
  /// The inputs, outputs and nodes with their sizes, for a person to read.
  std::string describe() const;

 private:
  friend class Runner;
  explicit Program(std::shared_ptr<const graph::Compiled> compiled);

  std::shared_ptr<const graph::Compiled> compiled_;
};

/// What has been seen of the values that an int8 program keeps as codes.
class Calibration {
 public:
  /// For each value that was always finite, the range whose codes have the least squared error.
  CalibratedRanges ranges() const;

 private:
  friend class Runner;
  std::map<std::string, std::shared_ptr<graph::Histogram>> seen_;
};

struct RunnerOptions {
  /// How many shapes of the inputs keep their plans. The one that was used longest ago goes first.
  int64_t most_plans = 64;
  /// Inputs that need more memory than this, for the run or for one value, are refused.
  int64_t most_bytes = INT64_MAX;
};

struct NodeTime {
  Value node;  ///< `no_value` stands for the copies to the outputs.
  double seconds;
};

/// One caller's plans and working memory. Inputs come in the graph's order, with any strides.
class Runner {
 public:
  explicit Runner(Program program, const RunnerOptions& options = {});
  Runner(Runner&&) noexcept;
  Runner& operator=(Runner&&) noexcept;
  ~Runner();

  /// Plans for such inputs, whose addresses may be null. The shapes last until the next call.
  std::span<const Dims> output_shapes(const Context& context, std::span<const ConstView> inputs);

  /// The outputs are contiguous, and overlap nothing else. It is one `parallel_for`, and allocates
  /// nothing if such inputs have a plan. After an error, the outputs hold anything.
  void run(const Context& context, std::span<const ConstView> inputs,
           std::span<const View> outputs);

  /// Runs one node at a time, and times those that do any work.
  std::vector<NodeTime> profile(const Context& context, std::span<const ConstView> inputs,
                                std::span<const View> outputs);

  /// Runs a program that was made `for_calibration`, and adds what it sees.
  void calibrate(const Context& context, std::span<const ConstView> inputs,
                 std::span<const View> outputs, Calibration& calibration);

  /// The most that any plan has needed so far.
  int64_t memory_bytes() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace opsmith

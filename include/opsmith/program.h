#pragma once

// Whole models. A `Program` is a graph that has been rewritten for speed, with its weights packed.
// Any number of threads may share it, each with a `Runner` of its own, also while a delta is being
// applied. No result depends on the number of threads. docs/programs.md is the guide.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "opsmith/context.h"
#include "opsmith/graph.h"

namespace opsmith {

namespace graph {
class Histogram;
class LiveProgram;
struct Surroundings;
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
  bool slice_batches = true;      ///< Takes a large batch through the nodes a slice at a time.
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
  /// The rows of each of the graph's tables, which are copied. A program that has tables and no
  /// rows cannot run, and serves only for a `ProgramWriter`.
  std::span<const TableRows> tables{};
};

struct LoadOptions {
  /// Opening takes no time that grows with the tables, unless they go to memory.
  TablePlace tables = TablePlace::memory;
  int64_t cache_bytes = 256 << 20;  ///< For tables on disk.
};

/// Where a program stands in a chain of files, which is a base and the deltas that follow it.
struct Revision {
  uint64_t base = 0;    ///< The checksum of the chain's first file.
  int64_t number = 0;   ///< How many deltas have followed that.
  uint64_t latest = 0;  ///< The checksum of the last of those files.

  bool operator==(const Revision&) const = default;
};

/// Copies of it are one program, so a delta reaches them all.
class Program {
 public:
  /// The program runs only on contexts with this one's instruction set.
  Program(const Context& context, Graph graph, const CompileOptions& options = {});

  /// Opens what `save` wrote, on any machine. A file that is truncated, edited or of a later
  /// version is refused.
  static Program load(const Context& context, const std::string& path,
                      const LoadOptions& options = {});
  /// Writes a safetensors file, which replaces any other at that path all at once. It includes the
  /// deltas so far, and the later ones apply to it too.
  void save(const Context& context, const std::string& path) const;

  /// Applies the next delta of the program's chain, in time that grows with the delta alone. A run
  /// that overlaps it has all the old dense weights or all the new, and sees each row's old value
  /// or its new one. Any other file is refused, and then nothing has changed.
  void apply_delta(const Context& context, const std::string& path);
  /// Absent until the program has been saved, or if it was not loaded.
  std::optional<Revision> revision() const;

  /// The ids that have rows in a keyed table.
  std::vector<int64_t> ids_of(int64_t table) const;
  /// Copies the rows of `ids` to `out`, contiguous uint8 [ids, bytes_per_row]. An id that has no
  /// row gets zero bytes.
  void copy_rows(const Context& context, int64_t table, ConstView ids, View out) const;

  /// As rewritten, before any delta. Constants that have been packed have no address.
  const Graph& graph() const;
  /// The inputs, outputs and nodes with their sizes, for a person to read.
  std::string describe() const;

 private:
  friend class LanguageModel;
  friend class Runner;
  friend class ProgramWriter;
  explicit Program(std::shared_ptr<graph::LiveProgram> live);

  std::shared_ptr<graph::LiveProgram> live_;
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
  const graph::Surroundings* surroundings = nullptr;  ///< Only a language model has these.
};

struct NodeTime {
  Value node;  ///< In `Runner::graph`. `no_value` stands for the copies to the outputs.
  double seconds;
};

/// One caller's plans and working memory. Inputs come in the graph's order, with any strides.
class Runner {
 public:
  explicit Runner(Program program, const RunnerOptions& options = {});
  Runner(Runner&&) noexcept;
  Runner& operator=(Runner&&) noexcept;
  ~Runner();

  /// Plans for such inputs. Their addresses may be null, except those of lengths that a symbol
  /// counts. The shapes last until the next call.
  std::span<const Dims> output_shapes(const Context& context, std::span<const ConstView> inputs);

  /// The outputs are contiguous, and overlap nothing else. It is one `parallel_for`, and allocates
  /// nothing if such inputs have a plan and no table is on disk. After an error, the outputs hold
  /// anything.
  void run(const Context& context, std::span<const ConstView> inputs,
           std::span<const View> outputs);

  /// Runs one node at a time, and times those that do any work.
  std::vector<NodeTime> profile(const Context& context, std::span<const ConstView> inputs,
                                std::span<const View> outputs);

  /// Runs a program that was made `for_calibration`, and adds what it sees.
  void calibrate(const Context& context, std::span<const ConstView> inputs,
                 std::span<const View> outputs, Calibration& calibration);

  /// That of the revision which the last call used. It lasts until the next call.
  const Graph& graph() const;
  /// The most that any plan has needed so far.
  int64_t memory_bytes() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace opsmith

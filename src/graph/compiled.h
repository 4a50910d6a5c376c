#pragma once

// What a `Program` holds: a graph that owns its constants, and whose layers are prepared.

#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "opsmith/memory.h"
#include "opsmith/program.h"

namespace opsmith::ops::serving {
class LiveTables;
}

namespace opsmith::graph {

/// A value that calibration watches.
struct Observed {
  Value value;
  bool only_for_layers;
};

struct PreparedLayer {
  std::variant<PreparedLinear, PreparedConvolution> layer;
  CodedArrays coded;
};

/// How a linear or an experts node quantizes its input, as far as its weights allow what it asks.
LinearOptions input_options(const Context& context, const Node& node, const ConstView& packed);

struct Compiled {
  /// It rewrites nothing. Weights and biases must be constants, and only weights may be matrices.
  Compiled(const Context& context, Graph given, const Rewrites& chosen = {});

  Graph graph;
  Isa isa;
  Rewrites rewrites;
  /// For each value. An output is read after every node.
  std::vector<Value> last_readers;
  /// All the packed weights, together so that small ones share huge pages too.
  Buffer packed_memory;
  std::map<Value, ConstView> packed;
  std::map<Value, PreparedLayer> layers;
  std::vector<Observed> observed;
  std::vector<const Symbol*> loose;  ///< See `loose_lengths`.
  /// Every revision of a program shares these. They are null if no rows were given.
  std::shared_ptr<ops::serving::LiveTables> tables;
};

}  // namespace opsmith::graph

#pragma once

// A program for one shape of its inputs: the operators' plans in order, and where their arrays lie.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <span>
#include <vector>

#include "graph/slot.h"
#include "opsmith/graph.h"
#include "opsmith/plan.h"

namespace opsmith::graph {

struct Compiled;
struct SlicedRun;
struct Surroundings;

/// Memory that slots refer to.
struct Storage {
  /// A `length` is the int64 that says how many elements an input has in this run.
  enum Kind : uint8_t { constant, input, length, output, arena };

  Kind kind;
  const void* address = nullptr;  ///< Of a constant.
  int64_t position = 0;           ///< Among the inputs or the outputs, or in the arena's bytes.
  int64_t bytes = 0;
  Value last_reader = no_value;
  int64_t first_call = -1, last_call = -1;
};

/// A plan serves every length of a loose input that needs this much room.
inline int64_t room_for(int64_t length) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(length, 512))));
}

/// Work that cannot be planned as phases, because it waits for other ranks or because its shapes
/// depend on data. The calling thread does it, between two teams.
using Interlude = std::function<void(const Context&, const PlannedCall&)>;

class RunPlan {
 public:
  /// Sets the calls' addresses. `memory` has `bytes()`.
  void bind(std::span<const ConstView> inputs, std::span<const View> outputs, std::byte* memory);
  /// These two are for after `bind`.
  void run(const Context& context, int64_t first_call, int64_t end_call,
           std::span<std::byte> memory) const;
  ConstView view_of(const Slot& slot) const;

  int64_t bytes() const { return arena_bytes + workspace_bytes; }

  std::vector<PlannedCall> calls;
  /// The node of each call. The copies to the outputs have the number after the last node's.
  std::vector<Value> call_nodes;
  std::vector<Slot> observed;  ///< As in `Compiled`.
  std::vector<Dims> output_shapes;
  int64_t arena_bytes = 0, workspace_bytes = 0;
  /// Roughly, in bytes touched. It is only for telling whether a run is very short.
  double cost = 0;

 private:
  friend class RunBuilder;

  /// An address among a call's inputs or, past those, its output.
  struct Reference {
    int32_t call;
    int32_t position;
    int32_t storage;
    int64_t offset;
  };

  std::map<int64_t, Interlude> interludes_;  ///< Each takes the place of a call.
  std::vector<Storage> storages_;
  std::vector<Reference> references_;
  std::vector<int64_t> lengths_;  ///< Of each input.
};

/// What planning a node has to work with.
class RunBuilder {
 public:
  RunBuilder(const Context& context, const Compiled& compiled, int64_t most_bytes,
             const Surroundings* surroundings = nullptr)
      : context_(context),
        compiled_(compiled),
        most_bytes_(most_bytes),
        surroundings_(surroundings) {}

  /// Checks the inputs, and plans every node. `counts` are those of `count_ids`.
  RunPlan build(std::span<const ConstView> inputs, std::span<const int64_t> counts = {});

  const Context& context() const { return context_; }
  const Compiled& compiled() const { return compiled_; }
  /// Fails unless a language model runs the program.
  const Surroundings& surroundings() const;

  /// New memory with no gaps, whose axes lie in this order, outermost first.
  Slot allocate(DType dtype, const Dims& shape, const Dims& order,
                std::optional<Quantization> codes = {});
  /// The same, but it takes over the memory of `operands[candidate]` if that lies just so, no later
  /// node reads it, and no other operand is another view of it. Writing where the caches already
  /// hold the lines saves fetching them.
  Slot allocate_over(std::span<const Slot> operands, std::span<const size_t> candidates,
                     DType dtype, const Dims& shape, const Dims& order,
                     std::optional<Quantization> codes = {});
  void call(const Plan& plan, std::span<const Slot> inputs, const Slot& out);
  void call(const Plan& plan, std::initializer_list<Slot> inputs, const Slot& out) {
    call(plan, std::span(inputs), out);
  }

  void call(Interlude interlude, std::span<const Slot> inputs, const Slot& out);

  /// If `x` is a loose input, this is its length in each run. Otherwise it is absent.
  Slot loose_length(const Slot& x);

  /// `from` broadcasts.
  void copy(const Slot& from, const Slot& to);
  Slot copied(const Slot& x, const Dims& order);
  /// These two give a view if they can, and otherwise a copy.
  Slot contiguous(const Slot& x);
  Slot reshaped(const Slot& x, const Dims& shape);

 private:
  void add_call(const Plan& plan, std::span<const Slot> inputs, const Slot& out);
  Slot external(Storage storage, const ConstView& view);
  void find_shapes(std::span<const ConstView> inputs, std::span<const int64_t> counts);
  void add_node(Value value, std::vector<Slot> inputs, const Dims& shape);
  void add_whole_node(Value value);
  void add_in_slices(const SlicedRun& run);
  void set_slot(Value value, const Slot& slot);
  void give_out(int64_t position, Slot slot);
  void place_storages();

  const Context& context_;
  const Compiled& compiled_;
  int64_t most_bytes_;
  const Surroundings* surroundings_;
  // These three have an entry for each value.
  std::vector<Dims> shapes_;
  std::vector<std::vector<int64_t>> sizes_;
  std::vector<Slot> slots_;
  Value current_ = 0;
  RunPlan plan_;
};

}  // namespace opsmith::graph

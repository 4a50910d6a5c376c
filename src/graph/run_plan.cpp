#include "graph/run_plan.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "graph/arena.h"
#include "graph/batch_slices.h"
#include "graph/compiled.h"
#include "graph/names.h"
#include "graph/nodes/nodes.h"
#include "graph/symbols.h"
#include "graph/types.h"
#include "runtime/schedule.h"

namespace opsmith::graph {
namespace {

constexpr int32_t output_position = std::tuple_size_v<Inputs>;

/// Strides along axes of one element say nothing.
bool lie_alike(const Slot& a, const Slot& b) {
  if (a.shape() != b.shape() || a.offset != b.offset || a.layout.dtype() != b.layout.dtype())
    return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape()[axis] > 1 && a.layout.stride(axis) != b.layout.stride(axis)) return false;
  }
  return true;
}

double cost_of(const NodeCall& call) {
  if (is_view(call.node.op)) return 0;
  const auto results = static_cast<double>(call.shape.product());
  if (packs_weights(call.node.op)) {
    const Compiled& compiled = call.builder.compiled();
    const Value weights = call.node.inputs[1];
    const auto terms =
        static_cast<double>(compiled.graph.type(weights).shape[1].constant().value_or(0));
    return static_cast<double>(compiled.packed.at(weights).bytes()) + results * (4 + terms / 4);
  }
  if (call.node.op == Op::embedding)
    return 4 * results + static_cast<double>(call.inputs[0].layout.elements()) * random_row_cost;
  double bytes = 4 * results;
  for (const Slot& input : call.inputs) bytes += static_cast<double>(input.layout.bytes());
  return 4 * bytes;
}

/// Names the node in any error.
void at_node(const Graph& graph, Value value, FunctionRef<void()> work) {
  try {
    work();
  } catch (const Error& error) {
    Check("program").fail("at {}: {}", label_of(graph.node(value), value), error.what());
  }
}

}  // namespace

void RunPlan::bind(std::span<const ConstView> inputs, std::span<const View> outputs,
                   std::byte* memory) {
  for (Storage& storage : storages_) {
    if (storage.kind == Storage::input) storage.address = inputs[storage.position].data();
    if (storage.kind == Storage::length)
      storage.address = &(lengths_[storage.position] = inputs[storage.position].size(0));
    if (storage.kind == Storage::output) storage.address = outputs[storage.position].data();
    if (storage.kind == Storage::arena) storage.address = memory + storage.position;
  }
  for (const Reference& reference : references_) {
    auto* address = reinterpret_cast<void*>(
        reinterpret_cast<uintptr_t>(storages_[reference.storage].address) + reference.offset);
    PlannedCall& call = calls[reference.call];
    // An address that has not changed is left alone, so the other cores keep their copies of it.
    if (reference.position == output_position) {
      if (call.outputs[0] != address) call.outputs[0] = address;
    } else if (call.inputs[reference.position] != address) {
      call.inputs[reference.position] = address;
    }
  }
}

void RunPlan::run(const Context& context, int64_t first_call, int64_t end_call,
                  std::span<std::byte> memory) const {
  for (auto next = interludes_.lower_bound(first_call); first_call < end_call; ++next) {
    const int64_t end = next == interludes_.end() ? end_call : std::min(next->first, end_call);
    run_together(context, std::span(calls).subspan(first_call, end - first_call),
                 memory.subspan(arena_bytes));
    if (end == end_call) return;
    next->second(context, calls[end]);
    first_call = end + 1;
  }
}

ConstView RunPlan::view_of(const Slot& slot) const {
  return {static_cast<const std::byte*>(storages_[slot.storage].address) + slot.offset,
          slot.layout.dtype(), slot.shape(), slot.layout.strides()};
}

Slot RunBuilder::external(Storage storage, const ConstView& view) {
  plan_.storages_.push_back(storage);
  return {.layout = {nullptr, view.dtype(), view.shape(), view.strides()},
          .storage = static_cast<int32_t>(plan_.storages_.size()) - 1};
}

Slot RunBuilder::allocate(DType dtype, const Dims& shape, const Dims& order,
                          std::optional<Quantization> codes) {
  const ConstView view(nullptr, codes ? DType::uint8 : dtype, shape, dense_strides(shape, order));
  Slot slot = external({.kind = Storage::arena, .bytes = view.bytes()}, view);
  slot.codes = codes;
  return slot;
}

Slot RunBuilder::allocate_over(std::span<const Slot> operands, std::span<const size_t> candidates,
                               DType dtype, const Dims& shape, const Dims& order,
                               std::optional<Quantization> codes) {
  Slot fresh = allocate(dtype, shape, order, codes);
  for (const size_t candidate : candidates) {
    const Slot& old = operands[candidate];
    if (!compiled_.rewrites.reuse_memory || !old.present() || !lie_alike(old, fresh)) continue;
    const Storage& storage = plan_.storages_[old.storage];
    const auto is_another_view = [&](const Slot& other) {
      return other.storage == old.storage && std::ranges::none_of(candidates, [&](size_t each) {
               return &operands[each] == &other && lie_alike(other, old);
             });
    };
    if (storage.kind != Storage::arena || storage.last_reader > current_ ||
        std::ranges::any_of(operands, is_another_view))
      continue;
    fresh.storage = old.storage;
    break;
  }
  return fresh;
}

void RunBuilder::call(const Plan& plan, std::span<const Slot> inputs, const Slot& out) {
  if (!plan.schedule().phases.empty()) add_call(plan, inputs, out);
}

void RunBuilder::call(Interlude interlude, std::span<const Slot> inputs, const Slot& out) {
  if (out.layout.elements() == 0) return;
  plan_.interludes_[std::ssize(plan_.calls)] = std::move(interlude);
  add_call(Plan(), inputs, out);
}

const Surroundings& RunBuilder::surroundings() const {
  if (surroundings_ == nullptr)
    Check("program").fail("it is part of a language model, so open it with LanguageModel");
  return *surroundings_;
}

void RunBuilder::add_call(const Plan& plan, std::span<const Slot> inputs, const Slot& out) {
  const auto number = static_cast<int32_t>(plan_.calls.size());
  plan_.calls.push_back({plan});
  plan_.call_nodes.push_back(current_);
  const auto refer = [&](const Slot& slot, int32_t position) {
    if (!slot.present()) return;
    plan_.references_.push_back({number, position, slot.storage, slot.offset});
    Storage& storage = plan_.storages_[slot.storage];
    if (storage.first_call < 0) storage.first_call = number;
    storage.last_call = number;
  };
  for (const Slot& slot : inputs) refer(slot, static_cast<int32_t>(&slot - inputs.data()));
  refer(out, output_position);
}

Slot RunBuilder::loose_length(const Slot& x) {
  const Storage storage = plan_.storages_[x.storage];
  if (storage.kind != Storage::input || compiled_.loose[storage.position] == nullptr) return {};
  return external({.kind = Storage::length, .position = storage.position},
                  {nullptr, DType::int64, {}});
}

void RunBuilder::copy(const Slot& from, const Slot& to) {
  call(plan_copy(context_, from.layout, to.scaled()), {from}, to);
}

Slot RunBuilder::copied(const Slot& x, const Dims& order) {
  const Slot result = allocate(x.layout.dtype(), x.shape(), order, x.codes);
  copy(x, result);
  return result;
}

Slot RunBuilder::contiguous(const Slot& x) {
  return x.layout.contiguous() ? x : copied(x, natural_order(x.rank()));
}

Slot RunBuilder::reshaped(const Slot& x, const Dims& shape) {
  if (const auto view = x.reshaped(shape)) return *view;
  return reshaped(contiguous(x), shape);
}

void RunBuilder::find_shapes(std::span<const ConstView> inputs, std::span<const int64_t> counts) {
  const Graph& graph = compiled_.graph;
  const SymbolValues symbols(graph, inputs, counts);
  std::vector<ValueType> types;
  for (const Node& node : graph.nodes()) {
    at_node(graph, static_cast<Value>(types.size()), [&] {
      std::vector<int64_t>& sizes = sizes_.emplace_back();
      for (const Size& size : node.sizes) sizes.push_back(symbols.evaluate(size));
      types.push_back(type_of(Check("its shapes"), node, {sizes.begin(), sizes.end()}, types));
      shapes_.push_back(fixed_shape(types.back().shape).value_or(Dims()));
    });
  }
}

void RunBuilder::set_slot(Value value, const Slot& slot) {
  slots_[value] = slot;
  if (!slot.present()) return;
  Value& last_reader = plan_.storages_[slot.storage].last_reader;
  last_reader = std::max(last_reader, compiled_.last_readers[value]);
}

void RunBuilder::add_node(Value value, std::vector<Slot> inputs, const Dims& shape) {
  const Graph& graph = compiled_.graph;
  current_ = value;
  const NodeCall call{.builder = *this,
                      .value = value,
                      .node = graph.node(value),
                      .inputs = std::move(inputs),
                      .sizes = sizes_[value],
                      .shape = shape,
                      .dtype = graph.type(value).dtype,
                      .codes = graph.type(value).codes};
  at_node(graph, value, [&] {
    Check("memory").that(shapes_[value].product() * size_of(call.dtype) <= most_bytes_,
                         "shape {} takes more than the {} bytes allowed", shapes_[value],
                         most_bytes_);
    plan_.cost += cost_of(call);
    set_slot(value, plan_node(call));
  });
}

void RunBuilder::add_whole_node(Value value) {
  const Node& node = compiled_.graph.node(value);
  if (node.op == Op::input) return;
  if (node.op == Op::constant) {
    const ConstView& array = node.constant->array;
    if (array.present()) set_slot(value, external({Storage::constant, array.data()}, array));
    return;
  }
  std::vector<Slot> inputs;
  for (const Value input : node.inputs)
    inputs.push_back(input == no_value ? Slot() : slots_[input]);
  add_node(value, std::move(inputs), shapes_[value]);
}

void RunBuilder::add_in_slices(const SlicedRun& run) {
  const Graph& graph = compiled_.graph;
  std::vector<Value> members;
  for (Value value = run.first; value < run.end; ++value)
    run.has(value) ? members.push_back(value) : add_whole_node(value);
  // Every slice reads the earlier values, so no node may write over one.
  for (const Value value : members) {
    for (const Value input : graph.node(value).inputs) {
      if (input == no_value || !slots_[input].present()) continue;
      Value& last_reader = plan_.storages_[slots_[input].storage].last_reader;
      last_reader = std::max(last_reader, run.end);
    }
  }
  std::map<Value, Slot> wholes;
  for (int64_t slice = 0; slice < run.slices; ++slice) {
    const int64_t first = part_start(run.samples, run.slices, slice);
    const int64_t count = part_start(run.samples, run.slices, slice + 1) - first;
    const auto slice_of = [&](const Slot& whole) {
      const int64_t each = whole.shape()[0] / run.samples;
      return whole.sliced(0, first * each, count * each);
    };
    for (const Value value : members) {
      std::vector<Slot> inputs;
      for (const Value input : graph.node(value).inputs) {
        const Slot slot = input == no_value ? Slot() : slots_[input];
        const bool cuts = !run.has(input) && takes_slice(graph, shapes_, value, inputs.size());
        inputs.push_back(cuts ? slice_of(slot) : slot);
      }
      Dims shape = shapes_[value];
      shape[0] = shape[0] / run.samples * count;
      add_node(value, std::move(inputs), shape);
      if (compiled_.last_readers[value] < run.end) continue;
      const Slot& part = slots_[value];
      if (slice == 0) {
        wholes[value] = allocate(part.layout.dtype(), shapes_[value],
                                 order_starting_with(0, part.order()), part.codes);
      }
      copy(part, slice_of(wholes[value]));
    }
  }
  for (const auto& [value, whole] : wholes) set_slot(value, whole);
}

// A result that already lies as the caller wants it is made in the caller's memory.
void RunBuilder::give_out(int64_t position, Slot slot) {
  slot = as_floats(*this, slot);
  plan_.output_shapes.push_back(slot.shape());
  Storage& storage = plan_.storages_[slot.storage];
  if (storage.kind == Storage::arena && slot.layout.contiguous() && slot.offset == 0 &&
      storage.bytes == slot.layout.bytes()) {
    storage.kind = Storage::output;
    storage.position = position;
    return;
  }
  copy(slot, external({.kind = Storage::output, .position = position},
                      {nullptr, slot.layout.dtype(), slot.shape()}));
}

void RunBuilder::place_storages() {
  std::vector<Storage*> used;
  for (Storage& storage : plan_.storages_) {
    if (storage.kind == Storage::arena && storage.first_call >= 0) used.push_back(&storage);
  }
  std::ranges::sort(used, {}, [](Storage* each) { return std::pair(each->first_call, each); });
  std::vector<Lifetime> lifetimes;
  lifetimes.reserve(used.size());
  for (const Storage* storage : used) {
    lifetimes.push_back({storage->bytes, storage->first_call,
                         compiled_.rewrites.reuse_memory ? storage->last_call : INT64_MAX});
  }
  plan_.arena_bytes = place_in_arena(lifetimes);
  for (size_t i = 0; i < used.size(); ++i) used[i]->position = lifetimes[i].offset;
  plan_.workspace_bytes = workspace_bytes(plan_.calls);
  Check("program").that(plan_.bytes() <= most_bytes_,
                        "these inputs need {} bytes of memory, and {} are allowed", plan_.bytes(),
                        most_bytes_);
}

RunPlan RunBuilder::build(std::span<const ConstView> inputs, std::span<const int64_t> counts) {
  const Graph& graph = compiled_.graph;
  find_shapes(inputs, counts);
  plan_.lengths_.resize(inputs.size());
  slots_.resize(shapes_.size());
  for (int64_t i = 0; i < std::ssize(inputs); ++i)
    set_slot(graph.inputs()[i], external({.kind = Storage::input, .position = i}, inputs[i]));
  Value next = 0;
  for (const SlicedRun& run : find_sliced_runs(compiled_, shapes_, context_.threads())) {
    while (next < run.first) add_whole_node(next++);
    add_in_slices(run);
    next = run.end;
  }
  while (next < std::ssize(slots_)) add_whole_node(next++);
  current_ = next;
  for (const GraphOutput& output : graph.outputs())
    give_out(&output - graph.outputs().data(), slots_[output.value]);
  for (const Observed& observed : compiled_.observed)
    plan_.observed.push_back(slots_[observed.value]);
  place_storages();
  return std::move(plan_);
}

}  // namespace opsmith::graph

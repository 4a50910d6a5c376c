#include "program_files.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <stdexcept>
#include <utility>
#include <vector>

#include "damaged_files.h"
#include "graph/constants.h"
#include "opsmith/error.h"
#include "opsmith/program_writer.h"

namespace opsmith::fuzz {
namespace {

Value wavy_constant(Graph& g, const Dims& shape) {
  const Constant constant = graph::new_array(DType::float32, shape);
  for (int64_t i = 0; i < shape.product(); ++i)
    graph::writable(constant.array).as<float>()[i] =
        std::sin(static_cast<float>(i * i + shape[0])) / 2;
  return g.add(graph::node_of(constant));
}

/// Returns the bytes of the inputs and the outputs.
std::vector<std::vector<std::byte>> run_on_zeros(const Context& context, const Program& program) {
  constexpr int64_t most_bytes = 1 << 20;
  const Graph& graph = program.graph();
  std::vector<std::vector<std::byte>> memory;
  const auto zeros = [&](DType dtype, const Dims& shape) {
    double bytes = 8;
    for (const int64_t size : shape) bytes *= static_cast<double>(std::max<int64_t>(size, 1));
    if (bytes > most_bytes || std::ranges::any_of(shape, [](int64_t size) { return size < 0; }))
      throw Error("the fuzzer has no such array");
    return View(memory.emplace_back(shape.product() * size_of(dtype)).data(), dtype, shape);
  };
  std::vector<ConstView> inputs;
  for (const Value input : graph.inputs()) {
    Dims shape;
    for (const Size& size : graph.type(input).shape)
      shape.push_back(size.evaluate([](std::string_view name) { return name == "batch" ? 2 : 5; }));
    inputs.emplace_back(zeros(graph.type(input).dtype, shape));
  }
  Runner runner(program, {.most_bytes = most_bytes});
  std::vector<View> outputs;
  for (const Dims& shape : runner.output_shapes(context, inputs))
    outputs.push_back(zeros(graph.type(graph.outputs()[outputs.size()].value).dtype, shape));
  runner.run(context, inputs, outputs);
  return memory;
}

/// It has the nodes that `graph_of_every_node` lacks, and a table of each kind.
Program recommender() {
  Graph g;
  const Size batch = g.symbol({"batch", 1, 8});
  g.table({"fixed", 8, {RowFormat::int8}, 5});
  g.table({.name = "raw", .width = 8, .type = {RowFormat::int4}, .keyed = true});
  const Value ids = g.input("ids", DType::int64, {2 * batch});
  const Value offsets = g.add({.op = Op::arange, .sizes = {batch + 1}});
  const Value pooled = g.add({.op = Op::embedding,
                              .inputs = {ids, g.add({.op = Op::arange, .sizes = {2 * batch + 1}})},
                              .sizes = {24},
                              .features = {{0, 0, Pooling::mean, 4}, {1, 1}, {1, 0}},
                              .keys = 2});
  const Value x = g.reshape(pooled, {batch, 3, 8});
  g.output(g.add({.op = Op::interaction, .inputs = {g.slice(pooled, 1, 0, 8), x}}));
  g.output(g.add({.op = Op::jagged_attention, .inputs = {x, x, x, offsets}, .causal = true}));
  g.output(g.add(
      {.op = Op::hstu_attention, .inputs = {x, x, x, offsets}, .sizes = {8, 0, 0, 0}, .scale = 1}));
  const std::vector<float> values(40, 0.5F);
  const std::vector<int64_t> raw{0, 1, -7, 1 << 30, 9};
  const ConstView rows(values.data(), {5, 8});
  return {SerialContext(), g, {.tables = {{TableRows{rows}, {rows, raw}}}}};
}

SoundFile saved(const Program& program) {
  return SoundFile([&](const std::string& path) { program.save(SerialContext(), path); });
}

/// It changes a row of each of the recommender's tables, adds two and evicts one.
SoundFile delta_after(const SoundFile& base) {
  return SoundFile([&](const std::string& path) {
    const SerialContext context;
    const Program program = Program::load(context, base.file.path);
    const std::vector<int64_t> fixed{0}, raw{0, 5, -8}, evicted{9};
    const std::vector<float> values(24, -2.0F);
    const TableContents contents[] = {{1}, {3, evicted}};
    ProgramWriter writer(context, program, path, contents, program.revision());
    writer.add(context, 0, {{values.data(), {1, 8}}, fixed});
    writer.add(context, 1, {{values.data(), {3, 8}}, raw});
    writer.finish(context);
  });
}

}  // namespace

Graph graph_of_every_node() {
  using enum Function;
  Graph g;
  const Size batch = g.symbol({"batch", 1, 8}), side = g.symbol({"side", 3, 99});
  g.require({side - 4, "side != 4"});
  const Value images = g.input("images", DType::float32, {batch, 4, side, 6});
  const Value ids = g.input("ids", DType::int64, {batch, 3});
  const Window three{.size = {3, 3}, .padding_before = {1, 1}, .padding_after = {1, 1}};
  const Value codes =
      g.add({.op = Op::map, .inputs = {images}, .steps = {{cast, {0}}}, .codes = {{0.02F, 128}}});
  const Value features =
      g.add({.op = Op::convolution,
             .inputs = {codes, wavy_constant(g, {4, 36}), wavy_constant(g, {4}), codes},
             .window = three,
             .clamp = {.min = 0},
             .quantize_input = true,
             .weight_format = WeightFormat{},
             .codes = {{0.05F, 0}}});
  Value x = g.add({.op = Op::max_pool, .inputs = {features}, .window = three});
  x = g.add({.op = Op::convolution,
             .inputs = {x, wavy_constant(g, {4, 9})},
             .window = three,
             .groups = 4});
  x = g.add({.op = Op::average_pool, .inputs = {x}, .window = three});
  x = g.add({.op = Op::resize, .inputs = {x}, .sizes = {side + 1, 7}});
  x = g.add({.op = Op::pad, .inputs = {x, g.scalar(1)}, .sizes = {0, 0, 0, 1, 0, 0, 1, 0}});
  x = g.add({.op = Op::normalize,
             .inputs = {g.permute(x, {0, 2, 3, 1})},
             .groups = 2,
             .norm = Norm::group});
  x = g.reshape(x, {batch, 2, side + 2, 16});
  x = g.add({.op = Op::rotary, .inputs = {x, wavy_constant(g, {8}), wavy_constant(g, {8})}});
  const Value positions = g.add({.op = Op::arange, .sizes = {side + 2}});
  const Value mask = g.apply(less, {positions, g.add({.op = Op::size, .sizes = {side}})});
  x = g.add({.op = Op::attention,
             .inputs = {x, g.slice(x, 1, 0, 1), g.slice(x, 1, 1, 1), mask},
             .causal = true});
  x = g.reshape(g.add({.op = Op::reduce, .inputs = {x}, .axes = {2}, .fold = Fold::mean}),
                {batch, 2, 16});

  const WeightFormat nibbles{NumberFormat::int4, DType::bfloat16, 1, 8, true};
  Value words = g.add(
      {.op = Op::lookup, .inputs = {wavy_constant(g, {5, 16}), ids}, .weight_format = nibbles});
  words = g.add({.op = Op::concat, .inputs = {words, x}, .axis = 1});
  words = g.add({.op = Op::linear,
                 .inputs = {words, wavy_constant(g, {32, 16}), no_value, words},
                 .activation = Activation::silu,
                 .gated = true,
                 .weight_format = nibbles});
  words = g.add({.op = Op::normalize, .inputs = {words, wavy_constant(g, {16})}});
  Value scores = g.add({.op = Op::matmul, .inputs = {words, g.permute(x, {0, 2, 1})}});
  scores = g.add({.op = Op::softmax,
                  .inputs = {g.apply(exp, {g.apply(neg, {g.apply(abs, {scores})})})},
                  .axis = 1});
  scores = g.add({.op = Op::scan, .inputs = {scores}, .axis = 1});
  const Value order = g.add({.op = Op::sort, .inputs = {scores}, .sizes = {3}, .axis = 1});
  const Value best = g.add({.op = Op::gather, .inputs = {scores, order}, .axis = 1});
  const Value spread =
      g.add({.op = Op::expand, .inputs = {g.reshape(ids, {batch, 3, 1})}, .sizes = {batch, 3, 2}});
  g.add({.op = Op::check, .inputs = {g.apply(less_equal, {ids, g.apply(square, {ids})})}});
  g.output(
      g.add({.op = Op::scatter, .inputs = {scores, spread, best}, .axis = 1, .accumulates = true}),
      "scores");
  g.output(g.cast(features, DType::float16), "features");
  const Value bagged = g.reshape(ids, {3 * batch});
  g.output(g.add({.op = Op::pool_rows,
                  .inputs = {wavy_constant(g, {5, 16}), bagged,
                             g.add({.op = Op::arange, .sizes = {batch + 1}}),
                             g.cast(bagged, DType::float32)},
                  .padding_row = 4}),
           "bags");
  return g;
}

bool open_damaged_program(std::span<const uint8_t> bytes) {
  static const SoundFile files[] = {saved({SerialContext(), graph_of_every_node()}),
                                    saved(recommender())};
  Edits edits(bytes);
  const SoundFile& sound = files[edits.below(2)];
  const auto place = static_cast<TablePlace>(edits.below(3));
  const SerialContext context(available_isas()[edits.below(available_isas().size())]);
  std::ofstream(sound.file.path) << damaged_file(sound, edits);
  try {
    const Program program = Program::load(context, sound.file.path, {place, 1000});
    program.describe();
    run_on_zeros(context, program);
  } catch (const Error&) {
    return false;
  }
  return true;
}

bool apply_damaged_delta(std::span<const uint8_t> bytes) {
  static const SoundFile base = saved(recommender()), delta = delta_after(base);
  Edits edits(bytes);
  const SerialContext context;
  Program program =
      Program::load(context, base.file.path, {static_cast<TablePlace>(edits.below(3)), 1000});
  const auto state = [&] { return std::pair(program.revision(), run_on_zeros(context, program)); };
  const auto before = state();
  std::ofstream(delta.file.path) << damaged_file(delta, edits);
  try {
    program.apply_delta(context, delta.file.path);
  } catch (const Error&) {
    if (state() != before) throw std::logic_error("a refused delta has changed the program");
    return false;
  }
  try {
    program.ids_of(1);
    run_on_zeros(context, program);
  } catch (const Error&) {
    return false;
  }
  return true;
}

}  // namespace opsmith::fuzz

#ifdef OPSMITH_FUZZED
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  opsmith::fuzz::OPSMITH_FUZZED({data, size});
  return 0;
}
#endif

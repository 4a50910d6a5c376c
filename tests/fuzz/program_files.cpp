// Random bytes would seldom get past the JSON parser, and never past the checksum. So the bytes
// here choose edits to a sound file, and most files are then sealed again.

#include "program_files.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "graph/constants.h"
#include "graph/file/json.h"
#include "graph/file/program_file.h"
#include "graph/names.h"
#include "opsmith/error.h"
#include "opsmith/program.h"

namespace opsmith::fuzz {
namespace {

using graph::Json;

Value wavy_constant(Graph& g, const Dims& shape) {
  const Constant constant = graph::new_array(DType::float32, shape);
  for (int64_t i = 0; i < shape.product(); ++i)
    graph::writable(constant.array).as<float>()[i] =
        std::sin(static_cast<float>(i * i + shape[0])) / 2;
  return g.add(graph::node_of(constant));
}

/// A file in the temporary folder, which goes with the process.
struct ScratchFile {
  ~ScratchFile() { std::filesystem::remove(path); }
  const std::string path =
      std::filesystem::temp_directory_path() / ("opsmith-fuzz-" + std::to_string(getpid()));
};

class Edits {
 public:
  explicit Edits(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  size_t below(size_t limit) {
    size_t number = 0;
    for (size_t left = limit; left > 1 && !bytes_.empty(); left /= 256, bytes_ = bytes_.subspan(1))
      number = number * 256 + bytes_[0];
    return number % limit;
  }
  bool are_left() const { return !bytes_.empty(); }

  /// Walks down to some entry, and replaces it, removes it or gives it a field.
  void change(Json& json) {
    if (json.is_structured() && !json.empty() && below(16) != 0) {
      const auto entry = std::next(json.begin(), static_cast<int>(below(json.size())));
      return below(24) == 0 ? void(json.erase(entry)) : change(*entry);
    }
    static constexpr const char* fields[] = {
        "axis",  "step",       "groups",     "sizes", "axes",     "codes",
        "gated", "transposed", "window",     "fold",  "dtype",    "quantize_input",
        "keys",  "by_lengths", "padding_id", "keyed", "id_count", "counts"};
    Json& place = json.is_object() ? json[fields[below(std::size(fields))]] : json;
    place = value_like(place);
  }

 private:
  template <class Enum>
  bool rename(const std::string& name, Json& to) {
    const auto names = graph::names_of(Enum{});
    if (std::ranges::count(names, name) > 0) to = names[below(names.size())];
    return !to.is_null();
  }

  Json value_like(const Json& old) {
    static const Json others =
        Json::parse(R"json([-1, 0, 1, 2, 3, 8, 65536, 4294967296, 1099511627776,
        9223372036854775807, -9223372036854775807, 0.5, 1e-45, "nan", true, null, [], [0], [1, 0], {},
        "batch", "side - 9", "2*side//batch", "side*side*side", "min(side, 0)", "int4", "max", "int8",
        {"scale": 0.1}, {"stride": [3, 65536]}, {"size": [2, 1], "padding_after": [1, 0]}])json");
    if (below(4) == 0) return others[below(others.size())];
    if (old.is_number_integer()) return static_cast<int64_t>(old.get<uint64_t>() + below(7) - 3);
    Json name;
    if (old.is_string() &&
        (rename<Op>(old, name) || rename<Function>(old, name) || rename<DType>(old, name) ||
         rename<Pooling>(old, name) || rename<Fold>(old, name)))
      return name;
    return others[below(others.size())];
  }

  std::span<const uint8_t> bytes_;
};

/// The sound file, and the arrays that its checksum covers.
struct SoundFile {
  explicit SoundFile(const Program& program) {
    program.save(SerialContext(), file.path);
    std::stringstream stream;
    stream << std::ifstream(file.path).rdbuf();
    const std::string bytes = stream.str();
    uint64_t length = 0;
    std::memcpy(&length, bytes.data(), 8);
    header = Json::parse(bytes.substr(8, length));
    data = bytes.substr(8 + length);
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__" || name == "checksum" || name.starts_with("table.")) continue;
      constexpr std::string_view types[] = {"F32", "F16", "BF16", "F64", "I8",
                                            "I16", "I32", "I64",  "U8",  "BOOL"};
      const auto dtype =
          static_cast<DType>(std::ranges::find(types, graph::string_of(entry["dtype"])) - types);
      arrays[entry["data_offsets"][0]] = {nullptr, dtype,
                                          Dims(entry["shape"].get<std::vector<int64_t>>())};
    }
  }

  ScratchFile file;
  Json header;
  std::string data;
  std::map<int64_t, ConstView> arrays;  ///< By offset, which is their order in the graph.
};

std::string damaged_file(const SoundFile& sound, Edits& edits) {
  Json header = sound.header;
  Json text = Json::parse(graph::string_of(header["__metadata__"]["graph"]));
  std::string data = sound.data;
  const size_t way = edits.below(16);
  for (size_t count = edits.below(3); edits.are_left() && count < 3; ++count) {
    if (way == 0) {
      edits.change(header);
    } else if (way == 1) {
      data[edits.below(data.size())] = static_cast<char>(edits.below(256));
    } else {
      edits.change(way > 2 ? text["nodes"][edits.below(text["nodes"].size())] : text);
    }
  }
  const std::string graph_text = text.dump();
  if (way > 0) header["__metadata__"]["graph"] = graph_text;
  const SerialContext context;
  graph::Checksum checksum;
  checksum.add(context, graph_text.data(), std::ssize(graph_text));
  for (const auto& [offset, array] : sound.arrays)
    checksum.add(context, {&data[offset], array.dtype(), array.shape()});
  const uint64_t sum = checksum.value();
  std::memcpy(&data[data.size() - 8], &sum, 8);
  const std::string json = header.dump();
  const uint64_t length = json.size();
  std::string file = std::string(reinterpret_cast<const char*>(&length), 8) + json + data;
  if (way == 0 && edits.below(2) == 1)
    file[edits.below(file.size())] = static_cast<char>(edits.below(256));
  if (way == 0 && edits.below(4) == 1) file.resize(edits.below(file.size()));
  return file;
}

void run_on_zeros(const Context& context, const Program& program) {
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
  static const SoundFile files[] = {SoundFile({SerialContext(), graph_of_every_node()}),
                                    SoundFile(recommender())};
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

}  // namespace opsmith::fuzz

#ifdef OPSMITH_FUZZ_PROGRAMS
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  opsmith::fuzz::open_damaged_program({data, size});
  return 0;
}
#endif

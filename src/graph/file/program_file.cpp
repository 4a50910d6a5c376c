#include "graph/file/program_file.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/replace_file.h"
#include "graph/constants.h"
#include "graph/file/graph_text.h"
#include "graph/file/json.h"

namespace opsmith::graph {
namespace {

constexpr std::string_view program_format = "opsmith.program";
constexpr std::string_view program_version = "1";
constexpr int64_t header_length_bytes = 8;
constexpr int64_t largest_program_header = 64 << 20;
// The checksum is the last tensor, so that a file can be written in one pass.
constexpr const char* checksum_name = "checksum";

// In the order of `DType`.
constexpr std::string_view safetensors_types[] = {"F32", "F16", "BF16", "F64", "I8",
                                                  "I16", "I32", "I64",  "U8",  "BOOL"};
static_assert(std::size(safetensors_types) == static_cast<size_t>(DType::boolean) + 1);

class ProgramReader {
 public:
  ProgramReader(const Context& context, const File& file) : context_(context), file_(file) {
    const int64_t size = file.stamp().size;
    require(size > header_length_bytes, "it has only {} bytes, so it is truncated or not a program",
            size);
    char first[header_length_bytes + 1];
    file.read(0, first, sizeof first);
    uint64_t length = 0;
    std::memcpy(&length, first, header_length_bytes);
    require(first[header_length_bytes] == '{' && length <= INT32_MAX,
            "it is not a safetensors file");
    require(length <= largest_program_header, "its header has {} bytes, past the limit of {}",
            length, largest_program_header);
    data_start_ = header_length_bytes + static_cast<int64_t>(length);
    data_bytes_ = unread_bytes_ = size - data_start_;
    require(data_bytes_ >= 0, "it is truncated: its header needs {} bytes, and it has {}",
            data_start_, size);
    std::string text(length, ' ');
    file.read(header_length_bytes, text.data(), std::ssize(text));
    header_ = Json::parse(text);
  }

  Graph graph() {
    const auto metadata = header_.find("__metadata__");
    require(metadata != header_.end() && metadata->contains("format") &&
                metadata->at("format") == program_format,
            "it is a safetensors file, but not a program that opsmith saved");
    const std::string& version = string_of(metadata->at("version"));
    require(version == program_version,
            "it has format version {}, and this release of opsmith reads version {}",
            version.substr(0, 20), program_version);
    const std::string& text = string_of(metadata->at("graph"));
    checksum_.add(context_, text.data(), std::ssize(text));
    Graph graph = graph_from_text(text, [&](const std::string& name) {
      Constant constant = read(name);
      checksum_.add(context_, constant.array);
      return constant;
    });
    const uint64_t found = checksum_.value();
    const Constant stored = read(checksum_name);
    require(unread_bytes_ == 0, "it has {} bytes that are no part of the program", unread_bytes_);
    require(stored.array.bytes() == sizeof found &&
                std::memcmp(stored.array.data(), &found, sizeof found) == 0,
            "it has been changed or damaged since it was saved: its checksum does not match");
    return graph;
  }

 private:
  static void require(bool condition, std::string_view pattern, const auto&... values) {
    if (!condition) throw Error(format_text(pattern, values...));
  }

  Constant read(const std::string& name) {
    require(header_.contains(name), "it has no tensor '{}'", name);
    const Json& entry = header_.at(name);
    const auto* type = std::ranges::find(safetensors_types, string_of(entry.at("dtype")));
    require(type != std::end(safetensors_types), "tensor '{}' has a type that no program has",
            name);
    const auto dtype = static_cast<DType>(type - safetensors_types);
    Dims shape;
    int64_t extent = 1;
    for (const Json& size : list_of(entry.at("shape"))) {
      const int64_t count = integer_of(size);
      require(count >= 0 && count <= max_elements / extent, "tensor '{}' has a size of {}", name,
              count);
      extent *= std::max<int64_t>(count, 1);
      shape.push_back(count);
    }
    const int64_t begin = integer_of(entry.at("data_offsets").at(0));
    const int64_t end = integer_of(entry.at("data_offsets").at(1));
    require(begin >= 0 && end >= begin && end - begin == shape.product() * size_of(dtype),
            "tensor '{}' is {} {}, which does not fill bytes {} to {}", name, dtype, shape, begin,
            end);
    require(end <= data_bytes_,
            "it is truncated: tensor '{}' ends at byte {} of its data, which has {}", name, end,
            data_bytes_);
    // This keeps the memory within the file's size, however often a graph names a tensor.
    unread_bytes_ -= end - begin;
    require(unread_bytes_ >= 0, "its tensors overlap");
    Constant constant = new_array(dtype, shape);
    file_.read(data_start_ + begin, writable(constant.array).data(), end - begin);
    return constant;
  }

  const Context& context_;
  const File& file_;
  Json header_;
  int64_t data_start_, data_bytes_, unread_bytes_;
  Checksum checksum_;
};

std::string header_of(const Graph& graph, const std::string& text) {
  Json header{{"__metadata__",
               {{"format", program_format}, {"version", program_version}, {"graph", text}}}};
  int64_t offset = 0;
  const auto add = [&](const std::string& name, const ConstView& array) {
    header[name] = {{"dtype", safetensors_types[static_cast<size_t>(array.dtype())]},
                    {"shape", std::vector(array.shape().begin(), array.shape().end())},
                    {"data_offsets", {offset, offset + array.bytes()}}};
    offset += array.bytes();
  };
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    if (graph.node(value).op != Op::constant) continue;
    Constant constant = *graph.node(value).constant;
    size_t part = 0;
    for (const ConstView* array : arrays_of(constant)) add(array_name(value, part++), *array);
  }
  add(checksum_name, {nullptr, DType::uint8, {8}});
  std::string json = header.dump();
  json.resize(round_up(header_length_bytes + std::ssize(json), 64) - header_length_bytes, ' ');
  Check("save").that(std::ssize(json) <= largest_program_header,
                     "the graph takes {} bytes, past the limit of {}", json.size(),
                     largest_program_header);
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), header_length_bytes) + json;
}

}  // namespace

std::shared_ptr<const Compiled> read_program(const Context& context, const File& file) {
  try {
    return std::make_shared<Compiled>(
        context, reading_json("its header", [&] { return ProgramReader(context, file).graph(); }));
  } catch (const Error& error) {
    // A message can quote the file's bytes, which need not be text.
    std::string reason = error.what();
    std::erase_if(reason, [](char c) { return c < ' ' || c > '~'; });
    Check(file.path().name()).fail("{}", reason.substr(0, 1000));
  }
}

void write_program(const Context& context, const Compiled& program, const Path& path) {
  const Graph& graph = program.graph;
  const std::string text = graph_to_text(graph), header = header_of(graph, text);
  const auto write = [&](const File& draft, const File* /*old*/) {
    draft.append(header.data(), std::ssize(header));
    Checksum checksum;
    checksum.add(context, text.data(), std::ssize(text));
    for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
      if (graph.node(value).op != Op::constant) continue;
      Constant constant = *graph.node(value).constant;
      if (!constant.owner) {
        constant = allocated_like(constant);
        unpack_weights(context, program.packed.at(value), writable(matrix_of(constant)));
      }
      for (const ConstView* array : arrays_of(constant)) {
        checksum.add(context, *array);
        draft.append(array->data(), array->bytes());
      }
    }
    const uint64_t sum = checksum.value();
    draft.append(&sum, sizeof sum);
  };
  replace_file(path, write, [](File&) {});
}

}  // namespace opsmith::graph

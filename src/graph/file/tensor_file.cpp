#include "graph/file/tensor_file.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "graph/file/json.h"
#include "graph/file/program_file.h"

namespace opsmith::graph {
namespace {

constexpr int64_t header_length_bytes = 8;
constexpr int64_t largest_program_header = 64 << 20;
constexpr int64_t most_stored_elements = int64_t{1} << 56;

// In the order of `DType`.
constexpr std::string_view safetensors_types[] = {"F32", "F16", "BF16", "F64", "I8",
                                                  "I16", "I32", "I64",  "U8",  "BOOL"};
static_assert(std::size(safetensors_types) == static_cast<size_t>(DType::boolean) + 1);

std::string header_text(const File& file, int64_t size) {
  require(size > header_length_bytes, "it has only {} bytes, so it is truncated or not a program",
          size);
  char first[header_length_bytes + 1];
  file.read(0, first, sizeof first);
  uint64_t length = 0;
  std::memcpy(&length, first, header_length_bytes);
  require(first[header_length_bytes] == '{' && length <= INT32_MAX, "it is not a safetensors file");
  require(length <= largest_program_header, "its header has {} bytes, past the limit of {}", length,
          largest_program_header);
  const int64_t end = header_length_bytes + static_cast<int64_t>(length);
  require(end <= size, "it is truncated: its header needs {} bytes, and it has {}", end, size);
  std::string text(length, ' ');
  file.read(header_length_bytes, text.data(), std::ssize(text));
  return text;
}

StoredArray array_in(const std::string& name, const Json& entry, int64_t data_start,
                     int64_t data_bytes) {
  const auto* type = std::ranges::find(safetensors_types, string_of(entry.at("dtype")));
  require(type != std::end(safetensors_types), "tensor '{}' has a type that no program has", name);
  const auto dtype = static_cast<DType>(type - safetensors_types);
  Dims shape;
  int64_t extent = 1;
  for (const Json& size : list_of(entry.at("shape"))) {
    const int64_t count = integer_of(size);
    require(count >= 0 && count <= most_stored_elements / extent, "tensor '{}' has a size of {}",
            name, count);
    extent *= std::max<int64_t>(count, 1);
    shape.push_back(count);
  }
  const int64_t begin = integer_of(entry.at("data_offsets").at(0));
  const int64_t end = integer_of(entry.at("data_offsets").at(1));
  require(begin >= 0 && end >= begin && end - begin == shape.product() * size_of(dtype),
          "tensor '{}' is {} {}, which does not fill bytes {} to {}", name, dtype, shape, begin,
          end);
  require(end <= data_bytes,
          "it is truncated: tensor '{}' ends at byte {} of its data, which has {}", name, end,
          data_bytes);
  return {name, {nullptr, dtype, shape}, data_start + begin};
}

}  // namespace

FileHeader read_header(const File& file, FunctionRef<void(const Metadata&)> accept) {
  const int64_t size = file.stamp().size;
  const std::string text = header_text(file, size);
  return reading_json("its header", [&] {
    const Json json = Json::parse(text);
    FileHeader header{.metadata = json.value("__metadata__", Metadata()),
                      .arrays = {},
                      .data_start = header_length_bytes + std::ssize(text)};
    accept(header.metadata);
    for (const auto& [name, entry] : json.items()) {
      if (name != "__metadata__")
        header.arrays[name] = array_in(name, entry, header.data_start, size - header.data_start);
    }
    return header;
  });
}

std::string lay_out(const Metadata& metadata, std::span<StoredArray> arrays) {
  Json header{{"__metadata__", metadata}};
  int64_t offset = 0;
  for (auto& [name, layout, place] : arrays) {
    header[name] = {{"dtype", safetensors_types[static_cast<size_t>(layout.dtype())]},
                    {"shape", std::vector(layout.shape().begin(), layout.shape().end())},
                    {"data_offsets", {offset, offset + layout.bytes()}}};
    place = offset;
    offset += layout.bytes();
  }
  std::string json = header.dump();
  json.resize(round_up(header_length_bytes + std::ssize(json), 64) - header_length_bytes, ' ');
  Check("save").that(std::ssize(json) <= largest_program_header,
                     "the graph takes {} bytes, past the limit of {}", json.size(),
                     largest_program_header);
  for (StoredArray& array : arrays) array.offset += header_length_bytes + std::ssize(json);
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), header_length_bytes) + json;
}

}  // namespace opsmith::graph

#include "damaged_files.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "graph/file/program_file.h"
#include "graph/names.h"
#include "ops/common/digest.h"

namespace opsmith::fuzz {

using graph::Json;

namespace {

/// Makes the digests and the checksum fit the data again.
void seal(const SoundFile& sound, const std::string& graph_text, const std::string& revision,
          std::string& data) {
  const SerialContext context;
  const auto view_at = [&](int64_t offset) {
    const ConstView& layout = sound.arrays.at(offset).layout;
    return ConstView(&data[offset], layout.dtype(), layout.shape());
  };
  const auto offset_of = [&](const std::string& name) -> int64_t {
    return sound.header[name]["data_offsets"][0];
  };
  for (int64_t number = 0; number < 8 * int64_t{graph::table_parts}; ++number) {
    const std::string name = graph::part_name(
        number / graph::table_parts, static_cast<graph::TablePart>(number % graph::table_parts));
    if (!sound.header.contains(name) || sound.header[name]["shape"][0] == 0) continue;
    const uint64_t digest = digest_of_rows(context, rows_of(view_at(offset_of(name))), 0);
    std::memcpy(&data[offset_of(graph::digests_name) + 8 * number], &digest, 8);
  }
  graph::Checksum checksum;
  checksum.add(context, graph_text.data(), std::ssize(graph_text));
  if (!revision.empty()) checksum.add(context, revision.data(), std::ssize(revision));
  for (const auto& [offset, array] : sound.arrays) {
    if (array.name != graph::checksum_name && !array.name.starts_with("table."))
      checksum.add(context, view_at(offset));
  }
  const uint64_t sum = checksum.value();
  std::memcpy(&data[offset_of(graph::checksum_name)], &sum, 8);
}

}  // namespace

size_t Edits::below(size_t limit) {
  size_t number = 0;
  for (size_t left = limit; left > 1 && !bytes_.empty(); left /= 256, bytes_ = bytes_.subspan(1))
    number = number * 256 + bytes_[0];
  return number % limit;
}

void Edits::change(Json& json) {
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

template <class Enum>
bool Edits::rename(const std::string& name, Json& to) {
  const auto names = graph::names_of(Enum{});
  if (std::ranges::count(names, name) > 0) to = names[below(names.size())];
  return !to.is_null();
}

Json Edits::value_like(const Json& old) {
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

ScratchFile::ScratchFile() {
  static int count = 0;
  path = std::filesystem::temp_directory_path() /
         ("opsmith-fuzz-" + std::to_string(getpid()) + "-" + std::to_string(count++));
}

ScratchFile::~ScratchFile() { std::filesystem::remove(path); }

SoundFile::SoundFile(FunctionRef<void(const std::string&)> write) {
  write(file.path);
  std::stringstream stream;
  stream << std::ifstream(file.path).rdbuf();
  const std::string bytes = stream.str();
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), 8);
  header = Json::parse(bytes.substr(8, length));
  data = bytes.substr(8 + length);
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__" || entry["data_offsets"][0] == entry["data_offsets"][1]) continue;
    constexpr std::string_view types[] = {"F32", "F16", "BF16", "F64", "I8",
                                          "I16", "I32", "I64",  "U8",  "BOOL"};
    const auto dtype =
        static_cast<DType>(std::ranges::find(types, graph::string_of(entry["dtype"])) - types);
    arrays[entry["data_offsets"][0]] = {
        name, {nullptr, dtype, Dims(entry["shape"].get<std::vector<int64_t>>())}};
  }
}

std::string damaged_file(const SoundFile& sound, Edits& edits) {
  Json header = sound.header;
  Json text = Json::parse(graph::string_of(header["__metadata__"]["graph"]));
  std::string revision = header["__metadata__"].value(graph::revision_key, "");
  std::string data = sound.data;
  const size_t way = edits.below(16);
  for (size_t count = edits.below(3); edits.are_left() && count < 3; ++count) {
    if (way == 0) {
      edits.change(header);
    } else if (way == 1 && !revision.empty()) {
      revision[edits.below(revision.size())] = static_cast<char>(edits.below(128));
      header["__metadata__"][graph::revision_key] = revision;
    } else if (way <= 3) {
      data[edits.below(data.size())] = static_cast<char>(edits.below(256));
    } else {
      edits.change(way > 4 ? text["nodes"][edits.below(text["nodes"].size())] : text);
    }
  }
  const std::string graph_text = text.dump();
  if (way > 0) header["__metadata__"]["graph"] = graph_text;
  seal(sound, graph_text, revision, data);
  const std::string json = header.dump();
  const uint64_t length = json.size();
  std::string file = std::string(reinterpret_cast<const char*>(&length), 8) + json + data;
  if (way == 0 && edits.below(2) == 1)
    file[edits.below(file.size())] = static_cast<char>(edits.below(256));
  if (way == 0 && edits.below(4) == 1) file.resize(edits.below(file.size()));
  return file;
}

}  // namespace opsmith::fuzz

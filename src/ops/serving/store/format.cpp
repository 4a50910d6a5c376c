#include "ops/serving/store/format.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/arithmetic.h"
#include "base/check.h"

namespace opsmith::ops::serving {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

// Version 2 adds tables of raw ids. A file without one says 1, so that older releases open it.
constexpr int64_t format_version = 2;
constexpr const char* version_key = "opsmith.embeddings.version";
constexpr const char* model_key = "opsmith.embeddings.model";
constexpr int64_t length_bytes = sizeof(uint64_t);
// Room for about 50,000 tables.
constexpr int64_t largest_header = 16 << 20;

void check_model(const Check& check, const Contents& contents) {
  std::set<std::string_view> names;
  for (const StoredTable& table : contents.tables) {
    check.that(!table.name.empty() &&
                   table.name.find_first_of(std::string_view(".\0", 2)) == std::string::npos,
               "a table needs a name without '.' or a null character, got '{}'", table.name);
    check.that(names.insert(table.name).second, "two tables are named '{}'", table.name);
  }
  check.that(!contents.feature_tables.empty(), "there must be at least one feature");
  for (const int64_t table : contents.feature_tables) {
    check.that(below(table, std::ssize(contents.tables)),
               "a feature reads table {}, but there are {}", table, contents.tables.size());
  }
}

class Reader {
 public:
  explicit Reader(const File& file)
      : file_(file), check_(file.path().name()), size_(file.stamp().size) {
    check_.that(size_ > length_bytes,
                "it has only {} bytes, so it is truncated or not a safetensors file", size_);
    char first[length_bytes + 1];
    file.read(0, first, sizeof first);
    uint64_t length = 0;
    std::memcpy(&length, first, length_bytes);
    check_.that(first[length_bytes] == '{' && length <= INT32_MAX, "it is not a safetensors file");
    check_.that(length <= largest_header, "its header has {} bytes, past the limit of {}", length,
                largest_header);
    data_start_ = length_bytes + static_cast<int64_t>(length);
    check_.that(data_start_ <= size_, "it is truncated: its header needs {} bytes, and it has {}",
                data_start_, size_);
    std::string text(length, ' ');
    file.read(length_bytes, text.data(), std::ssize(text));
    header_ = Json::parse(text);
  }

  Contents contents() const {
    const Json model = Json::parse(checked_metadata().at(model_key).get_ref<const std::string&>());
    Contents contents;
    std::map<std::string, int64_t> numbers;
    for (const Json& entry : list(model.at("tables"))) {
      contents.tables.push_back(table(entry));
      numbers.emplace(contents.tables.back().name, contents.tables.size() - 1);
    }
    for (const Json& entry : list(model.at("features"))) {
      const auto& name = entry.get_ref<const std::string&>();
      check_.that(numbers.contains(name), "a feature reads '{}', which is not one of its tables",
                  name);
      contents.feature_tables.push_back(numbers[name]);
    }
    const auto& pooling = model.at("pooling").get_ref<const std::string&>();
    contents.pooling = pooling == "sum"    ? Pooling::sum
                       : pooling == "mean" ? Pooling::mean
                                           : Pooling::none;
    check_.that(name_of(contents.pooling) == pooling, "its pooling is '{}', not sum, mean or none",
                pooling);
    check_model(check_, contents);
    check_disjoint(contents);
    return contents;
  }

  Extras extras() const {
    const Json metadata = header_.value("__metadata__", Json());
    Extras extras;
    extras.beside_tables = metadata.contains(version_key);
    std::set<std::string> ours{"__metadata__"};
    for (const StoredTable& table : (extras.beside_tables ? contents() : Contents{}).tables) {
      ours.insert(table.name + ".weight");
      if (table.remapping.row_bytes > 0) ours.insert(table.name + ".remapping");
      if (has_format(table)) ours.insert(table.name + ".format");
    }
    for (const auto& [key, value] : metadata.items()) {
      if (value.is_string()) extras.metadata.emplace(key, value.get<std::string>());
    }
    for (const auto& [name, entry] : header_.items()) {
      // A tensor that was cut off the end of the file is lost already.
      if (!ours.contains(name) && is_whole(name))
        extras.tensors.push_back({name, entry.dump(), bytes_of(name)});
    }
    return extras;
  }

  /// Whether the file holds all the bytes that its header speaks of.
  bool is_whole() const {
    for (const auto& [name, entry] : header_.items()) {
      if (name != "__metadata__" && !is_whole(name)) return false;
    }
    return true;
  }

 private:
  Extent bytes_of(const std::string& name) const {
    const Json& offsets = header_.at(name).at("data_offsets");
    const int64_t begin = count(offsets.at(0), name);
    return {data_start_ + begin, count(offsets.at(1), name) - begin, 1};
  }

  bool is_whole(const std::string& name) const {
    const Extent extent = bytes_of(name);
    return extent.rows >= 0 && extent.offset + extent.rows <= size_;
  }

  const Json& checked_metadata() const {
    const auto metadata = header_.find("__metadata__");
    check_.that(
        metadata != header_.end() && metadata->contains(version_key),
        "it is a safetensors file, but not of opsmith's embeddings: its metadata has no '{}'",
        version_key);
    const auto& text = metadata->at(version_key).get_ref<const std::string&>();
    int64_t version = 0;
    const char* end = text.data() + text.size();
    check_.that(std::from_chars(text.data(), end, version).ptr == end && version >= 1,
                "its format version is '{}', which is not a version", text);
    check_.that(version <= format_version,
                "it has format version {}, and this release reads up to {}: upgrade opsmith",
                version, format_version);
    return *metadata;
  }

  const Json::array_t& list(const Json& value) const {
    return value.get_ref<const Json::array_t&>();
  }

  int64_t count(const Json& value, std::string_view name) const {
    check_.that(value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX / 2,
                "a size of '{}' is not a count", name);
    return value.get<int64_t>();
  }

  Extent extent(const std::string& name, bool remapping) const {
    check_.that(header_.contains(name), "it has no tensor '{}'", name);
    const Json& tensor = header_.at(name);
    const auto& dtype = tensor.at("dtype").get_ref<const std::string&>();
    const Json::array_t& shape = list(tensor.at("shape"));
    const bool hashed = remapping && dtype == "I64" && shape.size() == 2 &&
                        is_shape_of_hashed_ids(count(shape[0], name), count(shape[1], name));
    const int64_t id_bytes = dtype == "I64" ? 8 : 4;
    check_.that(remapping ? hashed || ((dtype == "I32" || dtype == "I64") && shape.size() == 1)
                          : dtype == "U8" && shape.size() == 2,
                "'{}' must be {}, got {} with {} dimensions", name,
                remapping ? "a vector of I32 or I64, or hashed ids" : "a matrix of U8", dtype,
                shape.size());
    const Extent extent{
        data_start_ + count(tensor.at("data_offsets").at(0), name), count(shape[0], name),
        remapping ? id_bytes * (hashed ? IdBucket::words : 1) : count(shape[1], name)};
    const int64_t end = data_start_ + count(tensor.at("data_offsets").at(1), name);
    int64_t bytes = 0;
    check_.that(!__builtin_mul_overflow(extent.rows, extent.row_bytes, &bytes) &&
                    bytes == end - extent.offset,
                "the shape of '{}' does not match its {} bytes", name, end - extent.offset);
    check_.that(end <= size_, "it is truncated: '{}' ends at byte {}, and it has {}", name, end,
                size_);
    check_.that(!remapping || bytes == 0 || extent.offset % id_bytes == 0,
                "'{}' is not aligned to its elements", name);
    return extent;
  }

  StoredTable table(const Json& entry) const {
    StoredTable table;
    table.name = entry.at("name").get<std::string>();
    table.width = count(entry.at("width"), table.name);
    try {
      table.type = parse_row_type(entry.at("type").get<std::string>());
    } catch (const Error& error) {
      check_.fail("table '{}': {}", table.name, error.what());
    }
    table.weight = extent(table.name + ".weight", false);
    check_.that(table.width > 0 && table.width <= INT32_MAX &&
                    table.weight.row_bytes >= bytes_per_row(table.type.format, table.width),
                "the {}-byte rows of '{}' cannot hold {} {} values", table.weight.row_bytes,
                table.name, table.width, name_of(table.type));
    if (entry.at("pruned").get<bool>()) table.remapping = extent(table.name + ".remapping", true);
    table.automatic_range = table.type.format == RowFormat::fp8 &&
                            table.type.fp8_exponent_bits == 4 &&
                            entry.value("automatic_range", table.type.fp8_exponent_bias == 7);
    if (has_format(table)) check_format(table);
    return table;
  }

  bool has_format(const StoredTable& table) const {
    const auto entry = header_.find(table.name + ".format");
    return entry != header_.end() && entry->at("dtype") == "I64" &&
           entry->at("shape") == Json::array({FormatRecord().size()});
  }

  // They differ when one module's state_dict was saved with the metadata of another's file.
  void check_format(const StoredTable& table) const {
    const std::string name = table.name + ".format";
    FormatRecord record;
    const int64_t offset = data_start_ + count(header_.at(name).at("data_offsets").at(0), name);
    const int64_t end = offset + static_cast<int64_t>(sizeof record);
    check_.that(end <= size_, "it is truncated: '{}' ends at byte {}, and it has {}", name, end,
                size_);
    file_.read(offset, record.data(), sizeof record);
    check_.that(record == format_record(table.type, table.width),
                "its metadata says that '{}' has rows of {} {} values, but '{}' is {}", table.name,
                table.width, name_of(table.type), name, Dims(record));
  }

  void check_disjoint(const Contents& contents) const {
    std::vector<Extent> extents;
    for (const StoredTable& table : contents.tables)
      extents.insert(extents.end(), {table.weight, table.remapping});
    std::erase_if(extents, [](const Extent& extent) { return extent.bytes() == 0; });
    std::ranges::sort(extents, {}, &Extent::offset);
    for (size_t i = 1; i < extents.size(); ++i) {
      check_.that(extents[i - 1].offset + extents[i - 1].bytes() <= extents[i].offset,
                  "two tensors overlap at byte {}", extents[i].offset);
    }
  }

  const File& file_;
  Check check_;
  int64_t size_;
  int64_t data_start_;
  Json header_;
};

// safetensors allows no gaps, so tensors are aligned by their order: most divisible size first.
std::vector<Part> parts_in_file_order(const Contents& contents, const Extras& extras) {
  std::vector<Part> parts;
  for (int64_t t = 0; t < std::ssize(contents.tables); ++t) {
    const StoredTable& table = contents.tables[t];
    parts.push_back({Part::weight, t, table.weight});
    if (table.remapping.row_bytes > 0) parts.push_back({Part::remapping, t, table.remapping});
    parts.push_back({Part::format, t, {0, FormatRecord().size(), sizeof(int64_t)}});
  }
  for (int64_t e = 0; e < std::ssize(extras.tensors); ++e)
    parts.push_back({Part::extra, e, extras.tensors[e].extent});
  std::ranges::sort(parts, {}, [](const Part& part) {
    return std::tuple{-std::countr_zero(static_cast<uint64_t>(part.extent.bytes())), part.kind,
                      part.index};
  });
  return parts;
}

Json model_of(const Contents& contents) {
  Json model{{"pooling", name_of(contents.pooling)}};
  for (const StoredTable& table : contents.tables) {
    Json entry{{"name", table.name},
               {"width", table.width},
               {"type", name_of(table.type)},
               {"pruned", table.remapping.row_bytes > 0}};
    if (table.type.format == RowFormat::fp8) entry["automatic_range"] = table.automatic_range;
    model["tables"].push_back(entry);
  }
  for (const int64_t table : contents.feature_tables)
    model["features"].push_back(contents.tables[table].name);
  return model;
}

// A tensor's name, and its entry in the header, still without its offsets.
std::pair<std::string, Json> entry_of(const Part& part, const Contents& contents,
                                      const Extras& extras) {
  const auto& [kind, index, extent] = part;
  if (kind == Part::extra)
    return {extras.tensors[index].name, Json::parse(extras.tensors[index].entry)};
  const std::string& table = contents.tables[index].name;
  if (kind == Part::weight) {
    return {table + ".weight",
            {{"dtype", "U8"}, {"shape", Json::array({extent.rows, extent.row_bytes})}}};
  }
  if (extent.row_bytes == sizeof(IdBucket)) {
    return {table + ".remapping",
            {{"dtype", "I64"}, {"shape", Json::array({extent.rows, IdBucket::words})}}};
  }
  return {
      table + (kind == Part::format ? ".format" : ".remapping"),
      {{"dtype", extent.row_bytes == 8 ? "I64" : "I32"}, {"shape", Json::array({extent.rows})}}};
}

std::string header_text(const Check& check, const Contents& contents, const Extras& extras,
                        std::span<const Part> parts) {
  Json header{{"__metadata__", extras.metadata}};
  header["__metadata__"][version_key] =
      std::ranges::any_of(contents.tables, &StoredTable::has_raw_ids) ? "2" : "1";
  header["__metadata__"][model_key] = model_of(contents).dump();
  int64_t offset = 0;
  for (const Part& part : parts) {
    auto [name, entry] = entry_of(part, contents, extras);
    check.that(!header.contains(name),
               "the file has a tensor '{}' that is not a table's, and this save would replace it. "
               "Save under another name, or delete the file first",
               name);
    entry["data_offsets"] = {offset, offset + part.extent.bytes()};
    header[name] = std::move(entry);
    offset += part.extent.bytes();
  }
  std::string text = header.dump();
  text.resize(round_up(length_bytes + std::ssize(text), 64) - length_bytes, ' ');
  return text;
}

// Returns `read(reader)`, and turns the JSON library's errors into ours.
template <class Read>
auto read_header(const File& file, const Read& read) {
  try {
    return read(Reader(file));
  } catch (const Json::exception& error) {
    // The library's text can quote the file's bytes, which need not be text.
    std::string reason = error.what();
    std::erase_if(reason, [](char c) { return c < ' ' || c > '~'; });
    Check(file.path().name()).fail("its header is damaged: {}", reason.substr(0, 300));
  }
}

}  // namespace

Contents read_contents(const File& file) {
  return read_header(file, [](const Reader& reader) { return reader.contents(); });
}

Extras read_extras(const File& file) {
  bool others_can_read_it = false;
  try {
    return read_header(file, [&](const Reader& reader) {
      others_can_read_it = reader.is_whole();
      return reader.extras();
    });
  } catch (const Error& error) {
    Check("save_embeddings")
        .that(!others_can_read_it,
              "{}. So this save cannot tell which of its tensors to keep. Save under another "
              "name, or delete it first",
              error.what());
    return {};
  }
}

Layout lay_out(Contents& contents, const Extras& extras) {
  const Check check("save_embeddings");
  check_model(check, contents);
  Layout layout{"", parts_in_file_order(contents, extras)};
  try {
    layout.header = header_text(check, contents, extras, layout.parts);
  } catch (const Json::type_error&) {
    check.fail("the tables' names must be UTF-8");
  }
  const uint64_t length = layout.header.size();
  check.that(length <= largest_header, "the header needs {} bytes, past the limit of {}", length,
             largest_header);
  layout.header.insert(0, reinterpret_cast<const char*>(&length), length_bytes);

  int64_t offset = std::ssize(layout.header);
  for (const auto& [kind, index, extent] : layout.parts) {
    if (kind == Part::weight) contents.tables[index].weight.offset = offset;
    if (kind == Part::remapping) contents.tables[index].remapping.offset = offset;
    offset += extent.bytes();
  }
  return layout;
}

}  // namespace opsmith::ops::serving

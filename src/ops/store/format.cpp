#include "ops/store/format.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/arithmetic.h"
#include "base/check.h"
#include "opsmith/memory.h"

namespace opsmith::store {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr int64_t format_version = 1;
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
  explicit Reader(const File& file) : check_(file.path()), size_(file.size()) {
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

 private:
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
    check_.that(remapping ? (dtype == "I32" || dtype == "I64") && shape.size() == 1
                          : dtype == "U8" && shape.size() == 2,
                "'{}' must be {}, got {} with {} dimensions", name,
                remapping ? "a vector of I32 or I64" : "a matrix of U8", dtype, shape.size());
    const Extent extent{data_start_ + count(tensor.at("data_offsets").at(0), name),
                        count(shape[0], name),
                        remapping ? (dtype == "I64" ? 8 : 4) : count(shape[1], name)};
    const int64_t end = data_start_ + count(tensor.at("data_offsets").at(1), name);
    int64_t bytes = 0;
    check_.that(!__builtin_mul_overflow(extent.rows, extent.row_bytes, &bytes) &&
                    bytes == end - extent.offset,
                "the shape of '{}' does not match its {} bytes", name, end - extent.offset);
    check_.that(end <= size_, "it is truncated: '{}' ends at byte {}, and it has {}", name, end,
                size_);
    check_.that(!remapping || bytes == 0 || extent.offset % extent.row_bytes == 0,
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
    return table;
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

  Check check_;
  int64_t size_;
  int64_t data_start_;
  Json header_;
};

struct Array {
  int64_t table;
  bool remapping;
  Extent* extent;
};

// safetensors allows no gaps, so arrays are aligned by their order: most divisible size first.
std::vector<Array> arrays_in_file_order(Contents& contents) {
  std::vector<Array> arrays;
  for (int64_t t = 0; t < std::ssize(contents.tables); ++t) {
    StoredTable& table = contents.tables[t];
    arrays.push_back({t, false, &table.weight});
    if (table.remapping.row_bytes > 0) arrays.push_back({t, true, &table.remapping});
  }
  std::ranges::sort(arrays, {}, [](const Array& array) {
    return std::tuple{-std::countr_zero(static_cast<uint64_t>(array.extent->bytes())), array.table,
                      array.remapping};
  });
  return arrays;
}

std::string header_text(const Contents& contents, std::span<const Array> arrays) {
  Json model{{"pooling", name_of(contents.pooling)}};
  for (const StoredTable& table : contents.tables) {
    model["tables"].push_back({{"name", table.name},
                               {"width", table.width},
                               {"type", name_of(table.type)},
                               {"pruned", table.remapping.row_bytes > 0}});
  }
  for (const int64_t table : contents.feature_tables)
    model["features"].push_back(contents.tables[table].name);
  Json header{
      {"__metadata__", {{version_key, std::to_string(format_version)}, {model_key, model.dump()}}}};
  int64_t offset = 0;
  for (const auto& [table, remapping, extent] : arrays) {
    header[contents.tables[table].name + (remapping ? ".remapping" : ".weight")] = {
        {"dtype", remapping ? (extent->row_bytes == 8 ? "I64" : "I32") : "U8"},
        {"shape",
         remapping ? Json::array({extent->rows}) : Json::array({extent->rows, extent->row_bytes})},
        {"data_offsets", {offset, offset + extent->bytes()}}};
    offset += extent->bytes();
  }
  std::string text = header.dump();
  text.resize(round_up(length_bytes + std::ssize(text), 64) - length_bytes, ' ');
  return text;
}

}  // namespace

Contents read_contents(const File& file) {
  try {
    return Reader(file).contents();
  } catch (const Json::exception& error) {
    // The library's text can quote the file's bytes, which need not be text.
    std::string reason = error.what();
    std::erase_if(reason, [](char c) { return c < ' ' || c > '~'; });
    Check(file.path()).fail("its header is damaged: {}", reason.substr(0, 300));
  }
}

File write_contents(const std::string& path, Contents& contents,
                    FunctionRef<void(const Chunk&, std::byte*)> fill) {
  const Check check("save_embeddings");
  check_model(check, contents);
  const std::vector<Array> arrays = arrays_in_file_order(contents);
  std::string header;
  try {
    header = header_text(contents, arrays);
  } catch (const Json::type_error&) {
    check.fail("the tables' names must be UTF-8");
  }
  check.that(std::ssize(header) <= largest_header,
             "the header needs {} bytes, past the limit of {}", header.size(), largest_header);

  return File::replace(path, [&](const File& file) {
    const uint64_t length = header.size();
    file.append(&length, length_bytes);
    file.append(header.data(), std::ssize(header));
    int64_t offset = length_bytes + std::ssize(header);
    for (const auto& [table, remapping, extent] : arrays) {
      const int64_t step = std::min(divide_up(1 << 20, extent->row_bytes), extent->rows);
      const Buffer buffer(step * extent->row_bytes);
      for (int64_t first = 0; first < extent->rows; first += step) {
        const Chunk chunk{table, remapping, first, std::min(step, extent->rows - first)};
        fill(chunk, buffer.data());
        file.append(buffer.data(), chunk.count * extent->row_bytes);
      }
      extent->offset = offset;
      offset += extent->bytes();
    }
  });
}

}  // namespace opsmith::store

#include "ops/serving/store/stored_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/check.h"
#include "base/hash.h"

namespace opsmith::ops::serving {
namespace {

// Each word is mixed with its position and the results are summed. Zeros add nothing, so the holes
// of a sparse file need not be read.
uint64_t digest_of(const File& file, const Extent& extent) {
  constexpr int64_t chunk = 1 << 20;
  constexpr int64_t word_bytes = sizeof(uint64_t);
  constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  std::vector<uint64_t> words;
  uint64_t sum = 0;
  for (int64_t done = 0; done < extent.bytes(); done += chunk) {
    const int64_t bytes = std::min(chunk, extent.bytes() - done);
    if (file.is_hole(extent.offset + done, bytes)) continue;
    words.assign((bytes + word_bytes - 1) / word_bytes, 0);
    file.request(extent.offset + done, 2 * bytes);
    file.read(extent.offset + done, words.data(), bytes);
    auto position = static_cast<uint64_t>(done / word_bytes);
    for (const uint64_t word : words) {
      ++position;
      sum += word == 0 ? 0 : mix64(mix64(word) + position * golden_ratio);
    }
  }
  return sum;
}

}  // namespace

StoredFile::StoredFile(const Path& path)
    : file_(path), stamp_(file_.stamp()), contents_(read_contents(file_)) {}

StoredFile::StoredFile(File file, Contents contents)
    : file_(std::move(file)), stamp_(file_.stamp()), contents_(std::move(contents)) {}

void StoredFile::check_unchanged() const {
  const FileStamp now = file_.stamp();
  Check(file_.path().name())
      .that(now.size == stamp_.size && now.modified == stamp_.modified,
            "it was {} while open, so it is no longer the file that these tables were read from. "
            "Open it again, and next time rename the new file over it",
            now.size < stamp_.size ? "truncated" : "modified");
}

uint64_t StoredFile::digest() const {
  if (const uint64_t known = digest_; known != 0) return known;
  uint64_t hash = 1;
  const auto add = [&](auto value) { hash = mix64(hash + static_cast<uint64_t>(value)); };
  add(contents_.pooling);
  std::ranges::for_each(contents_.feature_tables, add);
  for (const StoredTable& table : contents_.tables) {
    for (const char c : table.name) add(static_cast<uint8_t>(c));
    std::ranges::for_each(format_record(table.type, table.width), add);
    for (const Extent& extent : {table.weight, table.remapping})
      add(extent.rows), add(extent.row_bytes), add(digest_of(file_, extent));
  }
  check_unchanged();
  return digest_ = hash;
}

}  // namespace opsmith::ops::serving

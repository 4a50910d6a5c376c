#include "ops/serving/store/save.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/arithmetic.h"
#include "base/check.h"
#include "base/replace_file.h"
#include "opsmith/memory.h"

namespace opsmith::ops::serving {
namespace {

// `stored` is the same file, opened when it is first needed, so that it is hashed only once.
bool has_tables_of(const File& file, std::optional<StoredFile>& stored, const Origin& origin) {
  const FileStamp now = file.stamp();
  const bool is_open = origin.file != nullptr;
  // Once a file is closed and deleted, the system may give its inode to another.
  if (now.same_file(origin.stamp) && (is_open || now.modified == origin.stamp.modified))
    return true;
  const uint64_t digest = is_open ? origin.file->digest() : origin.digest;
  if (digest == 0) return false;
  if (!stored) stored.emplace(file.path());
  return stored->digest() == digest;
}

// Tables that come from an earlier file at this path lack whatever was saved there since.
void check_nothing_is_undone(const File& old, const SaveSource& source) {
  std::optional<StoredFile> stored;
  for (const Origin& origin : source.origins(old.path())) {
    if (!saves_over(old.path(), origin.path)) continue;
    Check(old.path().name())
        .that(has_tables_of(old, stored, origin),
              "other tables were saved there after these were read from it, and this save would "
              "undo that. Open it again and repeat the updates, save under another name, or "
              "delete it first");
  }
}

// Calls `fill(first, count, to)` for about a megabyte of rows at a time.
template <class Fill>
void append_rows(const File& draft, const Extent& extent, const Fill& fill) {
  const int64_t step = std::min(divide_up(1 << 20, extent.row_bytes), extent.rows);
  const Buffer buffer(step * extent.row_bytes);
  for (int64_t first = 0; first < extent.rows; first += step) {
    const int64_t count = std::min(step, extent.rows - first);
    fill(first, count, buffer.data());
    draft.append(buffer.data(), count * extent.row_bytes);
  }
}

void write_draft(const File& draft, const File* old, Contents& contents, const SaveSource& source) {
  const Extras extras = old == nullptr ? Extras{} : read_extras(*old);
  if (old != nullptr && extras.beside_tables) check_nothing_is_undone(*old, source);

  const Layout layout = lay_out(contents, extras);
  draft.append(layout.header.data(), std::ssize(layout.header));
  for (const Part& part : layout.parts) {
    if (part.kind == Part::format) {
      const StoredTable& table = contents.tables[part.index];
      draft.append(format_record(table.type, table.width).data(), sizeof(FormatRecord));
      continue;
    }
    append_rows(draft, part.extent, [&](int64_t first, int64_t count, std::byte* to) {
      if (part.kind == Part::extra) {
        old->read(extras.tensors[part.index].extent.offset + first, to, count);
      } else {
        source.fill({part.index, part.kind == Part::remapping, first, count}, to);
      }
    });
  }
}

}  // namespace

bool saves_over(const Path& path, const Path& opened) {
  // A link that the tables were opened through may lead somewhere else by now.
  return path.resolved() == opened.resolved() ||
         path.resolved() == opened.resolve_again().resolved();
}

void save(const Path& path, Contents contents, SaveSource& source) {
  replace_file(
      path, [&](const File& draft, const File* old) { write_draft(draft, old, contents, source); },
      [&](File& file) {
        source.saved(std::make_shared<StoredFile>(std::move(file), std::move(contents)));
      });
}

}  // namespace opsmith::ops::serving

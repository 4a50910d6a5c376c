#pragma once

// Quantized embedding tables in a safetensors file. docs/serving.md gives the format.
// An opened file is never written. Its tables outlive another file being renamed over it, as saving
// does. If somebody writes into it instead, they refuse to be read.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "opsmith/serving.h"

namespace opsmith {

namespace ops::serving {
class StoredFile;
}

/// Writes a new file, syncs it, and renames it to where `path` leads, so a failure leaves `path` as
/// it was. It keeps the old file's owner and permissions and, if that was a safetensors file, its
/// other tensors and metadata. Saves to one file take turns. Tables that map an earlier file at
/// `path` are refused if other tables have been saved there since. So are copies of such
/// tables, if `origins` has each table's `origin_record`. The save keeps those up to date.
///
/// Tables need distinct names without a dot. Of `options`, it keeps the pooling and the features.
/// Lookups and updates may go on meanwhile.
void save_embeddings(const std::string& path, std::span<const QuantizedTable> tables,
                     const EmbeddingOptions& options = {},
                     std::span<const std::span<int64_t>> origins = {});

/// Says which file a table maps, in numbers to keep with a copy of its rows. It is empty if there
/// is none. `hashed` reads the file once, so that its tables are recognised in a rewritten one.
std::vector<int64_t> origin_record(const QuantizedTable& table, bool hashed = true);

/// A file's tables, mapped into memory for the functions of serving.h. Opening reads only the
/// header. An update copies the pages that it changes. Copies of this object share the mapping.
class MappedEmbeddings {
 public:
  explicit MappedEmbeddings(const std::string& path);

  std::span<const QuantizedTable> tables() const;
  /// The pooling and the features that were saved.
  EmbeddingOptions options() const;

 private:
  friend class DiskEmbeddings;
  explicit MappedEmbeddings(std::shared_ptr<const ops::serving::StoredFile> file);

  struct State;
  std::shared_ptr<const State> state_;
};

/// Fails if a table maps a file that somebody has written into. Lookups, updates and saves call
/// this. Call it before reading the rows yourself.
void check_mapped_files(std::span<const QuantizedTable> tables);

struct DiskStatistics {
  int64_t hits = 0;          ///< Ids whose row was in memory when their lookup began.
  int64_t misses = 0;        ///< The other ids, except pruned ones.
  int64_t reads = 0;         ///< Ranges read from the file. One can serve many misses.
  int64_t cache_bytes = 0;   ///< What the cache occupies when full, its index included.
  int64_t updated_rows = 0;  ///< Held in memory, beside the cache, until the next save.

  double hit_rate() const {
    return hits == 0 ? 0 : static_cast<double>(hits) / static_cast<double>(hits + misses);
  }
};

/// A file's tables, read with `pread` through a cache of the rows in most use. Beyond the cache,
/// memory grows with a batch and with unsaved updates, never with the tables.
/// Any number of threads may call any of its functions at once.
class DiskEmbeddings {
 public:
  DiskEmbeddings(const std::string& path, int64_t cache_bytes);
  DiskEmbeddings(DiskEmbeddings&&) noexcept;
  DiskEmbeddings& operator=(DiskEmbeddings&&) noexcept;
  ~DiskEmbeddings();

  /// Names, shapes and types. The views have no data.
  std::span<const QuantizedTable> tables() const;
  EmbeddingOptions options() const;

  /// As `quantized_embedding_forward`, to the bit.
  BoundsReport forward(const Context& context, const EmbeddingBatch& batch, View out,
                       BoundsCheck bounds_check = BoundsCheck::fatal) const;
  /// As `quantized_embedding_update`.
  int64_t update(const Context& context, int64_t table, ConstView ids, ConstView values);
  /// As `save_embeddings`. It then serves from the new file, and frees the updates' memory.
  /// Lookups go on meanwhile, and updates wait.
  void save(const std::string& path);

  struct Updates {
    std::vector<int64_t> ids;
    std::vector<uint8_t> rows;  ///< In the table's format, one after another.
  };
  Updates unsaved_updates(int64_t table) const;
  /// Of every table, at one moment.
  std::vector<Updates> unsaved_updates() const;
  DiskStatistics statistics() const;

  /// These tables as they are now, with a cache of their own. They read the file that these read,
  /// even if its path leads elsewhere by now.
  DiskEmbeddings copy() const;
  /// The same as a mapping, with the unsaved updates in copies of their pages.
  MappedEmbeddings map() const;

  /// The absolute path that it was opened by, or last saved to.
  std::string path() const;
  /// The file's size, times of modification and of change in nanoseconds, device and inode. Files
  /// with equal stamps are the same file.
  std::array<int64_t, 5> stamp() const;
  /// A hash of the file's tables, without the unsaved updates, which recognises them in a copy of
  /// the file. The first call after opening or saving reads the whole file.
  uint64_t digest() const;

 private:
  struct State;
  explicit DiskEmbeddings(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace opsmith

// Lookups, updates and saves at once. `make test-threads` runs this under ThreadSanitizer.
//
// Every value of a row is its version, so a mixed row shows, and so does a stale one.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <functional>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "opsmith/store.h"

namespace opsmith {
namespace {

constexpr int64_t rows = 64;
constexpr int64_t width = 200;
constexpr int versions = 300;

using Lookup = std::function<void(const EmbeddingBatch&, View)>;
using Update = std::function<void(ConstView ids, ConstView values)>;

class Concurrently : public ::testing::Test {
 protected:
  ~Concurrently() override { std::filesystem::remove(path_); }

  void run(const Lookup& lookup, const Update& update, const std::function<void()>& save) {
    std::atomic<int> published = 0;
    const auto until_done = [&](std::function<void()> step) {
      return std::jthread([&, step = std::move(step)] {
        while (published < versions && !HasFailure()) step();
      });
    };
    std::atomic<int> lookups = 0;
    const auto read = [&] {
      const int oldest = published;
      check(lookup, oldest);
      ++lookups;
    };
    const std::array threads{until_done(read), until_done(read), until_done(read),
                             until_done(save)};
    for (int version = 1; version <= versions; ++version) {
      const std::vector<float> values(rows * width, static_cast<float>(version));
      update(ids_, {values.data(), {rows, width}});
      published = version;
      while (lookups < version && version < versions && !HasFailure()) std::this_thread::yield();
    }
    check(lookup, versions);
  }

  void check(const Lookup& lookup, int oldest) const {
    const std::array<int64_t, 2> offsets{0, rows};
    std::vector<float> out(rows * width);
    lookup({ids_, offsets}, {out.data(), {rows, width}});
    for (int64_t r = 0; r < rows; ++r) {
      const auto [least, greatest] = std::ranges::minmax(std::span(&out[r * width], width));
      ASSERT_EQ(least, greatest) << "a mixed row";
      ASSERT_GE(least, oldest) << "a stale row";
    }
  }

  void check_saved() const {
    const MappedEmbeddings saved(path_);
    check(
        [&](const EmbeddingBatch& batch, View out) {
          quantized_embedding_forward(context_, saved.tables(), batch, out, options_);
        },
        0);
  }

  const SerialContext context_;
  const EmbeddingOptions options_{Pooling::none};
  const std::string path_ = ::testing::TempDir() + std::to_string(std::random_device()());
  const std::vector<int64_t> ids_ = [] {
    std::vector<int64_t> ids(rows);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }();
  std::vector<uint8_t> bytes_ = std::vector<uint8_t>(rows * width * 2);
  const std::array<QuantizedTable, 1> tables_{
      QuantizedTable{.rows = {bytes_.data(), {rows, width * 2}},
                     .width = width,
                     .type = {RowFormat::float16},
                     .name = "a"}};
};

TEST_F(Concurrently, TablesInMemoryShowWholeRows) {
  run([&](const EmbeddingBatch& batch,
          View out) { quantized_embedding_forward(context_, tables_, batch, out, options_); },
      [&](ConstView ids, ConstView values) {
        quantized_embedding_update(context_, tables_[0], ids, values);
      },
      [&] {
        save_embeddings(path_, tables_, options_);
        check_saved();
      });
}

TEST_F(Concurrently, TheLastSaveHasEveryUpdateBeforeIt) {
  save_embeddings(path_, tables_, options_);
  const MappedEmbeddings mapped(path_);
  const auto save = [&] { save_embeddings(path_, mapped.tables(), options_); };
  for (int version = 1; version <= 20; ++version) {
    {
      const std::array others{std::jthread(save), std::jthread(save)};
      const std::vector<float> values(rows * width, static_cast<float>(version));
      quantized_embedding_update(context_, mapped.tables()[0], ids_,
                                 {values.data(), {rows, width}});
      save();
    }
    const DiskEmbeddings saved(path_, 0);
    check([&](const EmbeddingBatch& batch, View out) { saved.forward(context_, batch, out); },
          version);
  }
}

TEST_F(Concurrently, TablesOnDiskStayCoherent) {
  save_embeddings(path_, tables_, options_);
  // Room for half of the rows, so that they come from the updates, the cache and the file.
  DiskEmbeddings tables(path_, rows * width);
  run([&](const EmbeddingBatch& batch, View out) { tables.forward(context_, batch, out); },
      [&](ConstView ids, ConstView values) {
        tables.update(context_, 0, ids, values);
        if (*values.as<float>() > versions / 2.0) tables.save(path_);
      },
      [&] {
        tables.save(path_);
        check_saved();
      });
  EXPECT_EQ(tables.statistics().updated_rows, 0);
  EXPECT_GT(tables.statistics().misses, 0);
}

}  // namespace
}  // namespace opsmith

// Serves a file of quantized embeddings from disk, with no PyTorch and on threads of its own.
//
//   serve_embeddings [FILE]
//
// FILE is one that Python's QuantizedTableBatchedEmbedding.save wrote. Without it, this saves one.

#include <opsmith/error.h>
#include <opsmith/store.h>

#include <array>
#include <barrier>
#include <cstdio>
#include <filesystem>
#include <random>
#include <thread>
#include <vector>

namespace {

/// The calling thread and some helpers, for one caller at a time.
class ThreadPool final : public opsmith::Context {
 public:
  explicit ThreadPool(int threads) : everyone_(threads) {
    for (int number = 1; number < threads; ++number) {
      helpers_.emplace_back([this, number] {
        while (take_part(number)) {
        }
      });
    }
  }
  ~ThreadPool() override {
    body_ = nullptr;
    take_part(0);
  }

  int threads() const override { return static_cast<int>(helpers_.size()) + 1; }
  void parallel_for(int count, opsmith::FunctionRef<void(int)> body) const override {
    body_ = &body;
    count_ = count;
    take_part(0);
  }

 private:
  bool take_part(int number) const {
    everyone_.arrive_and_wait();
    if (body_ == nullptr) return false;
    if (number < count_) (*body_)(number);
    everyone_.arrive_and_wait();
    return true;
  }

  mutable std::barrier<> everyone_;
  mutable const opsmith::FunctionRef<void(int)>* body_ = nullptr;
  mutable int count_ = 0;
  std::vector<std::jthread> helpers_;
};

void save_a_table(const opsmith::Context& context, const std::string& path) {
  constexpr int64_t rows = 100'000;
  constexpr int64_t width = 64;
  std::vector<float> values(rows * width);
  opsmith::embedding_initialize(context, {values.data(), {rows, width}}, -1, 1, /*seed=*/1);
  const opsmith::RowType type{opsmith::RowFormat::int4};
  const opsmith::Dims shape{rows, opsmith::bytes_per_row(type.format, width)};
  std::vector<uint8_t> bytes(shape.product());
  const std::array tables{opsmith::QuantizedTable{
      .rows = {bytes.data(), shape}, .width = width, .type = type, .name = "item"}};
  opsmith::quantize_rows(context, {values.data(), {rows, width}}, type, tables[0].rows);
  opsmith::save_embeddings(path, tables);
}

/// Bags of four ids for each feature, in which low ids are the popular ones.
void draw_batch(const opsmith::DiskEmbeddings& tables, std::mt19937_64& random,
                std::vector<int64_t>& ids, std::vector<int64_t>& offsets) {
  ids.clear();
  offsets = {0};
  for (const int64_t number : tables.options().feature_tables) {
    const opsmith::QuantizedTable& table = tables.tables()[number];
    const int64_t count = table.remapping.present() ? table.remapping.size(0) : table.rows.size(0);
    for (int sample = 0; sample < 256; ++sample) {
      for (int i = 0; i < 4 && count > 0; ++i)
        ids.push_back(static_cast<int64_t>(random() % count >> random() % 12));
      offsets.push_back(std::ssize(ids));
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const ThreadPool pool(4);
  const std::string path =
      argc > 1 ? argv[1]
               : (std::filesystem::temp_directory_path() / std::to_string(std::random_device()()))
                     .string();
  if (argc == 1) save_a_table(pool, path);
  const opsmith::DiskEmbeddings on_disk(path, /*cache_bytes=*/1 << 20);
  const opsmith::MappedEmbeddings mapped(path);
  if (argc == 1) std::filesystem::remove(path);  // An open file outlives its name.

  std::mt19937_64 random(0);
  std::vector<int64_t> ids, offsets;
  for (int request = 0; request < 100; ++request) {
    draw_batch(on_disk, random, ids, offsets);
    const opsmith::EmbeddingBatch batch{.indices = ids, .offsets = offsets};
    const opsmith::Dims shape =
        opsmith::quantized_embedding_output_shape(mapped.tables(), batch, mapped.options());
    std::vector<float> pooled(shape.product()), expected(shape.product());
    on_disk.forward(pool, batch, {pooled.data(), shape});
    opsmith::quantized_embedding_forward(pool, mapped.tables(), batch, {expected.data(), shape},
                                         mapped.options());
    if (pooled != expected) return 1;
  }
  std::printf("100 batches served; %.0f%% of their ids were in the cache\n",
              100 * on_disk.statistics().hit_rate());
  return 0;
} catch (const opsmith::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

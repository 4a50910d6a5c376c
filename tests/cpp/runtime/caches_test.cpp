#include "runtime/caches.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "support/testing.h"

namespace opsmith::test {
namespace {

/// A CPU's folder as Linux writes it, which starts with the two first-level caches.
class ListedCaches : public testing::Test {
 protected:
  ListedCaches() {
    add(1, "Data", "64K", "1");
    add(1, "Instruction", "64K", "1");
  }
  ~ListedCaches() override { std::filesystem::remove_all(folder_); }

  void write(const std::string& name, const auto& value) const {
    std::filesystem::create_directories((folder_ / name).parent_path());
    std::ofstream(folder_ / name) << value << '\n';
  }
  void add(int level, const char* type, const char* size, const char* cpus) {
    const std::string cache = "cache/index" + std::to_string(count_++);
    write(cache + "/level", level);
    write(cache + "/type", type);
    if (size != nullptr) write(cache + "/size", size);
    write(cache + "/shared_cpu_map", cpus);
  }
  std::pair<int64_t, int64_t> kibibytes() const {
    const CacheSizes sizes = listed_cache_sizes(folder_);
    return {sizes.second / 1024, sizes.shared / 1024};
  }

 private:
  const std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("opsmith_cpu_" + std::to_string(getpid()));
  int count_ = 0;
};

using Kibibytes = std::pair<int64_t, int64_t>;

TEST_F(ListedCaches, OfAServer) {
  add(2, "Unified", "2048K", "00000000,00000001");
  EXPECT_EQ(kibibytes(), Kibibytes(2048, 0));
  add(3, "Unified", "36864K", "ffffffff,ffffffff");
  EXPECT_EQ(kibibytes(), Kibibytes(2048, 36864));
}

TEST_F(ListedCaches, ASharedSecondLevelIsDividedAmongCoresAndIsTheLast) {
  add(2, "Unified", "1024K", "00000003,00000003");
  add(2, "Instruction", "4096K", "1");
  EXPECT_EQ(kibibytes(), Kibibytes(256, 1024));
  write("topology/thread_siblings", "00000001,00000001");
  EXPECT_EQ(kibibytes(), Kibibytes(512, 1024));
}

TEST_F(ListedCaches, FirmwareMayLeaveTheSizesOut) {
  add(2, "Unified", nullptr, "f");
  EXPECT_EQ(kibibytes(), Kibibytes(0, 0));
  EXPECT_EQ(listed_cache_sizes("/nowhere").second, 0);
}

}  // namespace
}  // namespace opsmith::test

#include "runtime/gpu/packs.h"

#include <unistd.h>

#include <fstream>
#include <iterator>

#include "gpu/emulation.h"

namespace opsmith::test {
namespace {

namespace fs = std::filesystem;

/// Searches a copy of the packs, which a test may spoil.
class GpuPacks : public Emulated {
 protected:
  GpuPacks() {
    fs::copy(packs(), folder_, fs::copy_options::recursive);
    setenv("OPSMITH_PACK_PATH", ("/nowhere:" + folder_.string()).c_str(), 1);
  }
  ~GpuPacks() override { fs::remove_all(folder_); }

  void edit_index(const std::string& from, const std::string& to) const {
    std::ifstream file(packs() / "sm_90/index.txt");
    std::string text(std::istreambuf_iterator<char>(file), {});
    std::ofstream(folder_ / "sm_90/index.txt") << text.replace(text.find(from), from.size(), to);
  }

  const fs::path folder_ =
      fs::temp_directory_path() / ("opsmith_packs_" + std::to_string(getpid()));
};

TEST_F(GpuPacks, AreChosenByOverrideAndThenByDetection) {
  EXPECT_EQ(gpu::choose_pack("sm_90").pack.architecture, "sm_90");
  EXPECT_EQ(gpu::choose_pack("sm_89").pack.architecture, "sm_80");
  EXPECT_REFUSED(gpu::choose_pack(""), "set OPSMITH_GPU_ARCH");
  fs::rename(folder_ / "sm_90", folder_ / "spare");
  fs::copy(folder_ / "spare", folder_ / "sm_86");
  fs::rename(folder_ / "spare", folder_ / "sm_90");
  edit_index("sm_90", "sm_86");
  fs::copy(folder_ / "sm_90/index.txt", folder_ / "sm_86", fs::copy_options::overwrite_existing);
  EXPECT_EQ(gpu::choose_pack("sm_89").pack.architecture, "sm_86");
  setenv("OPSMITH_GPU_ARCH", "sm_80", 1);
  EXPECT_EQ(gpu::choose_pack("sm_89").pack.architecture, "sm_80");
  EXPECT_EQ(gpu::choose_pack("").pack.architecture, "sm_80");
  EXPECT_REFUSED(gpu::choose_pack("gfx1011"), "'sm_80', whose code cannot run on this gfx1011");
}

TEST_F(GpuPacks, AMissingOneNamesTheArchitectureAndThePlaces) {
  const Array weights(DType::float32, Dims{1, 1});
  EXPECT_REFUSED(embedding_initialize(gpu::Stream(gpu::Runtime::hip, 1), weights, 0, 1, 0),
                 "no GPU pack for gfx1030 in [/nowhere, " + folder_.string() + "]");
  EXPECT_REFUSED(embedding_initialize(gpu::Stream(gpu::Runtime::cuda, 9), weights, 0, 1, 0),
                 "cuDeviceGet failed with status 101");
}

TEST_F(GpuPacks, TheAdviceNamesAPackThatCanBeBuiltAndRunsOnTheDevice) {
  for (const auto& [device, pack] : {std::array{"sm_75", "sm_75"},
                                     {"sm_87", "sm_80"},
                                     {"sm_103", "sm_100"},
                                     {"sm_121", "sm_120"}}) {
    EXPECT_EQ(gpu::choose_pack(device).pack.architecture, pack);
    fs::remove_all(folder_ / pack);
    EXPECT_REFUSED(gpu::choose_pack(device), std::string("ARCHITECTURES=") + pack + "` builds.");
  }
  EXPECT_REFUSED(gpu::choose_pack("sm_72"), "ARCHITECTURES=sm_70` builds with CUDA 12.");
  EXPECT_REFUSED(gpu::choose_pack("gfx1100"), "Install opsmith-device-gfx1100");
  for (const char* device : {"sm_61", "gfx90a", "gfx942"})
    EXPECT_REFUSED(gpu::choose_pack(device), "The kernels need NVIDIA's sm_70 or later, or AMD's");
}

TEST_F(GpuPacks, AMismatchedOneSaysWhy) {
  for (const auto& [from, to, reason] :
       {std::array{"pack 1", "pack 2", "its index has format 2"},
        {"opsmith-pack", "<html>", "is not a pack's"},
        {"version ", "version 9", "it is for opsmith 9"},
        {"interface ", "interface 0", "built from other sources"},
        {"architecture", "", "is damaged"},
        {"sm_90", "sm_80", "it holds code for sm_80"},
        {"gemm.so ", "gemm.so 1", "gemm.so is missing, or does not have"},
        {"gemm.so ", "gemm.so x", "is damaged"}}) {
    edit_index(from, to);
    EXPECT_REFUSED(gpu::choose_pack("sm_90"), reason);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, reason, gpu::find_packs().back().problem);
  }
  setenv("OPSMITH_PACK_PATH", (folder_.string() + ":" + packs().string()).c_str(), 1);
  EXPECT_EQ(gpu::choose_pack("sm_90").pack.folder, packs() / "sm_90");
}

TEST_F(GpuPacks, OpenEachFamilyAtItsFirstUse) {
  const gpu::Stream stream(gpu::Runtime::cuda, 1);
  const Array matrix(DType::float32, Dims{1, 1});
  const int64_t before = ask("emulated_modules");
  for (int turn = 0; turn < 2; ++turn) embedding_initialize(stream, matrix, 2, 2, 0);
  wait();
  EXPECT_EQ(matrix.get(0), 2);
  EXPECT_EQ(ask("emulated_modules"), before + 1);
  std::ofstream(folder_ / "sm_80/gemm.so") << "spoiled since";
  EXPECT_REFUSED(gemm(stream, matrix, matrix, {}, matrix.clone()),
                 "the gemm kernels for sm_80 do not load");
}

}  // namespace
}  // namespace opsmith::test

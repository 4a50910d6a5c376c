#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "opsmith/gpu.h"
#include "support/testing.h"

namespace opsmith::test {

/// Tests that find the emulator in place of a GPU runtime, and its packs.
class Emulated : public testing::Test {
 protected:
  Emulated() {
    setenv("OPSMITH_GPU_RUNTIME", OPSMITH_EMULATOR, 1);
    setenv("OPSMITH_PACK_PATH", packs().c_str(), 1);
    unsetenv("OPSMITH_GPU_ARCH");
  }

  static std::filesystem::path packs() {
    return std::filesystem::path(OPSMITH_EMULATOR).parent_path() / "opsmith_packs";
  }
  /// Calls one of its functions that take nothing.
  template <class Result = int64_t>
  static Result ask(const char* name) {
    return reinterpret_cast<Result (*)()>(dlsym(dlopen(OPSMITH_EMULATOR, RTLD_NOW), name))();
  }
  static void wait() { ASSERT_EQ(ask<int>("hipDeviceSynchronize"), 0); }

  // Their scratch memory is freed after a wait, so most calls have run when they return.
  const gpu::Stream cuda_{gpu::Runtime::cuda};
  const gpu::Stream older_cuda_{gpu::Runtime::cuda, 2};
  const gpu::Stream without_tensor_cores_{gpu::Runtime::cuda, 3};
  const gpu::Stream newer_cuda_{gpu::Runtime::cuda, 4};
  const gpu::Stream hip_{gpu::Runtime::hip};
};

}  // namespace opsmith::test

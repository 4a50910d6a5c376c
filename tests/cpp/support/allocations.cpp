// The library gets memory only from `operator new` and `posix_memalign`. The first is replaced
// here, and the linker sends calls of the second here.

#include "support/allocations.h"

#include <cstdlib>
#include <new>
#include <thread>

namespace {
thread_local int64_t allocations = 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __real_posix_memalign(void** memory, size_t alignment, size_t bytes);
// The linker refuses a hidden wrapper when a shared library also calls the function.
extern "C" [[gnu::visibility("default")]] int __wrap_posix_memalign(void** memory, size_t alignment,
                                                                    size_t bytes) {
  ++allocations;
  return __real_posix_memalign(memory, alignment, bytes);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

// A sanitizer has its own, and would object to memory that passed between the two.
#ifndef __SANITIZE_ADDRESS__
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes + (bytes == 0))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }
#endif

namespace opsmith::test {

int64_t allocations_of(FunctionRef<void()> work) {
  int64_t count = 0;
  std::jthread([&] {
    const int64_t before = allocations;
    work();
    count = allocations - before;
  }).join();
  return count;
}

}  // namespace opsmith::test

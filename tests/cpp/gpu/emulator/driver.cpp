// A stand-in for the CUDA driver and the HIP runtime, whose code objects are shared libraries.
// It refuses what they would: calls without a current context, and launches past their limits.
// Work waits in a queue until the host waits for it, unless OPSMITH_EMULATE_AT_ONCE is set.
// Between `emulated_begin_capture` and `emulated_end_capture` it is recorded for `emulated_replay`
// instead, and waiting or allocating is an error, as it is while a stream captures a graph.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "runtime/gpu/runtime_constants.h"
#include "threads.h"

using namespace opsmith::gpu;

namespace {

enum Status : int {
  success = 0,
  bad_value = 1,
  bad_device = 101,
  bad_image = 200,
  no_context = 201,
  not_found = 500,
  deadlock = 719,
  not_under_capture = 900
};

std::recursive_mutex mutex;
std::vector<std::function<bool()>> queue;
std::vector<std::function<bool()>> graph;
bool capturing = false;
std::map<void*, std::span<char>> mappings;
std::map<void*, unsigned> allowed_shared_bytes;
thread_local int contexts = 0;
int64_t launches = 0;
int64_t waits = 0;
int64_t modules = 0;

int drain() {
  const std::lock_guard lock(mutex);
  const bool finished = std::ranges::all_of(queue, [](const auto& work) { return work(); });
  queue.clear();
  return finished ? success : deadlock;
}

int enqueue(std::function<bool()> work) {
  const std::lock_guard lock(mutex);
  (capturing ? graph : queue).push_back(std::move(work));
  return std::getenv("OPSMITH_EMULATE_AT_ONCE") != nullptr ? drain() : success;
}

int wait_for_queue() {
  const std::lock_guard lock(mutex);
  if (capturing) return not_under_capture;
  ++waits;
  return drain();
}

struct Model {
  int major;
  int minor;
  int shared_kibibytes;
};
// The devices under CUDA. Under HIP, the first is a gfx1011 and the others are gfx1030.
constexpr Model models[] = {{9, 0, 227}, {8, 6, 99},   {8, 9, 99},
                            {7, 5, 64},  {10, 3, 227}, {12, 0, 99}};

int get_device(int* handle, int number) {
  *handle = number;
  return 0 <= number && number < std::ssize(models) ? success : bad_device;
}

int load_module(void** module, const char* path) {
  const std::lock_guard lock(mutex);
  ++modules;
  *module = dlopen(path, RTLD_NOW);
  return *module != nullptr ? success : bad_image;
}

int find_kernel(void** kernel, void* module, const char* name) {
  *kernel = dlsym(module, name);
  return *kernel != nullptr ? success : not_found;
}

int find_variable(void** address, size_t* /*bytes*/, void* module, const char* name) {
  return find_kernel(address, module, name);
}

int is_capturing(void* /*stream*/, int* status) {
  *status = capturing ? 1 : 0;
  return success;
}

template <uintptr_t end_marker>
int launch(void* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
           unsigned threads_z, unsigned shared, void* /*stream*/, void** parameters, void** extra) {
  const auto marker = [&](int i) { return reinterpret_cast<uintptr_t>(extra[i]); };
  const size_t bytes = *static_cast<size_t*>(extra[3]);
  if (x == 0 || y == 0 || y > 65535 || uint64_t{x} * threads >> 32 != 0 ||
      z * threads_y * threads_z != 1 || threads > 1024 || parameters != nullptr || marker(0) != 1 ||
      marker(2) != 2 || marker(4) != end_marker || bytes > 4096) {
    return bad_value;
  }
  std::vector<uint64_t> arguments((bytes + 7) / 8);
  std::memcpy(arguments.data(), extra[1], bytes);
  const std::lock_guard lock(mutex);
  if (shared > std::max(allowed_shared_bytes[kernel], 48U << 10)) return bad_value;
  ++launches;
  // A small grid makes every kernel loop over its work.
  return enqueue([=] {
    return opsmith::emulator::run_grid(reinterpret_cast<void (*)(const void*)>(kernel),
                                       arguments.data(), {std::min(x, 3U), std::min(y, 2U)},
                                       threads, shared);
  });
}

// Full of NaNs, and followed by an unreadable page.
int allocate(void** memory, size_t bytes) {
  if (bytes == 0) return bad_value;
  if (capturing) return not_under_capture;
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t usable = (bytes + page - 1) / page * page;
  auto* start = static_cast<char*>(
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::memset(start, 0xff, usable);
  mprotect(start + usable, page, PROT_NONE);
  *memory = start + usable - bytes;
  const std::lock_guard lock(mutex);
  mappings[*memory] = {start, usable + page};
  return success;
}

int release(void* memory) {
  const std::lock_guard lock(mutex);
  const auto mapping = mappings.extract(memory);
  return munmap(mapping.mapped().data(), mapping.mapped().size());
}

int fill(void* memory, unsigned char value, size_t bytes, void* /*stream*/) {
  return enqueue([=] { return std::memset(memory, value, bytes) != nullptr; });
}

int copy_to_host(void* to, const void* from, size_t bytes, void* /*stream*/) {
  return enqueue([=] { return std::memcpy(to, from, bytes) != nullptr; });
}

const char* reason(int status) {
  return status == deadlock ? "threads wait at a barrier that others never reach"
                            : "emulated failure";
}

}  // namespace

// Exports `function` under both names.
#define OPSMITH_EXPORT(cuda_name, hip_name, function, parameters, arguments)          \
  int cuda_name parameters { return contexts > 0 ? function arguments : no_context; } \
  int hip_name parameters { return function arguments; }

#pragma GCC visibility push(default)
extern "C" {

int64_t emulated_launches() { return launches; }
int64_t emulated_waits() { return waits; }
int64_t emulated_modules() { return modules; }
int64_t emulated_allocations() { return std::ssize(mappings); }

void emulated_begin_capture() {
  graph.clear();
  capturing = true;
}
void emulated_end_capture() { capturing = false; }
void emulated_replay() {
  for (const auto& work : graph) enqueue(work);
}

int cuInit(unsigned) { return success; }
int hipInit(unsigned) { return success; }
int cuDeviceGet(int* handle, int number) { return get_device(handle, number); }
int hipDeviceGet(int* handle, int number) { return get_device(handle, number); }
int cuGetErrorString(int status, const char** text) {
  *text = reason(status);
  return success;
}
const char* hipGetErrorString(int status) { return reason(status); }

// With only two multiprocessors, small problems get the tiles that large ones do on a real GPU.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const std::map<int, int> values{
      {cuda_major_attribute, models[device].major},
      {cuda_minor_attribute, models[device].minor},
      {cuda_multiprocessors_attribute, 2},
      {cuda_shared_bytes_attribute, models[device].shared_kibibytes << 10}};
  if (!values.contains(attribute)) return bad_value;
  *value = values.at(attribute);
  return success;
}
int hipDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = 2;
  return attribute == hip_multiprocessors_attribute ? success : bad_value;
}
int cuFuncSetAttribute(void* kernel, int attribute, int value) {
  if (attribute != cuda_kernel_shared_bytes_attribute ||
      value > opsmith::emulator::most_shared_bytes)
    return bad_value;
  const std::lock_guard lock(mutex);
  allowed_shared_bytes[kernel] = value;
  return success;
}
int hipGetDeviceProperties(char* properties, int device) {
  std::strcpy(properties, "Emulated gfx device");
  std::strcpy(properties + 396, device == 0 ? "gfx1011:xnack-" : "gfx1030");
  return success;
}

int cuDevicePrimaryCtxRetain(void** context, int) {
  *context = &mutex;
  return success;
}
int cuCtxPushCurrent_v2(void* context) {
  return context == &mutex && ++contexts > 0 ? success : bad_value;
}
int cuCtxPopCurrent_v2(void**) { return contexts-- > 0 ? success : no_context; }
int hipGetDevice(int* device) { return get_device(device, 0); }
int hipSetDevice(int device) { return get_device(&device, device); }

// Only the example calls this.
int hipMemcpy(void* to, const void* from, size_t bytes, int /*direction*/) {
  const int status = copy_to_host(to, from, bytes, nullptr);
  return status == success ? wait_for_queue() : status;
}

OPSMITH_EXPORT(cuModuleLoad, hipModuleLoad, load_module, (void** m, const char* path), (m, path))
OPSMITH_EXPORT(cuModuleGetFunction, hipModuleGetFunction, find_kernel,
               (void** kernel, void* m, const char* name), (kernel, m, name))
OPSMITH_EXPORT(cuModuleGetGlobal_v2, hipModuleGetGlobal, find_variable,
               (void** address, size_t* n, void* m, const char* name), (address, n, m, name))
OPSMITH_EXPORT(cuStreamIsCapturing, hipStreamIsCapturing, is_capturing, (void* s, int* status),
               (s, status))
OPSMITH_EXPORT(cuMemAlloc_v2, hipMalloc, allocate, (void** memory, size_t n), (memory, n))
OPSMITH_EXPORT(cuMemFree_v2, hipFree, release, (void* memory), (memory))
OPSMITH_EXPORT(cuMemsetD8Async, hipMemsetD8Async, fill,
               (void* to, unsigned char value, size_t n, void* s), (to, value, n, s))
OPSMITH_EXPORT(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, copy_to_host,
               (void* to, const void* from, size_t n, void* s), (to, from, n, s))
OPSMITH_EXPORT(cuStreamSynchronize, hipStreamSynchronize, wait_for_queue, (void*), ())
OPSMITH_EXPORT(cuCtxSynchronize, hipDeviceSynchronize, wait_for_queue, (), ())

int cuLaunchKernel(void* f, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                   unsigned tz, unsigned shared, void* stream, void** parameters, void** extra) {
  return contexts > 0 ? launch<0>(f, x, y, z, tx, ty, tz, shared, stream, parameters, extra)
                      : no_context;
}
int hipModuleLaunchKernel(void* f, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                          unsigned tz, unsigned shared, void* stream, void** parameters,
                          void** extra) {
  return launch<3>(f, x, y, z, tx, ty, tz, shared, stream, parameters, extra);
}
}
#pragma GCC visibility pop

#include "ops/collective/descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace opsmith::ops::collective {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::vector<int> numbers;
};

// It is never destroyed, since a communicator may be a static object too.
OpenDescriptors& open_descriptors() {
  static OpenDescriptors* const all = new OpenDescriptors;
  return *all;
}

void before_fork() { open_descriptors().mutex.lock(); }
void in_parent() { open_descriptors().mutex.unlock(); }

void in_child() {
  for (const int number : open_descriptors().numbers) close(number);
  open_descriptors().numbers.clear();
  open_descriptors().mutex.unlock();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0) return;
  process_ = getpid();
  const std::scoped_lock lock(open_descriptors().mutex);
  open_descriptors().numbers.push_back(number);
}

Descriptor::~Descriptor() {
  // In a forked child, the number may belong to another file by now.
  if (number_ < 0 || process_ != getpid()) return;
  const std::scoped_lock lock(open_descriptors().mutex);
  std::erase(open_descriptors().numbers, number_);
  close(number_);
}

}  // namespace opsmith::ops::collective

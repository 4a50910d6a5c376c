#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

namespace opsmith::emulator {

Place place;
std::span<std::byte> launch_memory;

namespace {

constexpr unsigned warp_lanes = 32;

enum class State : uint8_t { ready, at_block, at_lanes, done };

// swapcontext would make a system call at every barrier, so it only starts a fiber.
using Continuation = std::array<void*, 5>;

[[noreturn, gnu::noinline]] void jump(Continuation& to) { __builtin_longjmp(to.data(), 1); }

void save_and_jump(Continuation& from, Continuation& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

// Seeing the function, the compiler would trust it to keep the registers and the memory that other
// fibers change meanwhile.
auto* volatile switch_over = save_and_jump;

struct Fiber {
  Continuation continuation;
  State state;
  uint32_t lanes;
  uint64_t value;
  std::array<uint64_t, warp_lanes> received;
  alignas(64) std::array<char, 64 << 10> stack;
};

std::vector<std::unique_ptr<Fiber>> fibers;
Continuation scheduler;
void (*running_kernel)(const void*);
const void* running_arguments;
bool reversed;
bool any_vote;
alignas(1024) std::array<std::byte, most_shared_bytes> shared_memory;

Fiber& wait_as(State state) {
  Fiber& fiber = *fibers[place.thread.x];
  fiber.state = state;
  switch_over(fiber.continuation, scheduler);
  return fiber;
}

void fiber_main() {
  for (;;) {
    wait_as(State::done);
    running_kernel(running_arguments);
  }
}

[[gnu::noinline]] void add_fiber() {
  place.thread.x = fibers.size();
  Fiber& fiber = *fibers.emplace_back(std::make_unique_for_overwrite<Fiber>());
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&context);
}

void release_if_met(unsigned thread) {
  const auto* warp = &fibers[thread - thread % warp_lanes];
  const uint32_t lanes = fibers[thread]->lanes;
  std::array<uint64_t, warp_lanes> values;
  values.fill(~uint64_t{0});
  // From the far end, where a lane is most likely to be missing.
  for (unsigned turn = 0; turn < warp_lanes; ++turn) {
    const unsigned lane = reversed ? turn : warp_lanes - 1 - turn;
    if ((lanes >> lane & 1) == 0) continue;
    if (warp[lane]->state != State::at_lanes || warp[lane]->lanes != lanes) return;
    values[lane] = warp[lane]->value;
  }
  for (unsigned lane = 0; lane < warp_lanes; ++lane) {
    if ((lanes >> lane & 1) == 0) continue;
    warp[lane]->received = values;
    warp[lane]->state = State::ready;
  }
}

// Runs a warp as far as it can go, so that it gets as far ahead of the others as it may.
void run_warp(unsigned first) {
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned turn = 0; turn < warp_lanes; ++turn) {
      const unsigned thread = first + (reversed ? warp_lanes - 1 - turn : turn);
      if (fibers[thread]->state != State::ready) continue;
      place.thread.x = thread;
      switch_over(scheduler, fibers[thread]->continuation);
      if (fibers[thread]->state == State::at_lanes) release_if_met(thread);
      moved = true;
    }
  }
}

bool run_block(unsigned threads) {
  for (;;) {
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread]->state = State::ready;
    for (unsigned turn = 0; turn < threads; turn += warp_lanes)
      run_warp(reversed ? threads - warp_lanes - turn : turn);
    const State state = fibers[0]->state;
    for (unsigned thread = 0; thread < threads; ++thread) {
      if (fibers[thread]->state != state || state == State::at_lanes) return false;
    }
    if (state == State::done) return true;
    any_vote = std::any_of(fibers.begin(), fibers.begin() + threads,
                           [](const auto& fiber) { return fiber->value != 0; });
  }
}

}  // namespace

bool meet_block(bool vote) {
  fibers[place.thread.x]->value = vote;
  wait_as(State::at_block);
  return any_vote;
}

const uint64_t* meet_lanes(uint32_t lanes, uint64_t value) {
  fibers[place.thread.x]->lanes = lanes;
  fibers[place.thread.x]->value = value;
  return wait_as(State::at_lanes).received.data();
}

bool run_grid(void (*kernel)(const void*), const void* arguments, Index grid, unsigned threads,
              unsigned shared_bytes) {
  while (fibers.size() < threads) add_fiber();
  running_kernel = kernel;
  running_arguments = arguments;
  reversed = !reversed;
  place.grid = grid;
  launch_memory = std::span(shared_memory).first(shared_bytes);
  const unsigned blocks = grid.x * grid.y;
  for (unsigned turn = 0; turn < blocks; ++turn) {
    const unsigned block = reversed ? blocks - 1 - turn : turn;
    place.block = {block % grid.x, block / grid.x};
    std::ranges::fill(launch_memory, std::byte{0xff});
    if (!run_block(threads)) {
      fibers.clear();
      return false;
    }
  }
  return true;
}

}  // namespace opsmith::emulator

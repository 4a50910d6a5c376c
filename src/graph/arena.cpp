#include "graph/arena.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"

namespace opsmith::graph {
namespace {

// Models have a few values alive at once, and a deep U-Net or a cache of keys some dozens. Past
// this many, a value gets memory of its own, which keeps the time linear for any graph.
constexpr size_t most_alive = 128;

}  // namespace

// The largest go first, each into the lowest gap among those that it meets, because small ones can
// fill the gaps between large ones and not the other way round.
int64_t place_in_arena(std::span<Lifetime> lifetimes) {
  const auto size_of = [&](size_t i) { return round_up(lifetimes[i].bytes, cache_line); };
  std::vector<std::vector<size_t>> meetings(lifetimes.size());
  std::vector<size_t> alive, shared, apart;
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    std::erase_if(alive, [&](size_t other) { return lifetimes[other].last < lifetimes[i].first; });
    (alive.size() < most_alive ? shared : apart).push_back(i);
    if (alive.size() >= most_alive) continue;
    meetings[i] = alive;
    for (const size_t other : alive) meetings[other].push_back(i);
    alive.push_back(i);
  }

  std::ranges::sort(shared, {}, [&](size_t i) { return std::pair(-size_of(i), i); });
  std::vector<bool> placed(lifetimes.size());
  int64_t total = 0;
  for (const size_t i : shared) {
    std::erase_if(meetings[i], [&](size_t other) { return !placed[other]; });
    std::ranges::sort(meetings[i], {}, [&](size_t other) { return lifetimes[other].offset; });
    int64_t offset = 0;
    for (const size_t other : meetings[i]) {
      if (offset + size_of(i) <= lifetimes[other].offset) break;
      offset = std::max(offset, lifetimes[other].offset + size_of(other));
    }
    lifetimes[i].offset = offset;
    placed[i] = true;
    total = std::max(total, offset + size_of(i));
  }
  for (const size_t i : apart) {
    lifetimes[i].offset = total;
    total += size_of(i);
  }
  return total;
}

}  // namespace opsmith::graph

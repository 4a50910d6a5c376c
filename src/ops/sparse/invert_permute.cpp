#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/check.h"
#include "ops/common/contiguous.h"
#include "opsmith/sparse.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

// So many elements of the output, or twice as many, stay in L2 while they are scattered to.
constexpr int cached_bits = 16;
constexpr int most_bucket_bits = 9;

[[noreturn]] void refuse_permutation(const Check& check, IndexArray permute, int64_t count) {
  std::vector<bool> seen(count);
  for (int64_t i = 0; i < count; ++i) {
    check.that(below(permute[i], count), "permute[{}] is {}, outside [0, {})", i, permute[i],
               count);
    check.that(!seen[permute[i]], "permute[{}] repeats {}", i, permute[i]);
    seen[permute[i]] = true;
  }
  check.fail("permute changed while it was being read");
}

// Fills out[begin, end) from as many moves. A repeated target leaves some element at -1.
template <class T, class MoveAt>
bool scatter(int64_t begin, int64_t end, const MoveAt& move_at, T* out) {
  if (begin < end) std::memset(out + begin, 0xff, (end - begin) * sizeof(T));
#pragma GCC unroll 4
  for (int64_t i = begin; i < end; ++i) {
    const auto [target, source] = move_at(i);
    if (!below(static_cast<uint64_t>(target) - begin, end - begin)) return false;
    out[target] = source;
  }
  T signs = 0;
#pragma GCC unroll 4
  for (int64_t i = begin; i < end; ++i) signs |= out[i];
  return signs >= 0;
}

// Scattering straight to a large output misses the cache on every element, and threads would
// fight over its lines. So the moves are first dealt, in a few streams, to ranges that fit.
template <class T>
bool scatter_by_range(const Context& context, const T* permute, int64_t count, T* out) {
  struct Move {
    T target;
    T source;
  };
  const int shift =
      std::max<int>(cached_bits, std::bit_width(static_cast<uint64_t>(count)) - most_bucket_bits);
  const int64_t buckets = ((count - 1) >> shift) + 1;
  const int workers = workers_for(context, count * static_cast<int64_t>(sizeof(T)));
  const auto for_each_slice = [&](const auto& body) {
    run_tasks(context, workers, workers, [&](int64_t part, int) {
      body(part, part_start(count, workers, part), part_start(count, workers, part + 1));
    });
  };
  // An entry that is out of range goes to the last bucket, whose scatter refuses it.
  const auto bucket_of = [=](T target) {
    return std::min<uint64_t>(static_cast<uint64_t>(target) >> shift, buckets - 1);
  };
  // Buckets a power of two apart would all be written through the same cache set.
  constexpr int64_t gap = 72;
  std::vector<std::vector<int64_t>> cursors(workers);
  for_each_slice([&](int64_t part, int64_t begin, int64_t end) {
    cursors[part].resize(buckets);
    for (int64_t i = begin; i < end; ++i) ++cursors[part][bucket_of(permute[i])];
  });
  for (int64_t bucket = 0, position = 0; bucket < buckets; ++bucket) {
    for (auto& part : cursors) position += std::exchange(part[bucket], position);
    if (position != std::min((bucket + 1) << shift, count) + bucket * gap) return false;
    position += gap;
  }
  Scratch scratch((count + buckets * gap) * static_cast<int64_t>(sizeof(Move)));
  auto* moves = scratch.take<Move>(count);
  for_each_slice([&](int64_t part, int64_t begin, int64_t end) {
    int64_t* cursor = cursors[part].data();
    for (int64_t i = begin; i < end; ++i) {
      Move* to = moves + cursor[bucket_of(permute[i])]++;
      __builtin_prefetch(to + 16, 1);
      *to = {permute[i], static_cast<T>(i)};
    }
  });
  return all_ranges(context, buckets, sizeof(Move) << shift, [&](int64_t first, int64_t last) {
    bool valid = true;
    for (int64_t bucket = first; valid && bucket < last; ++bucket) {
      valid = scatter(
          bucket << shift, std::min((bucket + 1) << shift, count),
          [own = moves + bucket * gap](int64_t i) { return own[i]; }, out);
    }
    return valid;
  });
}

}  // namespace

void invert_permute(const Context& context, ConstView permute, View out) {
  const Check check("invert_permute");
  check.index_vector("permute", permute);
  check.output("out", out, permute.dtype(), permute.shape());
  const int64_t count = permute.size(0);
  check.addresses(out.dtype(), count);
  const Contiguous input(context, permute);
  const bool valid = with_index_type(out.dtype(), [&]<class T>(T) {
    const T* targets = input.as<T>();
    if (count > (2 << cached_bits)) return scatter_by_range(context, targets, count, out.as<T>());
    return scatter(
        0, count, [=](int64_t i) { return std::pair(targets[i], static_cast<T>(i)); }, out.as<T>());
  });
  if (!valid) refuse_permutation(check, input.indices(), count);
}

}  // namespace opsmith

// Operators whose results are positions.

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "ops/common/index_scan.h"
#include "opsmith/sparse.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

// Writes first, first + 1, ... to [to, end). A short ramp is written as a fixed block where that
// stays below `limit`: it spares a mispredicted branch, and the next ramp overwrites the excess.
template <class T>
void write_ramp(T* to, const T* end, const T* limit, int64_t first) {
  using Unsigned = std::make_unsigned_t<T>;
  constexpr int block = 128 / sizeof(T);
  auto value = static_cast<Unsigned>(first);
  for (; limit - to >= block; to += block, value += block) {
    for (Unsigned i = 0; i < block; ++i) to[i] = static_cast<T>(value + i);
    if (end - to <= block) return;
  }
  while (to < end) *to++ = static_cast<T>(value++);
}

}  // namespace

void offsets_range(const Context& context, ConstView starts, View out) {
  const Check check("offsets_range");
  check.index_vector("offsets", starts);
  const int64_t size = out.elements();
  check.output("out", out, starts.dtype(), {size});
  check.addresses(out.dtype(), size);
  const int64_t count = starts.size(0);
  if (count == 0) {
    if (size > 0) std::memset(out.data(), 0, out.bytes());
    return;
  }
  const Contiguous checked = checked_offsets(check, context, "offsets", starts, size);
  with_index_type(out.dtype(), [&]<class T>(T) {
    const T* start = checked.as<T>();
    T* positions = out.as<T>();
    std::fill_n(positions, start[0], 0);
    for_each_segments(context, checked.indices(), count - 1, sizeof(T),
                      [=](int64_t first, int64_t last) {
                        const T* limit = positions + start[last];
                        for (int64_t s = first; s < last; ++s) {
                          write_ramp(positions + start[s], positions + start[s + 1], limit, 0);
                        }
                      });
    write_ramp(positions + start[count - 1], positions + size, positions + size, 0);
  });
}

void expand_into_jagged_permute(const Context& context, ConstView permute, ConstView input_offsets,
                                ConstView output_offsets, View out) {
  const Check check("expand_into_jagged_permute");
  check.index_vector("out", out);
  check.output("out", out, out.dtype(), out.shape());
  const Contiguous inputs =
      checked_offsets(check, context, "input_offset", input_offsets, INT64_MAX);
  const Contiguous outputs =
      checked_offsets(check, context, "output_offset", output_offsets, out.size(0));
  const Contiguous order = checked_indices(check, context, "permute", permute, inputs.size(0) - 1);
  const int64_t count = permute.size(0);
  check.shape("output_offset", outputs, {count + 1});
  const IndexArray from = inputs.indices();
  const IndexArray to = outputs.indices();
  check.that(to[0] == 0, "output_offset must start at 0, got {}", to[0]);
  check.addresses(out.dtype(), from[inputs.size(0) - 1]);
  zero_bytes(context, out, to[count] * size_of(out.dtype()), out.bytes());

  with_index_type(out.dtype(), [&]<class T>(T) {
    for_each_segments(context, to, count, sizeof(T), [&](int64_t first, int64_t last) {
      const IndexArray source = order.indices();
      T* positions = out.as<T>();
      const T* limit = positions + to[last];
      for (int64_t s = first; s < last; ++s) {
        if (s + 16 < last) __builtin_prefetch(from.address(source[s + 16]));
        const int64_t start = from[source[s]];
        const int64_t length = from[source[s] + 1] - start;
        if (to[s + 1] - to[s] > length) [[unlikely]] {
          check.fail("output segment {} has {} elements, but input segment {} has only {}",
                     int64_t{s}, to[s + 1] - to[s], source[s], int64_t{length});
        }
        write_ramp(positions + to[s], positions + to[s + 1], limit, start);
      }
    });
  });
}

void select_samples(const Context& context, ConstView lengths, ConstView offsets, ConstView samples,
                    int64_t batch_size, View out) {
  const Check check("keyed_jagged_index_select_dim1");
  check.index_vector("lengths", lengths);
  const int64_t bags = lengths.size(0);
  check.that(batch_size > 0 ? bags % batch_size == 0 : batch_size == 0 && bags == 0,
             "lengths has {} entries, which is no multiple of batch_size, {}", bags, batch_size);
  check.shape("offsets", offsets, {bags + 1});
  const Contiguous starts = checked_offsets(check, context, "offsets", offsets, INT64_MAX);
  const Contiguous sizes(context, lengths);
  check.that(starts.indices()[0] == 0, "offsets must start at 0, got {}", starts.indices()[0]);
  for_each_range(context, bags, 16, [&](int64_t begin, int64_t end) {
    const IndexArray start = starts.indices();
    const IndexArray size = sizes.indices();
    while (begin < end && start[begin + 1] - start[begin] == size[begin]) ++begin;
    check.that(begin == end, "offsets and lengths disagree about bag {}", begin);
  });
  const Contiguous picked = checked_indices(check, context, "indices", samples, batch_size);
  const int64_t keys = batch_size > 0 ? bags / batch_size : 0;
  const int64_t count = samples.size(0);
  check.output("out", out, DType::int64, {keys * count});
  for_each_range(context, keys, count * 8, [&](int64_t begin, int64_t end) {
    const IndexArray sample = picked.indices();
    for (int64_t key = begin; key < end; ++key) {
      int64_t* row = out.as<int64_t>() + key * count;
      for (int64_t j = 0; j < count; ++j) row[j] = key * batch_size + sample[j];
    }
  });
}

}  // namespace opsmith

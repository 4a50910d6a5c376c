#include "base/contiguous.h"

#include <cstring>

#include "base/tasks.h"

namespace opsmith {
namespace {

template <int size>
void copy_run(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
              int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    std::memcpy(to, from, count * size);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride * size, from + i * from_stride * size, size);
  }
}

auto run_copier(int64_t size) {
  switch (size) {
    case 1:
      return copy_run<1>;
    case 2:
      return copy_run<2>;
    case 4:
      return copy_run<4>;
    case 8:
      return copy_run<8>;
    default:
      return copy_run<16>;
  }
}

// The position, in elements, of the view's `index`-th element in row-major order.
int64_t position_of(const ConstView& view, int64_t index) {
  int64_t position = 0;
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    position += index % view.size(axis) * view.stride(axis);
    index /= view.size(axis);
  }
  return position;
}

}  // namespace

void copy_elements(const Context& context, const ConstView& from, const View& to) {
  const int64_t size = size_of(from.dtype());
  const auto copy = run_copier(size);
  const bool flat = from.contiguous() && to.contiguous();
  const int last = from.rank() - 1;
  const int64_t run = flat ? from.elements() : from.size(last);
  for_each_range(context, from.elements(), 2 * size, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t count = std::min(end - begin, run - begin % run);
      copy(from.as<std::byte>() + position_of(from, begin) * size, flat ? 1 : from.stride(last),
           to.as<std::byte>() + position_of(to, begin) * size, flat ? 1 : to.stride(last), count);
      begin += count;
    }
  });
}

Contiguous::Contiguous(const Context& context, const ConstView& view, int first_axis)
    : ConstView(view) {
  if (view.contiguous(first_axis)) return;
  copy_ = Buffer(view.bytes());
  const View copy(copy_.data(), view.dtype(), view.shape());
  copy_elements(context, view, copy);
  ConstView::operator=(copy);
}

}  // namespace opsmith

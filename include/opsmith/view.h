#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "opsmith/dtype.h"

namespace opsmith {

inline constexpr int max_rank = 8;

/// The sizes or strides of a view.
class Dims {
 public:
  Dims() = default;
  Dims(std::span<const int64_t> values);
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  void push_back(int64_t value);

  int64_t product() const;
  /// The strides of a row-major array of this shape.
  Dims contiguous_strides() const;
  bool operator==(const Dims& other) const = default;

 private:
  std::array<int64_t, max_rank> values_{};
  int rank_ = 0;
};

/// Somebody else's array: an address, an element type, sizes, and strides in elements.
/// A default-constructed view is absent, which is how optional arguments are left out.
template <class Void>
class BasicView {
  template <class T>
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;

 public:
  BasicView() = default;
  BasicView(Void* data, DType dtype, const Dims& shape, const Dims& strides)
      : data_(data), shape_(shape), strides_(strides), dtype_(dtype), present_(true) {}
  BasicView(Void* data, DType dtype, const Dims& shape)
      : BasicView(data, dtype, shape, shape.contiguous_strides()) {}
  template <class T>
  BasicView(T* data, const Dims& shape) : BasicView(data, dtype_of<T>(), shape) {}

  /// A one-dimensional view of a vector, array or span.
  template <class Range>
    requires requires(Range& range) { static_cast<Void*>(std::span(range).data()); }
  BasicView(Range& range) : BasicView(std::data(range), {static_cast<int64_t>(std::size(range))}) {}

  /// A writable view is also a read-only one.
  template <class Other>
    requires(std::is_const_v<Void> && std::is_same_v<Other, void>)
  BasicView(const BasicView<Other>& other)
      : data_(other.data()),
        shape_(other.shape()),
        strides_(other.strides()),
        dtype_(other.dtype()),
        present_(other.present()) {}

  bool present() const { return present_; }
  Void* data() const { return data_; }
  template <class T>
  Element<T>* as() const {
    return static_cast<Element<T>*>(data_);
  }
  DType dtype() const { return dtype_; }
  int rank() const { return shape_.rank(); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int64_t size(int axis) const { return shape_[axis]; }
  int64_t stride(int axis) const { return strides_[axis]; }
  int64_t byte_stride(int axis) const { return strides_[axis] * size_of(dtype_); }
  int64_t elements() const { return present_ ? shape_.product() : 0; }
  int64_t bytes() const { return elements() * size_of(dtype_); }

  /// Whether the axes from `first_axis` on are laid out row-major with no gaps.
  bool contiguous(int first_axis = 0) const {
    int64_t expected = 1;
    for (int axis = rank() - 1; axis >= first_axis; --axis) {
      if (size(axis) != 1 && stride(axis) != expected) return elements() == 0;
      expected *= size(axis);
    }
    return true;
  }

 private:
  Void* data_ = nullptr;
  Dims shape_;
  Dims strides_;
  DType dtype_ = DType::float32;
  bool present_ = false;
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

}  // namespace opsmith

#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include <tessera/core/error.hpp>

namespace tessera {

/// The most axes that a tensor can have.
inline constexpr int max_axes = 8;

namespace detail {

inline constexpr const char* too_many_elements = " has too many elements. Check the sizes that it was computed from";

/// One function for shapes of all ranks.
inline std::string extents_text(const std::int64_t* extents, int count) {
  return list_text(std::span(extents, static_cast<std::size_t>(count)));
}

}  // namespace detail

/// The extents of a tensor with `N` axes, in logical order (N, C, D, H, W) whatever its format.
template <int N>
class Shape {
 public:
  static_assert(N >= 0 && N <= max_axes, "A tensor has at most 8 axes. Flatten some of them.");

  constexpr Shape()
    requires(N == 0)
  = default;

  /// Takes exactly `N` integers of any type.
  template <std::integral... Extents>
    requires(sizeof...(Extents) == N && N > 0)
  constexpr Shape(Extents... extents) : extents_{static_cast<std::int64_t>(extents)...} {}

  /// From extents that were computed axis by axis.
  constexpr explicit Shape(const std::array<std::int64_t, N>& extents) : extents_(extents) {}

  ///@{
  /// The extent of `axis`, which counts from the back if negative. Throws if there is no such axis.
  constexpr std::int64_t& operator[](int axis) { return extents_[index(axis)]; }
  constexpr std::int64_t operator[](int axis) const { return extents_[index(axis)]; }
  ///@}

  ///@{
  /// The extents in order, for loops and algorithms.
  [[nodiscard]] constexpr auto begin() const { return extents_.begin(); }
  [[nodiscard]] constexpr auto end() const { return extents_.end(); }
  ///@}

  /// The number of elements. Throws if it overflows.
  [[nodiscard]] constexpr std::int64_t numel() const {
    std::int64_t product = 1;
    for (const std::int64_t extent : extents_) {
      const __int128_t wide = __int128_t{product} * extent;
      product = static_cast<std::int64_t>(wide);
      require(product == wide, "numel: shape ", *this, detail::too_many_elements);
    }
    return product;
  }

  /// Whether all extents are equal.
  friend constexpr bool operator==(const Shape&, const Shape&) = default;
  /// Such as "[2, 3]".
  friend std::string to_string(const Shape& shape) { return detail::extents_text(shape.extents_.data(), N); }

 private:
  static constexpr std::size_t index(int axis) {
    // NOLINTNEXTLINE(misc-redundant-expression): a shape without axes refuses all.
    require(axis >= -N && axis < N, "shape: no axis ", axis, " among ", N);
    return static_cast<std::size_t>(axis < 0 ? axis + N : axis);
  }

  std::array<std::int64_t, N> extents_{};
};

namespace kit {

/// Extents, strides or coordinates whose number is known at run time: at most `max_axes`. Any `Shape` converts to it.
class Dims {
 public:
  ///@{
  /// None, the given values, or the extents of a shape.
  constexpr Dims() = default;
  constexpr Dims(std::initializer_list<std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }
  template <int N>
  constexpr Dims(const Shape<N>& shape) {
    for (const std::int64_t extent : shape) push_back(extent);
  }
  ///@}

  /// `size` copies of `value`.
  static constexpr Dims filled(int size, std::int64_t value) {
    Dims dims;
    dims.size_ = size;
    dims.values_.fill(value);
    return dims;
  }

  ///@{
  /// As for a `std::vector`, and as unchecked.
  constexpr void push_back(std::int64_t value) { (*this)[size_++] = value; }
  [[nodiscard]] constexpr int size() const { return size_; }
  constexpr std::int64_t& operator[](std::int64_t axis) { return values_[static_cast<std::size_t>(axis)]; }
  constexpr std::int64_t operator[](std::int64_t axis) const { return values_[static_cast<std::size_t>(axis)]; }
  [[nodiscard]] constexpr const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] constexpr const std::int64_t* end() const { return values_.data() + size_; }
  ///@}

  /// 1 if there are none.
  [[nodiscard]] constexpr std::int64_t product() const {
    std::int64_t product = 1;
    for (const std::int64_t value : *this) product *= value;
    return product;
  }

  /// The first `N` values.
  template <int N>
  [[nodiscard]] constexpr Shape<N> as_shape() const {
    std::array<std::int64_t, N> extents{};
    for (int axis = 0; axis < N; ++axis) extents[static_cast<std::size_t>(axis)] = (*this)[axis];
    return Shape<N>(extents);
  }

  /// Whether they have the same values.
  friend constexpr bool operator==(const Dims& a, const Dims& b) {
    if (a.size_ != b.size_) return false;
    for (int axis = 0; axis < a.size_; ++axis)
      if (a[axis] != b[axis]) return false;
    return true;
  }
  /// Such as "[2, 3]".
  friend std::string to_string(const Dims& dims) { return detail::extents_text(dims.begin(), dims.size_); }

 private:
  std::array<std::int64_t, max_axes> values_{};
  int size_ = 0;
};

/// `a / b`, rounded up, for `a` from 0 and `b` from 1.
constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// Refuses negative extents, and sizes whose count of bytes could overflow.
[[gnu::noinline]] inline void check_shape(std::string_view op, const Dims& shape) {
  constexpr std::int64_t most = std::int64_t{1} << 59;
  std::int64_t product = 1;
  for (const std::int64_t extent : shape) {
    require(extent >= 0, op, ": negative extent in shape ", shape, ". Check the sizes that it was computed from");
    const bool overflows = __builtin_mul_overflow(product, extent > 0 ? extent : 1, &product);
    require(!overflows && product <= most, op, ": shape ", shape, detail::too_many_elements);
  }
}

/// A half-open range of indices.
struct Range {
  std::int64_t begin = 0;  ///< The first.
  std::int64_t end = 0;    ///< The one after the last.

  /// How many there are.
  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
  /// Compares both ends.
  friend constexpr bool operator==(const Range&, const Range&) = default;
};

}  // namespace kit

namespace detail {

constexpr std::int64_t dot(const Dims& a, const Dims& b) {
  std::int64_t sum = 0;
  for (int axis = 0; axis < a.size(); ++axis) sum += a[axis] * b[axis];
  return sum;
}

constexpr std::int64_t round_up(std::int64_t a, std::int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// Part `index` of `whole` cut into `parts`, the larger ones first: 10 over 4 is 3, 3, 2, 2.
constexpr Range balanced_part(Range whole, std::int64_t parts, std::int64_t index) {
  const std::int64_t base = whole.size() / parts;
  const std::int64_t larger = whole.size() % parts;
  const std::int64_t begin = whole.begin + index * base + (index < larger ? index : larger);
  return {begin, begin + base + (index < larger ? 1 : 0)};
}

/// `axis` counted from the front; negative ones count from the back, as in NumPy.
constexpr int wrap_axis(int axis, int axes) { return axis < 0 ? axis + axes : axis; }
constexpr bool has_axis(int axis, int axes) { return axis >= -axes && axis < axes; }

}  // namespace detail
}  // namespace tessera
